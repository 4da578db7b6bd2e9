package ir

import (
	"fmt"
	"slices"
	"strings"
)

// MaxNodes bounds one graph, so that a runaway loop in a traced function ends in an error.
const MaxNodes = 4 << 20

// An Error is a mistake in a traced program, with the place where it was made.
type Error struct {
	Pos     string
	Message string
}

func (e *Error) Error() string {
	if e.Pos == "" {
		return e.Message
	}
	return e.Pos + ": " + e.Message
}

// A Builder grows a graph, propagating layouts and inserting collectives as it goes. Its methods
// panic with an *Error, which Catch turns back into a result: formulas need no error checks.
type Builder struct {
	Context
	// FP8 marks the products that are traced while it is set; see Rounding.
	FP8 bool

	mesh  Mesh
	graph *Graph
	done  bool

	op      string  // the op being applied, for messages
	purpose purpose // of the collectives that are being inserted
	subject Subject // of those collectives
	cuts    []int   // every bound of an axis part in use
	rank    int     // the rank that Position answers for
	manual  Axes    // the axes whose coordinates the traced function has branched on
	staged  Axes    // the axis of the pipeline whose chunks are being traced
	// exact makes Apply refuse to insert anything, for text that already spells out every node.
	exact bool

	inferences map[string]*inference // see infer
	key        []byte                // a buffer for their keys

	names    map[string]*Node
	updated  map[string]bool
	reshards map[*Value][]*Value // the other layouts that a value is already available in
	// source links a resharded value to the one it came from. Both are the same tensor, so
	// gradients pass straight from one to the other.
	source    map[*Value]*Value
	unreached map[*Value]bool // see Unreached
	loop      loopState
	gradStart int // nodes before this one belong to an earlier call of Grad
	shared    *sharedTrace
	finishers []func() // run when the trace ends

	peaks     []*Value // the sums of peakOfTrip's terms
	routedAll *Value   // nil until the ranks have agreed on it
}

// NewBuilder starts an empty graph on a valid mesh.
func NewBuilder(mesh Mesh) *Builder {
	b := &Builder{
		mesh: mesh, graph: &Graph{Mesh: mesh, Repeats: []int64{1}, Subjects: map[*Node]Subject{}, Gradients: map[*Value]*Value{}},
		inferences: map[string]*inference{}, names: map[string]*Node{}, updated: map[string]bool{}, unreached: map[*Value]bool{},
		reshards: map[*Value][]*Value{}, source: map[*Value]*Value{}, shared: &sharedTrace{agreed: map[*Node]bool{}},
	}
	for i := range mesh {
		b.cuts = append(b.cuts, mesh.AxisPart(i).Hi)
	}
	return b
}

// Mesh is the mesh that the graph runs on.
func (b *Builder) Mesh() Mesh { return b.mesh }

// Finish returns the graph. The builder takes no more nodes.
func (b *Builder) Finish() *Graph {
	for _, finish := range b.finishers {
		finish()
	}
	b.done, b.finishers = true, nil
	return b.graph
}

// Catch runs f and returns the *Error that it fails with, if any.
func Catch(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case *Error:
			err = r
		default:
			panic(r)
		}
	}()
	f()
	return nil
}

// Fail ends the trace with an error at the current position.
func (b *Builder) Fail(format string, args ...any) {
	panic(&Error{Pos: b.Pos, Message: fmt.Sprintf(format, args...)})
}

func (b *Builder) failOp(in []Type, format string, args ...any) {
	message := b.op + ": " + fmt.Sprintf(format, args...)
	if len(in) > 0 {
		types := make([]string, min(len(in), 6))
		for i := range types {
			types[i] = b.mesh.Format(in[i])
		}
		message += " (got " + strings.Join(types, "; ") + ")"
	}
	b.Fail("%s", message)
}

// Part resolves an axis name; see Mesh.Part.
func (b *Builder) Part(name string) Part {
	p, err := b.mesh.Part(name)
	if err != nil {
		b.Fail("%v", err)
	}
	if !b.cut(p.Lo) || !b.cut(p.Hi) {
		b.Fail("axis part %s crosses another way in which that axis is already split", name)
	}
	return p
}

// DimOf is a dimension sharded over the named axes, outermost first.
func (b *Builder) DimOf(names ...string) Dim {
	var d Dim
	for _, name := range names {
		d.Parts = b.mesh.appendPart(d.Parts, b.Part(name))
	}
	return d
}

// Axes is the set of the named axes.
func (b *Builder) Axes(names ...string) Axes { return AxesOf(b.DimOf(names...).Parts...) }

// cut registers a bound of an axis part. It refuses one that does not nest with the others, as
// halves and thirds of an axis of 6 do not.
func (b *Builder) cut(at int) bool {
	for _, c := range b.cuts {
		if c == at {
			return true
		}
		if max(c, at)%min(c, at) != 0 {
			return false
		}
	}
	b.cuts = append(b.cuts, at)
	return true
}

// Apply adds an op whose results follow from its operands, and returns the first result.
func (b *Builder) Apply(op *Op, attrs Attrs, in ...*Value) *Value {
	return b.apply(op, attrs, nil, in...)[0]
}

// Declare adds an op whose result has the given type.
func (b *Builder) Declare(op *Op, attrs Attrs, t Type, in ...*Value) *Value {
	return b.apply(op, attrs, []Type{t}, in...)[0]
}

// ApplyAll adds an op, after whatever brings its operands to layouts that it can use, and before
// whatever restores zeros in its results' padding.
func (b *Builder) ApplyAll(op *Op, attrs Attrs, declared []Type, in ...*Value) []*Value {
	return slices.Clone(b.apply(op, attrs, declared, in...))
}

// apply is ApplyAll, but the list that it returns may be the node's own.
func (b *Builder) apply(op *Op, attrs Attrs, declared []Type, in ...*Value) []*Value {
	attrs = b.rounded(op, op.orZero(attrs))
	found := b.infer(op, attrs, declared, in)
	if found.operands != nil {
		in = b.reshardOperands(op, in, found.operands)
	}
	out := b.appendNode(op, attrs, in, found.results, found.locals).Out
	if len(found.dirty) == 0 || b.exact {
		return out
	}
	out = slices.Clone(out)
	for _, at := range found.dirty {
		out[at.result] = b.zeroPadding(out[at.result], at.dim)
	}
	return out
}

// reshardOperands brings each operand to the layout that the op needs.
func (b *Builder) reshardOperands(op *Op, in []*Value, needed []Type) []*Value {
	ready := slices.Clone(in)
	for i, t := range needed {
		if in[i].Type.SameLayout(t) {
			continue
		}
		if b.exact {
			b.op = op.Name
			b.failOp(typesOf(in), "operand %d must first become %s; leave out the result's type to have that inserted",
				i+1, b.mesh.Format(t))
		}
		ready[i] = b.reshard(in[i], t, purpose(op.Name))
	}
	return ready
}

// signature runs an op's meta rule, on the global types or on what one rank holds.
func (b *Builder) signature(op *Op, attrs Attrs, declared []Type, in []*Value, local bool) *Signature {
	b.op = op.Name
	s := &Signature{
		Attrs: op.orZero(attrs), Declared: declared, b: b, In: make([]Type, len(in)),
		factors: make([]factorInfo, 1, 8), operands: make([][]factor, len(in)),
	}
	for i, v := range in {
		if s.In[i] = v.Type; local {
			s.In[i] = Type{DType: v.Type.DType, Shape: v.Local}
		}
	}
	for _, t := range declared {
		if err := t.validate(); err != nil {
			b.failOp(nil, "%v", err)
		}
	}
	if local {
		s.Declared = make([]Type, len(declared))
		for i, t := range declared {
			s.Declared[i] = Type{DType: t.DType, Shape: t.LocalShape()}
		}
	}
	if least, most := op.Operands[0], op.Operands[1]; len(in) < least || most >= 0 && len(in) > most {
		s.require(false, "it cannot take %d operands", len(in))
	}
	if !op.takes(s.Attrs) {
		s.require(false, "it cannot take attributes of type %T", attrs)
	}
	s.require(!op.Declared || len(declared) > 0, "it needs the type of its result")
	op.Meta(s)
	return s
}

// shapes returns the dtype and shape of each result, with no layout.
func (s *Signature) shapes() []Type {
	if s.computed != nil {
		return s.computed
	}
	types := make([]Type, len(s.results))
	for i, r := range s.results {
		types[i] = Type{DType: r.dtype, Shape: make([]int64, len(r.factors))}
		for d, f := range r.factors {
			types[i].Shape[d] = max(s.factors[f].size, 1)
		}
	}
	return types
}

// perRankResults checks declared types against the local shapes that the rule gave.
func (s *Signature) perRankResults(declared []Type, in []*Value) []Type {
	shapes := s.shapes()
	s.require(len(declared) == len(shapes), "it has %d results, not %d", len(shapes), len(declared))
	for i, t := range s.Declared {
		if t.DType != shapes[i].DType || !slices.Equal(t.Shape, shapes[i].Shape) {
			s.b.failOp(typesOf(in), "each rank gets %s, which is not its share of %s",
				s.b.mesh.Format(shapes[i]), s.b.mesh.Format(declared[i]))
		}
	}
	return declared
}

// emit appends a node with the given results, and asks no rule.
func (b *Builder) emit(op *Op, attrs Attrs, in []*Value, out []Type) *Node {
	b.op = op.Name
	return b.appendNode(op, attrs, in, out, b.localShapes(out, in))
}

// localShapes refuses the types that no result can have.
func (b *Builder) localShapes(results []Type, in []*Value) [][]int64 {
	locals := make([][]int64, len(results))
	for i, t := range results {
		if err := t.validate(); err != nil {
			b.failOp(typesOf(in), "%v", err)
		}
		locals[i] = t.LocalShape()
	}
	return locals
}

func (b *Builder) appendNode(op *Op, attrs Attrs, in []*Value, out []Type, locals [][]int64) *Node {
	g := b.graph
	switch {
	case b.done:
		b.Fail("%s: the trace that this value belongs to has ended", op.Name)
	case len(g.Nodes) >= MaxNodes:
		b.Fail("the graph is past the limit of %d nodes", MaxNodes)
	}
	for _, v := range in {
		if v.Node.ID == retracted {
			b.Fail("%s: a value from inside a formula (%s) is used outside it; return it instead", op.Name, v.Node.Pos)
		}
		if !g.reachable(v, b.Section) {
			b.Fail("%s: a value from inside a loop (%s) is used after it; only sums leave a loop", op.Name, v.Node.Pos)
		}
	}
	n := allocateNode(in, len(out))
	n.Op, n.Attrs, n.Context = op, op.orZero(attrs), b.Context
	for i, v := range n.Out {
		v.Type, v.Local = out[i], locals[i]
	}
	if op.Class == Collective {
		if b.purpose != handWritten {
			n.Inserted, n.Why = true, b.explain(n)
		}
		if n.Inserted && b.subject.Value != nil {
			g.Subjects[n] = b.subject
		}
		n.Effect = n.impliedEffect(nil)
	}
	if op.Class == Leaf || op.Class == Sink {
		b.claimName(n)
	}
	g.Append(n)
	return n
}

// zeroPadding restores the invariant that padding along dimension d holds zeros.
func (b *Builder) zeroPadding(x *Value, d int) *Value {
	t := Type{DType: I64, Shape: slices.Repeat([]int64{1}, len(x.Type.Shape)-d)}
	t = t.WithSize(0, x.Type.Shape[d]).WithDim(0, x.Type.Dim(d))
	valid := b.Cast(b.Declare(Iota, IotaAttrs{Start: 1}, t), Bool)
	// The select's own padding needs no second mask: its operands' is zero.
	zero := b.Scalar(x.Type.DType, 0)
	return b.emit(Select, nil, []*Value{valid, x, zero}, []Type{x.Type}).Out[0]
}

func typesOf(values []*Value) []Type {
	types := make([]Type, len(values))
	for i, v := range values {
		types[i] = v.Type
	}
	return types
}
