package ir

import "slices"

// Products, reductions and lookups. Each accumulates in at least f32.
var (
	// MatMul multiplies [batch..., m, k] by [batch..., k, n].
	MatMul = declare("matmul")
	// Fold removes Dims, which are adjacent, by combining their elements with Reducer.
	Fold = declare("fold")
	// Gather(indices, table) picks rows of the table. An index outside this rank's window of the
	// rows gives zeros.
	Gather = declare("gather")
	// Scatter(indices, rows) adds each row to the declared table at its index, in index order, and
	// skips indices outside this rank's window. The table has the rows' wide dtype.
	Scatter = declare("scatter")
)

// MatMulAttrs are the attributes of MatMul.
type MatMulAttrs struct {
	attrs
	DType    DType    `text:"dtype"` // of the result, if it is wider than the operands'
	Epilogue Epilogue `text:"bias addend running"`
	Rounding
}

// FoldAttrs are the attributes of Fold.
type FoldAttrs struct {
	attrs
	Reducer Reducer `text:"op"`
	Dims    []int   `text:"dims"`
	DType   DType   `text:"dtype"` // of the result, if it is wider than the operand's
}

// ScatterAttrs are the attributes of Scatter.
type ScatterAttrs struct {
	attrs
	Epilogue Epilogue `text:"addend running"`
}

// Fold gives the attributes of a Fold, or of the fold that ends a FusedFold.
func (n *Node) Fold() FoldAttrs {
	if a, fused := n.Attrs.(FusedFoldAttrs); fused {
		return a.FoldAttrs
	}
	return n.Attrs.(FoldAttrs)
}

func init() {
	MatMul.Def = Def{Operands: [2]int{2, 4}, Attrs: attrsOf[MatMulAttrs](), Overwrites: overwritesAddend,
		Meta: matMulMeta,
		Grad: func(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
			x, w, dy := n.In[0], n.In[1], b.Cast(dOut[0], n.In[0].Type.DType)
			grads := make([]*Value, 2)
			dyLeft, dyRight := n.Rounding().gradients()
			for _, added := range n.In[2:] {
				grads = append(grads, b.unbroadcast(dOut[0], added.Type.Shape))
			}
			if wanted[0] {
				grads[0] = b.Apply(MatMul, MatMulAttrs{Rounding: dyLeft}, dy, b.Flip(w))
			}
			switch {
			case !wanted[1]:
			case isFlip(w.Node): // so that x·Wᵀ gives W a dense gradient
				grads[1] = b.Flip(b.Apply(MatMul, MatMulAttrs{Rounding: dyLeft}, b.Flip(dy), x))
			default:
				grads[1] = b.Apply(MatMul, MatMulAttrs{Rounding: dyRight}, b.Flip(x), dy)
			}
			return grads
		},
		Flops: func(n *Node) float64 {
			return 2 * float64(n.Out[0].Elements()) * float64(n.In[0].Local[len(n.In[0].Local)-1])
		}}

	Fold.Def = Def{Operands: exactly(1), Attrs: attrsOf[FoldAttrs](), Meta: foldMeta, Grad: foldGrad}

	Gather.Def = Def{Operands: exactly(2),
		Meta: func(s *Signature) {
			s.requireIndex(0)
			s.requireDim(1, 0)
			indices, table := s.free(len(s.In[0].Shape)), s.free(len(s.In[1].Shape))
			if s.In[1].DType == Bool {
				table[0] = s.whole(0)
			}
			s.operand(0, indices...)
			s.operand(1, table...)
			s.result(s.In[1].DType, with(indices, table[1:]...)...)
			s.dirties(indices...)
			s.linear = []uint64{0b10}
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
			return []*Value{nil, b.Scatter(n.In[0], dOut[0], n.In[1].Type)}
		},
		Bytes: func(n *Node) float64 { return 2 * float64(n.Out[0].Bytes()) }}

	Scatter.Def = Def{Operands: [2]int{2, 3}, Attrs: attrsOf[ScatterAttrs](), Declared: true, Overwrites: overwritesAddend,
		Meta: func(s *Signature) {
			t := s.Declared[0]
			s.requireIndex(0)
			s.require(len(t.Shape) > 0 && s.In[1].DType != Bool, "it needs a table of numbers")
			indices, row := s.free(len(s.In[0].Shape)), s.free(len(t.Shape)-1)
			s.operand(0, indices...)
			s.operand(1, with(indices, row...)...)
			s.result(Wide(s.In[1].DType), with([]factor{s.fixed(t.Shape[0], t.Dim(0))}, row...)...)
			s.linear = []uint64{0b10}
			s.epilogue(2)
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
			return []*Value{nil, b.Cast(b.Apply(Gather, nil, n.In[0], dOut[0]), n.In[1].Type.DType), dOut[0]}[:len(n.In)]
		},
		Bytes: func(n *Node) float64 {
			touched := float64(n.In[1].Bytes() + 2*n.In[1].Elements()*n.Out[0].Type.DType.Size())
			if n.Epilogue().Has(AddTensor) {
				return touched
			}
			return touched + float64(n.Out[0].Bytes())
		}}
}

func matMulMeta(s *Signature) {
	rank := len(s.In[0].Shape)
	s.requireFloat()
	s.requireDType(s.In[0].DType, 1)
	s.require(rank >= 2, "it needs matrices")
	s.requireRounding(s.Attrs.(MatMulAttrs).Rounding)
	batch, f := s.free(rank-2), s.free(3)
	m, k, n := f[0], f[1], f[2]
	s.operand(0, with(batch, m, k)...)
	s.operand(1, with(batch, k, n)...)
	s.result(s.outputDType(s.Attrs.(MatMulAttrs).DType, s.In[0].DType), with(batch, m, n)...)
	s.linear = []uint64{0b01, 0b10}
	s.epilogue(2)
}

func isFlip(n *Node) bool {
	a, _ := n.Attrs.(TransposeAttrs)
	return len(a.Order) >= 2 && slices.Equal(a.Order, flipOrder(len(a.Order)))
}

func flipOrder(rank int) []int { return append(Iotas(rank-2), rank-1, rank-2) }

// Flip swaps the last two dimensions.
func (b *Builder) Flip(x *Value) *Value { return b.Transpose(x, flipOrder(len(x.Local))) }

// Scatter adds rows into a table of zeros that has the shape and row sharding of like.
func (b *Builder) Scatter(indices, rows *Value, like Type) *Value {
	t := Type{DType: Wide(rows.Type.DType), Shape: like.Shape}.WithDim(0, like.Dim(0))
	return b.Cast(b.Declare(Scatter, nil, t, indices, rows), rows.Type.DType)
}

func foldMeta(s *Signature) {
	a, in := s.Attrs.(FoldAttrs), s.free(len(s.In[0].Shape))
	dtype, kept := s.folded(a, s.In[0].DType, in)
	for _, d := range a.Dims {
		if a.Reducer != Sum && a.Reducer != SumSquares { // only sums have a partial form
			in[d] = s.whole(0)
		}
	}
	s.operand(0, in...)
	s.result(dtype, kept...)
	switch a.Reducer {
	case Sum:
		s.linear = []uint64{1}
	case Prod:
		s.dirties(in...)
	}
}

// folded gives the dtype and the factors that are left when terms are folded over a.Dims.
func (s *Signature) folded(a FoldAttrs, terms DType, factors []factor) (DType, []factor) {
	dims, reducer := a.Dims, a.Reducer
	s.require(len(dims) > 0, "it needs a dimension")
	s.require(terms != Bool || reducer == Max || reducer == Min, "bool has only max and min")
	for i, d := range dims {
		s.require(d >= 0 && d < len(factors), "there is no dimension %d", d)
		s.require(d == dims[0]+i, "dimensions %v are not adjacent", dims)
	}
	return s.outputDType(a.DType, terms), with(factors[:dims[0]], factors[dims[0]+len(dims):]...)
}

func foldGrad(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
	x, dims := n.In[0], n.Fold().Dims
	f := formula{b, x.Type.DType}
	kept := slices.Clone(x.Type.Shape)
	for _, d := range dims {
		kept[d] = 1
	}
	fold := func(v *Value, r Reducer) *Value { return b.Reshape(b.Reduce(v, r, dims), kept) }
	dy := b.Reshape(b.Cast(dOut[0], f.dtype), kept)
	switch n.Fold().Reducer {
	case Sum:
		return []*Value{b.Broadcast(dy, x.Type)}
	case SumSquares:
		return []*Value{f.mul(dy, f.mul(x, f.number(2)))}
	}
	return []*Value{f.reducedSlope(n.Fold().Reducer, x, b.Reshape(b.Cast(n.Out[0], f.dtype), kept), dy, fold)}
}

// reducedSlope is the gradient of y, the max, min or product of the terms x, given the means to
// combine values as the terms were.
func (f formula) reducedSlope(r Reducer, x, y, dy *Value, combine func(*Value, Reducer) *Value) *Value {
	narrow := f.dtype
	f.dtype = Wide(narrow) // counts and products leave the range of 16 bits
	if dy = f.Cast(dy, f.dtype); r != Prod {
		hit := f.Cast(f.of(Equal, x, y), f.dtype)
		return f.Cast(f.mul(dy, f.of(Div, hit, combine(hit, Sum))), narrow)
	}
	x = f.Cast(x, f.dtype)
	// The product of the other terms, without dividing by zero.
	zero := f.of(Equal, x, f.number(0))
	isZero, nonZero := f.Cast(zero, f.dtype), f.of(Select, zero, f.number(1), x)
	othersNonZero := f.of(Equal, combine(isZero, Sum), isZero)
	return f.Cast(f.mul(dy, f.of(Select, othersNonZero, f.of(Div, combine(nonZero, Prod), nonZero), f.number(0))), narrow)
}

// Reduce removes the given ascending dimensions, one run of adjacent ones at a time. Squares are
// summed into the wide dtype.
func (b *Builder) Reduce(x *Value, r Reducer, dims []int) *Value {
	for len(dims) > 0 {
		start := len(dims) - 1
		for start > 0 && dims[start-1] == dims[start]-1 {
			start--
		}
		attrs := FoldAttrs{Reducer: r, Dims: dims[start:]}
		if r == SumSquares {
			attrs.DType, r = Wide(x.Type.DType), Sum
		}
		x, dims = b.Apply(Fold, attrs, x), dims[:start]
	}
	return x
}
