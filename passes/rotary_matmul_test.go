package passes

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const queriesKeysValues = `
	%x: bf16[16384, 2048] = input name="x"
	%w: bf16[2048, 3072] = input name="w"
	%cos: f32[2048, 32] = input name="cos"
	%sin: f32[2048, 32] = input name="sin"
	%all = matmul %x %w
	%v = slice %all dim=1 start=2560 size=512
	%q = slice %all dim=1 size=2048
	%k = slice %all dim=1 start=2048 size=512
	%keptV = cast %v dtype=bf16
	%qHeads: bf16[8, 2048, 32, 64] = reshape %q
	%kHeads: bf16[8, 2048, 8, 64] = reshape %k
	%turnedQ = rotary %qHeads %cos %sin
	%turnedK = rotary %kHeads %cos %sin
	output %turnedQ name="q"
	output %turnedK name="k"
	output %keptV name="v"
`

func TestAProjectionTurnsItsQueriesAndKeys(t *testing.T) {
	g := parse(t, queriesKeysValues).apply("fuse-matmul")
	require.Equal(t, "rotary_matmul", g.ops())
	require.Equal(t, ir.RotaryMatMulAttrs{Widths: []int{2048, 512, 512}, Turned: 2}, g.all(ir.RotaryMatMul)[0].Attrs)
}

func TestAProjectionLeavesTheRotariesThatItCannotDo(t *testing.T) {
	changed := func(from, to string) string { return strings.Replace(queriesKeysValues, from, to, 1) }
	for _, c := range []struct{ name, text, want string }{
		{"keys at other angles", changed("%kHeads %cos %sin", "%kHeads %sin %cos"), "rotary_matmul rotary"},
		{"keys turned back", changed("%kHeads %cos %sin", "%kHeads %cos %sin inverse"), "rotary_matmul rotary"},
		{"keys that are read unturned", queriesKeysValues + `output %k name="plain"`, "rotary_matmul rotary"},
		{"queries that are read unturned", queriesKeysValues + `output %q name="plain"`, "matmul cast rotary rotary"},
		{"a product that is read whole", queriesKeysValues + `output %all name="all"`, "matmul cast rotary rotary"},
		{"slices that overlap", changed("start=2560", "start=2048"), "matmul cast rotary rotary"},
		{"rows that are not tokens", changed("[8, 2048, 32, 64]", "[16, 2048, 16, 64]"), "matmul cast rotary rotary"},
	} {
		require.Equal(t, c.want, parse(t, c.text).forcing("fuse-matmul").apply("fuse-matmul").ops(), c.name)
	}
}

func TestAProjectionWithAnAdapterTurnsItsSum(t *testing.T) {
	adapted := func(extra string) string {
		return strings.Replace(queriesKeysValues, "%all = matmul %x %w", `
			%t: bf16[16384, 16] = input name="t"
			%b: bf16[16, 3072] = input name="b"
			%bias: bf16[3072] = input name="bias"
			%skip: bf16[16384, 3072] = input name="skip"
			%low = matmul %t %b `+extra+`
			%all = matmul %x %w %low addend`, 1)
	}
	g := parse(t, adapted("")).apply("fuse-matmul")
	require.Equal(t, "rotary_matmul", g.ops())
	require.Len(t, g.all(ir.RotaryMatMul)[0].Factors(), 4)

	for _, extra := range []string{"%bias bias", "%skip addend"} {
		require.Empty(t, parse(t, adapted(extra)).forcing("fuse-matmul").apply("fuse-matmul").all(ir.RotaryMatMul), extra)
	}
}
