package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A taskGraph is the view of a graph that scheduling needs: only the nodes that launch something, and the
// buffers that they read and write. Views, leaves and sinks take no time, so they are left out. Schedules are
// tried out on the tasks alone, and the graph is reordered once at the end.
type taskGraph struct {
	graph   *ir.Graph
	order   []*task
	streams []string // the compute stream comes first
	// permanent is the bytes of the leaves and outputs, and inSlots what a pipeline holds throughout for its
	// micro-batches in flight.
	permanent, inSlots int64
}

// A task is one launch.
type task struct {
	node            *ir.Node
	section, stream int
	reads           []*buffer // one for each operand that a launch makes
	results         []buffer
	heavy           bool
	inPlace         bool // its results can overwrite operands that die

	// measure sets these for the present order.
	position  int
	allocates int64
	live      int64 // the memory in use while it runs

	seconds float64
	// prefetched marks a collective whose operands are at hand early. prefetch gives it a place, and the
	// scheduler does not queue it before that place is reached.
	prefetched bool
	progress
}

// A buffer is the memory of one result, and of all the views of it.
type buffer struct {
	maker *task
	// bytes is what the maker allocates. That is nothing if the result lies in a named tensor or a pipeline's slot.
	bytes int64
	// loop is the last section that reads the buffer again on every trip, or 0 if there is none. Section 0 has
	// nothing before it to read.
	loop int
	// firstRead and dies are the positions of the first reader, or -1, and of the task after which it is freed.
	firstRead, dies int
	unread          int // the readers that the scheduler has yet to finish
}

// LivePeak is the least memory that the graph can run in without moving or repeating a node. The arena is larger
// by fragmentation, workspaces, and what side streams hold.
func LivePeak(g *ir.Graph) int64 {
	tasks := newTaskGraph(g)
	peak := tasks.permanent
	for _, t := range tasks.order {
		peak = max(peak, t.live)
	}
	return peak
}

func newTaskGraph(g *ir.Graph) *taskGraph {
	tg, streams := &taskGraph{graph: g}, newStreamTable(g.Mesh)
	var tasks slab[task]
	var buffers slab[buffer]
	var lists slab[*buffer]
	bufferOf := make([]*buffer, g.Values) // nil for a leaf and its views
	carried := map[*buffer][]int{}        // the other sections of a pipeline that read each buffer
	for _, n := range g.Nodes {
		switch n.Op.Class {
		case ir.Leaf:
			tg.permanent += bytesOf(n.Out)
		case ir.View:
			bufferOf[n.Out[0].ID] = bufferOf[n.In[0].ID]
		case ir.Sink:
			if n.Op == ir.Output {
				tg.permanent += n.In[0].Bytes()
			}
			if b := bufferOf[n.In[0].ID]; b != nil {
				b.bytes = 0
			}
		default:
			t := &tasks.take(1)[0]
			t.node, t.section, t.stream, t.heavy = n, n.Section, streams.of(n), heavy(n)
			t.inPlace = n.Op.Overwrites != nil && (n.Op != ir.MatMul && n.Op != ir.ScaledMatMul || n.Epilogue().Has(ir.AddTensor))
			t.reads, t.results = lists.take(len(n.In))[:0], buffers.take(len(n.Out))
			for i, v := range n.In {
				if b := bufferOf[v.ID]; b != nil {
					t.reads = append(t.reads, b)
					tg.noteRead(t, i, b, carried)
				}
			}
			for i, v := range n.Out {
				t.results[i] = buffer{maker: t, bytes: v.Bytes()}
				bufferOf[v.ID] = &t.results[i]
			}
			tg.order = append(tg.order, t)
		}
	}
	tg.streams = streams.names
	tg.takeSlots(carried)
	tg.measure()
	return tg
}

// noteRead records what it means for a buffer that a loop or a pipeline reads it from another section.
func (tg *taskGraph) noteRead(t *task, operand int, b *buffer, carried map[*buffer][]int) {
	g := tg.graph
	if b.maker.section == t.section || !g.Loops(t.section) {
		return
	}
	if operand != t.node.SumOperand() {
		b.loop = t.section
	}
	if g.Pipeline.Has(b.maker.section) && !slices.Contains(carried[b], t.section) && g.Pipeline.Has(t.section) {
		carried[b] = append(carried[b], t.section)
	}
}

// takeSlots moves the buffers that pass between a pipeline's sections into its slots, of which each buffer needs
// one for every micro-batch in flight.
func (tg *taskGraph) takeSlots(carried map[*buffer][]int) {
	type route struct {
		maker    int
		readers  []int
		inFlight int
	}
	var routes []route
	for b, readers := range carried {
		maker := b.maker.section
		i := slices.IndexFunc(routes, func(r route) bool { return r.maker == maker && slices.Equal(r.readers, readers) })
		if i < 0 {
			i = len(routes)
			routes = append(routes, route{maker, readers, tg.graph.Pipeline.InFlight(maker, readers)})
		}
		tg.inSlots += int64(routes[i].inFlight) * b.bytes
		b.bytes = 0
	}
}

// measure numbers the tasks, and works out the memory in use at each, were every one to finish before the next.
func (tg *taskGraph) measure() {
	pipeline := tg.graph.Pipeline
	loopEnd := make([]int, len(tg.graph.Repeats))
	for i, t := range tg.order {
		t.position, t.allocates, loopEnd[t.section] = i, 0, i
		for _, b := range t.reads {
			b.dies = i
			if b.firstRead < 0 {
				b.firstRead = i
			}
		}
		for r := range t.results {
			b := &t.results[r]
			b.firstRead, b.dies = -1, i
			t.allocates += b.bytes
		}
	}
	if pipeline != nil {
		piped := loopEnd[pipeline.First:pipeline.End()]
		copy(piped, slices.Repeat([]int{slices.Max(piped)}, len(piped)))
	}

	live, freed := tg.permanent, make([]int64, len(tg.order))
	for i, t := range tg.order {
		for r := range t.results {
			b := &t.results[r]
			if b.loop > 0 {
				b.dies = max(b.dies, loopEnd[b.loop])
			}
			freed[b.dies] += b.bytes
		}
		live += t.allocates
		t.live = live
		if t.inPlace {
			t.live -= min(t.allocates, freed[i])
		}
		if pipeline.Has(t.section) {
			t.live += tg.inSlots
		}
		live -= freed[i]
	}
}

// sections cuts the order at the boundaries of the sections, and leaves out those with no tasks.
func (tg *taskGraph) sections() (sections [][]*task) {
	start := 0
	for i, t := range tg.order {
		if i+1 == len(tg.order) || tg.order[i+1].section != t.section {
			sections = append(sections, tg.order[start:i+1])
			start = i + 1
		}
	}
	return sections
}

// A slab hands out short slices from a few large allocations.
type slab[T any] struct{ free []T }

func (s *slab[T]) take(count int) []T {
	const batch = 512
	if len(s.free) < count {
		s.free = make([]T, max(count, batch))
	}
	taken := s.free[:count:count]
	s.free = s.free[count:]
	return taken
}
