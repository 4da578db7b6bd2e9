package cuda

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// An example is a graph with no collective, shaped to reach some variant of a kernel.
type example struct {
	name  string
	ranks int
	trace func(*tracer)
}

func (e example) mesh() ir.Mesh { return ir.Mesh{{Name: "x", Size: e.ranks}} }

func single(trace func(*tracer), name ...any) example {
	return example{strings.TrimSpace(fmt.Sprintln(name...)), 1, trace}
}

func examples() []example {
	return slices.Concat(elementwiseExamples(), foldExamples(), normExamples(), lookupExamples(), productExamples(),
		attentionExamples(), windowExamples(), fusionExamples(), routingExamples(), groupedExamples(), fp8Examples(),
		denseExamples())
}

// adamW is shaped like that update: it has a bf16 gradient, and raises a scalar to a power on the way.
func adamW(b *tracer, size int64) []*ir.Value {
	const weight, gradient, mean, square, count = 0, 1, 2, 3, 4
	body := &ir.Region{}
	add := func(step ir.Step) int {
		body.Steps = append(body.Steps, step)
		return count + len(body.Steps)
	}
	f32 := func(op *ir.Op, args ...int) int { return add(ir.Step{Op: op, DType: ir.F32, Args: args}) }
	rate, g := add(ir.Step{Op: ir.Const, DType: ir.F32, Number: 0.9}), f32(ir.Cast, gradient)
	m, v := f32(ir.Add, f32(ir.Mul, mean, rate), g), f32(ir.Add, f32(ir.Mul, g, g), f32(ir.Abs, square))
	divisor := f32(ir.Add, f32(ir.Sqrt, f32(ir.Div, v, f32(ir.Pow, rate, count))), rate)
	w := f32(ir.Sub, f32(ir.Mul, weight, rate), f32(ir.Div, m, divisor))
	body.Results = []int{w, m, v, add(ir.Step{Op: ir.Cast, DType: ir.BF16, Args: []int{w}})}
	return b.ApplyAll(ir.Fused, ir.FusedAttrs{Body: body}, nil,
		b.input(ir.F32, size), b.input(ir.BF16, size), b.input(ir.F32, size), b.input(ir.F32, size), b.input(ir.F32))
}

func elementwiseExamples() []example {
	return []example{
		single(func(b *tracer) { b.outputs(adamW(b, 6_000_003)...) }, "a region with uniform steps and a tail"),
		single(func(b *tracer) {
			x := b.input(ir.BF16, 37, 5, 768)
			b.outputs(b.op(ir.Add, x, b.input(ir.BF16, 768)), b.op(ir.Mul, x, b.input(ir.BF16, 37, 1, 1)),
				b.op(ir.GELU, x), b.op(ir.GELUSlope, x), b.op(ir.SiLUSlope, b.Slice(x, 2, 2, 300)))
		}, "broadcasts and slices"),
		single(func(b *tracer) {
			x := b.Slice(b.input(ir.BF16, 2501, 1008), 1, 0, 1001)
			b.outputs(b.op(ir.Neg, b.op(ir.Add, x, b.input(ir.BF16, 1001))), b.Cast(b.input(ir.F32, 3_000_001), ir.BF16))
		}, "packs loaded ahead"),
		single(func(b *tracer) {
			x := b.input(ir.F16, 3, 96, 160)
			b.outputs(b.op(ir.Neg, b.Transpose(x, []int{2, 0, 1})), b.op(ir.Neg, b.Flip(b.input(ir.F64, 7, 9))),
				b.Apply(ir.Concat, ir.ConcatAttrs{Dim: 1}, b.input(ir.I32, 5, 1), b.input(ir.I32, 5, 6)))
		}, "transposes and strided results"),
		single(func(b *tracer) {
			values := []float64{math.NaN(), math.Inf(1), -1e30, 3e9, -2.7, 1e-3, 0, 257}
			for _, from := range []ir.DType{ir.F32, ir.F64} {
				x := b.Declare(ir.Const, ir.ConstAttrs{Values: values}, ir.Type{DType: from, Shape: []int64{8}})
				b.outputs(b.Cast(x, ir.I32), b.Cast(b.Cast(x, ir.I64), ir.I32), b.Cast(x, ir.Bool))
			}
		}, "casts that saturate and wrap"),
	}
}

func foldExamples() (all []example) {
	for _, c := range []struct {
		dtype   ir.DType
		reducer ir.Reducer
		shape   []int64
	}{
		{ir.BF16, ir.SumSquares, []int64{1, 3_000_005, 1}}, {ir.F32, ir.Sum, []int64{3, 100_001, 1}},
		{ir.BF16, ir.Sum, []int64{1, 4099, 768}}, {ir.F16, ir.Max, []int64{1001, 768, 1}},
		{ir.I32, ir.Min, []int64{3, 20_000, 5}}, {ir.F64, ir.Prod, []int64{2, 3, 5000}}, {ir.Bool, ir.Max, []int64{50, 2, 16}},
	} {
		all = append(all, single(func(b *tracer) { b.outputs(b.Reduce(b.input(c.dtype, c.shape...), c.reducer, []int{1})) }, c))
	}
	return all
}

func traceNorm(b *tracer, d ir.DType, rows, width int64, centered bool) {
	x, gain, attrs := b.input(d, rows, width), b.input(d, width), ir.NormAttrs{Eps: 1e-5, Centered: centered}
	if centered {
		b.outputs(b.Apply(ir.Norm, attrs, x, gain, b.input(d, width)))
	} else {
		b.outputs(b.Apply(ir.Norm, attrs, x, gain))
	}
	grad := ir.NormGradAttrs{NormAttrs: attrs, Epilogue: ir.Epilogue{ir.AddTensor}, Totals: centered}
	b.outputs(b.ApplyAll(ir.NormGrad, grad, nil, x, gain, b.input(d, rows, width), b.op(ir.Neg, x))...)
	b.outputs(b.Apply(ir.NormGrad, ir.NormGradAttrs{NormAttrs: attrs, Frozen: true}, x, gain, b.input(d, rows, width)))
}

func normExamples() (all []example) {
	for _, c := range []struct {
		dtype       ir.DType
		rows, width int64
		centered    bool
	}{
		{ir.BF16, 4099, 768, true}, {ir.BF16, 1031, 2048, false}, {ir.F16, 5, 12_000, true},
		{ir.F32, 300, 2501, true}, {ir.F64, 77, 10, false},
	} {
		all = append(all, single(func(b *tracer) { traceNorm(b, c.dtype, c.rows, c.width, c.centered) }, "norm", c))
	}
	return append(all, single(func(b *tracer) {
		x, cos, sin := b.input(ir.BF16, 2, 33, 5, 64), b.input(ir.F32, 33, 32), b.input(ir.F32, 33, 32)
		b.outputs(b.op(ir.Rotary, x, cos, sin), b.Apply(ir.Rotary, ir.RotaryAttrs{Inverse: true}, b.op(ir.Neg, x), cos, sin))
	}, "rotary"))
}

func traceLookup(b *tracer, table ir.Type, index ir.DType, count int64) {
	indices, wide := b.input(index, count), table.WithDType(ir.Wide(table.DType))
	terms := b.input(table.DType, count, table.Shape[1])
	b.outputs(b.op(ir.Gather, indices, b.inputOf(table)), b.Declare(ir.Scatter, nil, wide, indices, terms))
	if len(table.Dims) == 0 {
		b.outputs(b.Declare(ir.Scatter, ir.ScatterAttrs{Epilogue: ir.Epilogue{ir.AddTensor}}, wide, indices, terms, b.inputOf(wide)))
	}
}

func traceLogits(b *tracer, t ir.Type) {
	logits, targets := b.op(ir.Neg, b.inputOf(t)), b.input(ir.I32, t.Shape[0])
	stats := b.ApplyAll(ir.LogitStats, nil, nil, logits, targets)
	b.outputs(stats[0], stats[1],
		b.op(ir.LogitGrad, logits, targets, stats[0], b.inputOf(stats[0].Type), b.input(stats[1].Type.DType, t.Shape[0])))
}

func matrix(d ir.DType, rows, columns int64) ir.Type {
	return ir.Type{DType: d, Shape: []int64{rows, columns}}
}

func lookupExamples() []example {
	return []example{
		single(func(b *tracer) { traceLookup(b, matrix(ir.BF16, 4000, 776), ir.I32, 5001) }, "lookup, one merge"),
		single(func(b *tracer) { traceLookup(b, matrix(ir.I32, 4000, 3), ir.I64, 70_001) }, "lookup, two merges"),
		single(func(b *tracer) { traceLogits(b, matrix(ir.BF16, 33, 50_257)) }, "logits with ragged rows"),
		single(func(b *tracer) { traceLogits(b, matrix(ir.F64, 40, 3)) }, "logits with short rows"),
	}
}

func productExamples() (all []example) {
	for _, c := range [][2]ir.DType{{ir.BF16, ir.BF16}, {ir.F16, ir.F32}, {ir.BF16, ir.F32}, {ir.F32, ir.F32}, {ir.F64, ir.F64}} {
		in, out := c[0], c[1]
		all = append(all, single(func(b *tracer) {
			for _, s := range [][4]int64{{1, 1024, 768, 704}, {3, 5, 7, 9}, {2, 1, 6, 1}} {
				batch, m, k, n := s[0], s[1], s[2], s[3]
				x, y := b.input(in, batch, m, k), b.Flip(b.input(in, batch, n, k))
				b.outputs(b.Apply(ir.MatMul, ir.MatMulAttrs{DType: out, Epilogue: ir.Epilogue{ir.AddBias, ir.AddTensor}},
					x, y, b.input(out, n), b.op(ir.Neg, b.input(out, batch, m, n))))
			}
		}, "matmul", c))
	}
	return all
}

func traceAttention(b *tracer, d ir.DType, causal bool, q ...int64) {
	kv, attrs := slices.Delete(slices.Clone(q), 3, 4), ir.AttentionAttrs{Scale: 1 / math.Sqrt(float64(q[4])), Causal: causal}
	in := []*ir.Value{b.input(d, q...), b.input(d, kv...), b.input(d, kv...)}
	out := b.ApplyAll(ir.Attention, attrs, nil, in...)
	b.outputs(slices.Concat(out, b.ApplyAll(ir.AttentionGrad, attrs, nil, append(in, out[0], out[1], b.input(d, q...))...))...)
}

func attentionExamples() (all []example) {
	for _, c := range []struct {
		dtype  ir.DType
		causal bool
		shape  []int64
	}{
		{ir.BF16, true, []int64{2, 256, 2, 3, 64}}, {ir.BF16, true, []int64{2, 100, 3, 1, 16}},
		{ir.F16, false, []int64{1, 131, 2, 2, 6}}, {ir.F32, true, []int64{2, 150, 2, 2, 64}},
		{ir.F64, true, []int64{1, 9, 1, 2, 301}},
	} {
		all = append(all, single(func(b *tracer) { traceAttention(b, c.dtype, c.causal, c.shape...) }, "attention", c))
	}
	return all
}

// windowExamples cut a dimension four ways, so that a rank has a part, or only padding.
func windowExamples() []example {
	return []example{
		{"iota and random", 4, func(b *tracer) {
			for dim := range 3 {
				t := ir.Type{DType: ir.F32, Shape: []int64{5, 5, 5}}.WithDim(dim, b.DimOf("x"))
				b.outputs(b.Declare(ir.Iota, ir.IotaAttrs{Dim: 1, Start: -2}, t.WithDType(ir.I32)), b.Draw(t, ir.RandomAttrs{}),
					b.Declare(ir.Random, ir.RandomAttrs{Normal: true, Mean: 1, Std: 2}, t, b.op(ir.Key), b.Scalar(ir.I64, 3)))
			}
			b.outputs(b.Draw(ir.Type{DType: ir.BF16, Varying: b.Axes("x")}, ir.RandomAttrs{}))
		}},
		{"shard", 4, func(b *tracer) {
			t := matrix(ir.BF16, 12, 5)
			b.outputs(b.Declare(ir.Shard, ir.CollectiveAttrs{Group: ir.Group{Axes: b.Axes("x")}}, t.WithDim(0, b.DimOf("x")), b.inputOf(t)))
		}},
		{"sharded table", 4, func(b *tracer) { traceLookup(b, matrix(ir.F32, 9, 12).WithDim(0, b.DimOf("x")), ir.I32, 200) }},
		{"sharded classes", 4, func(b *tracer) {
			traceLogits(b, matrix(ir.F32, 200, 5).WithDim(1, b.DimOf("x")))
			traceLogits(b, matrix(ir.BF16, 200, 1001).WithDim(1, b.DimOf("x")))
		}},
	}
}
