package cuda

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func (b *tracer) findScale(format ir.DType, x *ir.Value) *ir.Value {
	return b.Apply(ir.FindScale, ir.FindScaleAttrs{Format: format, Body: &ir.Region{Results: []int{1}}}, b.Scalar(ir.F32, ir.LeastScale), x)
}

// bothWays rounds x·y three times: as it is, transposed, and transposed in the other format.
func (b *tracer) bothWays(x, y *ir.Value, padding ...int) []*ir.Value {
	d := x.Type.DType
	body := &ir.Region{Results: []int{3, 3, 4}, Steps: []ir.Step{
		{Op: ir.Mul, DType: d, Args: []int{0, 1}}, {Op: ir.Cast, DType: ir.E4M3, Args: []int{2}}, {Op: ir.Cast, DType: ir.E5M2, Args: []int{2}},
	}}
	return b.ApplyAll(ir.Quantize, ir.QuantizeAttrs{Body: body, Transposed: []int{1, 2}, Padding: padding}, nil, x, y)
}

// The results in 8 bits must equal the host's exactly.
func fp8Examples() []example {
	all := []example{
		single(func(b *tracer) {
			x := b.input(ir.BF16, 256, 384)
			b.outputs(append(b.bothWays(x, b.input(ir.BF16, 256, 384)), b.findScale(ir.E4M3, x))...)
		}, "whole tiles in 8 bits"),
		single(func(b *tracer) {
			x := b.Slice(b.input(ir.BF16, 301, 1008), 1, 8, 200)
			b.outputs(append(b.bothWays(x, b.input(ir.BF16, 200), 56, 83, 3), b.findScale(ir.E5M2, x))...)
		}, "ragged and padded tiles in 8 bits"),
		single(func(b *tracer) {
			x := b.input(ir.F32, 131, 3, 37)
			b.outputs(append(b.bothWays(x, b.Scalar(ir.F32, 512)), b.findScale(ir.E4M3, b.Transpose(x, []int{2, 1, 0})))...)
		}, "an unaligned stack that saturates"),
		single(func(b *tracer) {
			body := &ir.Region{Results: []int{0}}
			b.outputs(b.Apply(ir.Quantize, ir.QuantizeAttrs{Body: body, Transposed: []int{0}}, b.input(ir.E4M3, 144, 272)))
		}, "a transpose of 8 bits"),
		single(func(b *tracer) {
			extremes := []float64{0, 1e-40, 0x1p-10, 448, 449, 57344, 57345, 3e38, math.Inf(-1), math.NaN()}
			all := b.Declare(ir.Const, ir.ConstAttrs{Values: extremes}, ir.Type{DType: ir.F32, Shape: []int64{1, int64(len(extremes))}})
			for i := range extremes {
				x := b.Slice(all, 1, int64(i), 1)
				b.outputs(b.findScale(ir.E4M3, x), b.findScale(ir.E5M2, x))
			}
			b.outputs(append(b.bothWays(all, b.Scalar(ir.F32, 1)), b.Cast(all, ir.E4M3), b.Cast(b.Cast(all, ir.E5M2), ir.F32))...)
		}, "extremes in 8 bits"),
		single(func(b *tracer) {
			for _, width := range []int64{100, 4096} {
				x, gain := b.input(ir.BF16, 1001, width), b.input(ir.BF16, width)
				gradient := ir.NormGradAttrs{NormAttrs: ir.NormAttrs{Eps: 1e-5, ScaleFor: ir.E5M2}}
				b.outputs(b.ApplyAll(ir.Norm, ir.NormAttrs{Eps: 1e-5, ScaleFor: ir.E4M3}, nil, x, gain)...)
				b.outputs(b.ApplyAll(ir.NormGrad, gradient, nil, x, gain, b.input(ir.BF16, 1001, width))...)
			}
		}, "norms that find a scale for 8 bits"),
		single(func(b *tracer) {
			ends := b.Declare(ir.Const, ir.ConstAttrs{Values: []float64{70, 70, 333}}, ir.Type{DType: ir.I32, Shape: []int64{3}})
			for _, rows := range []ir.DType{ir.E4M3, ir.E5M2} {
				b.outputs(b.op(ir.GroupedMatMul, b.input(rows, 400, 272), b.input(ir.E4M3, 264, 3, 272), ends, b.input(ir.F32), b.input(ir.F32)))
			}
		}, "a grouped matmul in 8 bits"),
		single(func(b *tracer) { traceGatedExpertsIn8Bits(b, randomRouting(1000, 3, 20, 20), 1000, 400, 328) }, "grouped, gated and in 8 bits"),
		single(func(b *tracer) { traceGatedExpertsIn8Bits(b, randomRouting(20, 2, 50, 3), 20, 16, 8) }, "grouped, sparse and in 8 bits"),
	}
	return slices.Concat(all, scaledProductExamples())
}

func scaledProductExamples() (all []example) {
	for _, size := range [][3]int64{{256, 384, 512}, {77, 40, 48}, {5, 7, 9}} {
		m, n, k := size[0], size[1], size[2]
		all = append(all, single(func(b *tracer) {
			factors := func(left, right ir.DType) []*ir.Value {
				return []*ir.Value{b.input(left, m, k), b.input(right, n, k), b.input(ir.F32), b.input(ir.F32)}
			}
			both, adds := ir.MatMulAttrs{Epilogue: ir.Epilogue{ir.AddBias, ir.AddTensor}}, ir.MatMulAttrs{DType: ir.F32, Epilogue: ir.Epilogue{ir.AddTensor}}
			// The tensor cores' sums are good to about 13 bits, so the one in f32 is compared in bf16.
			b.outputs(b.op(ir.ScaledMatMul, factors(ir.E4M3, ir.E5M2)...),
				b.Apply(ir.ScaledMatMul, both, append(factors(ir.E4M3, ir.E4M3), b.input(ir.BF16, n), b.input(ir.BF16, m, n))...),
				b.Cast(b.Apply(ir.ScaledMatMul, adds, append(factors(ir.E5M2, ir.E4M3), b.input(ir.F32, m, n))...), ir.BF16))
		}, "scaled matmuls in 8 bits of", size))
	}
	return all
}
