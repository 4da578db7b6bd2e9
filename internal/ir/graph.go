// Package ir is Lockstep's intermediate representation: typed values, the op table, layout
// propagation, reverse-mode autodiff and the text form.
//
// A Graph is the program of one rank, shared by every rank that runs it. Types are global (the
// whole tensor and how it is spread over the mesh); kernels see the local shape that follows.
package ir

import (
	"slices"
	"unique"
)

// A Value is one result of a node.
type Value struct {
	ID    int // dense within a graph; see Graph.Renumber
	Node  *Node
	Local []int64 // the shape that each rank holds
	Type  Type
}

// Elements is the number of elements that each rank holds.
func (v *Value) Elements() int64 { return Product(v.Local) }

// Bytes is the size of the value on each rank, were it stored densely.
func (v *Value) Bytes() int64 { return v.Elements() * v.Type.DType.Size() }

// Base follows views back to the value that owns the memory.
func (v *Value) Base() *Value {
	for v.Node.Op.Class == View {
		v = v.Node.In[0]
	}
	return v
}

// A Phase says which part of a training step made a node.
type Phase uint8

// The phases.
const (
	Forward Phase = iota
	Backward
	Recompute // a forward node repeated for the backward pass
)

var phaseNames = []string{"forward", "backward", "recompute"}

func (p Phase) String() string { return phaseNames[p] }

// A Layer is a unit of recomputation, such as a transformer's block. Passes only compare layers; the
// name is for people.
type Layer struct{ name unique.Handle[string] }

// NoLayer is the layer of the nodes that stand outside any.
var NoLayer Layer

// LayerNamed is the layer of the given name, or NoLayer for the empty name.
func LayerNamed(name string) Layer {
	if name == "" {
		return NoLayer
	}
	return Layer{unique.Make(name)}
}

func (l Layer) String() string {
	if l == NoLayer {
		return ""
	}
	return l.name.Value()
}

// InLayer has f trace its nodes in the named layer.
func (b *Builder) InLayer(name string, f func()) {
	if name == "" {
		b.Fail("layer: %q cannot name a layer", name)
	}
	outer := b.Layer
	b.Layer = LayerNamed(name)
	f()
	b.Layer = outer
}

// A Context is what a node inherits from the place where it was traced.
type Context struct {
	Section       int // index into Graph.Repeats
	Trip          int // which traced copy of a loop body, from 1; 0 outside loops
	Phase         Phase
	Transient     bool   // made again for the backward pass, never kept for it
	Once          bool   // made from frozen state before the first step, and kept until that state is set
	AttentionCore bool   // part of attention itself, where that is not one op
	Stream        string // the stream that the node is pinned to; empty lets lowering choose
	Layer         Layer
	Pos           string // the user's file and line
}

// ComputeStream names the stream on which a step begins and ends.
const ComputeStream = "compute"

// A Node applies an op to values. Passes are bound by cache misses, so what they all read comes first.
type Node struct {
	ID      int // position in Graph.Nodes; see Graph.Renumber
	Op      *Op
	In, Out []*Value
	// Effect marks communication whose peers may run other code. No pass drops, repeats, merges
	// or reorders it.
	Effect bool
	// Inserted marks a collective that a layout change called for. The compiler decides when it starts,
	// whereas one that the user wrote never starts later than it stands.
	Inserted bool
	Context
	Why   string // for an inserted collective, what caused it; only ever printed
	Attrs Attrs
}

// NewNode returns a node with fresh results of the given types, in no graph yet.
func NewNode(op *Op, attrs Attrs, ctx Context, in []*Value, out ...Type) *Node {
	n := allocateNode(in, len(out))
	n.Op, n.Attrs, n.Context = op, op.orZero(attrs), ctx
	for i, v := range n.Out {
		v.Type, v.Local = out[i], out[i].LocalShape()
	}
	return n
}

// Copy returns a node like n with its own results and operand list.
func (n *Node) Copy() *Node {
	c := allocateNode(n.In, len(n.Out))
	in, out := c.In, c.Out
	*c = *n
	c.In, c.Out = in, out
	for i, v := range n.Out {
		*out[i] = Value{ID: v.ID, Node: c, Local: v.Local, Type: v.Type}
	}
	return c
}

// allocateNode returns a blank node with a copy of the operand list and so many blank results. Most nodes have
// one result and at most two operands, and then everything lies side by side in one allocation.
func allocateNode(in []*Value, results int) *Node {
	if results != 1 {
		n, values := &Node{In: slices.Clone(in), Out: make([]*Value, results)}, make([]Value, results)
		for i := range values {
			values[i].Node, n.Out[i] = n, &values[i]
		}
		return n
	}
	block := new(struct {
		in    [2]*Value
		out   [1]*Value
		node  Node
		value Value
	})
	block.value.Node, block.out[0] = &block.node, &block.value
	block.node.In, block.node.Out = append(block.in[:0], in...), block.out[:]
	return &block.node
}

// A Graph is a list of nodes in execution order, cut into sections that each run a number of times.
type Graph struct {
	Mesh    Mesh
	Nodes   []*Node
	Repeats []int64 // how often each section runs
	Values  int     // one more than the largest value ID
	// Pipeline, unless nil, has some of the sections take turns.
	Pipeline *Pipeline
	// Subjects gives the subject of each collective that the builder inserted, and Gradients the value that each
	// result of Grad is the gradient of. The check pairs ranks' collectives by them. Clones and text lack both.
	Subjects  map[*Node]Subject
	Gradients map[*Value]*Value
}

// A Subject is the tensor whose layout an inserted collective changes: a value, or its gradient.
type Subject struct {
	*Value
	Gradient bool
}

// Renumber makes node and value IDs dense and ascending. Passes call it after changing Nodes.
func (g *Graph) Renumber() {
	nodes := g.Nodes
	g.Nodes, g.Values = nodes[:0], 0
	for _, n := range nodes {
		g.Append(n)
	}
}

// Append puts a node at the end of the graph, and numbers it and its results.
func (g *Graph) Append(n *Node) {
	n.ID = len(g.Nodes)
	for _, v := range n.Out {
		v.ID = g.Values
		g.Values++
	}
	g.Nodes = append(g.Nodes, n)
}

// Clone returns a copy that passes may change freely. Its nodes lie in order, in a few allocations.
func (g *Graph) Clone() *Graph {
	c := &Graph{Mesh: g.Mesh, Nodes: make([]*Node, len(g.Nodes)), Repeats: g.Repeats, Values: g.Values, Pipeline: g.Pipeline}
	edges := 0
	for _, n := range g.Nodes {
		edges += len(n.In) + len(n.Out)
	}
	nodes, values, lists := make([]Node, len(g.Nodes)), make([]Value, g.Values), make([]*Value, 0, edges)
	copies := func(of []*Value) []*Value {
		start := len(lists)
		for _, v := range of {
			lists = append(lists, &values[v.ID])
		}
		return slices.Clip(lists[start:])
	}
	for i, n := range g.Nodes {
		m := &nodes[i]
		*m, c.Nodes[i] = *n, m
		m.In, m.Out = copies(n.In), copies(n.Out)
		for _, v := range n.Out {
			values[v.ID] = Value{ID: v.ID, Node: m, Local: v.Local, Type: v.Type}
		}
	}
	return c
}

// Users lists, by value ID, the nodes that read each value, in order and once per operand.
func (g *Graph) Users() [][]*Node {
	// A large graph outgrows the caches, so its nodes are visited only once.
	type edge struct{ value, user int32 }
	counts, edges := make([]int32, g.Values), make([]edge, 0, 2*len(g.Nodes))
	for i, n := range g.Nodes {
		for _, v := range n.In {
			counts[v.ID]++
			edges = append(edges, edge{int32(v.ID), int32(i)})
		}
	}
	users, pool := make([][]*Node, g.Values), make([]*Node, len(edges))
	for id, count := range counts {
		users[id], pool = pool[:0:count], pool[count:]
	}
	for _, e := range edges {
		users[e.value] = append(users[e.value], g.Nodes[e.user])
	}
	return users
}

// Sections cuts Nodes at the section boundaries. The result is indexed like Repeats.
func (g *Graph) Sections() [][]*Node {
	sections := make([][]*Node, len(g.Repeats))
	start := 0
	for i, n := range g.Nodes {
		if i+1 == len(g.Nodes) || g.Nodes[i+1].Section != n.Section {
			sections[n.Section], start = g.Nodes[start:i+1], i+1
		}
	}
	return sections
}

// Product multiplies sizes; the empty product is 1.
func Product(sizes []int64) int64 {
	p := int64(1)
	for _, s := range sizes {
		p *= s
	}
	return p
}

// CeilDiv divides, rounding up.
func CeilDiv(a, b int64) int64 { return (a + b - 1) / b }
