package lower

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A buffer is a piece of the arena that is in use from one node to another, both included.
type buffer struct {
	lir.Resident
	first, last int
	permanent   bool // it outlasts the step
	joined      bool // a concatenation, in which its parts are values of their own
	offset      int64
	readUntil   int   // the position up to which the readers met so far may still be at work
	sections    []int // of the pipeline that use it, its maker's first
	ring        *ring // if it is all the slots of one
	// A buffer may hold others: a ring does, and see retime. Until it is placed, their offsets count from its start.
	members []*buffer
	within  *buffer
}

// A view is how a value lies in the memory of its base, in elements.
type view struct {
	offset  int64
	strides []int64
}

// memory decides which buffer holds each value, and for how long.
type memory struct {
	graph     *ir.Graph
	buffers   []*buffer
	views     []view    // by value ID
	bufferOf  []*buffer // by the ID of a base value
	partAt    []int64   // by the ID of a base value: where it lies in a joined buffer, in bytes
	scratch   []*buffer // by node ID
	named     map[string]*buffer
	key       *buffer
	lateSinks []*ir.Node // whose values are copied to their tensors when the step ends

	lastReader []*ir.Node // by the ID of a base value
	heldUntil  []int      // by node ID; see findHoldTimes
	sectionEnd []int
	loopEnd    []int // by section
	rings      []*ring
	total      int64
	end        int // the last time of any lifetime
}

// planMemory gives each launch its kernel's workspace, or leastWorkspace if that is more.
func planMemory(g *ir.Graph, streamOf []int, kernelOf []*kernels.Kernel, leastWorkspace func(*ir.Node) int64) (*memory, error) {
	m := &memory{
		graph: g, views: make([]view, g.Values), bufferOf: make([]*buffer, g.Values), scratch: make([]*buffer, len(g.Nodes)),
		named: map[string]*buffer{}, lastReader: make([]*ir.Node, g.Values), sectionEnd: make([]int, len(g.Repeats)),
		loopEnd: g.LoopEnds(), end: len(g.Nodes),
	}
	m.key = m.newBuffer(&ir.Node{Op: ir.Key}, nil, 2*ir.I64.Size())
	m.key.permanent = true
	err := ir.Catch(func() {
		for _, n := range g.Nodes {
			m.survey(n)
		}
		m.findHoldTimes(streamOf)
		for _, n := range g.Nodes {
			if n.Op.Class == ir.Sink {
				m.allocateSink(n)
			}
		}
		m.allocateParts()
		workspaces := map[int]*buffer{}
		for _, n := range g.Nodes {
			if n.Launches() {
				m.allocateResults(n)
			}
			if kernel := kernelOf[n.ID]; kernel != nil {
				m.allocateScratch(n, kernel, max(kernel.WorkspaceBytes(n), leastWorkspace(n)), workspaces, streamOf[n.ID])
			}
		}
		m.formRings()
	})
	for _, n := range m.lateSinks {
		if b := m.bufferOf[n.In[0].Base().ID]; b != nil {
			b.last = len(g.Nodes)
		}
	}
	m.putNamedFirst()
	return m, err
}

func fail(n *ir.Node, format string, args ...any) {
	panic(&ir.Error{Pos: n.Pos, Message: n.Op.Name + ": " + fmt.Sprintf(format, args...)})
}

func (m *memory) newBuffer(n *ir.Node, v *ir.Value, bytes int64) *buffer {
	b := &buffer{Resident: lir.Resident{Node: n, Value: v, Bytes: ir.CeilDiv(bytes, lir.Alignment) * lir.Alignment}, first: n.ID, last: n.ID}
	m.total += b.Bytes
	if m.total > maxArenaBytes {
		fail(n, "the program's values are together past the limit of 2^60 bytes")
	}
	m.buffers = append(m.buffers, b)
	return b
}

// survey works out a node's views, notes what it reads, and gives leaves their memory.
func (m *memory) survey(n *ir.Node) {
	m.sectionEnd[n.Section] = n.ID
	for i, v := range n.In {
		if n.Op.Class != ir.Sink && !kernels.CanRead(n, i, m.views[v.ID].strides) {
			fail(n, "operand %d must first be copied to dense memory", i+1)
		}
		if n.Op.Class != ir.View {
			m.lastReader[v.Base().ID] = n
		}
	}
	for _, v := range n.Out {
		if n.Op.Class == ir.View {
			from := m.views[n.In[0].ID]
			strides, offset, _ := n.Op.Strides(n, from.strides)
			m.views[v.ID] = view{from.offset + offset, strides}
		} else {
			m.views[v.ID].strides = ir.DenseStrides(v.Local)
		}
	}
	switch {
	case n.Op == ir.Key:
		m.bufferOf[n.Out[0].ID] = m.key
	case n.Op.Class == ir.Leaf:
		m.bufferOf[n.Out[0].ID] = m.newPermanent(n, n.Out[0])
	case n.Op == ir.Output:
		m.newPermanent(n, n.In[0])
	}
}

func (m *memory) newPermanent(n *ir.Node, v *ir.Value) *buffer {
	b := m.newBuffer(n, v, v.Bytes())
	b.permanent = true
	if n.Op != ir.Const {
		m.named[n.Name()] = b
	}
	return b
}

// heldLaunches is how far a collective may fall behind its schedule before compute waits for its memory.
const heldLaunches = 8

// findHoldTimes finds how long each node's memory is held. A launch on a side stream holds its
// operands until the compute stream waits for it anyway: to reuse them sooner would take an event,
// and serialise what the schedule meant to overlap. Where no such wait comes, as for the gradients that
// start a loop's sums, a collective holds them until several later ones are under way.
func (m *memory) findHoldTimes(streamOf []int) {
	g := m.graph
	m.heldUntil = make([]int, len(g.Nodes))
	awaited := slices.Repeat([]int{len(g.Nodes)}, g.Values) // where compute first depends on a value
	streamAwaited := slices.Repeat([]int{len(g.Nodes)}, lir.MaxStreams)
	later, nextCompute := make([][]int, lir.MaxStreams), len(g.Nodes) // by stream, the compute that follows each launch
	for _, n := range slices.Backward(g.Nodes) {
		if !n.Launches() {
			continue
		}
		at, stream := n.ID, streamOf[n.ID]
		m.heldUntil[n.ID] = n.ID
		if stream == lir.ComputeStream {
			nextCompute = n.ID
		} else {
			at = min(streamAwaited[stream], m.sectionEnd[n.Section]+1)
			for _, v := range n.Out {
				at = min(at, awaited[v.ID])
			}
			streamAwaited[stream], m.heldUntil[n.ID] = at, at-1
			later[stream] = append(later[stream], nextCompute)
			if n.Inserted && len(later[stream]) > heldLaunches {
				m.heldUntil[n.ID] = min(at-1, later[stream][len(later[stream])-1-heldLaunches])
			}
		}
		for _, v := range n.In {
			awaited[v.Base().ID] = min(awaited[v.Base().ID], at)
		}
	}
}

// allocateSink has a value written straight into its named tensor, if nothing still needs what is there.
func (m *memory) allocateSink(sink *ir.Node) {
	x, home := sink.In[0], m.named[sink.Name()]
	base := x.Base()
	if home == nil || home.Value.Bytes() != x.Bytes() || home.Value.Type.DType != x.Type.DType {
		fail(sink, "there is no state %q of this size", sink.Name())
	}
	if base.Node.Op == ir.State {
		fail(sink, "state must be copied before it is handed on")
	}
	writer := base.Node
	direct := m.bufferOf[base.ID] == nil && !writer.Once && !writer.Accumulates() && m.isWhole(x)
	if old := home.Value; direct && sink.Op == ir.Update {
		reader := m.lastReader[old.ID]
		direct = reader == nil || reader.ID < writer.ID || reader == writer && m.mayOverwrite(writer, base, old)
	}
	if direct {
		m.bufferOf[base.ID] = home
	} else {
		m.lateSinks, m.lastReader[base.ID] = append(m.lateSinks, sink), sink
	}
}

// isWhole reports whether v is all of its base, in order.
func (m *memory) isWhole(v *ir.Value) bool {
	return v.Elements() == v.Base().Elements() && ir.IsDense(v.Local, m.views[v.ID].strides)
}

// mayOverwrite reports whether n can write result out over base, of which it is the last reader.
func (m *memory) mayOverwrite(n *ir.Node, out, base *ir.Value) bool {
	if n.Op.Overwrites == nil || base.Bytes() != out.Bytes() || base.Elements() != out.Elements() {
		return false
	}
	for i, v := range n.In {
		if v.Base() == base && (!m.isWhole(v) || !n.Op.Overwrites(n, slices.Index(n.Out, out), i)) {
			return false
		}
	}
	return true
}

func (m *memory) allocateResults(n *ir.Node) {
	repeats := m.graph.Loops(n.Section)
	var taken []*buffer
	for _, out := range n.Out {
		for _, v := range n.In {
			base := v.Base()
			b := m.bufferOf[base.ID]
			// What comes from before a loop is read again on the next trip, unless it is the loop's sum.
			dies := !repeats || base.Node.Section == n.Section && !base.Node.Accumulates()
			if n.Accumulates() {
				dies = v == n.In[n.SumOperand()]
			} else if m.graph.Carries(v, n.Section) {
				// The sections of a pipeline do not run in the order of their nodes.
				dies = !slices.ContainsFunc(b.sections, func(s int) bool { return s != n.Section && s != base.Node.Section })
			}
			if dies && m.bufferOf[out.ID] == nil && !b.permanent && !b.joined && m.lastReader[base.ID] == n && b.readUntil < n.ID &&
				!slices.Contains(taken, b) && m.mayOverwrite(n, out, base) {
				m.bufferOf[out.ID], taken = b, append(taken, b)
			}
		}
		if m.bufferOf[out.ID] == nil {
			if n.Accumulates() {
				fail(n, "the sum must be a copy that nothing else reads")
			}
			m.bufferOf[out.ID] = m.newBuffer(n, out, out.Bytes())
		}
		b := m.bufferOf[out.ID]
		b.last, b.permanent = max(b.last, m.heldUntil[n.ID]), b.permanent || n.Once
		m.touch(b, n)
	}
	for _, v := range n.In {
		b, until := m.bufferOf[v.Base().ID], m.heldUntil[n.ID]
		if !slices.Contains(taken, b) {
			b.readUntil = max(b.readUntil, until)
		}
		if repeats && v.Base().Node.Section != n.Section {
			until = m.loopEnd[n.Section]
		}
		b.last = max(b.last, until)
		m.touch(b, n)
	}
}

// allocateScratch gives a launch its working memory. Workspaces holds the one that each stream shares.
func (m *memory) allocateScratch(n *ir.Node, kernel *kernels.Kernel, bytes int64, workspaces map[int]*buffer, stream int) {
	if bytes == 0 {
		return
	}
	b := workspaces[stream]
	if !kernel.SharesWorkspace || b == nil {
		b = m.newBuffer(n, nil, bytes)
	}
	if kernel.SharesWorkspace {
		workspaces[stream] = b
	}
	b.Bytes, b.last = max(b.Bytes, ir.CeilDiv(bytes, lir.Alignment)*lir.Alignment), m.heldUntil[n.ID]
	m.scratch[n.ID] = b
}

// peak lists those of the buffers that are live where their sum is greatest.
func peak(buffers []*buffer) (residents []lir.Resident) {
	end := 0
	for _, b := range buffers {
		end = max(end, b.last)
	}
	change := make([]int64, end+2)
	for _, b := range buffers {
		if !b.permanent {
			change[b.first] += b.Bytes
			change[b.last+1] -= b.Bytes
		}
	}
	var live, most int64
	at := 0
	for i, c := range change {
		live += c
		if live > most {
			most, at = live, i
		}
	}
	for _, b := range buffers {
		switch {
		case !b.permanent && (at < b.first || at > b.last):
		case b.ring != nil:
			for _, member := range b.members {
				residents = append(residents, lir.Resident{Node: member.Node, Value: member.Value, Bytes: member.Bytes * int64(b.ring.slots)})
			}
		case b.members != nil:
			residents = append(residents, peak(b.members)...)
		default:
			residents = append(residents, b.Resident)
		}
	}
	return residents
}
