package ir

import "slices"

// Products in 8 bits. Tracing only marks a product with its Rounding, so layouts, gradients and the early passes
// treat it as any other. The pass "quantize" then spells it out in these ops.
//
// A tensor in 8 bits stands for its elements times one f32 scale. Every scale is a power of two, so the choice of
// a scale changes no number that stays within the format's normal range.
var (
	// FindScale(least, x...) is the smallest scale, from least up, at which all the results of its Body fit
	// Format. It is +Inf if one of them is not finite, which makes NaN of every product that uses it.
	FindScale = declare("find_scale")
	// Quantize is a Fused whose results are in 8 bits, and may be stored transposed and padded.
	Quantize = declare("quantize")
	// ScaledMatMul(a [m, k], b [n, k], a's scale, b's scale) is a·bᵀ, for a and b in 8 bits.
	ScaledMatMul = declare("scaled_matmul")
)

// LeastScale serves a tensor of zeros. The product of two such scales is still a normal f32.
const LeastScale = 0x1p-60

// MaxTransposed bounds the transposed results of a Quantize, each of which passes through shared memory.
const MaxTransposed = 3

// A Rounding names the 8-bit formats to which a product's two factors are rounded. It is zero if they are not.
type Rounding struct {
	Left  DType `text:"left"`
	Right DType `text:"right"`
}

// ForwardRounding is that of the forward pass, which needs precision more than range.
var ForwardRounding = Rounding{E4M3, E4M3}

// IsSet reports whether the factors are rounded.
func (r Rounding) IsSet() bool { return r != Rounding{} }

// gradients gives the roundings of the products dy·right and left·dy. A gradient needs range more than precision.
func (r Rounding) gradients() (ofLeft, ofRight Rounding) {
	if !r.IsSet() {
		return r, r
	}
	return Rounding{E5M2, E4M3}, Rounding{E4M3, E5M2}
}

// Rounding is that of a MatMul or a GroupedMatMul, and zero for any other node.
func (n *Node) Rounding() Rounding {
	switch a := n.Attrs.(type) {
	case MatMulAttrs:
		return a.Rounding
	case GroupedMatMulAttrs:
		return a.Rounding
	}
	return Rounding{}
}

// NeedsFP8 reports whether the node multiplies in 8 bits, or is marked to.
func (n *Node) NeedsFP8() bool {
	isFloat8 := func(v *Value) bool { return v.Type.DType.IsFloat8() }
	return n.Rounding().IsSet() || slices.ContainsFunc(n.In, isFloat8) || slices.ContainsFunc(n.Out, isFloat8)
}

// NeedsFP8 reports whether any of the job's nodes does.
func (j *Job) NeedsFP8() bool {
	return slices.ContainsFunc(j.Programs, func(g *Graph) bool { return slices.ContainsFunc(g.Nodes, (*Node).NeedsFP8) })
}

// rounded marks a product that is traced while the builder's FP8 is set.
func (b *Builder) rounded(op *Op, given Attrs) Attrs {
	if !b.FP8 || b.Phase != Forward {
		return given
	}
	switch op {
	case MatMul:
		a := given.(MatMulAttrs)
		a.Rounding = ForwardRounding
		return a
	case GroupedMatMul:
		a := given.(GroupedMatMulAttrs)
		a.Rounding = ForwardRounding
		return a
	}
	return given
}

func (s *Signature) requireRounding(r Rounding) {
	if r.IsSet() {
		s.require(s.In[0].DType == BF16 && len(s.In[0].Shape) == 2, "in fp8 it takes matrices of bf16")
		s.requireFormats(r.Left, r.Right)
	}
}

func (s *Signature) requireFormats(left, right DType) {
	s.require(left.IsFloat8() && right.IsFloat8() && (left == E4M3 || right == E4M3), "one factor must be e4m3, and the other e4m3 or e5m2")
}

// requireScales describes the scales of the first two operands, which are in 8 bits.
func (s *Signature) requireScales(first int) {
	s.require(len(s.In) >= first+2, "it needs a scale for each factor")
	s.requireFormats(s.In[0].DType, s.In[1].DType)
	s.requireDType(F32, first, first+1)
	s.operand(first)
	s.operand(first + 1)
}

// scaleOfResult adds the scale of the first result in an 8-bit format, unless that is 0. A scale has no partial form.
func (s *Signature) scaleOfResult(format DType) {
	if format == 0 {
		return
	}
	s.require(format.IsFloat8() && Wide(s.results[0].dtype) == F32, "it finds a scale only for e4m3 or e5m2, and not from f64")
	for _, f := range s.results[0].factors {
		s.factors[f].fixed = true
	}
	s.result(F32)
}

// FindScaleAttrs are the attributes of FindScale. The body's operands are all of the node's, least included.
type FindScaleAttrs struct {
	attrs
	Format DType   `text:"dtype"`
	Body   *Region `text:"body"`
}

// QuantizeAttrs are the attributes of Quantize.
type QuantizeAttrs struct {
	attrs
	Body *Region `text:"body"`
	// Transposed lists the results whose first and last dimensions are swapped.
	Transposed []int `text:"transposed"`
	// Padding, unless empty, says for each result how many zeros end its rows.
	Padding []int `text:"padding"`
}

func init() {
	FindScale.Def = Def{Operands: [2]int{2, -1}, Attrs: attrsOf[FindScaleAttrs](), Overwrites: overwritesFirst,
		Meta: func(s *Signature) {
			a := s.Attrs.(FindScaleAttrs)
			s.require(a.Format.IsFloat8(), "its dtype must be e4m3 or e5m2")
			s.require(s.In[0].DType == F32 && len(s.In[0].Shape) == 0, "operand 1 must be an f32 scalar")
			tiledMeta(s, a.Body)
			for _, r := range s.results {
				s.require(Wide(r.dtype) == F32, "its body must give floats of at most 32 bits")
			}
			s.results = nil
			s.result(F32)
		}}

	Quantize.Def = Def{Operands: [2]int{1, -1}, Attrs: attrsOf[QuantizeAttrs](), Meta: quantizeMeta}

	ScaledMatMul.Def = Def{Operands: [2]int{4, 6}, Attrs: attrsOf[MatMulAttrs]("dtype", "bias addend running"),
		Overwrites: overwritesAddend,
		Meta: func(s *Signature) {
			m, k, n := s.whole(0), s.whole(0), s.whole(0)
			s.operand(0, m, k)
			s.operand(1, n, k)
			s.requireScales(2)
			s.result(s.outputDType(s.Attrs.(MatMulAttrs).DType, BF16), m, n)
			s.epilogue(4)
		},
		Flops: func(n *Node) float64 { return 2 * float64(n.Out[0].Elements()) * float64(n.In[0].Local[1]) }}
}

// tiledMeta types a region over a matrix, or a stack [rows, groups, columns], that every rank holds whole.
func tiledMeta(s *Signature, body *Region) {
	s.require(body != nil, "it needs a body")
	common := s.broadcast()
	s.require(len(common) == 2 || len(common) == 3, "it works on 2 or 3 dimensions")
	for _, f := range common {
		s.factors[f].fixed = true
	}
	regionResults(s, body, dtypesOf(s.In), common...)
}

func quantizeMeta(s *Signature) {
	a := s.Attrs.(QuantizeAttrs)
	tiledMeta(s, a.Body)
	s.require(len(a.Padding) == 0 || len(a.Padding) == len(s.results), "it needs a padding for each result, or for none")
	s.require(len(a.Transposed) <= MaxTransposed, "it transposes at most %d results", MaxTransposed)
	for _, i := range a.Transposed {
		s.require(i >= 0 && i < len(s.results), "it has no result %d to transpose", i)
	}
	for i := range s.results {
		r := &s.results[i]
		s.require(r.dtype.IsFloat8(), "its results must be e4m3 or e5m2")
		r.factors = slices.Clone(r.factors)
		if slices.Contains(a.Transposed, i) {
			slices.Reverse(r.factors)
		}
		if last := len(r.factors) - 1; len(a.Padding) > 0 {
			s.require(a.Padding[i] >= 0 && a.Padding[i] <= 1<<20, "a padding of %d is outside 0 to 2^20", a.Padding[i])
			r.factors[last] = s.whole(s.factors[r.factors[last]].size + int64(a.Padding[i]))
		}
	}
}
