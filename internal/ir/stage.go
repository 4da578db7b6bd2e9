package ir

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
)

// A PipelineStage traces one stage's share of a model that is cut along a mesh axis.
type PipelineStage struct {
	*cutting
	b        *Builder
	axis     Part
	stage    int
	model    []ModelPart
	sections map[pipeline.Task]int // counted from the pipeline's first
}

// A Backprop runs after a chunk's forward pass. It calls grad once, and returns the terms to be summed.
type Backprop func(grad func(wrt []*Value) []*Value) []*Value

// Cut deals a model's parts to the stages along an axis, and returns the stage being traced.
func (b *Builder) Cut(axis Part, shape pipeline.Shape, parts []ModelPart) *PipelineStage {
	shape.Stages = axis.Size()
	switch err := shape.Validate(); {
	case err != nil:
		b.Fail("pipeline: %v", err)
	case b.loop.index != nil:
		b.Fail("pipeline: it must stand outside any loop")
	case len(parts) > MaxParts:
		b.Fail("pipeline: %d parts are past the limit of %d", len(parts), MaxParts)
	case len(parts) < shape.Chunks():
		b.Fail("pipeline: %d parts are too few for %d stages × interleave %d", len(parts), shape.Stages, shape.Interleave)
	}
	pos := b.Pos
	if b.shared.cutting == nil {
		b.shared.cutting = b.cutModel(shape, parts)
	}
	b.Pos = pos
	if c := b.shared.cutting; c.shape != shape || len(c.parts) != len(parts) {
		b.Fail("pipeline: a job has one, with the same options and parts on all ranks")
	}
	return &PipelineStage{cutting: b.Room().inLeastMemory(b.shared.cutting), b: b, axis: axis, stage: b.Position(Axes{axis}), model: parts,
		sections: map[pipeline.Task]int{}}
}

// Holders lists the stages whose parts read a state.
func (s *PipelineStage) Holders(state *Value) []int {
	if state.Node.Op != State {
		s.b.Fail("pipeline: only a state has holders")
	}
	return s.holders[state.Node.Name()]
}

// Accumulate traces each of the stage's chunks once, forward and backward, and schedules them. It returns
// the sums over all micro-batches of what backprop returns, chunk after chunk, and of the loss, which
// is nil but on the last stage. With a nil backprop, only the forward passes are traced and scheduled.
func (s *PipelineStage) Accumulate(backprop Backprop) (sums []*Value, loss *Value) {
	b := s.b
	outer, draws := b.Context, b.loop.draws
	b.beginPipeline()
	b.staged = Axes{s.axis}
	for chunk := range s.shape.Chunks() {
		if s.shape.StageOf(chunk) == s.stage {
			b.loop.trips++
			b.loop.draws, b.Trip = draws, b.loop.trips
			c := &chunkTrace{PipelineStage: s, chunk: chunk, pos: outer.Pos}
			sums, loss = append(sums, c.trace(backprop)...), c.loss
		}
		for _, part := range s.parts[s.bounds[chunk]:s.bounds[chunk+1]] {
			draws += part.draws
		}
	}
	g := b.graph
	for _, tasks := range s.calls[s.stage] {
		var call []int
		for _, t := range tasks {
			if section, traced := s.sections[t]; traced {
				call = append(call, section)
			}
		}
		if call != nil {
			g.Pipeline.Calls = append(g.Pipeline.Calls, call)
		}
	}
	// The starts of sums, and weight gradients, were traced away from their sections.
	slices.SortStableFunc(g.Nodes, func(n, m *Node) int { return n.Section - m.Section })
	g.Renumber()
	b.Context, b.loop.index, b.loop.draws, b.gradStart = outer, nil, draws, len(g.Nodes)
	b.staged = nil
	b.endPipeline()
	b.finishers = append(b.finishers, s.dropOthersState)
	return sums, loss
}

// SumShared adds up x over the stages that hold a state. All add in one order, so that their copies
// of the state stay the same to the last bit.
func (s *PipelineStage) SumShared(state, x *Value) *Value {
	b, holders := s.b, s.Holders(state)
	own := slices.Index(holders, s.stage)
	if own < 0 {
		b.Fail("pipeline: stage %d does not hold %q", s.stage, state.Node.Name())
	} else if len(holders) == 1 {
		return x
	}
	var peers []Peer
	for _, other := range slices.Delete(slices.Clone(holders), own, own+1) {
		peers = append(peers, Peer{s.axis, other - s.stage})
	}
	x = b.Resolve(x, "a sum over stages")
	terms := s.exchange(TransferAttrs{To: peers, From: peers}, slices.Repeat([]*Value{x}, len(peers)), slices.Repeat([]Type{x.Type}, len(peers)),
		"the terms of a sum between pipeline stages")
	terms = slices.Insert(terms, own, x)
	sum := terms[0]
	for _, term := range terms[1:] {
		sum = b.Apply(Add, nil, sum, term)
	}
	b.shared.agreed[sum.Node] = true
	return sum
}

// exchange transfers between ranks that differ only in their stage, so what arrives keeps its layout.
func (s *PipelineStage) exchange(peers TransferAttrs, sent []*Value, expected []Type, why purpose) []*Value {
	b, local := s.b, make([]Type, len(expected))
	for i, t := range expected {
		local[i] = t.PerRank()
	}
	b.purpose = why
	received := slices.Clone(b.Exchange(peers, sent, local))
	b.purpose = handWritten
	for i, t := range expected {
		received[i] = b.Relabel(received[i], t)
	}
	return received
}

// dropOthersState takes out the states that only other stages' parts read, with what was made of them,
// unless a result of this program needs them.
func (s *PipelineStage) dropOthersState() {
	g := s.b.graph
	foreign := make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		if n.Op == State {
			holders := s.holders[n.Name()]
			foreign[n.ID] = holders != nil && !slices.Contains(holders, s.stage) && !s.b.updated[n.Name()]
		} else if n.Op.Class != Sink && !n.Effect {
			foreign[n.ID] = slices.ContainsFunc(n.In, func(v *Value) bool { return foreign[v.Node.ID] })
		}
	}
	for _, n := range slices.Backward(g.Nodes) {
		for _, v := range n.In {
			foreign[v.Node.ID] = foreign[v.Node.ID] && foreign[n.ID]
		}
	}
	g.Nodes = slices.DeleteFunc(g.Nodes, func(n *Node) bool { return foreign[n.ID] })
	g.Renumber()
}
