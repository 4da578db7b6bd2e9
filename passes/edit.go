package passes

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// An editor rebuilds a graph's node list in one sweep. Until the sweep ends, only the nodes and
// values that were there before it have valid IDs.
type editor struct {
	nodes    []*ir.Node
	replaced []*ir.Value // by value ID; nil until the first replacement, so that operands need no visit
	values   int
}

// edit calls visit on each node, its operands already replaced. The node stays if visit returns
// true, after whatever visit added.
func edit(g *ir.Graph, visit func(e *editor, n *ir.Node) bool) {
	e := &editor{nodes: make([]*ir.Node, 0, len(g.Nodes)+len(g.Nodes)/4), values: g.Values}
	for _, n := range g.Nodes {
		for i := 0; e.replaced != nil && i < len(n.In); i++ {
			if r := e.replaced[n.In[i].ID]; r != nil {
				n.In[i] = r
			}
		}
		stays := visit(e, n)
		if stays {
			e.nodes = append(e.nodes, n)
		}
	}
	if !slices.Equal(g.Nodes, e.nodes) {
		g.Nodes = e.nodes
		g.Renumber()
	}
}

// replace makes the nodes not yet visited read v in place of old.
func (e *editor) replace(old, v *ir.Value) {
	if e.replaced == nil {
		e.replaced = make([]*ir.Value, e.values)
	}
	e.replaced[old.ID] = v
}

// add appends a node with one result, in the context of like.
func (e *editor) add(like *ir.Node, op *ir.Op, attrs ir.Attrs, t ir.Type, in ...*ir.Value) *ir.Value {
	n := ir.NewNode(op, attrs, like.Context, in, t)
	e.nodes = append(e.nodes, n)
	return n.Out[0]
}

// alias replaces old by the memory of v, keeping old's type, from which kernels find their window.
func (e *editor) alias(old, v *ir.Value) {
	if !old.Type.Equal(v.Type) {
		v = e.add(old.Node, ir.Relabel, nil, old.Type, v)
	}
	e.replace(old, v)
}

// localType is the type of a temporary of which only the local shape matters.
func localType(like *ir.Value, shape []int64) ir.Type {
	return ir.Type{DType: like.Type.DType, Shape: shape, Varying: like.Type.Spread()}
}

// onDemand is the key that has reorder place a node just before its first reader, or else at its section's end.
const onDemand = math.MaxInt

// reorder sorts each section by keys, which are indexed by node ID. A key is onDemand, or lies between 0 and the
// number of nodes, and equal keys keep their order. A node whose result is needed before its turn is pulled
// forward. With nil keys, that is all that happens.
func reorder(g *ir.Graph, keys []int) {
	turns := ir.Iotas(len(g.Nodes))
	if keys != nil {
		last := len(g.Nodes) + 1
		turns = countingSort(turns, last, func(id int) int { return min(keys[id], last) })
	}
	if len(g.Repeats) > 1 {
		sections := make([]int, len(g.Nodes))
		for id, n := range g.Nodes {
			sections[id] = n.Section
		}
		turns = countingSort(turns, len(g.Repeats), func(id int) int { return sections[id] })
	}

	// Nodes are numbered as they are placed, so a node has been placed just if the new list has it at its ID.
	old := g.Nodes
	g.Nodes, g.Values = make([]*ir.Node, 0, len(old)), 0
	var place func(n *ir.Node)
	place = func(n *ir.Node) {
		if n.ID < len(g.Nodes) && g.Nodes[n.ID] == n {
			return
		}
		for _, v := range n.In {
			place(v.Node)
		}
		g.Append(n)
	}
	for _, id := range turns {
		place(old[id])
	}
}

// countingSort returns the items in a stable order of their keys, which lie between 0 and largest.
func countingSort(items []int, largest int, key func(item int) int) []int {
	starts := make([]int32, largest+2)
	for _, item := range items {
		starts[key(item)+1]++
	}
	for k := 1; k < len(starts); k++ {
		starts[k] += starts[k-1]
	}
	sorted := make([]int, len(items))
	for _, item := range items {
		k := key(item)
		sorted[starts[k]] = item
		starts[k]++
	}
	return sorted
}

// readers lists, by the ID of a base value, the nodes other than views that read it, each once.
func readers(g *ir.Graph) [][]*ir.Node {
	const usual = 2 // readers of a value, for which one allocation serves all the lists
	all, pool := make([][]*ir.Node, g.Values), make([]*ir.Node, usual*g.Values)
	for _, n := range g.Nodes {
		for i := 0; n.Op.Class != ir.View && i < len(n.In); i++ {
			switch id := n.In[i].Base().ID; {
			case all[id] == nil:
				all[id] = append(pool[usual*id:usual*id:usual*(id+1)], n)
			case all[id][len(all[id])-1] != n:
				all[id] = append(all[id], n)
			}
		}
	}
	return all
}

// useCounts counts, by value ID, the operands that are each value.
func useCounts(g *ir.Graph) []int32 {
	counts := make([]int32, g.Values)
	for _, n := range g.Nodes {
		for _, v := range n.In {
			counts[v.ID]++
		}
	}
	return counts
}

// fixed reports whether a node must keep its place among its kind: peers count on an effect, and
// a user chose the stream of a pinned node.
func fixed(n *ir.Node) bool { return n.Effect || n.Stream != "" && n.Launches() }

// heavy reports whether a node is real work, which nothing should be delayed for.
func heavy(n *ir.Node) bool { return n.Op.Flops != nil || n.Op.Custom != nil }

// reformats reports whether a node only prepares its operands for another.
func reformats(n *ir.Node) bool {
	return n.Op.Class == ir.Elementwise && n.Op != ir.Accumulate || n.Op == ir.Concat || n.Op == ir.Shard ||
		n.Op == ir.FindScale || n.Op == ir.Quantize
}

// together reports whether two nodes may become one as far as their contexts go.
func together(n, m *ir.Node) bool {
	return n.Section == m.Section && n.Trip == m.Trip && n.Stream == m.Stream
}

func bytesOf(values []*ir.Value) (bytes int64) {
	for _, v := range values {
		bytes += v.Bytes()
	}
	return bytes
}

// madeFromLeaves marks, by node ID, the leaves and what is only a cast, padded or resharded form
// of them: parameters made ready for use, mostly. It can be made at any time.
func madeFromLeaves(g *ir.Graph) []bool {
	marks := make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		marks[n.ID] = n.Op.Class == ir.Leaf || (n.Op.Class == ir.View || reformats(n) || n.Inserted) && !fixed(n) &&
			!slices.ContainsFunc(n.In, func(v *ir.Value) bool { return !marks[v.Node.ID] })
	}
	return marks
}
