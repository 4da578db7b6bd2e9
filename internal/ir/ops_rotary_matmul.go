package ir

// RotaryMatMul(x [m, k], w [k, n], cos, sin [seq, size/2]) is a MatMul whose columns are cut into several results, as for
// queries, keys and values. The first few hold heads of that size, which it turns as Rotary does, taking the rows as
// sequences one after another. Only passes make it, so it has no gradient.
var RotaryMatMul = declare("rotary_matmul")

// RotaryMatMulAttrs are the attributes of RotaryMatMul.
type RotaryMatMulAttrs struct {
	attrs
	Widths []int `text:"widths"` // of the results
	Turned int   `text:"turned"` // results
}

// MaxRotaryResults is the most results of a RotaryMatMul.
const MaxRotaryResults = 3

func init() {
	RotaryMatMul.Def = Def{Operands: exactly(4), Attrs: attrsOf[RotaryMatMulAttrs](), Meta: rotaryMatMulMeta, Flops: leadingProductFlops}
}

func rotaryMatMulMeta(s *Signature) {
	a, dtype := s.Attrs.(RotaryMatMulAttrs), s.In[0].DType
	s.requireFloat()
	s.requireDType(dtype, 1)
	s.requireDType(Wide(dtype), 2, 3)
	m, k, n, seq, half := s.whole(0), s.whole(0), s.whole(0), s.whole(0), s.whole(0)
	s.operand(0, m, k)
	s.operand(1, k, n)
	s.operand(2, seq, half)
	s.operand(3, seq, half)
	s.require(s.factors[m].size%s.factors[seq].size == 0, "its rows must be whole sequences")
	s.require(a.Turned >= 1 && a.Turned <= len(a.Widths) && len(a.Widths) <= MaxRotaryResults,
		"it has up to %d results, and turns at least one", MaxRotaryResults)
	left := s.factors[n].size
	for i, width := range a.Widths {
		s.require(width > 0 && int64(width) <= left, "its widths must add up to its columns")
		s.require(i >= a.Turned || int64(width)%(2*s.factors[half].size) == 0, "what it turns must be whole heads")
		s.result(dtype, m, s.whole(int64(width)))
		left -= int64(width)
	}
	s.require(left == 0, "its widths must add up to its columns")
}
