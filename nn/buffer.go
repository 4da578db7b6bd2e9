package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// A buffer is state that takes no gradient.
type buffer struct {
	name  string
	state graph.Value
	next  func() graph.Value // nil unless training updates it
}

// Buffer declares f32 state that takes no gradient, and that every rank holds whole. Checkpoints save it as
// they save the parameters, and a Model loads and exports it with them.
func (n *Net) Buffer(name string, shape []int, init graph.Init) graph.Value {
	n.b.Helper()
	state := n.b.State(name, graph.F32, shape, graph.Layout{}, init)
	n.buffers = append(n.buffers, buffer{name: name, state: state})
	return state
}

// UpdateBuffer has each step of training end by giving a Buffer the value that next traces, usually from its old
// value and a Tally. All of a step's micro-batches see the old value. Evaluation and a step that is skipped leave it.
func (n *Net) UpdateBuffer(state graph.Value, next func() graph.Value) {
	n.b.Helper()
	i := slices.IndexFunc(n.buffers, func(b buffer) bool { return b.state == state })
	switch {
	case i < 0 || next == nil:
		n.b.Fail("UpdateBuffer needs a value that this Net's Buffer returned, and a function")
	case n.microBatches != 0:
		n.b.Fail("the update of buffer %q must be declared with the layers, before training or evaluation begins", n.buffers[i].name)
	case n.buffers[i].next != nil:
		n.b.Fail("buffer %q already has an update", n.buffers[i].name)
	}
	n.buffers[i].next = next
}

// updateBuffers runs on every stage of a pipeline. Training may not read a buffer at all, as with running
// statistics, so it cannot tell which stage will need it.
func (n *Net) updateBuffers(s *optimizerStep) {
	for _, b := range n.buffers {
		if b.next != nil {
			s.set(b.state, b.next())
		}
	}
}
