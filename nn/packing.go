package nn

import "github.com/lockstep-ml/lockstep/graph"

// Padding is the position of the tokens that complete a packed sequence.
const Padding = -1

// A packing says where the examples stand in the sequences of a step.
type packing struct {
	positions graph.Value
	index     graph.Value // of the micro-batch being traced
}

func (p *packing) current() graph.Value { return p.positions.Gather(p.index) }

// Pack makes each sequence a row of examples, each of which attends only to itself. positions has the type of the
// tokens that Parts takes, and counts from 0 in each example. After the last example it is Padding, where no expert
// is given the token and no target counts. Call it before Parts, for whose layers it holds.
//
// Rotary still turns by the position in the row. A score depends only on the distance between two tokens, so
// that gives the same result.
func (s *Sequences) Pack(positions graph.Value) {
	s.b.Helper()
	if s.joined {
		s.b.Fail("Pack must be called before Parts")
	}
	s.packing = &packing{positions: s.perToken("positions", positions)}
}

// withoutPadding ignores the targets of padding, whatever they are.
func (p *packing) withoutPadding(targets graph.Value) graph.Value {
	b := targets.Builder()
	padding := p.positions.Equal(b.Scalar(p.positions.DType(), Padding))
	return padding.Select(b.Scalar(targets.DType(), graph.IgnoredTarget), targets)
}

func (s *Sequences) columns() graph.Value {
	return s.b.Iota(graph.I32, []int{s.count, s.length}, s.batch(), 1)
}

// examplePositions is each token's position in its example, as [count, length]. Padding gets 0.
func (s *Sequences) examplePositions() graph.Value {
	if s.packing == nil {
		return s.columns()
	}
	return s.packing.current().Maximum(s.b.Scalar(graph.I32, 0))
}

// placedExamplePositions is examplePositions by place. Where all sequences agree, it is one vector.
func (s *Sequences) placedExamplePositions() graph.Value {
	if s.packing == nil {
		return s.positions()
	}
	return s.reorder(s.examplePositions(), s.positions)
}

// segments names each token's example by the column in which it starts. If chunk is not 0, every so many tokens of
// an example are a segment of their own, since chunks count from the start of the example and not of the row.
// Padding keeps its negative id, so attention passes over it.
func (s *Sequences) segments(chunk int) graph.Value {
	offset := s.examplePositions()
	if chunk > 0 {
		offset = offset.Sub(offset.Div(s.b.Scalar(graph.I32, float64(chunk))).Scale(float64(chunk)))
	}
	padding := s.b.Scalar(graph.I32, Padding)
	return s.packing.current().Equal(padding).Select(padding, s.columns().Sub(offset))
}
