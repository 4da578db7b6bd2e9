package passes

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func TestFuse(t *testing.T) {
	for name, c := range map[string]struct{ text, want string }{
		"a chain":                   {"%a = exp %x\n%b = mul %a %x\n%y = tanh %b", "fused"},
		"a bias":                    {"%a = matmul %x %x\n%y = add %a %row", "matmul"},
		"a residual":                {"%a = matmul %x %x\n%y = add %x %a", "matmul"},
		"a product that is widened": {"%a = matmul %x %x\n%y = cast %a dtype=f32", "matmul"},
		"a product needed as it is": {"%a = matmul %x %x\n%y = add %a %x\noutput %a name=\"a\"", "matmul add"},
		"a cycle through a matmul":  {"%a = exp %x\n%b = matmul %a %a\n%y = mul %a %b", "exp matmul mul"},
		"two streams":               {"%a = exp %x\ncontext stream=\"side\"\n%y = tanh %a", "exp tanh"},
	} {
		g := parse(t, "%x: bf16[8, 8] = input name=\"x\"\n%row: bf16[8] = input name=\"row\"\n"+c.text+"\noutput %y name=\"y\"")
		require.Equal(t, c.want, g.apply("fuse").ops(), name)
	}
}

func TestANormsGradientSumsItsRowsForTheBiasBeforeIt(t *testing.T) {
	const gradient = `
		%x: bf16[64, 32] = input name="x"
		%gain: bf16[32] = input name="gain"
		%dy: bf16[64, 32] = input name="dy"
		%dx, %dGain, %dShift = norm_grad %x %gain %dy eps=1e-05 centered
		output %dx name="dx"
	`
	for fold, want := range map[string]string{"dims=0": "norm_grad", "dims=1": "norm_grad fold", "op=max dims=0": "norm_grad fold"} {
		g := parse(t, gradient+"%sum = fold %dx "+fold+" dtype=f32\noutput %sum name=\"sum\"").apply("fuse")
		require.Equal(t, want, g.ops(), fold)
	}
}

func TestANormsGradientSumsOnlyTheColumnsThatAreRead(t *testing.T) {
	const gradient = `
		%x: bf16[64, 128] = input name="x"
		%gain: bf16[128] = input name="gain"
		%dx, %dGain, %dBias = norm_grad %x %gain %x eps=1e-05 centered
		output %dx name="dx"
	`
	for more, sums := range map[string]int{
		"":                        0,
		`output %dBias name="db"`: 2,
		"%total = fold %dx dims=0 dtype=f32\n" + `output %total name="total"`: 3,
	} {
		require.Len(t, parse(t, gradient+more).apply("fuse").all(ir.NormGrad)[0].Out, 1+sums, more)
	}
}
