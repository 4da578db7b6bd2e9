package graph

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// The masks and biases of this file broadcast to the scores, which are [batch, kvHeads, group, seq, keys].

// A hidden key gets a finite bias, because a fused kernel that met a whole tile of -Inf would give NaN. A sink halfway
// there takes no weight from a key that is seen, and all the weight of a query that sees none.
const hiddenBias, emptySink = -1 << 20, -1 << 19

// inBand is true where a causal query's position lets it see a key.
func (in attentionOperands) inBand(a ir.AttentionAttrs) Value {
	b, seq, keys := in.q.b, in.q.v.Type.Shape[1], in.k.Shape()[1]
	queries := ir.Type{DType: ir.I32, Shape: []int64{seq, 1}}.WithDim(0, in.q.v.Type.Dim(1))
	query := in.q.with(in.q.here().Declare(ir.Iota, ir.IotaAttrs{Start: int64(keys) - seq}, queries))
	key := b.Iota(I32, []int{keys}, Layout{}, 0)
	back := query.Sub(key)
	seen := back.AtLeast(back.like(0))
	if a.Window > 0 {
		seen = seen.And(back.Less(back.like(float64(a.Window))))
	}
	if a.Chunk > 0 {
		chunk := key.like(float64(a.Chunk))
		seen = seen.And(query.Div(chunk).Equal(key.Div(chunk)))
	}
	return seen
}

// together is true where a query and a key have the same segment id.
func (in attentionOperands) together() Value {
	batch := in.q.Shape()[0]
	return in.querySegments.Reshape(batch, 1, 1, -1, 1).Equal(in.keySegments.Reshape(batch, 1, 1, 1, -1))
}

// isReal is true where a query is not padding.
func (in attentionOperands) isReal() Value {
	return in.querySegments.Reshape(in.q.Shape()[0], 1, 1, -1, 1).AtLeast(in.querySegments.like(0))
}

func (x Value) broadcastsTo(shape ...int) bool {
	own := x.Shape()
	return len(own) <= len(shape) &&
		slices.EqualFunc(own, shape[len(shape)-len(own):], func(size, full int) bool { return size == 1 || size == full })
}

// byGroup splits the heads of a value that broadcasts to [batch, heads, seq, keys].
func (in attentionOperands) byGroup(x Value) Value {
	shape, heads := append(slices.Repeat([]int{1}, 4-len(x.Shape())), x.Shape()...), in.q.Shape()[2:4]
	if shape[1] == 1 {
		heads = []int{1, 1}
	}
	return x.Reshape(slices.Concat(shape[:1], heads, shape[2:])...)
}

// withBias makes one bias of a user's bias and mask, either of which may be unset, and of all else that hides keys.
// Only the plainest causal mask stays apart, since cuDNN skips what that hides.
func (in attentionOperands) withBias(a ir.AttentionAttrs, bias, mask Value) (attentionOperands, ir.AttentionAttrs) {
	b, wide, shape, keys := in.q.b, DType(ir.Wide(in.q.v.Type.DType)), in.q.Shape(), in.k.Shape()[1]
	hidden, total := b.Scalar(wide, hiddenBias), b.Scalar(wide, 0).Reshape(1, 1, 1, 1, 1)
	if bias.isSet() {
		total = in.byGroup(bias).Cast(wide).Maximum(hidden)
	}
	if mask.isSet() {
		total = in.byGroup(mask).Select(total, hidden)
	}
	if a.Segmented {
		total = in.together().And(in.isReal()).Select(total, hidden)
	}
	staysCausal := a.Causal && shape[1] == keys && in.q.ways(1) == 1
	if a.Window > 0 || a.Chunk > 0 || a.Causal && !staysCausal {
		total = in.inBand(a).Select(total, hidden)
	}
	in.bias = total.Expand(append(total.Shape()[:3], shape[1], keys)...)
	if !a.Sinks {
		in.sinks = b.Scalar(wide, emptySink).Expand(shape[2:4]...)
	}
	return in, ir.AttentionAttrs{Scale: a.Scale, Causal: staysCausal, SoftCap: a.SoftCap, Sinks: true, Biased: true}
}
