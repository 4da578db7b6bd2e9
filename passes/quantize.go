package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// quantize spells out the products that are marked to run in 8 bits. Each factor gets one scale, which fits its
// largest element now, and is rounded once for all its products. The tensor cores need the inner dimension to be
// contiguous, so a factor that the backward pass reads the other way round is stored transposed too:
//
//	before                                      after
//	%h = mul %gate %up                          %s = find_scale %least %gate %up      both compute the mul
//	%y = matmul %h %w left=e4m3 right=e4m3      %h8, %h8t = quantize %gate %up %s
//	...                                         %y = scaled_matmul %h8 %w8t %s %ws
//	%dw = matmul (transpose %h) %dy ...         %dw = scaled_matmul %h8t %dy8t %s %dys
//
// A factor that only such products read is never stored in 16 bits, and is rounded before it is gathered.
func quantize(g *ir.Graph, _ *Config) {
	isMarked := func(n *ir.Node) bool { return n.Rounding().IsSet() }
	if !slices.ContainsFunc(g.Nodes, isMarked) {
		return
	}
	q := newQuantizer(g)
	traced := len(g.Nodes)
	for _, n := range g.Nodes[:traced] {
		if isMarked(n) {
			q.rewrite(n)
		}
	}
	q.shareWeightScales()
	for _, l := range q.launches {
		l.finish()
	}
	g.Renumber()
	reorder(g, append(ir.Iotas(traced), slices.Repeat([]int{onDemand}, len(g.Nodes)-traced)...))
	dropDead(g)
	if q.frozen != nil {
		roundFrozenOnce(g)
	}
}

// A quantizer appends its new nodes to the graph, and changes the products in place. So the old IDs stay valid.
type quantizer struct {
	graph      *ir.Graph
	fromLeaves []bool
	frozen     []bool // nil unless the graph trains
	// readWide marks, by the ID of a base value, what something reads in 16 bits. readBack has the sections
	// in which the backward pass does.
	readWide []bool
	readBack map[valueIn]bool

	factors  map[factorKey]*factor
	launches []*rounder
	remade   *rounder // the latest launch that rounds a forward value again for the backward pass

	least        *ir.Value
	weightScales map[string]*ir.Value
	unshared     []weightScale
}

type valueIn struct {
	value   *ir.Value
	section int
}

func newQuantizer(g *ir.Graph) *quantizer {
	q := &quantizer{graph: g, fromLeaves: madeFromLeaves(g), readWide: make([]bool, g.Values), readBack: map[valueIn]bool{},
		factors: map[factorKey]*factor{}, weightScales: map[string]*ir.Value{}}
	if g.Updates() {
		q.frozen = g.Frozen()
	}
	for _, n := range slices.Backward(g.Nodes) {
		passesOn := (n.Op == ir.Concat || movableGather(n)) && !q.readWide[n.Out[0].ID]
		if n.Op.Class == ir.View || passesOn {
			continue
		}
		for i, v := range n.In {
			if i < 2 && n.Rounding().IsSet() {
				continue
			}
			q.readWide[v.Base().ID] = true
			if n.Phase != ir.Forward {
				q.readBack[valueIn{v.Base(), n.Section}] = true
			}
		}
	}
	return q
}

func movableGather(n *ir.Node) bool {
	return n.Op == ir.AllGather && n.Inserted && len(n.In) == 1 && !fixed(n)
}

func (q *quantizer) add(context ir.Context, op *ir.Op, attrs ir.Attrs, t ir.Type, in ...*ir.Value) *ir.Value {
	n := ir.NewNode(op, attrs, context, in, t)
	q.graph.Nodes = append(q.graph.Nodes, n)
	return n.Out[0]
}

func (q *quantizer) rewrite(n *ir.Node) {
	rounding := n.Rounding()
	left, leftScale := q.operand(n, n.In[0], rounding.Left, false)
	switch attrs := n.Attrs.(type) {
	case ir.MatMulAttrs:
		right, rightScale := q.operand(n, n.In[1], rounding.Right, true)
		attrs.Rounding = ir.Rounding{}
		n.Op, n.Attrs, n.In = ir.ScaledMatMul, attrs, append([]*ir.Value{left, right, leftScale, rightScale}, n.In[2:]...)
	case ir.GroupedMatMulAttrs:
		right, rightScale := q.operand(n, n.In[1], rounding.Right, attrs.Untransposed)
		n.In = slices.Insert(n.In, n.GroupedForm().FirstExtra, leftScale, rightScale)
		attrs.Rounding, attrs.Untransposed = ir.Rounding{}, false
		n.Attrs, n.In[0], n.In[1] = attrs, left, right
	}
}

// operand gives v, or its transpose, in 8 bits with its rows padded, and its scale.
func (q *quantizer) operand(product *ir.Node, v *ir.Value, format ir.DType, transposed bool) (rounded, scale *ir.Value) {
	for v = unlabelled(v); flipped(v) != nil; transposed = !transposed {
		v = unlabelled(flipped(v))
	}
	f := q.factorOf(product, v, format)
	if !transposed {
		return q.straight(f), f.scale
	}
	return q.transposed(f, product), f.scale
}

func (q *quantizer) straight(f *factor) *ir.Value {
	if f.straight == nil {
		f.straight = q.form(f, f.home, &f.rounders, false)
	}
	return f.straight
}

// transposed makes the transpose along with the straight form, unless it takes less memory to make it when it is needed.
func (q *quantizer) transposed(f *factor, product *ir.Node) *ir.Value {
	late := !q.fromLeaves[f.value.Node.ID] && (f.gathered() || product.Phase != ir.Forward && f.home.Phase == ir.Forward && q.keptAnyway(f, product))
	roundedOnce := f.straight != nil && !f.gathered() && product.Phase == ir.Backward && q.isFrozen(f)
	context := f.home
	if late || roundedOnce {
		context = product.Context
	}
	where := trip{context.Section, context.Trip}
	if made := f.transposes[where]; made != nil {
		return made
	}
	var made *ir.Value
	switch {
	case f.gathered() || roundedOnce:
		made = q.transposeOf(q.straight(f), f.value.Local, context)
	case late:
		var own []*rounder
		made = q.form(f, context, &own, true)
		q.remade = own[0]
		q.remade.firstReader = product
	default:
		made = q.form(f, context, &f.rounders, true)
	}
	f.transposes[where] = made
	return made
}

// keptAnyway reports whether all that a factor is made from is at hand where a product of the backward pass stands.
func (q *quantizer) keptAnyway(f *factor, product *ir.Node) bool {
	return !slices.ContainsFunc(f.parts, func(p part) bool {
		return slices.ContainsFunc(p.operands(), func(v *ir.Value) bool {
			return v.Base().Node.Op.Class != ir.Leaf && !q.readBack[valueIn{v.Base(), product.Section}]
		})
	})
}

// form rounds each part of a factor, gathers it if it must, and joins the parts. It adds to the given launches.
func (q *quantizer) form(f *factor, context ir.Context, launches *[]*rounder, transposed bool) *ir.Value {
	shape, dim := slices.Clone(f.value.Local), f.dim
	last := len(shape) - 1
	if transposed {
		slices.Reverse(shape)
		dim = last - dim
	}
	padding := innerPadding(shape[last])
	shape[last] += padding
	pieces := make([]*ir.Value, len(f.parts))
	for i, p := range f.parts {
		own := padding
		if dim == last && i < len(f.parts)-1 {
			own = 0
		}
		l := q.rounderFor(f, p, context, launches)
		pieces[i] = q.replay(p.route, l.result(l.body.rounded(p, f.scale, f.format), f.format, p.value, transposed, own))
	}
	if len(pieces) == 1 {
		return pieces[0]
	}
	return q.add(context, ir.Concat, ir.ConcatAttrs{Dim: dim}, localType(pieces[0], shape), pieces...)
}

// innerPadding rounds a product's inner dimension up to the 16 bytes that the tensor cores need. A long one goes
// on to whole cache lines, in which they take it anyway.
func innerPadding(size int64) int64 {
	grain := int64(2 * alignedElements)
	if size > longRow {
		grain = 2 * lineElements
	}
	return ir.CeilDiv(size, grain)*grain - size
}

// replay sends a rounded part along the route that it took in 16 bits.
func (q *quantizer) replay(route []*ir.Node, v *ir.Value) *ir.Value {
	for _, n := range route {
		v = q.add(n.Context, n.Op, n.Attrs, localType(v, resized(v.Local, 0, n.Out[0].Local[0])), v)
		v.Node.Inserted, v.Node.Why = n.Inserted, n.Why
	}
	return v
}

// transposeOf transposes a value that is in 8 bits already, and had the given shape before its rows were padded.
func (q *quantizer) transposeOf(v *ir.Value, shape []int64, context ir.Context) *ir.Value {
	if last := len(shape) - 1; v.Local[last] != shape[last] {
		v = q.add(context, ir.Slice, ir.SliceAttrs{Dim: last, Size: shape[last]}, localType(v, shape), v)
	}
	l := q.newRounder(context)
	return l.result(l.body.operand(v), v.Type.DType, v, true, innerPadding(shape[0]))
}

// rounderFor finds the launch that rounds a part. The parts that one node computes share a launch. It is the one
// that makes a forward value again, if that reads the same tensors, as SwiGLU and its gradient do.
func (q *quantizer) rounderFor(f *factor, p part, context ir.Context, launches *[]*rounder) *rounder {
	for _, l := range *launches {
		if slices.Contains(l.sources, p.source()) && len(l.attrs.Transposed) < ir.MaxTransposed {
			return l
		}
	}
	l := q.remade
	if l != nil && launches == &f.rounders && l.admits(f, context) {
		q.remade = nil
	} else {
		l = q.newRounder(context)
	}
	l.sources, *launches = append(l.sources, p.source()), append(*launches, l)
	return l
}

// A rounder is a Quantize node to which results are still being added.
type rounder struct {
	node    *ir.Node
	attrs   ir.QuantizeAttrs
	body    regionBuilder
	sources []*ir.Value
	// firstReader is set for a launch that makes a forward value again.
	firstReader *ir.Node
}

func (q *quantizer) newRounder(context ir.Context) *rounder {
	l := &rounder{node: &ir.Node{Op: ir.Quantize, Context: context}}
	q.graph.Nodes, q.launches = append(q.graph.Nodes, l.node), append(q.launches, l)
	return l
}

// admits reports whether a factor can be rounded in time for the launch's first reader, from some of the same memory.
func (l *rounder) admits(f *factor, context ir.Context) bool {
	first := f.parts[0]
	elsewhere := func(p part) bool { return p.source() != first.source() }
	tooLate := func(v *ir.Value) bool { return v.Base().Node.ID >= l.firstReader.ID }
	shared := func(v *ir.Value) bool {
		return slices.Equal(v.Local, first.value.Local) && slices.Contains(l.body.operands, v)
	}
	return together(l.node, &ir.Node{Context: context}) && slices.Equal(l.sources[0].Local, first.value.Local) && !f.gathered() &&
		!slices.ContainsFunc(f.parts, elsewhere) && !slices.ContainsFunc(first.operands(), tooLate) && slices.ContainsFunc(first.operands(), shared)
}

// result stores a value of the body, which has the shape of like.
func (l *rounder) result(value int, format ir.DType, like *ir.Value, transposed bool, padding int64) *ir.Value {
	shape := slices.Clone(like.Local)
	if transposed {
		slices.Reverse(shape)
		l.attrs.Transposed = append(l.attrs.Transposed, len(l.node.Out))
	}
	shape[len(shape)-1] += padding
	v := &ir.Value{Node: l.node, Type: localType(like, shape).WithDType(format), Local: shape}
	l.node.Out, l.attrs.Padding, l.body.results = append(l.node.Out, v), append(l.attrs.Padding, int(padding)), append(l.body.results, value)
	return v
}

func (l *rounder) finish() {
	if slices.Max(l.attrs.Padding) == 0 {
		l.attrs.Padding = nil
	}
	l.attrs.Body = l.body.region()
	l.node.In, l.node.Attrs = l.body.operands, l.attrs
}
