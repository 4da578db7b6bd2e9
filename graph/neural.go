package graph

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// Softmax normalises exp(x) along a dimension.
func (x Value) Softmax(dim int) Value {
	x.requireFloat("softmax")
	kept, wide := x.Shape(), x.wide()
	kept[x.dim("softmax", dim)] = 1
	e := wide.Sub(wide.Detach().Max(dim).Reshape(kept...)).Exp()
	return e.Div(e.Sum(dim).Reshape(kept...)).Cast(x.DType())
}

// Dropout zeroes each element with probability p and scales up the rest. The mask depends on the
// seed, the step and the element, and not on the mesh.
func (x Value) Dropout(p float64) Value {
	x.requireFloat("dropout")
	if !(p >= 0 && p < 1) {
		x.b.Fail("dropout: the probability %v is outside [0, 1)", p)
	}
	if p == 0 {
		return x
	}
	draw := x.with(x.here().Draw(x.v.Type.WithDType(ir.F32), ir.Attrs{}))
	return draw.Less(draw.like(p)).Select(x.like(0), x.Scale(1/(1-p)))
}

// RMSNorm scales the last dimension to unit mean square, and then by gain.
func (x Value) RMSNorm(gain Value, eps float64) Value {
	return x.with(x.here().Apply(ir.Norm, ir.Attrs{Eps: eps}, x.b.unwrap(x, gain)...))
}

// LayerNorm brings the last dimension to zero mean and unit variance, and then applies gain and bias.
func (x Value) LayerNorm(gain, bias Value, eps float64) Value {
	return x.with(x.here().Apply(ir.Norm, ir.Attrs{Eps: eps, Centered: true}, x.b.unwrap(x, gain, bias)...))
}

// Rotary turns each pair (i, i + size/2) of x [batch, seq, heads, size] by the angles whose cosines
// and sines [seq, size/2] are given, in f32, or in f64 for an f64 x.
func (x Value) Rotary(cos, sin Value) Value { return x.apply(ir.Rotary, cos, sin) }

// NegLogLikelihood is -log softmax(x)[target] for each row of the logits x [rows, classes], in at
// least f32. The classes may be sharded: only two numbers a row then travel. A target outside
// the classes is no error: its logit counts as 0.
func (x Value) NegLogLikelihood(targets Value) Value {
	stats := x.b.wrapAll(x.here().ApplyAll(ir.LogitStats, ir.Attrs{}, nil, x.b.unwrap(x, targets)...))
	shards, picked := stats[0], stats[1]
	if shards.Shape()[0] == 1 {
		return shards.Reshape(-1).Sub(picked)
	}
	shards = x.with(x.b.ir.Reshard(shards.v, shards.v.Type.WithDim(0, ir.Dim{})))
	greatest := shards.Detach().Max(0)
	return shards.Sub(greatest).Exp().Sum(0).Log().Add(greatest).Sub(picked)
}

// CrossEntropy is the mean of NegLogLikelihood over the rows, on all their shards, whose target is
// not the ignored index. It is 0 if there is none.
func (x Value) CrossEntropy(targets Value, ignored int) Value {
	losses, counted := x.NegLogLikelihood(targets), targets.Equal(targets.like(float64(ignored))).Not()
	count := counted.Cast(I64).Sum().Cast(losses.DType()).Maximum(losses.like(1))
	return counted.Select(losses, losses.like(0)).Sum().Div(count)
}

// AttentionOptions vary Value.Attention.
type AttentionOptions struct {
	// Causal hides later positions.
	Causal bool
	// Scale multiplies the scores; 0 stands for 1/√size.
	Scale float64
	// Unfused spells attention out in matmuls and a softmax, whose scores take memory. Dropout on
	// the attention weights does so too.
	Unfused bool
	Dropout float64
}

// Attention attends from the queries x [batch, seq, heads, size] to k and v [batch, seq, kvHeads,
// size], where each key head serves heads/kvHeads consecutive query heads. The result is like x.
func (x Value) Attention(k, v Value, o AttentionOptions) Value {
	shape, keys := x.Shape(), k.Shape()
	if len(shape) != 4 || len(keys) != 4 || shape[2]%keys[2] != 0 {
		x.b.Fail("attention: it needs [batch, seq, heads, size] with a multiple of the key heads (got %v; %v)", x, k)
	}
	batch, seq, heads, size, kvHeads := shape[0], shape[1], shape[2], shape[3], keys[2]
	if want := []int{batch, seq, kvHeads, size}; !slices.Equal(keys, want) || !slices.Equal(v.Shape(), want) {
		x.b.Fail("attention: keys and values must have the shape %v (got %v; %v; %v)", want, x, k, v)
	}
	if ways := ir.AxesOf(x.v.Type.Dim(2).Parts...).Size(); kvHeads%ways != 0 && ways%kvHeads != 0 {
		// The shards of the queries cut across the groups, so each query head gets its own key head.
		spread := func(v Value) Value {
			return v.Reshape(batch, seq, kvHeads, 1, size).Expand(batch, seq, kvHeads, heads/kvHeads, size).Reshape(shape...)
		}
		k, v, kvHeads = spread(k), spread(v), heads
	}
	if o.Scale == 0 {
		o.Scale = 1 / math.Sqrt(float64(size))
	}
	q := x.Reshape(batch, seq, kvHeads, heads/kvHeads, size)
	if !o.Unfused && o.Dropout == 0 {
		q = x.with(x.here().Apply(ir.Attention, ir.Attrs{Scale: o.Scale, Causal: o.Causal}, x.b.unwrap(q, k, v)...))
		return q.Reshape(shape...)
	}
	within(&x.b.ir.Layer, x.b.ir.Layer+ir.AttentionCore, func() { q = q.unfusedAttention(k, v, o) })
	return q.Reshape(shape...)
}

func (x Value) unfusedAttention(k, v Value, o AttentionOptions) Value {
	seq := x.Shape()[1]
	byHead := func(v Value) Value { return v.Reshape(slices.Insert(v.Shape(), 3, 1)...).Transpose(0, 2, 3, 1, 4) }
	scores := x.Transpose(0, 2, 3, 1, 4).MatMul(byHead(k).Transpose()).wide().Scale(o.Scale)
	if o.Causal {
		query, key := x.b.Iota(I32, []int{seq, 1}, Layout{}, 0), x.b.Iota(I32, []int{seq}, Layout{}, 0)
		scores = key.AtMost(query).Select(scores, scores.like(math.Inf(-1)))
	}
	return scores.Softmax(-1).Cast(x.DType()).Dropout(o.Dropout).MatMul(byHead(v)).Transpose(0, 3, 1, 2, 4)
}
