package ir

import "slices"

// The ops of a mixture of experts. Shapes stay static: how many rows go where is data on the device.
var (
	// SortIDs(ids [n]) sorts stably, with the ids outside 0 to Groups-1 last. It gives, in i32, the place
	// of each id [n], the id at each place [n], and where each value's run ends [Groups].
	SortIDs = declare("sort_ids")
	// Permute(indices [n], rows [m, ...], inverse [m]) is a Gather that picks no row twice, given where
	// each row goes. Its gradient is then a gather too.
	Permute = declare("permute")
	// GroupedMatMul(rows [r, k], weights [n, groups, k], ends [groups]) multiplies each group's run of
	// rows by the transpose of its matrix; if Untransposed, weights is [k, groups, n] instead.
	// The rows after the last run give zeros. Rows and weights in 8 bits give bf16, and their two scales follow
	// the ends and any indices. Such weights are never Untransposed.
	GroupedMatMul = declare("grouped_matmul")
	// GroupedOuter(dy [r, n], rows [r, k], ends) is [n, groups, k]: dyᵀ·rows over each run, plus any addend.
	GroupedOuter = declare("grouped_outer")
)

// SortIDsAttrs are the attributes of SortIDs.
type SortIDsAttrs struct {
	attrs
	Groups int64 `text:"size"`
}

// GroupedMatMulAttrs are the attributes of GroupedMatMul.
type GroupedMatMulAttrs struct {
	attrs
	// ExpectedRows, unless 0, is how many rows the runs are expected to cover. Only the price depends on it.
	ExpectedRows int64 `text:"size"`
	// EvenRows, unless 0, is the mean of that over all ranks, where ExpectedRows is the busiest rank's.
	EvenRows     int64 `text:"even"`
	Untransposed bool  `text:"inverse"`
	// If Gathered, a fourth operand [r] picks the rows from the first, as the indices of a Gather do.
	Gathered bool `text:"gathered"`
	// Body, if set, makes the results. Its operands are the product's columns, cut into Parts equal parts,
	// and then the node's further operands, which have the shape of a part.
	Body  *Region `text:"body"`
	Parts int     `text:"parts"`
	Rounding
}

// GroupedOuterAttrs are the attributes of GroupedOuter.
type GroupedOuterAttrs struct {
	attrs
	ExpectedRows int64    `text:"size"`
	EvenRows     int64    `text:"even"`
	DType        DType    `text:"dtype"` // of the result, if it is wider than the operands'
	Epilogue     Epilogue `text:"addend running"`
}

// MaxColumnParts bounds the Parts of a GroupedMatMul. Two serve a gated activation.
const MaxColumnParts = 2

// A GroupedForm is what a kernel needs to know of either grouped product.
type GroupedForm struct {
	Outer, Transposed, Gathered bool
	// Sum is the type to which the product is rounded.
	Sum DType
	// Body is never nil. Its operands are the Parts, and then the node's from FirstExtra on.
	Body              *Region
	Parts, FirstExtra int
	// FirstScale is the operand that scales the rows, and the next scales the weights. It is 0 unless they are in 8 bits.
	FirstScale int
	// Rows is how many the runs are expected to cover.
	Rows int64
}

// Fuses reports whether there is more to do than the bare product.
func (f GroupedForm) Fuses() bool { return f.Gathered || f.Body != identity }

var identity = &Region{Results: []int{0}}

// GroupedForm describes a GroupedMatMul or a GroupedOuter.
func (n *Node) GroupedForm() GroupedForm {
	f := GroupedForm{Sum: n.In[0].Type.DType, Body: identity, Parts: 1, FirstExtra: 3}
	var expected int64
	switch a := n.Attrs.(type) {
	case GroupedMatMulAttrs:
		f.Transposed, f.Gathered, f.Rows, expected = !a.Untransposed, a.Gathered, n.Out[0].Local[0], a.ExpectedRows
		if a.Body != nil {
			f.Body, f.Parts = a.Body, a.Parts
		}
	case GroupedOuterAttrs:
		f.Outer, f.Sum, f.Rows, expected = true, n.Out[0].Type.DType, n.In[0].Local[0], a.ExpectedRows
		if a.Epilogue.Has(AddTensor) {
			f.Body = &Region{Steps: []Step{{Op: Add, DType: f.Sum, Args: []int{0, 1}}}, Results: []int{2}}
		}
	}
	if f.Gathered {
		f.FirstExtra++
	}
	if n.In[0].Type.DType.IsFloat8() {
		f.Sum, f.FirstScale, f.FirstExtra = BF16, f.FirstExtra, f.FirstExtra+2
	}
	if expected > 0 {
		f.Rows = min(f.Rows, expected)
	}
	return f
}

// MaxGroups bounds the values that SortIDs tells apart, and the groups of a product.
const MaxGroups = 4096

func init() {
	SortIDs.Def = Def{Operands: exactly(1), Attrs: attrsOf[SortIDsAttrs](),
		Meta: func(s *Signature) {
			groups := s.Attrs.(SortIDsAttrs).Groups
			s.require(groups >= 1 && groups <= MaxGroups, "%d values are outside 1 to %d", groups, MaxGroups)
			n := s.whole(0)
			s.requireDType(I32, 0)
			s.operand(0, n)
			s.require(s.In[0].Shape[0] < 1<<30, "it sorts fewer than 2^30 ids")
			s.result(I32, n)
			s.result(I32, n)
			s.result(I32, s.whole(groups))
		}}

	Permute.Def = Def{Operands: exactly(3), Bytes: func(n *Node) float64 { return 2 * float64(n.Out[0].Bytes()) },
		Meta: func(s *Signature) {
			s.requireDType(I32, 0, 2)
			s.requireDim(1, 0)
			n, m, row := s.whole(0), s.whole(0), s.free(len(s.In[1].Shape)-1)
			s.operand(0, n)
			s.operand(1, with([]factor{m}, row...)...)
			s.operand(2, m)
			s.result(s.In[1].DType, with([]factor{n}, row...)...)
			s.linear = []uint64{0b010}
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
			return []*Value{nil, b.Apply(Permute, nil, n.In[2], dOut[0], n.In[0]), nil}
		}}

	GroupedMatMul.Def = Def{Operands: [2]int{3, -1}, Attrs: attrsOf[GroupedMatMulAttrs](), Meta: groupedMatMulMeta,
		Flops: groupedFlops, Bytes: groupedBytes,
		Grad: func(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
			x, w, ends, dy, grads := n.In[0], n.In[1], n.In[2], dOut[0], make([]*Value, 3)
			a := n.Attrs.(GroupedMatMulAttrs)
			if form := n.GroupedForm(); form.Fuses() || form.FirstScale > 0 {
				b.Fail("a grouped_matmul that gathers, or has a body or scales, has no gradient")
			}
			if wanted[0] {
				back := GroupedMatMulAttrs{ExpectedRows: a.ExpectedRows, EvenRows: a.EvenRows, Untransposed: !a.Untransposed}
				back.Rounding, _ = a.gradients()
				grads[0] = b.Apply(GroupedMatMul, back, dy, w, ends)
			}
			if a.Untransposed {
				x, dy = dy, x
			}
			if wanted[1] {
				grads[1] = b.Apply(GroupedOuter, GroupedOuterAttrs{ExpectedRows: a.ExpectedRows, EvenRows: a.EvenRows}, dy, x, ends)
			}
			return grads
		}}
	GroupedOuter.Def = Def{Operands: [2]int{3, 4}, Attrs: attrsOf[GroupedOuterAttrs](), Flops: groupedFlops, Bytes: groupedBytes,
		Overwrites: overwritesAddend,
		Meta: func(s *Signature) {
			a, f := s.Attrs.(GroupedOuterAttrs), s.free(2)
			k, n := f[0], f[1]
			s.requireFloat()
			s.requireDType(s.In[0].DType, 1)
			rows, groups := groupedOperands(s)
			s.operand(0, rows, n)
			s.operand(1, rows, k)
			s.result(s.outputDType(a.DType, s.In[0].DType), n, groups, k)
			s.epilogue(3)
		}}
}

func groupedMatMulMeta(s *Signature) {
	a := s.Attrs.(GroupedMatMulAttrs)
	k, n := s.whole(0), s.whole(0) // A body is not linear, and its parts do not follow a sharding.
	if a.Body == nil {
		k, n = s.free(1)[0], s.free(1)[0]
	}
	rows, groups := groupedOperands(s)
	own := 3 // operands, before those of the body
	if a.Gathered {
		s.require(len(s.In) > own, "it needs the indices to gather by")
		s.requireDType(I32, own)
		s.operand(own, rows)
		s.require(s.In[own].Shape[0] < 1<<30, "it gathers fewer than 2^30 rows")
		s.operand(0, s.whole(0), k)
		own++
	} else {
		s.operand(0, rows, k)
	}
	sum := s.In[0].DType
	s.requireRounding(a.Rounding)
	if sum.IsFloat8() {
		s.require(!a.Untransposed, "weights in 8 bits must be [out, groups, in]")
		s.requireScales(own)
		sum, own, s.linear = BF16, own+2, nil
	} else {
		s.requireFloat()
		s.requireDType(sum, 1)
	}
	if a.Untransposed {
		s.operand(1, k, groups, n)
	} else {
		s.operand(1, n, groups, k)
	}
	if a.Body == nil {
		s.require(len(s.In) == own && a.Parts == 0, "without a body it takes %d operands, and no parts", own)
		s.result(sum, rows, n)
		return
	}
	columns := s.factors[n].size
	s.require(a.Parts >= 1 && a.Parts <= MaxColumnParts && columns%int64(a.Parts) == 0, "its columns must divide into 1 to %d parts", MaxColumnParts)
	part := s.whole(columns / int64(a.Parts))
	for i := own; i < len(s.In); i++ {
		s.operand(i, rows, part)
	}
	s.linear = nil
	regionResults(s, a.Body, append(slices.Repeat([]DType{sum}, a.Parts), dtypesOf(s.In[own:])...), rows, part)
}

func groupedOperands(s *Signature) (rows, groups factor) {
	s.requireDType(I32, 2)
	rows, groups = s.whole(0), s.whole(0)
	s.operand(2, groups)
	s.requireDim(0, 0)
	s.require(s.In[2].Shape[0] <= MaxGroups && s.In[0].Shape[0] < 1<<30, "it takes up to %d groups and 2^30 rows", MaxGroups)
	s.linear = []uint64{0b001, 0b010}
	return rows, groups
}

func groupedFlops(n *Node) float64 {
	weights := n.In[1]
	if n.Op == GroupedOuter {
		weights = n.Out[0]
	}
	return 2 * float64(n.GroupedForm().Rows) * float64(weights.Local[0]) * float64(weights.Local[2])
}

// MeanFlops is a node's Flops on the average rank. It is less only for experts that are priced as the busiest rank's.
func (n *Node) MeanFlops() float64 {
	var even int64
	switch a := n.Attrs.(type) {
	case GroupedMatMulAttrs:
		even = a.EvenRows
	case GroupedOuterAttrs:
		even = a.EvenRows
	}
	if even <= 0 {
		return n.Flops()
	}
	return n.Flops() * min(float64(even)/float64(n.GroupedForm().Rows), 1)
}

// groupedBytes leaves out the factors' rows after the last run, which are never read.
func groupedBytes(n *Node) (bytes float64) {
	form := n.GroupedForm()
	for i, v := range slices.Concat(n.In, n.Out) {
		if i == 0 || i == 1 && form.Outer {
			bytes += float64(v.Bytes() / v.Local[0] * min(form.Rows, v.Local[0]))
		} else {
			bytes += float64(v.Bytes())
		}
	}
	return bytes
}

// SpareBytes is the part of a GroupedMatMul's Bytes that is for the rows after the last run. They get results
// too, but no arithmetic goes on meanwhile. It is 0 for any other node.
func (n *Node) SpareBytes() (bytes float64) {
	if n.Op != GroupedMatMul {
		return 0
	}
	form := n.GroupedForm()
	for _, v := range slices.Concat(n.In[form.FirstExtra:], n.Out) {
		bytes += float64(v.Bytes() / v.Local[0] * (v.Local[0] - form.Rows))
	}
	return bytes
}
