package ir

import "slices"

// Fused applies the elementwise ops of its Body in one launch.
var Fused = declare("fused")

// CastAttrs are the attributes of Cast.
type CastAttrs struct {
	attrs
	DType DType `text:"dtype"`
}

// FusedAttrs are the attributes of Fused.
type FusedAttrs struct {
	attrs
	Body *Region `text:"body"`
}

// A Region is a sub-graph on scalars. Its values are numbered: first the node's operands, then
// one for each step.
type Region struct {
	Steps   []Step
	Results []int
}

// A Step is an elementwise op, or a Const, inside a Region.
type Step struct {
	Op     *Op
	DType  DType
	Args   []int
	Number float64
}

func init() {
	for _, table := range []map[*Op]Scalar{arithmetic(), transcendental(), logic()} {
		for op, row := range table {
			op.Def = Def{Class: Elementwise, Operands: exactly(row.arity), Scalar: &row, Overwrites: overwritesAny,
				Meta: func(s *Signature) { elementwiseMeta(s, op) }}
			if row.slope != nil {
				op.Grad = elementwiseGrad
			}
		}
	}
	Cast.Attrs = attrsOf[CastAttrs]()
	Fused.Def = Def{Class: Elementwise, Operands: [2]int{1, -1}, Attrs: attrsOf[FusedAttrs](), Overwrites: overwritesAny,
		Meta: func(s *Signature) { fusedMeta(s, s.Attrs.(FusedAttrs).Body) }}
}

// fusedMeta types a region, and returns the factors of its results.
func fusedMeta(s *Signature, body *Region) []factor {
	s.require(body != nil, "it needs a body")
	common := s.broadcast()
	s.dirties(common...)
	regionResults(s, body, dtypesOf(s.In), common...)
	return common
}

// regionResults checks a region against the dtypes of its operands, and adds its results, all made of the given factors.
func regionResults(s *Signature, body *Region, dtypes []DType, common ...factor) {
	for _, step := range body.Steps {
		if step.Op != Const {
			args := make([]DType, len(step.Args))
			for i, arg := range step.Args {
				s.require(arg >= 0 && arg < len(dtypes), "its body reads a value that it lacks")
				args[i] = dtypes[arg]
			}
			s.require(s.scalarDType(step.Op, step.DType, args) == step.DType, "its body mistypes %s", step.Op.Name)
		}
		dtypes = append(dtypes, step.DType)
	}
	for _, r := range body.Results {
		s.require(r >= 0 && r < len(dtypes), "its body returns a value that it lacks")
		s.result(dtypes[r], common...)
	}
	s.require(len(s.results) > 0, "its body returns nothing")
}

func dtypesOf(types []Type) []DType {
	dtypes := make([]DType, len(types))
	for i, t := range types {
		dtypes[i] = t.DType
	}
	return dtypes
}

// scalarDType checks the operand types of an elementwise op and returns its result's.
func (s *Signature) scalarDType(op *Op, castTo DType, args []DType) DType {
	row := op.Scalar
	s.require(row != nil && len(args) == row.arity, "%s cannot be applied to these elements", op.Name)
	d := args[len(args)-1]
	if op == Select {
		s.require(args[0] == Bool, "the condition must be bool")
		args = args[1:]
	}
	s.require(args[0] == d, "the operands must have one dtype; cast one")
	switch {
	case op == Cast:
		s.require(castTo.valid(), "it needs a dtype")
		return castTo
	case row.logical:
		s.require(d == Bool, "the operands must be bool")
	case row.Int == nil:
		s.require(d.IsFloat(), "the operands must be floating-point")
	case op != Select && op != Equal:
		s.require(d != Bool, "the operands must be numbers")
	}
	if row.predicate {
		return Bool
	}
	return d
}

func elementwiseMeta(s *Signature, op *Op) {
	row := op.Scalar
	cast, _ := s.Attrs.(CastAttrs)
	dtype := s.scalarDType(op, cast.DType, dtypesOf(s.In))
	common := s.broadcast()
	s.result(dtype, common...)
	for _, f := range common {
		holders := 0
		for _, factors := range s.operands {
			if slices.Contains(factors, f) {
				holders++
			}
		}
		if row.zeros == zeroNever || row.zeros == zeroIfAll && holders < len(s.In) {
			s.dirties(f)
		}
	}
	// Integer division and casts to or from integers round, so they do not distribute over sums.
	if floats := dtype.IsFloat() && s.In[len(s.In)-1].DType.IsFloat(); floats || op != Div && op != Cast {
		s.linear = row.linear
	}
}

func elementwiseGrad(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
	grads := make([]*Value, len(n.In))
	f := formula{b, n.Out[0].Type.DType}
	for i, x := range n.In {
		if wanted[i] {
			grads[i] = b.unbroadcast(n.Op.Scalar.slope(f, i, dOut[0], n.Out[0], n.In), x.Type.Shape)
		}
	}
	return grads
}

// formula abbreviates elementwise arithmetic in one dtype.
type formula struct {
	*Builder
	dtype DType
}

func (f formula) of(op *Op, in ...*Value) *Value { return f.Apply(op, nil, in...) }
func (f formula) mul(x, y *Value) *Value         { return f.of(Mul, x, y) }
func (f formula) number(x float64) *Value        { return f.Scalar(f.dtype, x) }

// Cast converts x, unless it has that dtype already.
func (b *Builder) Cast(x *Value, d DType) *Value {
	if x.Type.DType == d {
		return x
	}
	return b.Apply(Cast, CastAttrs{DType: d}, x)
}

// Region gives any elementwise node as a region, so that a backend needs one kernel for them all.
func (n *Node) Region() *Region {
	op := n.Op
	switch op {
	case Fused:
		return n.Attrs.(FusedAttrs).Body
	case FusedFold:
		return n.Attrs.(FusedFoldAttrs).Body
	case FindScale:
		return n.Attrs.(FindScaleAttrs).Body
	case Quantize:
		return n.Attrs.(QuantizeAttrs).Body
	case Accumulate:
		op = Add
	}
	step := Step{Op: op, DType: n.Out[0].Type.DType, Args: []int{0, 1, 2}[:len(n.In)]}
	return &Region{Steps: []Step{step}, Results: []int{len(n.In)}}
}
