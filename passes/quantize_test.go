package passes

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func TestAnActivationAndItsGradientAreNeverStoredIn16Bits(t *testing.T) {
	g := parse(t, `
		%x: bf16[32, 48] = input name="x"
		%w: bf16[48, 48] = input name="w"
		%dy: bf16[32, 48] = input name="dy"
		%pre = matmul %x %w
		%h = silu %pre
		%y = matmul %h %w left=e4m3 right=e4m3
		output %y name="y"
		context stage=backward
		%wt = transpose %w dims=[1, 0]
		%dh = matmul %dy %wt left=e5m2 right=e4m3
		%ht = transpose %h dims=[1, 0]
		%dw = matmul %ht %dy left=e4m3 right=e5m2
		%slope = silu_slope %pre
		%dpre = mul %dh %slope
		%dx = matmul %dpre %wt left=e5m2 right=e4m3
		output %dw name="dw"
		output %dx name="dx"
	`).apply("fuse", "quantize")
	assert.Empty(t, append(g.all(ir.SiLU), g.all(ir.Fused)...))
	assert.Len(t, g.all(ir.FindScale), 4, "one each for h, w, dy and dpre")
	launches := g.all(ir.Quantize)
	require.Len(t, launches, 4)
	assert.Len(t, launches[0].Out, 1, "the forward pass keeps no transpose of h")
	last := launches[3].Out
	require.Len(t, last, 2, "the gradient's launch makes it")
	assert.Equal(t, []ir.DType{ir.E4M3, ir.E5M2}, []ir.DType{last[0].Type.DType, last[1].Type.DType})
}

func TestANormFindsItsOwnScaleAndAwkwardSizesArePadded(t *testing.T) {
	g := parse(t, `
		%x: bf16[30, 1001] = input name="x"
		%gain: bf16[1001] = input name="gain"
		%w: bf16[1001, 8] = input name="w"
		%h = norm %x %gain eps=1e-5
		%y = matmul %h %w left=e4m3 right=e4m3
		output %y name="y"
	`).apply("quantize")
	assert.Equal(t, "norm quantize find_scale quantize scaled_matmul", g.ops())
	product := g.all(ir.ScaledMatMul)[0]
	assert.Equal(t, [][]int64{{30, 1024}, {8, 1024}}, [][]int64{product.In[0].Local, product.In[1].Local})
}

func TestWeightsAgreeOnTheirScalesOnceAndTravelIn8Bits(t *testing.T) {
	g := parse(t, `
		%x: bf16[32@dp, 16] = input name="x"
		%masterA: f32[16@dp, 16] = state name="a"
		%masterB: f32[16@dp, 16] = state name="b"
		%a = cast %masterA dtype=bf16
		%b = cast %masterB dtype=bf16
		%h = matmul %x %a left=e4m3 right=e4m3
		%y = matmul %h %b left=e4m3 right=e4m3
		output %y name="y"
	`).apply()
	assert.Len(t, g.all(ir.AllReduce), 1)
	gathers := g.all(ir.AllGather)
	require.Len(t, gathers, 1, "they share a bucket")
	for _, weight := range gathers[0].In {
		assert.Equal(t, ir.E4M3, weight.Type.DType)
	}
}
