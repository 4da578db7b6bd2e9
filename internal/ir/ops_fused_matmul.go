package ir

import "slices"

// FusedMatMul(x [m, k], w [k, n], others...) is a MatMul whose product goes through an elementwise body and is not
// stored. Only passes make it, so it has no gradient.
var FusedMatMul = declare("fused_matmul")

// FusedMatMulAttrs are the attributes of FusedMatMul.
type FusedMatMulAttrs struct {
	attrs
	// Body makes the results. Its operands are the product's columns, cut into Parts equal parts and rounded to the
	// factors' dtype, and then the node's further operands, which broadcast to the shape of a part.
	Body  *Region `text:"body"`
	Parts int     `text:"parts"`
	// If Totals, the body's last result is not stored. Its rows are summed instead, in the factors' wide dtype.
	Totals bool `text:"totals"`
	// MorePairs of factors follow the first, each with an inner dimension of its own, and the products are summed.
	MorePairs int `text:"more_pairs"`
}

// Factors counts the leading operands that are multiplied.
func (a FusedMatMulAttrs) Factors() int { return 2 + 2*a.MorePairs }

// SumOfProducts is the attributes of a FusedMatMul that only sums the products of so many pairs.
func SumOfProducts(pairs int) FusedMatMulAttrs {
	return FusedMatMulAttrs{Body: &Region{Results: []int{0}}, Parts: 1, MorePairs: pairs - 1}
}

// Factors are the operands of a product that are multiplied, pair by pair.
func (n *Node) Factors() []*Value {
	switch a := n.Attrs.(type) {
	case FusedMatMulAttrs:
		return n.In[:a.Factors()]
	case RotaryMatMulAttrs:
		return n.In[:len(n.In)-2]
	}
	return n.In[:2]
}

// MaxPairs is the most products that one op sums.
const MaxPairs = 8

func init() {
	FusedMatMul.Def = Def{Operands: [2]int{2, -1}, Attrs: attrsOf[FusedMatMulAttrs](), Meta: fusedMatMulMeta,
		Overwrites: func(n *Node, out, in int) bool {
			return in >= n.Attrs.(FusedMatMulAttrs).Factors() && len(n.Out[out].Local) == 2 && slices.Equal(n.In[in].Local, n.Out[out].Local)
		},
		Flops: pairsFlops}
}

func pairsFlops(n *Node) (flops float64) {
	for pair := range slices.Chunk(n.Factors(), 2) {
		flops += 2 * float64(pair[0].Elements()) * float64(pair[1].Local[1])
	}
	return flops
}

// pairs describes so many leading factors, and gives the rows and columns of their sum. None of it may be sharded,
// since what follows the sum is not linear, and its parts do not follow a sharding.
func (s *Signature) pairs(factors int) (m, n factor) {
	m, n = s.whole(0), s.whole(0)
	for i := 0; i < factors; i += 2 {
		k := s.whole(0)
		s.requireDType(s.In[0].DType, i, i+1)
		s.operand(i, m, k)
		s.operand(i+1, k, n)
	}
	return m, n
}

func fusedMatMulMeta(s *Signature) {
	a := s.Attrs.(FusedMatMulAttrs)
	s.requireFloat()
	s.require(a.MorePairs >= 0 && a.MorePairs < MaxPairs, "it sums 1 to %d products", MaxPairs)
	s.require(len(s.In) >= a.Factors(), "it needs %d factors", a.Factors())
	s.require(a.Body != nil, "it needs a body")
	m, n := s.pairs(a.Factors())
	columns := s.factors[n].size
	s.require(a.Parts >= 1 && a.Parts <= MaxColumnParts && columns%int64(a.Parts) == 0, "its columns must divide into 1 to %d parts", MaxColumnParts)
	part := s.whole(columns / int64(a.Parts))
	for i := a.Factors(); i < len(s.In); i++ {
		shape := s.In[i].Shape
		s.require(len(shape) <= 2, "its further operands have at most two dimensions")
		factors := []factor{m, part}[2-len(shape):]
		for d, size := range shape {
			if size == 1 {
				factors[d] = s.whole(1)
			}
		}
		s.operand(i, factors...)
	}
	regionResults(s, a.Body, append(slices.Repeat([]DType{s.In[0].DType}, a.Parts), dtypesOf(s.In[a.Factors():])...), m, part)
	if a.Totals {
		last := &s.results[len(s.results)-1]
		s.require(Wide(last.dtype) == Wide(s.In[0].DType), "it totals only numbers like its factors'")
		last.dtype, last.factors = Wide(last.dtype), []factor{part}
	}
}
