package gorgon

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/lockstep-ml/lockstep/graph"
)

// An Importer traces Gorgonia nodes into a builder, each at most once. Like the builder, it serves for one
// call of the traced function, and a mistake ends the trace.
type Importer struct {
	b *graph.Builder
	// values have their nodes' dimensions, but keep a size of 1 along those that merely repeat. So a
	// broadcast bias never takes the size of the whole batch, and its gradient is summed before it travels.
	values map[*gorgonia.Node]graph.Value
	names  map[string]bool
}

// NewImporter starts an import into b.
func NewImporter(b *graph.Builder) *Importer {
	return &Importer{b: b, values: map[*gorgonia.Node]graph.Value{}, names: map[string]bool{}}
}

// Input declares n as an input that goes by its Name.
func (im *Importer) Input(n *gorgonia.Node, l graph.Layout) graph.Value {
	im.b.Helper()
	d, shape := im.fresh(n)
	im.values[n] = im.b.Input(im.claim(n), d, shape, l)
	return im.values[n]
}

// State declares n as a state that goes by its Name. It is zero until Load sets it.
func (im *Importer) State(n *gorgonia.Node, l graph.Layout) graph.Value {
	im.b.Helper()
	d, shape := im.fresh(n)
	im.values[n] = im.b.State(im.claim(n), d, shape, l, graph.Init{})
	return im.values[n]
}

// Bind makes x stand for n, which may be any node of x's dtype and shape. What n is made from is not imported.
func (im *Importer) Bind(n *gorgonia.Node, x graph.Value) {
	im.b.Helper()
	d, shape := im.fresh(n)
	if x.DType() != d || !alike(x.Shape(), shape) {
		im.b.Fail("%q is %v%v, so %v cannot stand for it", Name(n), d, shape, x)
	}
	im.values[n] = reshape(x, shape...)
}

// Value imports n and what it is made from. Variables that are not yet declared become replicated inputs.
func (im *Importer) Value(n *gorgonia.Node) graph.Value {
	im.b.Helper()
	order, err := dependencies(gorgonia.Nodes{n}, im.has)
	im.check(err)
	for _, next := range order {
		if next.Op() == nil {
			im.Input(next, graph.Layout{})
		} else {
			im.values[next] = im.apply(next)
		}
	}
	return im.whole(n)
}

func (im *Importer) has(n *gorgonia.Node) bool {
	_, ok := im.values[n]
	return ok
}

func (im *Importer) check(err error) {
	if err != nil {
		im.b.Helper()
		im.b.Fail("%v", err)
	}
}

// fresh is the type of a node that must have no value yet.
func (im *Importer) fresh(n *gorgonia.Node) (graph.DType, []int) {
	im.b.Helper()
	d, shape, err := typeOf(n)
	im.check(err)
	if im.has(n) {
		im.b.Fail("%q is already imported; declare a node once, and before its first use", Name(n))
	}
	return d, shape
}

func (im *Importer) claim(n *gorgonia.Node) string {
	im.b.Helper()
	name := Name(n)
	if im.names[name] {
		im.b.Fail("two nodes go by the name %q; rename one, or Bind it", name)
	}
	im.names[name] = true
	return name
}

// whole is an imported node's value, at its full size.
func (im *Importer) whole(n *gorgonia.Node) graph.Value {
	x, shape := im.values[n], n.Shape()
	if slices.Equal(x.Shape(), shape) {
		return x
	}
	return x.Expand(shape...)
}

func (im *Importer) apply(n *gorgonia.Node) graph.Value {
	im.b.Helper()
	rule, ok := rules[kindOf(n.Op())]
	if !ok {
		im.b.Fail("the op %s (%v) of %q cannot be imported; docs/gorgonia.md lists those that can",
			kindOf(n.Op()), n.Op(), Name(n))
	}
	operands, err := operandsOf(n)
	im.check(err)
	c := call{Importer: im, node: n, operands: operands}
	c.dtype, c.shape = im.fresh(n)
	y := rule(c).Cast(c.dtype)
	if elements(y.Shape()) == elements(c.shape) {
		return reshape(y, c.shape...)
	}
	if len(y.Shape()) != len(c.shape) {
		c.refuse("it gives %v, but the node's shape is %v", y, c.shape)
	}
	return y
}

// A call is a node whose operands are imported, as its rule sees it.
type call struct {
	*Importer
	node     *gorgonia.Node
	operands gorgonia.Nodes
	dtype    graph.DType
	shape    []int
}

// in is operand i.
func (c call) in(i int) graph.Value { return c.whole(c.operands[i]) }

// aligned is operand i in the least form that broadcasts to the node's shape.
func (c call) aligned(i int) graph.Value {
	switch shape := c.operands[i].Shape(); {
	case slices.Equal(shape, c.shape):
		return c.values[c.operands[i]]
	case elements(shape) == 1:
		return reshape(c.in(i), slices.Repeat([]int{1}, len(c.shape))...)
	}
	return reshape(c.in(i), c.shape...)
}

func (c call) refuse(format string, args ...any) {
	c.b.Fail("%q (%v) cannot be imported: "+format, append([]any{Name(c.node), c.node.Op()}, args...)...)
}

// setting is a field of the node's op.
func setting[T any](c call, name string) T {
	value, err := field[T](c.node.Op(), name)
	c.check(err)
	return value
}

func reshape(x graph.Value, shape ...int) graph.Value {
	if slices.Equal(x.Shape(), shape) {
		return x
	}
	return x.Reshape(shape...)
}

// resized is a copy of shape in which dim gives way to the sizes.
func resized(shape []int, dim int, sizes ...int) []int {
	return slices.Concat(shape[:dim], sizes, shape[dim+1:])
}
