package ir

import (
	"hash/fnv"
	"slices"
)

// The ops at a graph's edges, and those that make values from positions.
var (
	// Input is a named tensor that the caller sets.
	Input = declare("input")
	// State is a named tensor that lasts from step to step. It starts as Mean + Std × a standard
	// normal draw.
	State = declare("state")
	// Const holds Values, row-major, on every rank.
	Const = declare("const")
	// Key is the i64 that seeds a step's random numbers: a hash of the seed and the step number.
	Key = declare("key")
	// Output hands a named result to the caller.
	Output = declare("output")
	// Update replaces the named state when the step ends.
	Update = declare("update")
	// Iota is Start plus each element's global index along Dim. Like Random, it writes zeros in padding.
	Iota = declare("iota")
	// Random(key, trip) is uniform on [0, 1) or, if Normal, Mean + Std × a standard normal draw. An
	// element depends on the key, Salt, and trip × the global size + its global index, and so not
	// on the layout. Ranks that hold varying data also mix in their coordinate.
	Random = declare("random")
)

// NameAttrs are the attributes of Input, Output and Update.
type NameAttrs struct {
	attrs
	Name string `text:"name"`
}

// StateAttrs are the attributes of State.
type StateAttrs struct {
	attrs
	Name string  `text:"name"`
	Mean float64 `text:"mean"`
	Std  float64 `text:"std"`
}

// ConstAttrs are the attributes of Const.
type ConstAttrs struct {
	attrs
	Values []float64 `text:"values"`
}

// IotaAttrs are the attributes of Iota.
type IotaAttrs struct {
	attrs
	Dim   int   `text:"dim"`
	Start int64 `text:"start"`
}

// RandomAttrs are the attributes of Random.
type RandomAttrs struct {
	attrs
	Salt   uint64  `text:"salt"`
	Normal bool    `text:"normal"`
	Mean   float64 `text:"mean"`
	Std    float64 `text:"std"`
}

// Name is that of the input, state or output that the node declares or updates, or else empty.
func (n *Node) Name() string {
	switch a := n.Attrs.(type) {
	case NameAttrs:
		return a.Name
	case StateAttrs:
		return a.Name
	}
	return ""
}

// Constant is the elements of a Const, or nil for any other node.
func (n *Node) Constant() []float64 {
	a, _ := n.Attrs.(ConstAttrs)
	return a.Values
}

// MaxConstElements bounds a constant. Larger data is an input.
const MaxConstElements = 1 << 16

func init() {
	declared := func(s *Signature) {
		s.require(len(s.Declared) == 1, "it has one result")
		s.require(len(s.Declared[0].Partial) == 0, "it cannot be a partial sum")
		s.computed = s.Declared
	}
	Input.Def = Def{Class: Leaf, Attrs: attrsOf[NameAttrs](), Declared: true, Meta: declared}
	State.Def = Def{Class: Leaf, Attrs: attrsOf[StateAttrs](), Declared: true,
		Meta: func(s *Signature) {
			declared(s)
			a := s.Attrs.(StateAttrs)
			s.require(a.Std == 0 && a.Mean == 0 || s.Declared[0].DType.IsFloat(),
				"only floating-point state can start as other than zero")
		}}
	Const.Def = Def{Class: Leaf, Attrs: attrsOf[ConstAttrs](), Declared: true,
		Meta: func(s *Signature) {
			declared(s)
			t, count := s.Declared[0], len(s.Attrs.(ConstAttrs).Values)
			s.require(t.SameLayout(Type{Varying: t.Varying}), "a constant cannot be sharded")
			s.require(count <= MaxConstElements, "%d values are past the limit of %d; use an input", count, MaxConstElements)
			s.require(int64(count) == Product(t.Shape), "%d values do not fill shape %v", count, t.Shape)
		}}
	Key.Def = Def{Class: Leaf, Meta: func(s *Signature) { s.computed = []Type{{DType: I64}} }}

	sink := func(s *Signature) { s.require(len(s.In[0].Partial) == 0, "a partial sum must be reduced first") }
	Output.Def = Def{Class: Sink, Operands: exactly(1), Attrs: attrsOf[NameAttrs](), Meta: sink}
	Update.Def = Def{Class: Sink, Operands: exactly(1), Attrs: attrsOf[NameAttrs](), Meta: sink}

	Iota.Def = Def{Attrs: attrsOf[IotaAttrs](), Declared: true,
		Meta: func(s *Signature) {
			declared(s)
			t, dim := s.Declared[0], s.Attrs.(IotaAttrs).Dim
			s.require(t.DType != Bool, "it cannot count in bool")
			s.require(dim >= 0 && dim < len(t.Shape), "shape %v has no dimension %d", t.Shape, dim)
		}}
	Random.Def = Def{Operands: exactly(2), Attrs: attrsOf[RandomAttrs](), Declared: true,
		Meta: func(s *Signature) {
			declared(s)
			s.requireDType(I64, 0, 1)
			s.operand(0)
			s.operand(1)
			s.require(s.Declared[0].DType.IsFloat(), "the result must be floating-point")
		}}
}

// claimName keeps names unique, and holds an update to the type of its state.
func (b *Builder) claimName(n *Node) {
	name := n.Name()
	switch {
	case n.Op == Const || n.Op == Key:
		return
	case name == "":
		b.Fail("%s: it needs a name", n.Op.Name)
	case b.graph.Loops(b.Section) || b.loop.index != nil:
		b.Fail("%s %q: it must stand outside the loop over micro-batches, whose body a training's loss is", n.Op.Name, name)
	case n.Op != Update:
		if other := b.names[name]; other != nil {
			b.Fail("%s %q: the name is taken by the %s at %s", n.Op.Name, name, other.Op.Name, other.Pos)
		}
		b.names[name] = n
		return
	case b.updated[name]:
		b.Fail("update %q: the state is already updated", name)
	}
	if want := b.state(name).Type; !n.In[0].Type.Equal(want) {
		b.Fail("update %q: the state is %s and the new value %s", name, b.mesh.Format(want), b.mesh.Format(n.In[0].Type))
	}
	b.updated[name] = true
}

func (b *Builder) state(name string) *Value {
	n := b.names[name]
	if n == nil || n.Op != State {
		b.Fail("update: there is no state named %q", name)
	}
	return n.Out[0]
}

// Scalar is a constant with no dimensions.
func (b *Builder) Scalar(d DType, x float64) *Value {
	return b.Declare(Const, ConstAttrs{Values: []float64{x}}, Type{DType: d})
}

// Full is a value of the given type, never a partial sum, with x in every element.
func (b *Builder) Full(t Type, x float64) *Value {
	t.Partial = nil
	return b.Broadcast(b.Scalar(t.DType, x), t)
}

// Coord is each rank's coordinate on the axes, as an i64 known at run time.
func (b *Builder) Coord(axes Axes) *Value {
	t := Type{DType: I64, Shape: []int64{int64(axes.Size())}, Dims: []Dim{{Parts: b.mesh.Split(axes)}}}
	return b.Reshape(b.Localize(b.Declare(Iota, nil, t), axes), nil)
}

// Draw is a fresh random tensor of the given type; see Random.
func (b *Builder) Draw(t Type, attrs RandomAttrs) *Value {
	b.loop.draws++
	attrs.Salt, t.Partial = b.loop.draws, nil
	trip := b.loop.index
	if trip == nil {
		trip = b.Scalar(I64, 0)
	}
	return b.Declare(Random, attrs, t, b.Apply(Key, nil), trip)
}

// NameSalt is the Salt with which the named state is first drawn, so that initial values depend
// on neither the layout nor the order of tracing.
func NameSalt(name string) uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(name))
	return h.Sum64()
}

// Output hands x to the caller, reduced if it is a partial sum.
func (b *Builder) Output(name string, x *Value) {
	b.ApplyAll(Output, NameAttrs{Name: name}, nil, b.Resolve(x, "the output "+name))
}

// Update replaces the named state with x when the step ends.
func (b *Builder) Update(name string, x *Value) {
	want := b.state(name).Type
	if differs := x.Type.Varying.Minus(want.Varying); len(differs) > 0 {
		b.Fail("update %q: the new value differs between the ranks of %s but the state does not; "+
			"is a gradient unreduced?", name, b.mesh.AxesName(differs))
	}
	if x.Type.DType == want.DType && slices.Equal(x.Type.Shape, want.Shape) {
		x = b.reshard(x, want, "its update")
	}
	b.ApplyAll(Update, NameAttrs{Name: name}, nil, b.unlessOverflowed(b.state(name), x))
}
