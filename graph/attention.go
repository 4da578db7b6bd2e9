package graph

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// AttentionOptions vary Value.Attention.
type AttentionOptions struct {
	// Causal hides later positions. Where there are more keys than queries, the queries are the last.
	Causal bool
	// Window, if set, lets a causal query see only so many positions, its own included.
	Window int
	// Scale multiplies the scores; 0 stands for 1/√size.
	Scale float64
	// Zigzag says that the sequence is sharded n ways and cut into 2n chunks, of which shard i holds
	// chunks i and 2n-1-i. Every shard then has the same causal work. It needs Causal and fused attention.
	Zigzag bool
	// Unfused spells attention out in matmuls and a softmax, whose scores take memory. Dropout on
	// the attention weights does so too.
	Unfused bool
	Dropout float64

	// Chunk, if set, cuts the sequence into runs of so many positions. A causal query sees only its own run.
	Chunk int
	// SoftCap, if set, bounds the scaled scores: each becomes SoftCap × tanh(score / SoftCap).
	SoftCap float64
	// Sinks, if set, is a score for each head [heads] that joins each of its softmaxes, and has no value. A head
	// can then attend to nothing. Sinks have a gradient.
	Sinks Value
	// Segments, if set, is an i32 id for each position [batch, seq], in the order of the queries. A query sees
	// only the keys with its own id, so that examples can be packed into one sequence. It needs as many keys as queries.
	// A negative id marks padding, which gives zeros. On a GPU, a row is fast only if each id's positions are adjacent.
	Segments Value
	// Bias, if set, is added to the scores after the soft cap, and has a gradient. Mask, if set, is a Bool that is true
	// where a query may see a key. Each broadcasts to [batch, heads, seq, keys], and neither goes with Zigzag. A bias
	// below -500,000, such as -Inf, hides its key as the mask does. A query that sees no key gives zeros.
	Bias, Mask Value
}

func (x Value) isSet() bool { return x.b != nil }

// attentionOperands are what attention reads. All but q, k and v may be unset.
type attentionOperands struct {
	q, k, v, sinks, querySegments, keySegments, bias Value
}

// Attention attends from the queries x [batch, seq, heads, size] to k [batch, keys, kvHeads, size] and v [batch, keys,
// kvHeads, valueSize], where each key head serves heads/kvHeads consecutive query heads. It gives [batch, seq, heads,
// valueSize]. If the sequence is sharded, the queries stay where they are, and the keys and values are gathered.
func (x Value) Attention(k, v Value, o AttentionOptions) Value {
	fused := !o.Unfused && x.Builder().DropoutRate(o.Dropout) == 0
	x.checkAttention(k, v, o, fused)
	batch, seq, heads, size := x.Shape()[0], x.Shape()[1], x.Shape()[2], x.Shape()[3]
	keys, kvHeads := k.Shape()[1], k.Shape()[2]
	if ways := x.ways(2); kvHeads%ways != 0 && ways%kvHeads != 0 {
		// The shards of the queries cut across the groups, so each query head gets its own key head.
		spread := func(v Value) Value {
			return v.Reshape(batch, keys, kvHeads, 1, -1).Expand(batch, keys, kvHeads, heads/kvHeads, v.Shape()[3]).
				Reshape(batch, keys, heads, -1)
		}
		k, v, kvHeads = spread(k), spread(v), heads
	}
	attrs := ir.AttentionAttrs{Scale: cmp.Or(o.Scale, 1/math.Sqrt(float64(size))), Causal: o.Causal, SoftCap: o.SoftCap,
		Sinks: o.Sinks.isSet(), Segmented: o.Segments.isSet()}
	if o.Window < keys {
		attrs.Window = int64(o.Window)
	}
	if o.Chunk < keys {
		attrs.Chunk = int64(o.Chunk)
	}
	in := attentionOperands{q: x.Reshape(batch, seq, kvHeads, heads/kvHeads, size), k: k, v: v, querySegments: o.Segments, keySegments: o.Segments}
	if attrs.Sinks {
		in.sinks = o.Sinks.Cast(DType(ir.Wide(x.v.Type.DType))).Reshape(kvHeads, heads/kvHeads)
	}
	if o.Bias.isSet() || o.Mask.isSet() {
		in, attrs = in.withBias(attrs, o.Bias, o.Mask)
	}
	var out Value
	switch {
	case !fused:
		within(&x.b.ir.AttentionCore, true, func() { out = in.unfused(attrs, o.Dropout) })
	case o.Zigzag && x.ways(1) > 1:
		out = in.zigzag(attrs)
	case attrs.Chunk > 0 && seq == keys && seq%o.Chunk == 0 && x.ways(1) == 1 && !attrs.Segmented:
		out = in.chunkByChunk(attrs)
	default:
		out = in.fused(attrs)
	}
	return out.Reshape(batch, seq, heads, v.Shape()[3])
}

func (x Value) checkAttention(k, v Value, o AttentionOptions, fused bool) {
	switch shape, keys := x.Shape(), k.Shape(); {
	case len(shape) != 4 || len(keys) != 4 || shape[2]%keys[2] != 0:
		x.b.Fail("attention: it needs [batch, seq, heads, size] with a multiple of the key heads (got %v; %v)", x, k)
	case len(v.Shape()) != 4 || !slices.Equal(v.Shape()[:3], keys[:3]):
		x.b.Fail("attention: it needs a value for each key (got %v; %v)", k, v)
	case o.Window < 0 || (o.Window > 0 || o.Zigzag) && !o.Causal || o.Zigzag && !fused:
		x.b.Fail("attention: a window must be positive and causal, and a zigzag causal and fused")
	case o.Chunk < 0 || o.Chunk > 0 && !o.Causal:
		x.b.Fail("attention: a chunk must be positive and causal")
	case !(o.SoftCap >= 0) || math.IsInf(o.SoftCap, 0):
		x.b.Fail("attention: the soft cap is %v; it must be a positive number, or 0 for none", o.SoftCap)
	case o.Causal && shape[1] > keys[1]:
		x.b.Fail("attention: causal attention needs a key for each query (got %v; %v)", x, k)
	case o.Sinks.isSet() && !slices.Equal(o.Sinks.Shape(), shape[2:3]):
		x.b.Fail("attention: it needs a sink for each of %d heads, not %v", shape[2], o.Sinks)
	case o.Segments.isSet() && (o.Segments.DType() != I32 || !slices.Equal(o.Segments.Shape(), shape[:2]) || shape[1] != keys[1]):
		x.b.Fail("attention: segments must be i32 [batch, seq], with as many keys as queries (got %v for %v; %v)", o.Segments, x, k)
	case o.Zigzag && (o.Bias.isSet() || o.Mask.isSet()):
		x.b.Fail("attention: a zigzag takes neither a bias nor a mask")
	case o.Bias.isSet() && (!o.Bias.v.Type.DType.IsFloat() || !o.Bias.broadcastsTo(shape[0], shape[2], shape[1], keys[1])):
		x.b.Fail("attention: the bias must be floating-point, and broadcast to [batch, heads, seq, keys] (got %v for %v; %v)", o.Bias, x, k)
	case o.Mask.isSet() && (o.Mask.DType() != Bool || !o.Mask.broadcastsTo(shape[0], shape[2], shape[1], keys[1])):
		x.b.Fail("attention: the mask must be bool, and broadcast to [batch, heads, seq, keys] (got %v for %v; %v)", o.Mask, x, k)
	}
}

// ways is how many shards a dimension has.
func (x Value) ways(dim int) int { return ir.AxesOf(x.v.Type.Dim(dim).Parts...).Size() }

func (in attentionOperands) fused(attrs ir.AttentionAttrs) Value {
	operands := []Value{in.q, in.k, in.v}
	if attrs.Sinks {
		operands = append(operands, in.sinks)
	}
	if attrs.Segmented {
		operands = append(operands, in.querySegments, in.keySegments)
	}
	if attrs.Biased {
		operands = append(operands, in.bias)
	}
	return in.q.with(in.q.here().Apply(ir.Attention, attrs, in.q.b.unwrap(operands...)...))
}

// chunkByChunk takes each chunk for a sequence of its own, which spares the kernel any search for their borders.
func (in attentionOperands) chunkByChunk(attrs ir.AttentionAttrs) Value {
	cut := func(v Value) Value { return v.Reshape(slices.Concat([]int{-1, int(attrs.Chunk)}, v.Shape()[2:])...) }
	in.q, in.k, in.v = cut(in.q), cut(in.k), cut(in.v)
	attrs.Chunk = 0
	return in.fused(attrs)
}

// zigzag attends from the first half of the sequence, and then from the second, whose keys
// travel meanwhile. The gathered keys are made again for the backward pass, not kept.
func (in attentionOperands) zigzag(attrs ir.AttentionAttrs) Value {
	x, k := in.q, in.k
	ways, seq, sharding := x.ways(1), x.Shape()[1], x.v.Type.Dim(1)
	if seq%(2*ways) != 0 || k.Shape()[1] != seq || sharding.Pad != 0 {
		x.b.Fail("attention: a zigzag needs as many keys as queries, in a multiple of %d (got %v; %v)", 2*ways, x, k)
	}
	// A chunked value is [batch, ways, chunks on each, positions in each, ...].
	chunked := func(v Value, chunks int) Value {
		shape := v.Shape()
		return v.Reshape(slices.Concat([]int{shape[0], ways, chunks, seq / (2 * ways)}, shape[2:])...)
	}
	flat := func(v Value) Value {
		shape := v.Shape()
		return v.Reshape(slices.Concat([]int{shape[0], -1}, shape[4:])...)
	}
	along := func(v Value, d ir.Dim) Value { return v.with(v.here().Reshard(v.v, v.v.Type.WithDim(1, d))) }
	half := func(v Value, i int) Value { return chunked(along(v, sharding), 2).Slice(2, i, i+1) }

	early, late := in, in
	type gathering struct {
		own        Value
		early, all *Value
	}
	gathered := []gathering{{in.k, &early.k, &late.k}, {in.v, &early.v, &late.v}}
	if attrs.Segmented {
		gathered = append(gathered, gathering{in.keySegments, &early.keySegments, &late.keySegments})
		early.querySegments, late.querySegments = flat(half(in.querySegments, 0)), flat(half(in.querySegments, 1))
	}
	x.b.Transient(func() {
		for _, g := range gathered {
			*g.early = flat(along(half(g.own, 0), ir.Dim{}))
		}
		for _, g := range gathered {
			second, order := along(half(g.own, 1), ir.Dim{}), make([]Value, ways)
			for shard := range ways {
				order[ways-1-shard] = flat(second.Slice(1, shard, shard+1))
			}
			*g.all = g.early.Concat(1, order...)
		}
	})
	early.q = flat(half(x, 0))
	first := early.fused(attrs)
	late.q, attrs.Mirrored = flat(half(x, 1)), true
	second := late.fused(attrs)
	return flat(chunked(first, 1).Concat(2, chunked(second, 1)))
}

// unfused works on scores [batch, kvHeads, group, seq, keys].
func (in attentionOperands) unfused(a ir.AttentionAttrs, dropout float64) Value {
	keys := in.k.Shape()[1]
	byHead := func(v Value) Value { return v.Reshape(slices.Insert(v.Shape(), 3, 1)...).Transpose(0, 2, 3, 1, 4) }
	scores := in.q.Transpose(0, 2, 3, 1, 4).MatMul(byHead(in.k).Transpose()).wide().Scale(a.Scale)
	if a.SoftCap > 0 {
		scores = scores.Scale(1 / a.SoftCap).Tanh().Scale(a.SoftCap)
	}
	if a.Biased {
		scores = scores.Add(in.bias)
	}
	if a.Causal {
		scores = in.inBand(a).Select(scores, scores.like(math.Inf(-1)))
	}
	if a.Segmented {
		scores = in.together().Select(scores, scores.like(math.Inf(-1)))
	}
	var weights Value
	if a.Sinks {
		shape := scores.Shape()
		sinks := in.sinks.Reshape(1, shape[1], shape[2], 1, 1).Expand(append(shape[:4], 1)...)
		weights = scores.Concat(4, sinks).Softmax(-1).Slice(4, 0, keys)
	} else {
		weights = scores.Softmax(-1)
	}
	if a.Segmented {
		weights = in.isReal().Select(weights, weights.like(0))
	}
	return weights.Cast(in.q.DType()).Dropout(dropout).MatMul(byHead(in.v)).Transpose(0, 3, 1, 2, 4)
}
