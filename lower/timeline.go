package lower

import (
	"iter"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A timeline numbers the launches of a step that has a pipeline, as if its calls were unrolled. Such a number is a
// moment. Only the calls that something asks about are ever listed, so the cost does not follow the micro-batches.
type timeline struct {
	*ir.Pipeline
	graph    *ir.Graph
	launches [][]*ir.Node // by section
	starts   []int        // the first moment of each call, and then the pipeline's end
	// By node ID: the moment at which a launch is first made, and the last at which it needs its memory.
	first, last []int
}

// A callLaunch is a launch of a call, and which of the call's sections it comes from.
type callLaunch struct {
	*ir.Node
	part int
}

func newTimeline(m *memory, streamOf []int) *timeline {
	g := m.graph
	t := &timeline{
		Pipeline: g.Pipeline, graph: g, launches: make([][]*ir.Node, len(g.Repeats)), starts: make([]int, len(g.Pipeline.Calls)+1),
		first: make([]int, len(g.Nodes)), last: make([]int, len(g.Nodes)),
	}
	for _, n := range g.Nodes {
		if n.Launches() {
			t.launches[n.Section] = append(t.launches[n.Section], n)
		}
	}
	t.starts[0] = len(g.Nodes)
	for call, sections := range t.Calls {
		t.starts[call+1] = t.starts[call]
		for _, s := range sections {
			t.starts[call+1] += len(t.launches[t.First+s])
		}
	}
	for _, n := range g.Nodes {
		switch {
		case t.Has(n.Section):
			t.first[n.ID] = math.MaxInt
		case n.Section < t.First:
			t.first[n.ID], t.last[n.ID] = n.ID, m.heldUntil[n.ID]
		default:
			t.first[n.ID], t.last[n.ID] = t.end()+n.ID, t.end()+m.heldUntil[n.ID]
		}
	}
	for _, call := range t.EdgeCalls() {
		for moment, n := range t.moments(call) {
			t.first[n.ID], t.last[n.ID] = min(t.first[n.ID], moment), moment
			if streamOf[n.ID] != lir.ComputeStream {
				t.last[n.ID] = t.starts[call+1] - 1
			}
		}
	}
	return t
}

// end is the moment that follows the pipeline.
func (t *timeline) end() int { return t.starts[len(t.Calls)] }

// moments yields the launches of a call in order, each with its moment.
func (t *timeline) moments(call int) iter.Seq2[int, callLaunch] {
	return func(yield func(int, callLaunch) bool) {
		moment := t.starts[call]
		for part, s := range t.Calls[call] {
			for _, n := range t.launches[t.First+s] {
				if !yield(moment, callLaunch{n, part}) {
					return
				}
				moment++
			}
		}
	}
}

// uses yields the buffers that a launch uses, and whether it writes each.
func (m *memory) uses(n *ir.Node) iter.Seq2[*buffer, bool] {
	return func(yield func(*buffer, bool) bool) {
		for _, v := range n.In {
			if !yield(m.bufferOf[v.Base().ID], false) {
				return
			}
		}
		for _, v := range n.Out {
			if !yield(m.bufferOf[v.ID], true) {
				return
			}
		}
		if b := m.scratch[n.ID]; b != nil {
			yield(b, true)
		}
	}
}

// retime measures lifetimes on the timeline, once launches have moved along it. A chunk's weights and activations
// then end with its last pass, and its reduced gradients can take their place.
//
// What one section keeps to itself is still measured in nodes. All of that is packed into one buffer, which lasts as
// long as the pipeline.
func (m *memory) retime(t *timeline) {
	local := m.takeLocalBuffers()
	local.first, local.last = 0, t.end()
	for _, b := range m.buffers {
		b.first, b.last = math.MaxInt, 0
	}
	for section, launches := range t.launches {
		for _, n := range launches {
			first, last := t.first[n.ID], t.last[n.ID]
			if !t.Has(section) && m.graph.Loops(section) { // The next trip may read what this one did.
				last += m.loopEnd[section] - n.ID
			}
			for b := range m.uses(n) {
				if b.within != nil {
					b = b.within
				}
				b.first, b.last = min(b.first, first), max(b.last, last)
				if t.Has(section) { // Lifetimes that begin together nest, and so pack with no gaps.
					b.first = 0
				}
			}
		}
	}
	m.end = t.end() + len(m.graph.Nodes)
	for _, n := range m.lateSinks {
		if b := m.bufferOf[n.In[0].Base().ID]; b != nil {
			b.last = m.end
		}
	}
	if local.members != nil {
		m.buffers = append(m.buffers, local)
	}
	m.closeUpMoments()
}

// isLocal reports whether a buffer lives within one section of the pipeline.
func (m *memory) isLocal(b *buffer) bool {
	return !b.permanent && b.ring == nil && m.graph.Pipeline.Has(b.Node.Section) && b.last <= m.sectionEnd[b.Node.Section]
}

// takeLocalBuffers replaces the local buffers by a buffer that holds them all.
func (m *memory) takeLocalBuffers() *buffer {
	all := &buffer{}
	m.buffers = slices.DeleteFunc(m.buffers, func(b *buffer) bool {
		if !m.isLocal(b) {
			return false
		}
		b.within, all.members = all, append(all.members, b)
		return true
	})
	all.Bytes = pack(all.members, m.end)
	return all
}

// closeUpMoments leaves out the moments at which no lifetime begins or ends.
func (m *memory) closeUpMoments() {
	moments := []int{0, m.end}
	for _, b := range m.buffers {
		if !b.permanent {
			moments = append(moments, b.first, b.last)
		}
	}
	slices.Sort(moments)
	moments = slices.Compact(moments)
	for _, b := range m.buffers {
		b.first, _ = slices.BinarySearch(moments, b.first)
		b.last, _ = slices.BinarySearch(moments, b.last)
	}
	m.end = len(moments) - 1
}
