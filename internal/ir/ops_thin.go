package ir

// ThinMatMulGrad(dy [m, n], b [n, r], t [m, r]) gives both gradients of the product t·bᵀ, which are dy·b and dyᵀ·t.
// Where r is small, as in LoRA, each alone would spend its time reading dy. Only passes make it.
var ThinMatMulGrad = declare("thin_matmul_grad")

// ThinMatMulGradAttrs are the attributes of ThinMatMulGrad.
type ThinMatMulGradAttrs struct {
	attrs
	DType DType `text:"dtype"` // of the second result, if it is wider than the operands'
}

func init() {
	ThinMatMulGrad.Def = Def{Operands: [2]int{3, 3}, Attrs: attrsOf[ThinMatMulGradAttrs](), Meta: thinMatMulGradMeta,
		Flops: func(n *Node) float64 { return 4 * float64(n.In[0].Elements()) * float64(n.In[1].Local[1]) }}
}

func thinMatMulGradMeta(s *Signature) {
	dtype, f := s.In[0].DType, s.free(2)
	m, n, r := f[0], f[1], s.whole(0)
	s.requireFloat()
	s.requireDType(dtype, 1, 2)
	s.operand(0, m, n)
	s.operand(1, n, r)
	s.operand(2, m, r)
	s.result(dtype, m, r)
	s.result(s.outputDType(s.Attrs.(ThinMatMulGradAttrs).DType, dtype), n, r)
}
