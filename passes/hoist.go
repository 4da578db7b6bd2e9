package passes

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// What is hoisted is at most one part in mostHoisted of what the loops gather and reduce, so that ZeRO still
// shards the rest. It takes at most one part in spareShare of the spare memory, and leaves the rest for prefetching.
const mostHoisted, spareShare = 4, 2

// hoist takes out of a loop or a pipeline the collectives at the edges of its sections, where no work of the same
// trip can hide them. The first weights of a pass are then gathered once a step, and its last gradients are summed
// whole and reduced once a step:
//
//	before                                  after
//	repeat 8 {                              %w = all_gather %shard
//	  %w = all_gather %shard                repeat 8 {
//	  ...                                     ...
//	  %part = reduce_scatter %dw              %whole = accumulate %zeros %dw
//	  %total = accumulate %sum %part        }
//	}                                       %total = add %sum (reduce_scatter %whole)
//
// That takes as much memory as carrying them from one trip into the next would, and sends less.
func hoist(g *ir.Graph, c *Config) {
	if len(g.Repeats) == 1 {
		return
	}
	h := &hoister{Config: c, graph: g, fromLeaves: madeFromLeaves(g), users: g.Users()}
	for section, nodes := range g.Sections() {
		if g.Repeats[section] > 1 {
			h.findLate(nodes, h.isInvariant)
			backward := slices.Clone(nodes)
			slices.Reverse(backward)
			h.findLate(backward, func(n *ir.Node) bool { return h.pathToSum(n) != nil })
		}
	}
	chosen := h.choose()
	if len(chosen) == 0 {
		return
	}
	h.moved, h.zeros = map[*ir.Node]bool{}, map[zeroKey]*ir.Value{}
	for _, n := range chosen {
		if h.isInvariant(n) {
			h.moveBefore(n, beforeLoop(g, n.Section))
		} else {
			h.moveAfter(n)
		}
	}
	h.hoistReaders()
	h.restoreOrder()
	h.shareWeights()
	if len(h.zeros) > 0 && !c.disables("sum-in-place") {
		sumInPlace(g, c)
	}
}

type hoister struct {
	*Config
	graph      *ir.Graph
	fromLeaves []bool
	users      [][]*ir.Node

	late   []lateCollective
	volume int64 // of all that could be hoisted

	moved map[*ir.Node]bool
	zeros map[zeroKey]*ir.Value
	added []addedSum
}

// A lateCollective has too little compute between it and the edge of its section to hide it.
type lateCollective struct {
	*ir.Node
	cover float64 // that compute, in seconds
}

// The sums of one loop share a zero, by which sumInPlace knows that it may join them.
type zeroKey struct {
	section int
	dtype   ir.DType
}

// An addedSum is a new node, and the ID of the one whose place it takes.
type addedSum struct {
	*ir.Node
	place int
}

func (h *hoister) isInvariant(n *ir.Node) bool { return h.fromLeaves[n.ID] }

// pathToSum lists the nodes from a reduction to the accumulate that alone reads it, if there are only views between
// and the loop does not read the total.
func (h *hoister) pathToSum(n *ir.Node) []*ir.Node {
	if n.Op != ir.ReduceScatter && n.Op != ir.AllReduce || n.Collective().Reducer != ir.Sum || len(n.In) != 1 || h.isInvariant(n) {
		return nil
	}
	path := []*ir.Node{n}
	for v := n.Out[0]; len(h.users[v.ID]) == 1; {
		next := h.users[v.ID][0]
		if next.Section != n.Section || fixed(next) {
			return nil
		}
		path = append(path, next)
		if next.Op == ir.Accumulate && next.In[1] == v {
			inLoop := func(m *ir.Node) bool { return m.Section < afterLoop(h.graph, n.Section) }
			if slices.ContainsFunc(h.users[next.Out[0].ID], inLoop) {
				return nil
			}
			return path
		}
		if next.Op.Class != ir.View {
			return nil
		}
		v = next.Out[0]
	}
	return nil
}

// findLate walks inwards from one edge of a section. A collective is late if it and the others that stay between it
// and the edge take longer than the compute there. As in prefetch, a few times the largest is all that may be held.
func (h *hoister) findLate(nodes []*ir.Node, canMove func(*ir.Node) bool) {
	movable := func(n *ir.Node) bool { return n.Op.Class == ir.Collective && n.Inserted && !fixed(n) && canMove(n) }
	var room int64
	for _, n := range nodes {
		if movable(n) {
			room, h.volume = max(room, prefetchDepth*n.Volume()), h.volume+n.Volume()
		}
	}
	forced := h.forces("hoist")
	var computed, queued float64
	for i := 0; room > 0 && i < len(nodes); i++ {
		switch n := nodes[i]; {
		case heavy(n):
			computed += h.Pricer.Seconds(n)
		case !movable(n):
		case forced:
			h.late = append(h.late, lateCollective{n, computed})
		case queued+h.Pricer.Seconds(n) <= computed:
			queued += h.Pricer.Seconds(n)
		case n.Volume() > room:
			return
		default:
			h.late, room = append(h.late, lateCollective{n, computed}), room-n.Volume()
		}
	}
}

// choose takes the late collectives that memory allows, those nearest to an edge first.
func (h *hoister) choose() (chosen []*ir.Node) {
	if len(h.late) == 0 {
		return nil
	}
	room := min(h.volume/mostHoisted, (h.Ceiling-LivePeak(h.graph))/spareShare)
	slices.SortStableFunc(h.late, func(a, b lateCollective) int { return cmp.Compare(a.cover, b.cover) })
	for _, l := range h.late {
		if l.Volume() <= room || h.forces("hoist") {
			chosen, room = append(chosen, l.Node), room-l.Volume()
		}
	}
	return chosen
}

func beforeLoop(g *ir.Graph, section int) int {
	if g.Pipeline.Has(section) {
		section = g.Pipeline.First
	}
	return section - 1
}

func (h *hoister) move(n *ir.Node, section int) {
	n.Section, n.Trip, h.moved[n] = section, 0, true
}

// moveBefore takes a node that every trip would compute alike to an earlier section, with its operands.
func (h *hoister) moveBefore(n *ir.Node, section int) {
	if n.Section <= section {
		return
	}
	h.move(n, section)
	for _, v := range n.In {
		h.moveBefore(v.Node, section)
	}
}

// hoistReaders also takes out what only joins or reformats gathered weights that have left the loop.
func (h *hoister) hoistReaders() {
	gathered := make([]bool, len(h.graph.Nodes))
	isGathered := func(v *ir.Value) bool { return gathered[v.Node.ID] }
	for _, n := range h.graph.Nodes {
		if !h.isInvariant(n) || len(n.In) == 0 {
			continue
		}
		follows := !slices.ContainsFunc(n.In, func(v *ir.Value) bool { return !isGathered(v) })
		if follows && h.graph.Loops(n.Section) && (n.Op.Class == ir.View || n.Op == ir.Concat) {
			h.moveBefore(n, beforeLoop(h.graph, n.Section))
		}
		gathered[n.ID] = h.moved[n] && (follows || n.Op.Class == ir.Collective)
	}
}

// moveAfter has the loop sum a reduction's operand, and reduces that sum when the loop has ended.
func (h *hoister) moveAfter(reduction *ir.Node) {
	path, term := h.pathToSum(reduction), reduction.In[0]
	before := ir.Context{Pos: reduction.Pos, Section: beforeLoop(h.graph, reduction.Section)}
	add := func(op *ir.Op, attrs ir.Attrs, context ir.Context, t ir.Type, in ...*ir.Value) *ir.Value {
		n := ir.NewNode(op, attrs, context, in, t)
		h.added = append(h.added, addedSum{n, reduction.ID})
		return n.Out[0]
	}
	key := zeroKey{before.Section, term.Type.DType}
	if h.zeros[key] == nil {
		h.zeros[key] = add(ir.Const, ir.ConstAttrs{Values: []float64{0}}, before, ir.Type{DType: key.dtype})
	}
	zeros := add(ir.Expand, nil, before, localType(term, term.Local), h.zeros[key])
	reduction.In[0] = add(ir.Accumulate, nil, reduction.Context, term.Type, zeros, term)
	path[len(path)-1].Op = ir.Add
	after := afterLoop(h.graph, reduction.Section)
	for _, n := range path {
		h.move(n, after)
	}
}

// restoreOrder puts each new node where its reduction stood, and each moved one just before its first reader.
func (h *hoister) restoreOrder() {
	g := h.graph
	keys := ir.Iotas(len(g.Nodes))
	for n := range h.moved {
		keys[n.ID] = onDemand
	}
	for _, a := range h.added {
		g.Nodes, keys = append(g.Nodes, a.Node), append(keys, a.place)
	}
	g.Renumber()
	reorder(g, keys)
}

// shareWeights has a loop read what was hoisted from it wherever it would make the same again, as a backward pass
// gathers again what the forward pass did.
func (h *hoister) shareWeights() {
	hoisted := map[*ir.Value][]*ir.Node{} // by first operand
	edit(h.graph, func(e *editor, n *ir.Node) bool {
		if len(n.In) == 0 || fixed(n) || !h.moved[n] && !h.graph.Loops(n.Section) {
			return true
		}
		section := n.Section
		if !h.moved[n] {
			section = beforeLoop(h.graph, section)
		}
		for _, twin := range hoisted[n.In[0]] {
			if twin.Section == section && twin.Op == n.Op && slices.Equal(twin.In, n.In) && twin.SameWork(n) {
				for i, v := range n.Out {
					e.replace(v, twin.Out[i])
				}
				return false
			}
		}
		if h.moved[n] {
			hoisted[n.In[0]] = append(hoisted[n.In[0]], n)
		}
		return true
	})
}
