package ir

import "slices"

// Accumulate(sum, x) stands in a repeated section. It is sum plus the x of every trip so far,
// kept in the memory of sum.
var Accumulate = declare("accumulate")

// MaxRepeat bounds how often a section runs.
const MaxRepeat = 1 << 20

func init() {
	Accumulate.Def = Def{Class: Elementwise, Operands: exactly(2), Overwrites: overwritesFirst,
		Meta: func(s *Signature) {
			s.require(s.In[0].DType != Bool, "it cannot add bool")
			s.require(s.In[0].Equal(s.In[1]), "the sum and the term must have one type")
			s.computed = s.In[:1]
		}}
}

// Accumulates reports whether a node adds to a loop's sum, which its result then replaces.
func (n *Node) Accumulates() bool { return n.Op == Accumulate || n.Epilogue().Has(KeepSum) }

// SumOperand is which operand that sum is, or -1.
func (n *Node) SumOperand() int {
	switch {
	case n.Op == Accumulate:
		return 0
	case n.Epilogue().Has(KeepSum):
		return n.EpilogueOperand(AddTensor)
	}
	return -1
}

type loopState struct {
	index *Value // the trip number while a loop body is being traced
	trips int    // bodies traced so far
	draws uint64 // random tensors drawn so far; every copy of a body repeats the same numbers
	// demands are those of the loop body that is being traced, or else those outside any loop.
	demands []demand
}

// Loop returns the sums of what body returns for index 0 to count-1. Body is traced at most three
// times: the first trip starts the sums, the last is free to overlap with what follows, and the
// ones between share a repeated section.
func (b *Builder) Loop(count int64, body func(index *Value) []*Value) []*Value {
	switch {
	case b.loop.index != nil:
		b.Fail("accumulate: loops do not nest")
	case count < 1 || count > MaxRepeat:
		b.Fail("accumulate: the count %d is outside 1 to %d", count, MaxRepeat)
	}
	draws, pos := b.loop.draws, b.Pos
	var sums []*Value
	var peak *Value
	trip := func(index *Value, add *Op) {
		b.loop.trips++
		b.loop.index, b.loop.draws, b.Trip = index, draws, b.loop.trips
		clear(b.reshards)
		var terms []*Value
		term := b.peakOfTrip(count, func() { terms = slices.Clone(body(index)) })
		if term != nil && peak != nil {
			term = b.Apply(add, nil, peak, term)
		}
		peak, b.Pos = term, pos
		if add != nil && len(terms) != len(sums) {
			b.Fail("accumulate: the body returned %d values, then %d", len(sums), len(terms))
		}
		for i := 0; add != nil && i < len(terms); i++ {
			// Once a body has asked for a coordinate, its gradients can be partial where the first trip's were not.
			if t := terms[i].Type; add == Accumulate {
				t.Partial = t.Partial.Intersect(sums[i].Type.Partial)
				terms[i] = b.reshard(terms[i], t, "the sum over the loop")
			}
			terms[i] = b.Apply(add, nil, sums[i], terms[i])
		}
		sums, b.loop.index, b.Trip = terms, nil, 0
		clear(b.reshards)
	}
	first := b.Scalar(I64, 0)
	trip(first, nil)
	switch {
	case count == 3:
		trip(b.Scalar(I64, 1), Add)
	case count > 3:
		b.BeginSection(count - 2)
		trip(b.Apply(Accumulate, nil, first, b.Scalar(I64, 1)), Accumulate)
		b.BeginSection(1)
	}
	if count > 1 {
		trip(b.Scalar(I64, float64(count-1)), Add)
	}
	if peak != nil {
		b.peaks = append(b.peaks, peak)
	}
	return sums
}

// BeginSection starts a section that runs the given number of times.
func (b *Builder) BeginSection(repeat int64) {
	clear(b.reshards)
	b.Section = len(b.graph.Repeats)
	b.graph.Repeats = append(b.graph.Repeats, repeat)
}
