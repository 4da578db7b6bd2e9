package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// Sequences is a Net that knows how the tokens of a micro-batch are spread over the mesh. Layers see a row for
// each token, so those that depend on a token's position or neighbours are declared here.
//
// Under cp each sequence is cut into 2·cp chunks, of which rank i holds chunks i and 2·cp-1-i, so that
// causal attention costs every rank the same. A token's position is where it stands in its sequence, and
// its place is where it stands once the chunks are sorted by rank. A sequence that does not divide is
// completed with filler tokens, which no real token attends to and no loss counts.
type Sequences struct {
	*Net
	count, length int

	// routing holds the sums that the mixtures' auxiliary loss needs, over the layers applied so far.
	// It is empty until a mixture with such a loss, balanced, is applied.
	routing  []graph.Value
	balanced *Mixture

	packing *packing // nil unless the sequences hold several examples
	joined  bool     // by Parts
}

// Sequences says that a micro-batch is count sequences, over all data ranks, of length tokens each.
func (n *Net) Sequences(count, length int) *Sequences {
	n.b.Helper()
	if count < 1 || length < 1 || count%n.dataRanks() != 0 {
		n.b.Fail("%d sequences of %d tokens cannot be shared by %d data ranks", count, length, n.dataRanks())
	}
	return &Sequences{Net: n, count: count, length: length}
}

func (s *Sequences) shards() int { return s.mesh.Size(cp) }

// padded is the length of a sequence with its fillers.
func (s *Sequences) padded() int {
	if chunks := 2 * s.shards(); chunks > 2 {
		return (s.length + chunks - 1) / chunks * chunks
	}
	return s.length
}

// Positions gives each row's position in its example, as i32 [rows]. It is Padding for a filler and for the padding of
// a packed sequence, which a statistic over the rows should leave out. Ask inside a layer that Parts applies.
func (s *Sequences) Positions() graph.Value {
	s.b.Helper()
	return s.ordinals().Shift(Padding)
}

// ordinals counts the rows of each example from 1, and is 0 for fillers and padding.
func (s *Sequences) ordinals() graph.Value {
	s.b.Helper()
	if s.packing == nil {
		return s.arrange(s.columns().Shift(1))
	}
	if s.packing.index == (graph.Value{}) {
		s.b.Fail("the positions of packed sequences are known only inside the layers that Parts applies")
	}
	return s.arrange(s.packing.current().Shift(1))
}

// real is true for each row that is not a filler, nor the padding of a packed sequence.
func (s *Sequences) real() graph.Value { return s.ordinals().Cast(graph.Bool) }

// orFiller replaces the fillers' rows of x, a vector or a matrix, by a number.
func (s *Sequences) orFiller(x graph.Value, filler float64) graph.Value {
	if s.padded() == s.length && s.packing == nil {
		return x
	}
	shape := append([]int{-1}, slices.Repeat([]int{1}, len(x.Shape())-1)...)
	return s.real().Reshape(shape...).Select(x, s.b.Scalar(x.DType(), filler))
}

// mean averages a number for each token, and leaves the fillers out.
func (s *Sequences) mean(x graph.Value) graph.Value {
	s.b.Helper()
	return s.orFiller(x, 0).Sum().Scale(1 / float64(s.count*s.length))
}

// places numbers the places of a sequence, and is sharded over cp.
func (s *Sequences) places() graph.Value {
	return s.b.Iota(graph.I32, []int{s.padded()}, leading(s.axes(cp)), 0)
}

// chunked is each place's chunk and its offset there, and the length of a chunk.
func (s *Sequences) chunked() (chunk, offset graph.Value, size float64) {
	size = float64(s.padded() / (2 * s.shards()))
	chunk = s.places().Div(s.b.Scalar(graph.I32, size))
	return chunk, s.places().Sub(chunk.Scale(size)), size
}

// positions is the position in its sequence of the token at each place.
func (s *Sequences) positions() graph.Value {
	if s.shards() == 1 {
		return s.places()
	}
	chunk, offset, size := s.chunked()
	shard := chunk.Div(s.b.Scalar(graph.I32, 2))
	mirrored := shard.Neg().Shift(float64(2*s.shards() - 1))
	return chunk.Equal(shard.Scale(2)).Select(shard, mirrored).Scale(size).Add(offset)
}

// homes is the place of the token at each position.
func (s *Sequences) homes() graph.Value {
	chunk, offset, size := s.chunked()
	early := chunk.Less(s.b.Scalar(graph.I32, float64(s.shards())))
	return early.Select(chunk.Scale(2), chunk.Scale(-2).Shift(float64(4*s.shards()-1))).Scale(size).Add(offset).
		Slice(0, 0, s.length).Reshard(leading(s.axes(cp)))
}

// swapped is the order of x's dimensions with d and the next one swapped.
func swapped(x graph.Value, d int) []int {
	order := make([]int, len(x.Shape()))
	for i := range order {
		order[i] = i
	}
	order[d], order[d+1] = d+1, d
	return order
}

// reorder picks the given places of x [count, length, ...], and zeros for those past its end.
func (s *Sequences) reorder(x graph.Value, places func() graph.Value) graph.Value {
	if s.shards() == 1 {
		return x
	}
	return x.Transpose(swapped(x, 0)...).Gather(places()).Transpose(swapped(x, 0)...)
}

// regroup swaps the middle two of four leading dimensions. One of them is cp's, so no data moves.
func (s *Sequences) regroup(x graph.Value, middle [2]int, rest []int) graph.Value {
	if s.shards() == 1 {
		return x
	}
	x = x.Reshape(slices.Concat([]int{s.dataRanks()}, middle[:], []int{s.padded() / s.shards()}, rest)...)
	return x.Transpose(swapped(x, 1)...)
}

// toRows makes rows of x [count, length, ...], whose tokens are in their places.
func (s *Sequences) toRows(x graph.Value) graph.Value {
	s.b.Helper()
	rest := x.Shape()[2:]
	x = s.regroup(x, [2]int{s.count / s.dataRanks(), s.shards()}, rest)
	return x.Reshape(append([]int{-1}, rest...)...)
}

// arrange makes rows of x [count, length, ...], whose tokens are in their order.
func (s *Sequences) arrange(x graph.Value) graph.Value {
	s.b.Helper()
	return s.toRows(s.reorder(x, s.positions))
}

// heads views rows as [count, length, heads, size].
func (s *Sequences) heads(x graph.Value, size int) graph.Value {
	s.b.Helper()
	return s.regroup(x, [2]int{s.shards(), s.count / s.dataRanks()}, x.Shape()[1:]).Reshape(s.count, s.padded(), -1, size)
}

// attend is causal attention. It takes the results of heads, and returns rows.
func (s *Sequences) attend(q, k, v graph.Value, o graph.AttentionOptions) graph.Value {
	s.b.Helper()
	var out graph.Value
	o.Causal, o.Unfused, o.Zigzag = true, s.UnfusedAttention, false
	if s.packing != nil {
		o.Segments, o.Chunk = s.reorder(s.segments(o.Chunk), s.positions), 0
	}
	if o.Unfused || s.b.DropoutRate(o.Dropout) > 0 || o.Bias != (graph.Value{}) || o.Mask != (graph.Value{}) {
		if s.packing != nil {
			o.Segments = s.reorder(o.Segments, s.homes)
		}
		// Under cp these forms compute every score, so the ranks' work is equal in any order. They take the tokens
		// in the order of their positions, so that dropout, a bias and a mask do not depend on cp.
		out = s.reorder(s.reorder(q, s.homes).Attention(s.reorder(k, s.homes), s.reorder(v, s.homes), o), s.positions)
	} else {
		o.Zigzag = true
		out = q.Attention(k, v, o)
	}
	return s.toRows(out.Reshape(s.count, s.padded(), -1))
}

// Dropout is a layer that zeroes each element with probability p. It drops the same elements on any mesh.
func (s *Sequences) Dropout(p float64) Layer {
	return LayerFunc(func(x graph.Value) graph.Value { return s.dropout(x, p) })
}

func (s *Sequences) dropout(x graph.Value, p float64) graph.Value {
	s.b.Helper()
	if s.shards() == 1 || s.b.DropoutRate(p) == 0 {
		return x.Dropout(p)
	}
	draws := s.arrange(s.b.Uniform([]int{s.count, s.length, x.Shape()[1]}, s.batch())).Reshard(graph.Layout{Dims: x.Type().Layout.Dims})
	return draws.Less(s.b.Scalar(graph.F32, p)).Select(s.b.Scalar(x.DType(), 0), x.Scale(1/(1-p)))
}
