package cuda

import (
	"bytes"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

func (b *tracer) fusedMatMul(attrs ir.FusedMatMulAttrs, in ...*ir.Value) []*ir.Value {
	return b.ApplyAll(ir.FusedMatMul, attrs, nil, in...)
}

func stepsOf(d ir.DType) func(op *ir.Op, args ...int) ir.Step {
	return func(op *ir.Op, args ...int) ir.Step { return ir.Step{Op: op, DType: d, Args: args} }
}

// swiGLU keeps gate and up, as the backward pass needs.
func swiGLU(b *tracer, x, w *ir.Value) []*ir.Value {
	step := stepsOf(x.Type.DType)
	body := &ir.Region{Steps: []ir.Step{step(ir.SiLU, 0), step(ir.Mul, 2, 1)}, Results: []int{0, 1, 3}}
	return b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 2, Body: body}, x, w)
}

func swiGLUGrad(b *tracer, dy, w, gate, up *ir.Value) []*ir.Value {
	step := stepsOf(dy.Type.DType)
	body := &ir.Region{Results: []int{7, 5},
		Steps: []ir.Step{step(ir.Mul, 0, 2), step(ir.SiLU, 1), step(ir.Mul, 0, 4), step(ir.SiLUSlope, 1), step(ir.Mul, 3, 6)}}
	return b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: body}, dy, w, gate, up)
}

func biasedGELU(b *tracer, x, w, bias *ir.Value) []*ir.Value {
	step := stepsOf(x.Type.DType)
	body := &ir.Region{Steps: []ir.Step{step(ir.Add, 0, 1), step(ir.GELU, 2)}, Results: []int{2, 3}}
	return b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: body}, x, w, bias)
}

// geluGrad gives the bias's gradient too.
func geluGrad(b *tracer, dy, w, hidden *ir.Value) []*ir.Value {
	step := stepsOf(dy.Type.DType)
	body := &ir.Region{Steps: []ir.Step{step(ir.GELUSlope, 1), step(ir.Mul, 0, 2)}, Results: []int{3, 3}}
	return b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: body, Totals: true}, dy, w, hidden)
}

// traceMLPs has the fused products of both kinds of MLP. The operands of the gradients are slices, and their results
// are written side by side.
func traceMLPs(b *tracer, d ir.DType, m, k, n int64) {
	x, w, both := b.input(d, m, k), b.input(d, k, n), b.input(d, m, 2*n)
	b.outputs(swiGLU(b, x, b.Flip(b.input(d, 2*n, k)))...)
	slopes := swiGLUGrad(b, x, w, b.Slice(both, 1, 0, n), b.Slice(both, 1, n, n))
	b.outputs(b.op(ir.Neg, b.Apply(ir.Concat, ir.ConcatAttrs{Dim: 1}, slopes...)))
	b.outputs(biasedGELU(b, x, b.Flip(b.input(d, n, k)), b.input(d, n))...)
	// The totals are of products that were rounded, so they are as exact as that type.
	grads := geluGrad(b, x, w, b.op(ir.Neg, b.input(d, m, n)))
	b.outputs(grads[0], b.Cast(grads[1], d))
}

// traceEveryOperand has each way in which an operand can broadcast, in several types, and totals of a product in two parts.
func traceEveryOperand(b *tracer, d ir.DType, m, k, n int64) {
	narrow, wide := stepsOf(d), stepsOf(ir.F32)
	body := &ir.Region{Results: []int{7, 10, 9}, Steps: []ir.Step{
		narrow(ir.Select, 2, 0, 1), wide(ir.Cast, 6), wide(ir.Mul, 7, 3), wide(ir.Add, 8, 4), wide(ir.Mul, 9, 5)}}
	results := b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 2, Body: body, Totals: true}, b.Flip(b.input(d, k, m)), b.input(d, k, 2*n),
		b.input(ir.Bool, m, n), b.input(ir.F32, m, 1), b.input(ir.F32, 1, n), b.input(ir.F32))
	for _, v := range results {
		b.outputs(b.Cast(v, d))
	}
	b.outputs(b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: &ir.Region{Steps: []ir.Step{narrow(ir.Add, 0, 1)}, Results: []int{2}}},
		b.Flip(b.input(d, k, m)), b.Flip(b.input(d, n, k)), b.Slice(b.input(d, m+3, n), 0, 3, m))...)
}

// traceExtremeDense has NaNs in a few rows, which may not reach their neighbours. The other numbers are scaled toward the ends of the range.
func traceExtremeDense(b *tracer, scale float64) {
	const m, k, n = 300, 72, 40
	factors := slices.Repeat([]float64{scale}, m)
	factors[70], factors[m-1] = math.NaN(), math.NaN()
	x := b.op(ir.Mul, b.input(ir.BF16, m, k), b.Declare(ir.Const, ir.ConstAttrs{Values: factors}, ir.Type{DType: ir.BF16, Shape: []int64{m, 1}}))
	b.outputs(swiGLU(b, x, b.Flip(b.input(ir.BF16, 2*n, k)))...)
	b.outputs(biasedGELU(b, x, b.Flip(b.input(ir.BF16, n, k)), b.input(ir.BF16, n))...)
}

// traceLowRank has further pairs of factors as the forward and the backward pass of an adapter do.
func traceLowRank(b *tracer, d ir.DType, m, k, n, rank int64) {
	x, t := b.input(d, m, k), b.Slice(b.input(d, m, 2*rank), 1, rank, rank)
	difference := &ir.Region{Steps: []ir.Step{stepsOf(d)(ir.Sub, 0, 1)}, Results: []int{2}}
	b.outputs(b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 2, Body: difference, MorePairs: 1},
		x, b.Flip(b.input(d, 2*n, k)), t, b.Flip(b.input(d, 2*n, rank)))...)
	b.outputs(b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: &ir.Region{Results: []int{0}}, MorePairs: 2},
		x, b.input(d, k, n), b.input(d, m, 72), b.input(d, 72, n), t, b.input(d, rank, n))...)
}

func traceThinGrad(b *tracer, d, wide ir.DType, m, n, rank int64) {
	b.outputs(b.ApplyAll(ir.ThinMatMulGrad, ir.ThinMatMulGradAttrs{DType: wide}, nil,
		b.Slice(b.input(d, m, 2*n), 1, n, n), b.input(d, n, rank), b.Slice(b.input(d, m, 2*rank), 1, rank, rank))...)
}

// traceLinearLoss has factors of -1, 0 and 1, times the spread, so that no order of summing changes a logit. A large
// spread puts logits far above the target's. Of the two losses, only the first has the gradients of a cross-entropy.
func traceLinearLoss(b *tracer, m, k, classes, padding int64, spread float64) {
	signs := func(t ir.Type) *ir.Value { return b.Cast(b.Cast(b.inputOf(t), ir.I32), ir.BF16) }
	x := b.op(ir.Mul, signs(matrix(ir.BF16, m, k)), b.Scalar(ir.BF16, spread))
	w, targets, dPicked := b.Flip(signs(matrix(ir.BF16, classes, k).WithDim(0, ir.Dim{Pad: padding}))), b.input(ir.I32, m), b.input(ir.F32, m)
	for _, dLogSumExp := range []*ir.Value{b.Reshape(b.op(ir.Neg, dPicked), []int64{1, m}), b.input(ir.F32, 1, m)} {
		out := b.ApplyAll(ir.LinearLoss, nil, nil, x, w, targets, dLogSumExp, dPicked)
		b.outputs(out[0], out[1], b.Cast(b.op(ir.Mul, b.Cast(out[2], ir.F32), out[3]), ir.BF16))
	}
}

// traceRotaryMatMul sums a product for each of the inner dimensions.
func traceRotaryMatMul(b *tracer, d ir.DType, batch, seq int64, inner []int64, size int64, turned int, widths ...int) {
	var n int64
	for _, width := range widths {
		n += int64(width)
	}
	var factors []*ir.Value
	for _, k := range inner {
		factors = append(factors, b.input(d, batch*seq, k), b.Flip(b.input(d, n, k)))
	}
	b.outputs(b.ApplyAll(ir.RotaryMatMul, ir.RotaryMatMulAttrs{Widths: widths, Turned: turned}, nil,
		append(factors, b.input(ir.F32, seq, size/2), b.input(ir.F32, seq, size/2))...)...)
}

func denseExamples() []example {
	return []example{
		single(func(b *tracer) { traceMLPs(b, ir.BF16, 1301, 328, 136) }, "dense, ragged"),
		single(func(b *tracer) { traceMLPs(b, ir.BF16, 9999, 8, 264) }, "dense, many short tiles"),
		single(func(b *tracer) { traceMLPs(b, ir.F16, 1, 520, 136) }, "dense, one row"),
		single(func(b *tracer) { traceEveryOperand(b, ir.F16, 392, 64, 264) }, "dense, every operand"),
		single(func(b *tracer) {
			b.outputs(geluGrad(b, b.input(ir.F32, 130, 7), b.input(ir.F32, 7, 5), b.input(ir.F32, 130, 5))...)
		}, "dense, odd"),
		single(func(b *tracer) { traceLowRank(b, ir.BF16, 515, 200, 264, 16) }, "dense, low rank"),
		single(func(b *tracer) { traceLowRank(b, ir.F16, 70, 96, 72, 40) }, "dense, a rank of three slices"),
		single(func(b *tracer) { traceLowRank(b, ir.BF16, 300, 200, 4400, 16) }, "dense, low rank in stripes"),
		single(func(b *tracer) { traceLowRank(b, ir.BF16, 130, 128, 72, 136) }, "dense, a rank of several steps"),
		single(func(b *tracer) {
			x, identity := b.input(ir.BF16, 40, 24), &ir.Region{Results: []int{0}}
			b.outputs(b.fusedMatMul(ir.FusedMatMulAttrs{Parts: 1, Body: identity, MorePairs: 1},
				x, b.input(ir.BF16, 24, 16), b.input(ir.BF16, 40, 8), b.Flip(b.input(ir.BF16, 16, 8)))...)
		}, "dense, pairs that lie differently"),
		single(func(b *tracer) {
			traceThinGrad(b, ir.BF16, 0, 555, 1096, 16)
			traceThinGrad(b, ir.BF16, 0, 13001, 8, 16)
			traceThinGrad(b, ir.BF16, 0, 1, 8, 16)
			traceThinGrad(b, ir.BF16, ir.F32, 300, 520, 32)
			traceThinGrad(b, ir.F16, 0, 257, 72, 24)
			traceThinGrad(b, ir.BF16, 0, 33, 20, 4)
		}, "dense, thin gradients"),
		single(func(b *tracer) { traceLinearLoss(b, 333, 72, 1000, 0, 0.25) }, "dense, a loss"),
		single(func(b *tracer) { traceLinearLoss(b, 130, 72, 1021, 67, 0.5) }, "dense, a loss over padded classes"),
		single(func(b *tracer) { traceLinearLoss(b, 257, 264, 9000, 0, 1) }, "dense, a loss with a few steep rows"),
		single(func(b *tracer) { traceLinearLoss(b, 70, 72, 777, 7, 1<<10) }, "dense, a loss of huge logits"),
		single(func(b *tracer) { traceLinearLoss(b, 1, 8, 8, 0, 64) }, "dense, a loss of one row"),
		single(func(b *tracer) { traceLinearLoss(b, 9, 8, 16, 0, math.NaN()) }, "dense, a loss of NaN"),
		single(func(b *tracer) { traceLinearLoss(b, 33, 7, 61, 2, 1) }, "dense, a loss of odd sizes"),
		single(func(b *tracer) {
			traceRotaryMatMul(b, ir.BF16, 3, 111, []int64{72}, 64, 2, 448, 64, 72)
			traceRotaryMatMul(b, ir.F16, 2, 65, []int64{136, 16}, 128, 1, 384)
			traceRotaryMatMul(b, ir.BF16, 1, 1, []int64{8}, 256, 1, 256, 8)
			traceRotaryMatMul(b, ir.BF16, 2, 9, []int64{16, 3}, 24, 2, 48, 24, 5)
		}, "dense, rotary"),
		single(func(b *tracer) { traceExtremeDense(b, 1e17) }, "dense, huge and NaN"),
		single(func(b *tracer) { traceExtremeDense(b, 1e-17) }, "dense, tiny and NaN"),
	}
}

// On Hopper, this is the only test of what runs if a program for Hopper meets another GPU.
func TestDenseKernelOfOtherGPUsMatchesTheHost(t *testing.T) {
	needGPU(t)
	plan := loweredFor(t, kernels.Ampere, nil, func(b *tracer) {
		traceMLPs(b, ir.BF16, 300, 72, 40)
		traceEveryOperand(b, ir.F16, 136, 16, 24)
	})
	matchHost(t, plan, open(t, plan, Options{}))
}

// Blocks retire only in products that are too large for the host, so the comparison is with blocks that stay.
func TestBlocksThatMakeWayForCollectivesLeaveNoTileOut(t *testing.T) {
	needGPU(t)
	const m, k, n = 16_000, 8192, 1000
	results := func(communicates bool) (all [][]byte) {
		r := open(t, lowered(t, twoRanks, func(b *tracer) {
			x := b.input(ir.BF16, m, k)
			b.outputs(geluGrad(b, x, b.input(ir.BF16, k, n), b.input(ir.BF16, m, n))...)
			b.outputs(b.op(ir.GroupedMatMul, x, b.input(ir.BF16, n, 3, k), b.integers(700, 700, m-5)))
			if communicates {
				summing(b)
			}
		}), Options{StandIn: taking(time.Millisecond)})
		require.Equal(t, communicates, r.target.Communicates)
		prime(t, r, r.program, 0)
		require.NoError(t, r.Start(t.Context(), twoSteps(r.program)))
		require.NoError(t, r.Wait(t.Context()))
		for _, tensor := range r.program.Tensors {
			if tensor.Op == ir.Output {
				all = append(all, make([]byte, tensor.Span.Bytes))
				require.NoError(t, r.Read(tensor.Span.Offset, all[len(all)-1]))
			}
		}
		return all[:3]
	}
	assert.True(t, slices.EqualFunc(results(false), results(true), bytes.Equal))
}
