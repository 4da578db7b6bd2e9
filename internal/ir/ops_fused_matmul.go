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

// MaxPairs is the most products that a FusedMatMul sums.
const MaxPairs = 8

func init() {
	FusedMatMul.Def = Def{Operands: [2]int{2, -1}, Attrs: attrsOf[FusedMatMulAttrs](), Meta: fusedMatMulMeta,
		Overwrites: func(n *Node, out, in int) bool {
			return in >= n.Attrs.(FusedMatMulAttrs).Factors() && len(n.Out[out].Local) == 2 && slices.Equal(n.In[in].Local, n.Out[out].Local)
		},
		Flops: fusedMatMulFlops}
}

func fusedMatMulFlops(n *Node) (flops float64) {
	for pair := range slices.Chunk(n.In[:n.Attrs.(FusedMatMulAttrs).Factors()], 2) {
		flops += 2 * float64(pair[0].Elements()) * float64(pair[1].Local[1])
	}
	return flops
}

func fusedMatMulMeta(s *Signature) {
	a := s.Attrs.(FusedMatMulAttrs)
	s.requireFloat()
	s.require(a.MorePairs >= 0 && a.MorePairs < MaxPairs, "it sums 1 to %d products", MaxPairs)
	s.require(len(s.In) >= a.Factors(), "it needs %d factors", a.Factors())
	s.require(a.Body != nil, "it needs a body")
	m, n := s.whole(0), s.whole(0) // A body is not linear, and its parts do not follow a sharding.
	for i := 0; i < a.Factors(); i += 2 {
		k := s.whole(0)
		s.requireDType(s.In[0].DType, i, i+1)
		s.operand(i, m, k)
		s.operand(i+1, k, n)
	}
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
