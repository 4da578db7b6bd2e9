package passes

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

func gatedLayer(tokens int) string {
	return fmt.Sprintf(`
		%%x: bf16[%d, 2048] = input name="x"
		%%masterA: f32[8192, 2048] = state name="a"
		%%masterB: f32[8192, 2048] = state name="b"
		%%a = cast %%masterA dtype=bf16
		%%b = cast %%masterB dtype=bf16
		%%flippedA = transpose %%a dims=[1, 0]
		%%flippedB = transpose %%b dims=[1, 0]
		%%gate = matmul %%x %%flippedA
		%%up = matmul %%x %%flippedB
		%%active = silu %%gate
		%%h = mul %%active %%up
		output %%h name="h"
	`, tokens)
}

func TestAGatedActivationRunsInItsMatMul(t *testing.T) {
	g := parse(t, gatedLayer(16384)).apply()
	require.Equal(t, "cast cast concat fused_matmul", g.ops())
	require.Len(t, g.all(ir.FusedMatMul)[0].Out, 1, "neither projection is stored")

	g = parse(t, gatedLayer(16384)+"context stage=backward\n%dy = add %gate %up\noutput %dy name=\"dy\"").apply()
	require.Equal(t, "cast cast concat fused_matmul add", g.ops())
	require.Len(t, g.all(ir.FusedMatMul)[0].Out, 3)
}

func TestAMatMulIsFusedOnlyWhereThatPays(t *testing.T) {
	require.Empty(t, parse(t, gatedLayer(16)).apply().all(ir.FusedMatMul), "the tiles are too large")
	require.Len(t, parse(t, gatedLayer(16)).forcing("fuse-matmul").apply().all(ir.FusedMatMul), 1)

	g := parse(t, gatedLayer(16384))
	g.Pricer.GPU, _ = cost.Lookup("a100-80gb")
	require.Empty(t, g.apply().all(ir.FusedMatMul), "the kernel needs Hopper")
}

func TestABiasGradientIsTotalledInTheMatMul(t *testing.T) {
	g := parse(t, `
		%dy: bf16[32768, 768] = input name="dy"
		%w: bf16[768, 3072] = input name="w"
		%hidden: bf16[32768, 3072] = input name="hidden"
		%dActive = matmul %dy %w
		%slope = gelu_slope %hidden
		%dHidden = mul %dActive %slope
		%dBias = fold %dHidden dims=0 dtype=f32
		output %dHidden name="dHidden"
		output %dBias name="dBias"
	`).apply()
	require.Equal(t, "fused_matmul", g.ops())
}

func TestAMatMulIsNotFusedWithWhatItCannotReadInPlace(t *testing.T) {
	for name, other := range map[string]string{
		"transposed":  "%other = transpose %y dims=[1, 0]",
		"misaligned":  "%other = slice %wide dim=1 start=4 size=64",
		"the product": "%other = transpose %p dims=[1, 0]",
	} {
		g := parse(t, `
			%x: bf16[64, 64] = input name="x"
			%y: bf16[64, 64] = input name="y"
			%wide: bf16[64, 128] = input name="wide"
			%p = matmul %x %x
			`+other+`
			%z = mul %p %other
			output %z name="z"
		`).forcing("fuse-matmul").apply("fuse-matmul")
		require.Equal(t, "matmul mul", g.ops(), name)
	}
}

func TestAnActivationsSlopeIsKeptInPlaceOfItsOperand(t *testing.T) {
	const layer = `
		%x: bf16[32768, 768] = input name="x"
		%w: bf16[768, 3072] = input name="w"
		%hidden = matmul %x %w
		%h = gelu %hidden
		output %h name="h"
		context stage=backward
		%dy: bf16[32768, 768] = input name="dy"
		%dActive = matmul %dy %w
		%slope = gelu_slope %hidden
		%dHidden = mul %dActive %slope
		output %dHidden name="dHidden"
	`
	stepsOfBodies := func(text string) (counts []int) {
		for _, n := range parse(t, text).apply().all(ir.FusedMatMul) {
			counts = append(counts, len(n.Attrs.(ir.FusedMatMulAttrs).Body.Steps))
		}
		return counts
	}
	require.Equal(t, []int{2, 1}, stepsOfBodies(layer))
	require.Equal(t, []int{1, 2}, stepsOfBodies(layer+`output %hidden name="hidden"`), "the operand is wanted too")
}
