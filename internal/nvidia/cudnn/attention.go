package cudnn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// DataType is the type of attention's inputs, outputs and gradients.
type DataType int

// The types that cuDNN fuses attention for.
const (
	BFloat16 DataType = iota + 1
	Float16
)

// Attention describes softmax(Scale × Q·Kᵀ)·V. Query head h uses key and value
// head h / (Heads/KVHeads). It is comparable, so it can key a cache of plans.
type Attention struct {
	Batch, Heads, KVHeads, Seq, HeadSize int64

	// ValueSize is the size of a head of V and O, if not HeadSize.
	ValueSize int64
	// SoftCap, if set, turns each scaled score x into SoftCap × tanh(x / SoftCap).
	SoftCap float32

	// Keys is how many keys there are, if not Seq; causal queries stand at the
	// last positions. KeyRoom is the positions that each batch of K, V, DK and DV
	// has room for, if more than that.
	Keys, KeyRoom int64
	// Window, if set, is the most keys that a causal query sees.
	Window int64
	// Pitches are the elements from one position to the next in Q, K and V, and
	// GradPitches those in DQ, DK and DV. Zero stands for dense.
	Pitches, GradPitches [3]int64

	// Tokens and KeyTokens, if set, make the attention ragged. They are all the positions that Q and K have, among which
	// each batch has its own offset and length on the device. Seq and Keys are then the longest. Gradients are dense.
	Tokens, KeyTokens int64
	// BiasBatch and BiasHeads, if set, are the first sizes of a bias for the scores. Each is 1, or the full size.
	BiasBatch, BiasHeads int64

	Scale  float32
	Causal bool
	Type   DataType
}

// Tensors holds the device addresses, each aligned to 16 bytes, of arrays.
// A forward plan reads Q, K and V, and writes O and Stats. A backward plan
// reads those five and DO, and overwrites DQ, DK and DV.
type Tensors struct {
	Q, O, DQ, DO uintptr // [Batch, Seq, Heads, HeadSize]
	K, V, DK, DV uintptr // [Batch, Seq, KVHeads, HeadSize]
	Stats        uintptr // float32 [Batch, Heads, Seq]: log-sum-exp of the scaled scores
	Bias         uintptr // float32 [BiasBatch, BiasHeads, Seq, Keys]

	// Ragged attention has int32 [Batch] lengths. Its statistics are [Tokens, Heads]. The offsets are int64 [Batch+1], in
	// elements, and do not fall: they are those of Q, K, V, O and DO, Stats, DQ, DK and DV. What no batch covers is undefined.
	QueryLengths, KeyLengths uintptr
	Offsets                  [8]uintptr
}

// These index Tensors.Offsets.
const (
	ofQ = iota
	ofK
	ofV
	ofO
	ofStats
	ofDQ
	ofDK
	ofDV
)

func (a Attention) check(version int) error {
	switch {
	case min(a.Batch, a.Heads, a.KVHeads, a.Seq, a.HeadSize) < 1:
		return errors.New("sizes must be positive")
	case a.Heads%a.KVHeads != 0:
		return errors.New("the key and value heads must divide the query heads")
	case a.Type != BFloat16 && a.Type != Float16:
		return fmt.Errorf("%w: the type is neither bfloat16 nor float16", ErrUnsupported)
	case version == 91000 || version == 91001:
		return fmt.Errorf("%w: attention is faulty in versions 9.10.0 and 9.10.1", ErrUnsupported)
	case a.HeadSize%8 != 0 || a.HeadSize > 256:
		return fmt.Errorf("%w: the head size must be a multiple of 8, up to 256", ErrUnsupported)
	case a.valueSize()%8 != 0 || a.valueSize() > 256:
		return fmt.Errorf("%w: the size of a value must be a multiple of 8, up to 256", ErrUnsupported)
	case a.valueSize() != a.HeadSize && a.HeadSize > 128 && version < 91100:
		return fmt.Errorf("%w: large keys with smaller values need version 9.11", ErrUnsupported)
	case a.SoftCap > 0 && version < 90600:
		return fmt.Errorf("%w: soft caps need version 9.6", ErrUnsupported)
	case a.ragged() && version < 91000:
		return fmt.Errorf("%w: packed sequences need version 9.10", ErrUnsupported)
	case a.Seq == 1:
		return fmt.Errorf("%w: the sequence has a single position", ErrUnsupported)
	}
	return nil
}

func (a Attention) element() elementType {
	if a.Type == Float16 {
		return typeFloat16
	}
	return typeBFloat16
}

func (a Attention) keys() int64 { return cmp.Or(a.Keys, a.Seq) }

func (a Attention) valueSize() int64 { return cmp.Or(a.ValueSize, a.HeadSize) }

func (a Attention) ragged() bool { return a.Tokens > 0 }

// layout presents [batch, room, heads, size] memory with heads before positions.
func (a Attention) layout(g *graph, of int, heads, positions, room, size, pitch int64) layout {
	pitch = max(pitch, heads*size)
	l := layout{
		dims:    extents{a.Batch, heads, positions, size},
		strides: extents{max(room, positions) * pitch, size, pitch, 1},
	}
	if a.ragged() {
		l.offsets = g.argument(packed(extents{a.Batch + 1, 1, 1, 1}), typeInt64, func(t *Tensors) uintptr { return t.Offsets[of] }).desc
	}
	return l
}

// layouts are those of Q, K and V, or of their gradients.
func (a Attention) layouts(g *graph, first int, pitches [3]int64) (queries, keys, values layout) {
	return a.layout(g, first, a.Heads, a.Seq, 0, a.HeadSize, pitches[0]),
		a.layout(g, first+1, a.KVHeads, a.keys(), a.KeyRoom, a.HeadSize, pitches[1]),
		a.layout(g, first+2, a.KVHeads, a.keys(), a.KeyRoom, a.valueSize(), pitches[2])
}

func (a Attention) outputLayout(g *graph) layout {
	return a.layout(g, ofO, a.Heads, a.Seq, 0, a.valueSize(), 0)
}

func (a Attention) statsLayout(g *graph) layout {
	if a.ragged() {
		return a.layout(g, ofStats, a.Heads, a.Seq, 0, 1, 0)
	}
	return packed(extents{a.Batch, a.Heads, a.Seq, 1})
}

func (g *graph) stats(l layout) tensor {
	return g.argument(l, typeFloat32, func(t *Tensors) uintptr { return t.Stats })
}

// lengths are the number of queries and of keys in each batch, or no tensors if the graph needs none.
type lengths struct{ queries, keys tensor }

func (a Attention) lengths(g *graph) lengths {
	if !a.ragged() {
		return lengths{}
	}
	l := packed(extents{a.Batch, 1, 1, 1})
	return lengths{g.argument(l, typeInt32, func(t *Tensors) uintptr { return t.QueryLengths }),
		g.argument(l, typeInt32, func(t *Tensors) uintptr { return t.KeyLengths })}
}

func (l lengths) queriesByKeys() []limit {
	return []limit{{attrMatmulOpRows, l.queries}, {attrMatmulOpColumns, l.keys}}
}

func (l lengths) overQueries() []limit {
	return []limit{{attrMatmulOpRows, l.keys}, {attrMatmulOpDepth, l.queries}}
}

func (l lengths) overKeys() []limit {
	return []limit{{attrMatmulOpRows, l.queries}, {attrMatmulOpDepth, l.keys}}
}

const (
	// Through lastUnmaskedFault, the backward pass mishandles a last tile of fewer than keyTile keys,
	// unless the graph masks what lies beyond them. NVIDIA's cudnn-frontend adds the same mask.
	lastUnmaskedFault, keyTile = 91500, 128
	// Before firstSingleMask, that mask stands on both sides of subtracting the statistics, and is finite.
	firstSingleMask = 91000
)

func (a Attention) backwardLengths(g *graph) lengths {
	// With a bias, later versions have the fault too, for a query whose scores are all very low.
	if a.ragged() || g.version > lastUnmaskedFault && a.BiasBatch == 0 || a.keys()%keyTile == 0 {
		return a.lengths(g)
	}
	return lengths{g.filled(a.Batch, a.Seq), g.filled(a.Batch, a.keys())}
}

// cuDNN finds its fused kernels by matching graphs against fixed patterns, so
// the functions below admit no algebraic simplification.

func (g *graph) condition(mode pointwiseMode, left, right tensor) tensor {
	return g.pointwiseOp(g.virtual(left.dims, typeBool), g.pointwiseHow(mode, typeBool), left, right)
}

func (g *graph) integerOp(mode pointwiseMode, left, right tensor) tensor {
	return g.pointwiseOp(g.virtual(left.dims, typeInt32), g.pointwiseHow(mode, typeInt32), left, right)
}

func (g *graph) keep(scores, holds tensor, otherwise float32) tensor {
	return g.pointwise(modeSelect, scores, g.scalar(otherwise), holds)
}

func (l lengths) mask(g *graph, scores tensor) tensor {
	if !l.keys.exists() {
		return scores
	}
	masked := float32(math.Inf(-1))
	if g.version < firstSingleMask {
		masked = -math.MaxFloat32
	}
	row, column := g.index(scores, 2, typeInt32, typeInt32), g.index(scores, 3, typeInt32, typeInt32)
	return g.keep(scores, g.condition(modeAnd, g.condition(modeLess, row, l.queries), g.condition(modeLess, column, l.keys)), masked)
}

func (a Attention) mask(g *graph, scores tensor, l lengths) tensor {
	if !a.Causal {
		return scores
	}
	shifted := a.keys() != a.Seq
	row, column := g.index(scores, 2, typeInt32, typeFloat32), g.index(scores, 3, typeInt32, typeFloat32)
	if shifted && l.keys.exists() {
		row = g.integerOp(modeSub, g.integerOp(modeAdd, row, l.keys), l.queries)
	} else if shifted {
		row = g.integerOp(modeSub, g.integerOp(modeAdd, row, g.integer(int32(a.keys()))), g.integer(int32(a.Seq)))
	}
	scores = g.keep(scores, g.condition(modeGreaterEqual, row, column), float32(math.Inf(-1)))
	if a.Window == 0 {
		return scores
	}
	if shifted && l.keys.exists() {
		row, column = g.index(scores, 2, typeInt32, typeFloat32), g.index(scores, 3, typeInt32, typeFloat32)
		column = g.integerOp(modeAdd, column, g.integer(int32(a.Window)))
		column = g.integerOp(modeAdd, g.integerOp(modeSub, column, l.keys), l.queries)
	} else {
		row, column = g.index(scores, 2, typeFloat32, typeFloat32), g.index(scores, 3, typeFloat32, typeFloat32)
		column = g.pointwise(modeAdd, column, g.scalar(float32(a.Window-a.keys()+a.Seq)))
	}
	return g.keep(scores, g.condition(modeGreater, column, row), finiteMask)
}

// finiteMask is the score of a key before a query's window. A whole tile may be such keys, so it is not -Inf.
const finiteMask = -1 << 30

// scores applies the scale, the soft cap and the bias to Q·Kᵀ. It also returns what the cap took the tanh of.
func (a Attention) scores(g *graph, products, scale tensor) (scores, uncapped tensor) {
	scores = g.pointwise(modeMul, products, scale)
	if a.SoftCap > 0 {
		uncapped = g.pointwise(modeDiv, scores, g.scalar(a.SoftCap))
		scores = g.pointwise(modeMul, g.pointwise(modeTanh, uncapped), g.scalar(a.SoftCap))
	}
	if a.BiasBatch > 0 {
		l := packed(extents{a.BiasBatch, a.BiasHeads, a.Seq, a.keys()})
		scores = g.pointwise(modeAdd, scores, g.argument(l, typeFloat32, func(t *Tensors) uintptr { return t.Bias }))
	}
	return scores, uncapped
}

func (a Attention) forward(g *graph) {
	element, l := a.element(), a.lengths(g)
	queries, keys, values := a.layouts(g, ofQ, a.Pitches)
	q := g.argument(queries, element, func(t *Tensors) uintptr { return t.Q })
	kT := g.argument(keys.transposed(), element, func(t *Tensors) uintptr { return t.K })
	v := g.argument(values, element, func(t *Tensors) uintptr { return t.V })
	o := g.argument(a.outputLayout(g), element, func(t *Tensors) uintptr { return t.O })

	scores, _ := a.scores(g, g.matmul(q, kT, typeFloat32, l.queriesByKeys()...), g.scalar(a.Scale))
	scores = a.mask(g, l.mask(g, scores), l)
	top := g.reduceRows(reduceMax, scores)
	weights := g.pointwise(modeExp, g.pointwise(modeSub, scores, top))
	total := g.reduceRows(reduceSum, weights)
	g.pointwiseInto(g.stats(a.statsLayout(g)), modeAdd, top, g.pointwise(modeLog, total))
	g.matmulInto(o, g.pointwiseInto(g.virtual(weights.dims, element), modeDiv, weights, total), v, l.overKeys()...)
}

// probabilities makes them again from the scores and the forward pass's statistics.
func (a Attention) probabilities(g *graph, scores, stats tensor, l lengths) tensor {
	scores = l.mask(g, scores)
	if a.SoftCap > 0 {
		// cuDNN takes a change of the scores and all their masks as one subgraph, before the statistics.
		return g.pointwise(modeExp, g.pointwise(modeSub, a.mask(g, scores, l), stats))
	}
	scores = g.pointwise(modeSub, scores, stats)
	if g.version < firstSingleMask {
		scores = l.mask(g, scores)
	}
	return g.pointwise(modeExp, a.mask(g, scores, l))
}

// intoKVHeads computes xᵀ·y, summed over the query heads that share a key head.
func (a Attention) intoKVHeads(g *graph, sums layout, field func(*Tensors) uintptr, x, y tensor, l lengths) {
	element, group := a.element(), a.Heads/a.KVHeads
	out, xT := g.argument(sums, element, field), g.reshape(x, packed(x.dims).transposed(), element)
	switch {
	case group == 1:
		g.matmulInto(out, xT, y, l.overQueries()...)
	case a.ragged():
		// The terms share the sums' offsets, which cuDNN multiplies by the size of a group.
		terms := sums
		terms.dims[1], terms.strides[0], terms.strides[2] = a.Heads, group*sums.strides[0], group*sums.strides[2]
		g.reduceInto(out, reduceSum, g.matmulInto(g.helper(terms, element, a.KeyTokens*terms.strides[2]), xT, y, l.overQueries()...))
	default:
		g.reduceInto(out, reduceSum, g.matmul(xT, y, element, l.overQueries()...))
	}
}

func (a Attention) backward(g *graph) {
	element, outputs, rows := a.element(), a.outputLayout(g), a.statsLayout(g)
	queries, keys, values := a.layouts(g, ofQ, a.Pitches)
	dQueries, dKeys, dValues := a.layouts(g, ofDQ, a.GradPitches)
	q := g.argument(queries, element, func(t *Tensors) uintptr { return t.Q })
	kT := g.argument(keys.transposed(), element, func(t *Tensors) uintptr { return t.K })
	vT := g.argument(values.transposed(), element, func(t *Tensors) uintptr { return t.V })
	o := g.argument(outputs, element, func(t *Tensors) uintptr { return t.O })
	dO := g.argument(outputs, element, func(t *Tensors) uintptr { return t.DO })
	dQ := g.argument(dQueries, element, func(t *Tensors) uintptr { return t.DQ })
	scale, l, rowCount := g.scalar(a.Scale), a.backwardLengths(g), cmp.Or(a.Tokens, a.Batch*a.Seq)*a.Heads

	rowDot := g.reduceRows(reduceSum, g.pointwise(modeMul, dO, o))
	delta := g.pointwiseInto(g.helper(rows, typeFloat32, rowCount), modeMul, rowDot, g.scalar(1))
	scores, uncapped := a.scores(g, g.matmul(q, kT, typeFloat32, l.queriesByKeys()...), scale)
	p := a.probabilities(g, scores, g.stats(rows), l)
	a.intoKVHeads(g, dValues, func(t *Tensors) uintptr { return t.DV }, p, dO, l)
	dP := g.pointwise(modeSub, g.matmul(dO, vT, typeFloat32, l.queriesByKeys()...), delta)
	dS := g.pointwise(modeMul, dP, p)
	if a.SoftCap > 0 {
		dS = g.activationGrad(modeTanhBackward, uncapped, dS)
	}
	dS = g.pointwise(modeMul, dS, scale)
	a.intoKVHeads(g, dKeys, func(t *Tensors) uintptr { return t.DK }, dS, q, l)
	if !a.ragged() {
		dQueries = packed(dQueries.dims)
	}
	accumulator := g.helper(dQueries, typeFloat32, rowCount*a.HeadSize)
	g.pointwiseInto(dQ, modeIdentity, g.matmulInto(accumulator, dS, g.reshape(kT, keys, element), l.overKeys()...))
}
