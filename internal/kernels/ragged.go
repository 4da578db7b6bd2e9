package kernels

import (
	_ "embed"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed ragged.cu
var raggedFile string

const (
	cutThreads = 1024
	// shortPiece weighs the slots, each of which costs cuDNN about 1 µs even if empty, against the plain kernel's work.
	shortPiece = 64
	// raggedTensors are q, k, v, the output, the statistics, dq, dk and dv.
	raggedTensors = 8
)

// Ragged is how attention within segments or chunks runs on cuDNN, which takes a fixed number of sequences whose
// offsets and lengths it reads on the device. A first kernel gives each segment of a row one of those slots. There
// is a slot for every shortPiece queries, so a row with more segments than slots has short ones. The plain kernel
// takes the shortest afterwards, and the padding, and any row whose segments are interleaved.
//
// The fields that are not sizes are addresses in the launch's scratch.
type Ragged struct {
	Slots                    int64 // in each row
	QueryLengths, KeyLengths int64
	Offsets                  [raggedTensors]int64
	Statistics               int64 // as [batch, seq, heads]
	Library                  int64 // the rest of the scratch, which is cuDNN's

	runStarts, deltas int64
	queries, keys     leftovers
}

// leftovers lists, for each row, the queries or keys that cuDNN does not serve.
type leftovers struct{ counts, entries int64 }

// RaggedAt lays out the scratch that starts at an address.
func RaggedAt(n *ir.Node, address int64) (r Ragged) {
	const alignment, leftoverBytes = 256, 12
	take := func(bytes int64) int64 {
		start := address
		address += ir.CeilDiv(bytes, alignment) * alignment
		return start
	}
	a, q, keys := n.Attrs.(ir.AttentionAttrs), n.In[0].Local, n.In[1].Local[1]
	batch, seq := q[0], q[1]
	if r.Slots = ir.CeilDiv(seq, shortPiece) + 1; !a.Segmented {
		r.Slots = min(r.Slots, ir.CeilDiv(seq, a.Chunk)+1)
	}
	r.QueryLengths, r.KeyLengths = take(4*batch*r.Slots), take(4*batch*r.Slots)
	for i := range r.Offsets {
		r.Offsets[i] = take(8 * (batch*r.Slots + 1))
	}
	r.Statistics, r.deltas = take(4*ir.Product(q[:4])), take(4*ir.Product(q[:4]))
	r.runStarts = take(4 * batch * (keys + 1))
	r.queries = leftovers{take(4 * batch), take(leftoverBytes * batch * seq)}
	r.keys = leftovers{take(4 * batch), take(leftoverBytes * batch * keys)}
	r.Library = address
	return r
}

// Around gives the launches that go before cuDNN's, and after.
func (r Ragged) Around(in *lir.Instr, t Target) (before, after []Launch) {
	attrs, q, k, v := in.Node.Attrs.(ir.AttentionAttrs), in.In[0], in.In[1], in.In[2]
	batch, seq, heads := q.Shape[0], q.Shape[1], q.Shape[2]*q.Shape[3]
	source := specialize(raggedFile, "constexpr bool CAUSAL = %t, SEGMENTED = %t; constexpr int TENSORS = %d, SHORT_PIECE = %d;",
		attrs.Causal, attrs.Segmented, raggedTensors, shortPiece)
	band := in.Node.Band(t.Rank)
	args := slices.Concat([]int64{seq, k.Shape[1], band.First, band.Window, band.Chunk, r.Slots}, segmentAddresses(in),
		[]int64{r.QueryLengths, r.KeyLengths, r.runStarts, r.queries.counts, r.keys.counts, r.queries.entries, r.keys.entries})
	dense := func(o lir.Operand) int64 { return ir.Product(o.Shape[2:]) }
	pitches := [raggedTensors]int64{Pitch(q), Pitch(k), Pitch(v), heads * v.Shape[3], heads, dense(q), dense(k), dense(v)}
	for i, holdsKeys := range [raggedTensors]int64{0, 1, 1, 0, 0, 0, 1, 1} {
		args = append(args, r.Offsets[i], pitches[i], holdsKeys)
	}
	cut := source.launch("cut_rows", batch, cutThreads, args...)
	transpose := func(from, to, rows, columns int64) Launch {
		const tile = 32
		return source.launch("transpose_statistics", batch*ir.CeilDiv(rows, tile)*ir.CeilDiv(columns, tile), blockThreads, from, to, rows, columns)
	}
	rest := plainAttention{in: in, target: t, queries: r.queries, keys: r.keys}
	if in.Node.Op == ir.Attention {
		return []Launch{cut}, []Launch{transpose(r.Statistics, in.Out[1].Offset, seq, heads), rest.forward(0)}
	}
	return []Launch{cut, transpose(in.In[4].Offset, r.Statistics, heads, seq)}, rest.backward(r.deltas)
}
