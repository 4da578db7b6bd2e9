package optest

import (
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fp8Cases draw numbers that both 8-bit formats hold exactly, so their formulas need no rounding.
func fp8Cases() []Case { return []Case{roundedMatMulCase(), spelledOutCase()} }

func exactIn8Bits(shape ...int64) operand {
	return data(shape...).oneOf(-1.5, -1, -0.375, 0, 0.25, 0.875, 1.75).noGrad()
}

func product(x, w tensor, i []int64) float64 {
	return sum(x.shape[1], func(k int64) float64 { return x.at(i[0], k) * w.at(k, i[1]) })
}

func roundedMatMulCase() Case {
	return Case{Name: "matmul in fp8", DTypes: one(ir.BF16), operands: []operand{exactIn8Bits(6, 18), exactIn8Bits(18, 5)},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			// The terms of a partial sum would be rounded one by one, and are not exact.
			return one(b.Apply(ir.MatMul, ir.MatMulAttrs{Rounding: ir.ForwardRounding}, b.Resolve(x[0], "the case"), b.Resolve(x[1], "the case")))
		},
		want: func(e env) []tensor {
			return one(tabulate(ir.BF16, []int64{6, 5}, func(i []int64) float64 { return product(e.x[0], e.x[1], i) }))
		}}
}

func spelledOutCase() Case {
	return Case{Name: "find_scale, quantize and scaled_matmul", DTypes: floats[:3], operands: []operand{exactIn8Bits(6, 13), exactIn8Bits(13, 8)},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			round := func(x *ir.Value, format ir.DType, transposed ...int) (rounded, scale *ir.Value) {
				scale = b.Apply(ir.FindScale, ir.FindScaleAttrs{Format: format, Body: &ir.Region{Results: []int{1}}}, b.Scalar(ir.F32, ir.LeastScale), x)
				body := &ir.Region{Results: []int{4}, Steps: []ir.Step{
					{Op: ir.Cast, DType: ir.F32, Args: []int{0}}, {Op: ir.Div, DType: ir.F32, Args: []int{2, 1}}, {Op: ir.Cast, DType: format, Args: []int{3}},
				}}
				return b.Apply(ir.Quantize, ir.QuantizeAttrs{Body: body, Transposed: transposed, Padding: one(3)}, x, scale), scale
			}
			left, leftScale := round(x[0], ir.E5M2)
			right, rightScale := round(x[1], ir.E4M3, 0)
			// The logarithm keeps a small scale from passing for any other.
			return []*ir.Value{b.Apply(ir.ScaledMatMul, nil, left, right, leftScale, rightScale), b.Apply(ir.Log, nil, rightScale)}
		},
		want: func(e env) []tensor {
			return []tensor{
				tabulate(ir.BF16, []int64{6, 8}, func(i []int64) float64 { return product(e.x[0], e.x[1], i) }),
				tabulate(ir.F32, nil, func([]int64) float64 { return math.Log(1.75 / 448) }),
			}
		}}
}
