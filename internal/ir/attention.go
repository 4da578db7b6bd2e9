package ir

import "slices"

var (
	// Attention(q [b, s, kv, g, d], k [b, t, kv, d], v [b, t, kv, e], sinks?, segments or bias?) gives
	// softmax(Scale q·k)·v [b, s, kv, g, e], and each row's log-sum-exp [b, kv, g, s] in the wide dtype. g query heads
	// share each key head. The queries may be sharded along s. A query that sees no key gives zeros.
	Attention = declare("attention")
	// AttentionGrad(q, k, v, out, logSumExp, dOut, segments or bias?) gives dq, dk and dv. It needs no sinks, because the
	// log-sum-exp includes them.
	AttentionGrad = declare("attention_grad")
)

// AttentionAttrs are the attributes of Attention and AttentionGrad.
type AttentionAttrs struct {
	attrs
	Scale float64 `text:"scale"`
	// Causal puts the queries at the last of the keys' positions, where they see no later key.
	Causal bool `text:"causal"`
	// Window, unless 0, is the most keys that a causal query sees.
	Window int64 `text:"size"`
	// Mirrored says that the shards of the queries stand in reverse order.
	Mirrored bool `text:"inverse"`
	// Chunk, unless 0, cuts the keys' positions into runs of that length. A causal query sees only its own run.
	Chunk int64 `text:"chunk"`
	// SoftCap, unless 0, turns each scaled score x into SoftCap × tanh(x / SoftCap).
	SoftCap float64 `text:"soft_cap"`
	// Segmented says that the last two operands are i32 ids of the queries [b, s] and of the keys [b, t].
	// A query sees only the keys with its own id, and none if that is negative.
	Segmented bool `text:"segmented"`
	// Sinks says that the fourth operand, [kv, g] in the wide dtype, is a score that joins each softmax of its head.
	Sinks bool `text:"sinks"`
	// Biased says that the last operand, [b, kv, g, s, t] in the wide dtype, is added to the scores after the cap. It must be
	// finite. Any of its first three sizes may be 1. Of the ways to hide keys, only Causal goes with it.
	Biased bool `text:"biased"`
}

// Ragged reports whether segments or chunks cut a sequence into pieces, which attend only to themselves.
func (a AttentionAttrs) Ragged() bool { return a.Segmented || a.Chunk > 0 }

func init() {
	Attention.Def = Def{Operands: [2]int{3, 6}, Attrs: attrsOf[AttentionAttrs](),
		Meta: func(s *Signature) {
			dtype, required := s.In[0].DType, 3
			if s.Attrs.(AttentionAttrs).Sinks {
				required++
			}
			f := attentionOperands(s, required)
			if required == 4 {
				s.requireDType(Wide(dtype), 3)
				s.operand(3, f.rows[1:3]...)
			}
			s.result(dtype, f.out...)
			s.result(Wide(dtype), f.rows...)
			s.dirties(f.q[3])
			s.results[1].dirty = true
		},
		Grad:  attentionGradients,
		Flops: func(n *Node) float64 { return attentionFlops(n, 1, 1) }}
	AttentionGrad.Def = Def{Operands: [2]int{6, 8},
		Attrs: attrsOf[AttentionAttrs]("scale", "causal", "size", "inverse", "chunk", "soft_cap", "segmented", "biased"),
		Meta: func(s *Signature) {
			f, dtype := attentionOperands(s, 6), s.In[0].DType
			s.requireDType(dtype, 3, 5)
			s.requireDType(Wide(dtype), 4)
			s.operand(3, f.out...)
			s.operand(4, f.rows...)
			s.operand(5, f.out...)
			s.result(dtype, f.q...)
			s.result(dtype, f.k...)
			s.result(dtype, f.v...)
		},
		Flops: func(n *Node) float64 { return attentionFlops(n, 3, 2) }}
}

type attentionFactors struct{ q, k, v, out, rows []factor }

// attentionOperands describes q, k and v, and the segment ids or the bias that may follow the required operands.
func attentionOperands(s *Signature, required int) attentionFactors {
	a, count := s.Attrs.(AttentionAttrs), required
	if a.Segmented {
		count += 2
	}
	if a.Biased {
		count++
	}
	s.require(!a.Biased || !a.Segmented && !a.Mirrored && a.Window == 0 && a.Chunk == 0, "a bias goes with no mask but the causal one")
	s.require(len(s.In) == count, "its attributes call for %d operands", count)
	s.requireFloat()
	s.requireDType(s.In[0].DType, 1, 2)
	s.requireDim(0, 1)
	free, queries, keys, size, valueSize := s.free(3), s.whole(0), s.whole(0), s.whole(0), s.whole(0)
	own := s.In[0].Dim(1)
	perRank := func(t Type) bool { return slices.ContainsFunc(own.Parts, t.Varying.Overlaps) }
	if !own.padded(s.In[0].Shape[1]) && !slices.ContainsFunc(s.In, perRank) {
		queries = s.fixed(0, own)
	}
	batch, heads, group := free[0], free[1], free[2]
	f := attentionFactors{
		q: []factor{batch, queries, heads, group, size}, k: []factor{batch, keys, heads, size}, v: []factor{batch, keys, heads, valueSize},
		out: []factor{batch, queries, heads, group, valueSize}, rows: []factor{batch, heads, group, queries},
	}
	s.operand(0, f.q...)
	s.operand(1, f.k...)
	s.operand(2, f.v...)
	if a.Segmented {
		s.requireDType(I32, required, required+1)
		s.operand(required, batch, queries)
		s.operand(required+1, batch, keys)
	}
	if a.Biased {
		shape := s.In[required].Shape
		s.requireDType(Wide(s.In[0].DType), required)
		s.require(len(shape) == 5 && shape[3] == s.In[0].Shape[1] && shape[4] == s.In[1].Shape[1], "the bias needs 5 dimensions, which end in the queries and the keys")
		s.stretched(required, with(f.rows, keys))
	}
	s.require(!a.Causal || s.In[0].Shape[1] <= s.In[1].Shape[1], "causal attention needs a key for each query")
	s.require(a.Window == 0 || a.Window > 0 && a.Causal, "a window must be positive, and causal")
	s.require(a.Chunk == 0 || a.Chunk > 0 && a.Causal, "a chunk must be positive, and causal")
	s.require(a.SoftCap >= 0, "a soft cap must be positive")
	return f
}

func attentionGradients(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
	a, out, logSumExp := n.Attrs.(AttentionAttrs), n.Out[0], n.Out[1]
	hasSinks, masks := a.Sinks, n.In[3:]
	if hasSinks {
		a.Sinks, masks = false, n.In[4:]
	}
	grads, last := make([]*Value, len(n.In)), len(n.In)-1
	copy(grads, b.ApplyAll(AttentionGrad, a, nil, slices.Concat(n.In[:3], []*Value{out, logSumExp, dOut[0]}, masks)...))
	wantsSinks, wantsBias := hasSinks && wanted[3], a.Biased && wanted[last]
	if !wantsSinks && !wantsBias {
		return grads
	}
	wide := logSumExp.Type.DType
	levels := b.Transpose(logSumExp, []int{0, 3, 1, 2})
	deltas := b.Reshape(b.Reduce(b.Apply(Mul, nil, b.Cast(dOut[0], wide), b.Cast(out, wide)), Sum, []int{4}), levels.Type.Shape)
	if wantsSinks {
		// A sink is a key whose value is zero, so each query adds -weight × dOut·out to its gradient.
		terms := b.Apply(Mul, nil, deltas, softmaxWeights(b, n.In[3], levels))
		grads[3] = b.Apply(Neg, nil, b.Reshape(b.Reduce(terms, Sum, []int{0, 1}), n.In[3].Type.Shape))
	}
	if wantsBias {
		grads[last] = b.unbroadcast(scoreGradients(b, n, dOut[0], b.Transpose(deltas, []int{0, 2, 3, 1})), n.In[last].Type.Shape)
	}
	return grads
}

// softmaxWeights makes probabilities again from scores and their log-sum-exp. They are finite in the padding too.
func softmaxWeights(b *Builder, scores, logSumExp *Value) *Value {
	return b.Apply(Exp, nil, b.Apply(Minimum, nil, b.Apply(Sub, nil, scores, logSumExp), b.Scalar(scores.Type.DType, 0)))
}

// scoreGradients is the gradient [b, kv, g, s, t] of a biased attention's scores, given each row's dOut·out. No fused
// kernel keeps these, so two more products make them.
func scoreGradients(b *Builder, n *Node, dOut, deltas *Value) *Value {
	a, wide := n.Attrs.(AttentionAttrs), deltas.Type.DType
	scaled := func(x *Value, by float64) *Value { return b.Apply(Mul, nil, x, b.Scalar(wide, by)) }
	column := func(x *Value) *Value { return b.Reshape(x, slices.Concat(x.Type.Shape, []int64{1})) }
	products := func(ofQueries, ofKeys *Value) *Value {
		rows, columns := b.Transpose(ofQueries, []int{0, 2, 3, 1, 4}), b.Transpose(column(ofKeys), []int{0, 2, 4, 3, 1})
		columns = b.Broadcast(columns, columns.Type.WithSize(2, rows.Type.Shape[2]).WithDim(2, rows.Type.Dim(2)))
		return b.Apply(MatMul, MatMulAttrs{DType: wide}, rows, columns)
	}
	scores := scaled(products(n.In[0], n.In[1]), a.Scale)
	if a.SoftCap > 0 {
		scores = scaled(b.Apply(Tanh, nil, scaled(scores, 1/a.SoftCap)), a.SoftCap)
	}
	weights := softmaxWeights(b, b.Apply(Add, nil, scores, n.In[len(n.In)-1]), column(n.Out[1]))
	if a.Causal {
		seq, keys := n.In[0].Type.Shape[1], n.In[1].Type.Shape[1]
		query := b.Declare(Iota, IotaAttrs{Start: keys - seq}, Type{DType: I32, Shape: []int64{seq, 1}})
		key := b.Declare(Iota, IotaAttrs{}, Type{DType: I32, Shape: []int64{keys}})
		weights = b.Apply(Select, nil, b.Apply(AtMost, nil, key, query), weights, b.Scalar(wide, 0))
	}
	return b.Apply(Mul, nil, weights, b.Apply(Sub, nil, products(dOut, n.In[2]), column(deltas)))
}

// A Band is the keys that causal attention lets a rank's queries see. Query i stands at position First + i among
// the keys. It sees the Window keys that end there, as far as they lie in its own run of Chunk positions.
type Band struct{ First, Window, Chunk int64 }

// Start is the first key that the query at a position sees.
func (b Band) Start(position int64) int64 { return max(position-b.Window+1, position/b.Chunk*b.Chunk) }

// Band is that of an attention node, or of its gradient, on a rank.
func (n *Node) Band(rank int) Band {
	a, q, keys := n.Attrs.(AttentionAttrs), n.In[0], n.In[1].Local[1]
	offset, _ := q.Type.Window(rank, 1)
	if a.Mirrored {
		offset = q.Type.Shape[1] - q.Local[1] - offset
	}
	band := Band{First: min(max(keys-q.Type.Shape[1]+offset, 0), max(keys-q.Local[1], 0)), Window: keys, Chunk: keys}
	if a.Window > 0 {
		band.Window = min(a.Window, keys)
	}
	if a.Chunk > 0 {
		band.Chunk = min(a.Chunk, keys)
	}
	return band
}

// attentionFlops counts so many matrix products over the keys' size and over the values', as a mean over the ranks.
// Segments are known only at run time, so they save nothing here.
func attentionFlops(n *Node, keyProducts, valueProducts int64) float64 {
	q, v := n.In[0].Local, n.In[2].Local
	queries, keys := n.In[0].Type.Shape[1], v[1]
	seen := float64(keys)
	if n.Attrs.(AttentionAttrs).Causal {
		band := n.Band(0)
		inChunk := func(positions int64) float64 {
			window := float64(band.Window)
			ramp := min(float64(positions), window)
			return ramp*ramp/2 + (float64(positions)-ramp)*window
		}
		pairs := func(positions int64) float64 { // that the first so many positions see
			return float64(positions/band.Chunk)*inChunk(band.Chunk) + inChunk(positions%band.Chunk)
		}
		seen = (pairs(keys) - pairs(max(keys-queries, 0))) / float64(queries)
	}
	return 2 * float64(Product(q[:4])) * float64(keyProducts*q[4]+valueProducts*v[3]) * seen
}
