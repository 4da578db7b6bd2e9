package cuda

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// traceFusedFold folds x × gelu'(y) + row, and stores that too if asked.
func traceFusedFold(b *tracer, r ir.Reducer, stored bool, dim int, shape ...int64) {
	d := ir.BF16
	body := &ir.Region{Results: []int{5}, Steps: []ir.Step{
		{Op: ir.GELUSlope, DType: d, Args: []int{1}}, {Op: ir.Mul, DType: d, Args: []int{0, 3}}, {Op: ir.Add, DType: d, Args: []int{4, 2}},
	}}
	if stored {
		body.Results = []int{5, 5}
	}
	b.outputs(b.ApplyAll(ir.FusedFold, ir.FusedFoldAttrs{Body: body, FoldAttrs: ir.FoldAttrs{Reducer: r, Dims: []int{dim}, DType: ir.F32}}, nil,
		b.op(ir.Neg, b.input(d, shape...)), b.input(d, shape...), b.input(d, shape[len(shape)-1]))...)
}

// tracePackedAttention reads q, k and v as columns of one matrix, and writes their gradients as those of another.
func tracePackedAttention(b *tracer, d ir.DType, batch, seq, kvHeads, group, size int64) {
	rows, kv := batch*seq, []int64{batch, seq, kvHeads, size}
	shapes := [][]int64{{batch, seq, kvHeads, group, size}, kv, kv}
	packed, start := b.input(d, rows, kvHeads*(group+2)*size), int64(0)
	var in []*ir.Value
	for _, shape := range shapes {
		width := ir.Product(shape[2:])
		in, start = append(in, b.Reshape(b.Slice(packed, 1, start, width), shape)), start+width
	}
	attrs, cos, sin := ir.AttentionAttrs{Scale: 1 / math.Sqrt(float64(size)), Causal: true}, b.input(ir.F32, seq, size/2), b.input(ir.F32, seq, size/2)
	out := b.ApplyAll(ir.Attention, attrs, nil, in...)
	grads := b.ApplyAll(ir.AttentionGrad, attrs, nil, append(in, out[0], out[1], b.input(d, shapes[0]...))...)
	grads = append(grads, b.op(ir.Rotary, in[1], cos, sin))
	for i, g := range grads {
		grads[i] = b.Reshape(g, []int64{rows, g.Elements() / rows})
	}
	b.outputs(out[0], b.op(ir.Neg, b.Apply(ir.Concat, ir.ConcatAttrs{Dim: 1}, grads...)))
}

func traceLogitLoss(b *tracer, d ir.DType, rows, classes int64) {
	wide := ir.Wide(d)
	results := b.ApplyAll(ir.LogitLoss, nil, nil,
		b.op(ir.Neg, b.input(d, rows, classes)), b.input(ir.I32, rows), b.input(wide, 1, rows), b.input(wide, rows))
	b.outputs(results[0], results[1], b.op(ir.Neg, results[2]))
}

func traceManyUpdates(b *tracer) {
	for i := range int64(60) {
		b.outputs(adamW(b, []int64{768, 5, 100_003}[i%3])...)
	}
}

func fusionExamples() []example {
	return []example{
		single(func(b *tracer) {
			traceFusedFold(b, ir.Sum, true, 0, 2051, 3072)
			traceFusedFold(b, ir.Max, false, 1, 333, 1001)
			traceFusedFold(b, ir.SumSquares, true, 0, 1_000_003)
			traceFusedFold(b, ir.Sum, false, 1, 3, 50, 6)
		}, "fused folds"),
		single(func(b *tracer) {
			b.outputs(b.op(ir.SquaredNorm, b.input(ir.F32, 300, 1001), b.input(ir.F32), b.input(ir.F32, 1<<15), b.input(ir.F32, 7)),
				b.op(ir.SquaredNorm, slices.Repeat([]*ir.Value{b.input(ir.BF16, 40_001)}, ir.MaxSquared)...))
		}, "squared norms"),
		single(func(b *tracer) {
			traceLogitLoss(b, ir.BF16, 33, 50_257)
			traceLogitLoss(b, ir.BF16, 9, 128_256)
			traceLogitLoss(b, ir.F32, 5, 70_001)
			traceLogitLoss(b, ir.F64, 2, 300_007)
			traceLogitLoss(b, ir.F64, 40, 3)
		}, "logit losses"),
		single(func(b *tracer) { tracePackedAttention(b, ir.BF16, 2, 256, 2, 3, 64) }, "packed attention, grouped"),
		single(func(b *tracer) { tracePackedAttention(b, ir.BF16, 2, 128, 3, 1, 64) }, "packed attention"),
		single(func(b *tracer) { tracePackedAttention(b, ir.F32, 2, 37, 2, 2, 8) }, "packed attention, own kernel"),
		single(traceManyUpdates, "a batch"),
	}
}

func TestIndependentUpdatesShareLaunches(t *testing.T) {
	chain := func(b *tracer) {
		x := b.input(ir.F32, 64)
		for range 20 {
			x = b.op(ir.Neg, x)
		}
		b.outputs(x)
	}
	casts := func(b *tracer) {
		for i := range int64(20) {
			b.outputs(b.Cast(b.input(ir.F32, 10+i), ir.BF16))
		}
	}
	assert.Len(t, launchesOf(lowered(t, nil, chain).Programs[0]), 20)
	assert.Len(t, launchesOf(lowered(t, nil, casts).Programs[0]), 1)
}
