package nn

import (
	"cmp"

	"github.com/lockstep-ml/lockstep/graph"
)

// Attention is causal self-attention within each sequence, on any mesh.
type Attention struct {
	Sequences *Sequences
	// Query, Key and Value give rows of whole heads, each of HeadSize features. There may be fewer heads of keys
	// and values than of queries. Output takes the heads' results, side by side.
	Query, Key, Value, Output Layer
	HeadSize                  int
	// QueryHeads and KeyHeads, unless nil, are applied to each head before Rotary, as a Norm of HeadSize is in Qwen3.
	QueryHeads, KeyHeads Layer
	// Rotary, unless nil, turns queries and keys by their positions.
	Rotary *Rotary
	// Sinks, unless nil, is a parameter with a score for each query head; see graph.AttentionOptions.Sinks.
	Sinks *Param
	// Bias and Mask, unless nil, are given the layer's input, and return values that broadcast to [sequences, heads, length,
	// length], by position on any mesh. They join the causal mask; see graph.AttentionOptions.Bias.
	Bias, Mask Layer
	// Options gives the scale, the window, the chunk, the soft cap and the dropout. The recipe and the mesh decide the rest.
	Options graph.AttentionOptions
}

// Apply applies the layer to a row for each token of the Sequences.
func (a *Attention) Apply(x graph.Value) graph.Value {
	s := a.Sequences
	q := s.heads(a.Query.Apply(x), a.HeadSize)
	k := s.heads(a.Key.Apply(x), a.HeadSize)
	v := s.heads(a.Value.Apply(x), a.HeadSize)
	if a.QueryHeads != nil {
		q = a.QueryHeads.Apply(q)
	}
	if a.KeyHeads != nil {
		k = a.KeyHeads.Apply(k)
	}
	if a.Rotary != nil {
		q, k = a.Rotary.Apply(q), a.Rotary.Apply(k)
	}
	options := withBias(a.Options, a.Bias, a.Mask, x)
	if a.Sinks != nil {
		options.Sinks = a.Sinks.Value()
	}
	return a.Output.Apply(s.attend(q, k, v, options))
}

func withBias(o graph.AttentionOptions, bias, mask Layer, x graph.Value) graph.AttentionOptions {
	if bias != nil {
		o.Bias = bias.Apply(x)
	}
	if mask != nil {
		o.Mask = mask.Apply(x)
	}
	return o
}

// LatentAttention is DeepSeek's multi-head latent attention. It makes every head's keys and values from one short
// vector for each token. A query or key is KeySize features that have no position, and then RotarySize that turn.
type LatentAttention struct {
	Sequences *Sequences
	// Query gives rows of whole heads. Compress gives the latent vector, and then the rotary part that all keys share.
	// Expand takes the latent vector to each head's KeySize features of its key, followed by its value.
	Query, Compress, Expand, Output Layer
	KeySize, RotarySize, ValueSize  int
	Rotary                          *Rotary
	// Bias, Mask and Options are as in Attention.
	Bias, Mask Layer
	Options    graph.AttentionOptions
}

// Apply applies the layer to a row for each token of the Sequences.
func (a *LatentAttention) Apply(x graph.Value) graph.Value {
	s := a.Sequences
	q, turning := cutLast(s.heads(a.Query.Apply(x), a.KeySize+a.RotarySize), a.KeySize)
	q = q.Concat(3, a.Rotary.Apply(turning))

	compressed := a.Compress.Apply(x)
	latent, shared := cutLast(compressed, compressed.Shape()[1]-a.RotarySize)
	k, v := cutLast(s.heads(a.Expand.Apply(latent), a.KeySize+a.ValueSize), a.KeySize)
	shared = a.Rotary.Apply(s.heads(shared.Reshard(s.rows()), a.RotarySize))
	k = k.Concat(3, shared.Expand(turning.Shape()...))
	return a.Output.Apply(s.attend(q, k, v, withBias(a.Options, a.Bias, a.Mask, x)))
}

// cutLast cuts x in two along its last dimension.
func cutLast(x graph.Value, at int) (before, after graph.Value) {
	last := len(x.Shape()) - 1
	return x.Slice(last, 0, at), x.Slice(last, at, x.Shape()[last])
}

// Rotary is rotary position embedding (RoPE). Any number of attention layers may share one.
type Rotary struct {
	cos, sin    graph.Value
	interleaved bool
}

// RotaryOptions vary a Rotary.
type RotaryOptions struct {
	// Interleaved pairs features 2i and 2i+1. Otherwise, of n pairs, feature i goes with feature n+i.
	Interleaved bool
	// Magnitude, if set, multiplies the features that turn, as YaRN does.
	Magnitude float64
}

// Rotary declares that pair i of a head's features turns by frequencies[i] radians for each position. If a head
// has more features than those pairs, the first ones turn.
func (s *Sequences) Rotary(frequencies []float64, o RotaryOptions) *Rotary {
	angles := s.positions().Cast(graph.F32).Reshape(-1, 1).Mul(s.b.Const(graph.F32, []int{len(frequencies)}, frequencies))
	r := &Rotary{angles.Cos(), angles.Sin(), o.Interleaved}
	if cmp.Or(o.Magnitude, 1) != 1 {
		r.cos, r.sin = r.cos.Scale(o.Magnitude), r.sin.Scale(o.Magnitude)
	}
	return r
}

// Apply turns heads [sequences, length, heads, size]. Interleaved pairs come out in the other order, which
// changes no score as long as both queries and keys are turned.
func (r *Rotary) Apply(x graph.Value) graph.Value {
	shape, pairs := x.Shape(), r.cos.Shape()[1]
	if len(shape) == 4 && shape[3] > 2*pairs {
		turning, still := cutLast(x, 2*pairs)
		return r.Apply(turning).Concat(3, still)
	}
	if len(shape) == 4 && r.interleaved {
		x = x.Reshape(shape[0], shape[1], shape[2], pairs, 2).Transpose(0, 1, 2, 4, 3).Reshape(shape...)
	}
	return x.Rotary(r.cos, r.sin)
}
