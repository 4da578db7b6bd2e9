package ir

// RotaryMatMul(x [m, k], w [k, n], cos, sin [seq, size/2]) is a MatMul whose columns are cut into several results, as for
// queries, keys and values. The first few hold heads of that size, which it turns as Rotary does, taking the rows as
// sequences one after another. More pairs of factors may stand before the angles, and the products are summed.
// Only passes make it, so it has no gradient.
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
	RotaryMatMul.Def = Def{Operands: [2]int{4, 2*MaxPairs + 2}, Attrs: attrsOf[RotaryMatMulAttrs](), Meta: rotaryMatMulMeta, Flops: pairsFlops}
}

func rotaryMatMulMeta(s *Signature) {
	a, dtype, angles := s.Attrs.(RotaryMatMulAttrs), s.In[0].DType, len(s.In)-2
	s.requireFloat()
	s.require(angles%2 == 0, "its factors must come in pairs")
	s.requireDType(Wide(dtype), angles, angles+1)
	m, n := s.pairs(angles)
	seq, half := s.whole(0), s.whole(0)
	s.operand(angles, seq, half)
	s.operand(angles+1, seq, half)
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
