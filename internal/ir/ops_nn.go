package ir

// The primitives of neural networks, each with the kernel of its gradient.
var (
	// Norm(x, gain, bias?) scales the last dimension to unit mean square, after taking away its mean
	// if Centered.
	Norm = declare("norm")
	// NormGrad(x, gain, dy) gives dx and then, unless it is Frozen, the gradients of gain and bias in the wide dtype.
	NormGrad = declare("norm_grad")
	// Rotary(x [b, s, h, d], cos, sin [s, d/2]) turns each pair (i, i + d/2), backwards if Inverse.
	// The tables have x's wide dtype.
	Rotary = declare("rotary")
	// LogitStats(logits [t, v], targets [t]) gives, in the wide dtype, the log-sum-exp of each shard's
	// valid columns [shards, t] (EmptyLogSumExp if it has none), and the logit of each target [t]
	// (zero if it lies elsewhere). It is the part of cross-entropy that touches the logits.
	LogitStats = declare("logit_stats")
	// LogitGrad(logits, targets, logSumExp, dLogSumExp, dPicked) gives the logits' gradient.
	LogitGrad = declare("logit_grad")
)

// NormAttrs are the attributes of Norm.
type NormAttrs struct {
	attrs
	Eps      float64 `text:"eps"`
	Centered bool    `text:"centered"`
	// ScaleFor, if set, adds a last result: what FindScale would give for the first, in this 8-bit format.
	ScaleFor DType `text:"scale_for"`
}

// NormGradAttrs are the attributes of NormGrad.
type NormGradAttrs struct {
	NormAttrs
	Epilogue Epilogue `text:"addend"`
	// Totals adds a fourth result, the sum of dx's rows: the gradient of a bias that went into x.
	Totals bool `text:"totals"`
	// Frozen leaves out the gradients of gain and bias. It does not go with Totals.
	Frozen bool `text:"frozen"`
}

// ColumnSums counts the results that are sums of rows. They follow the first.
func (a NormGradAttrs) ColumnSums() int {
	switch {
	case a.Frozen:
		return 0
	case a.Totals:
		return 3
	}
	return 2
}

// RotaryAttrs are the attributes of Rotary.
type RotaryAttrs struct {
	attrs
	Inverse bool `text:"inverse"`
}

// Norm gives the attributes of a Norm, or of the norm whose gradient a NormGrad is.
func (n *Node) Norm() NormAttrs {
	if a, gradient := n.Attrs.(NormGradAttrs); gradient {
		return a.NormAttrs
	}
	return n.Attrs.(NormAttrs)
}

// TotalsRows reports whether the node is a NormGrad with Totals.
func (n *Node) TotalsRows() bool {
	a, _ := n.Attrs.(NormGradAttrs)
	return a.Totals
}

// EmptyLogSumExp stands for the logarithm of zero without making NaNs in later arithmetic.
const EmptyLogSumExp = -1e30

func init() {
	Norm.Def = Def{Operands: [2]int{2, 3}, Attrs: attrsOf[NormAttrs](),
		Meta: func(s *Signature) {
			x, width := normOperands(s, s.Attrs.(NormAttrs))
			if len(s.In) == 3 {
				s.requireDType(s.In[0].DType, 2)
				s.operand(2, width)
				s.dirties(x...)
			}
			s.result(s.In[0].DType, x...)
			s.scaleOfResult(s.Attrs.(NormAttrs).ScaleFor)
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
			attrs := NormGradAttrs{NormAttrs: NormAttrs{Eps: n.Norm().Eps, Centered: n.Norm().Centered}}
			grads := b.ApplyAll(NormGrad, attrs, nil, n.In[0], n.In[1], b.orZeros(dOut[0], n.Out[0]))[:len(n.In)]
			for i, g := range grads {
				grads[i] = b.Cast(g, n.In[0].Type.DType)
			}
			return grads
		}}
	NormGrad.Def = Def{Operands: [2]int{3, 4}, Attrs: attrsOf[NormGradAttrs](), Overwrites: overwritesAddend,
		Meta: func(s *Signature) {
			a, dtype := s.Attrs.(NormGradAttrs), s.In[0].DType
			x, width := normOperands(s, a.NormAttrs)
			s.require(!a.Frozen || !a.Totals, "a frozen norm has no totals")
			s.requireDType(dtype, 2)
			s.operand(2, x...)
			s.result(dtype, x...)
			for range a.ColumnSums() {
				s.result(Wide(dtype), width)
			}
			s.scaleOfResult(a.ScaleFor)
			s.epilogue(3)
		}}

	Rotary.Def = Def{Operands: exactly(3), Attrs: attrsOf[RotaryAttrs](), Overwrites: overwritesFirst,
		Meta: func(s *Signature) {
			s.requireFloat()
			s.requireDType(Wide(s.In[0].DType), 1, 2)
			x := append(s.free(3), s.whole(0))
			s.operand(0, x...)
			s.require(s.In[0].Shape[3]%2 == 0, "the head size must be even")
			pairs := s.whole(s.In[0].Shape[3] / 2)
			s.operand(1, x[1], pairs)
			s.operand(2, x[1], pairs)
			s.result(s.In[0].DType, x...)
			s.linear = []uint64{1}
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
			if wanted[1] || wanted[2] {
				b.Fail("rotary: there is no gradient for the angles")
			}
			return []*Value{b.Apply(Rotary, RotaryAttrs{Inverse: !n.Attrs.(RotaryAttrs).Inverse}, dOut[0], n.In[1], n.In[2]), nil, nil}
		}}

	LogitStats.Def = Def{Operands: exactly(2),
		Meta: func(s *Signature) {
			tokens, classes := logitOperands(s)
			s.result(Wide(s.In[0].DType), s.shardsOf(classes), tokens)
			s.result(Wide(s.In[0].DType), tokens)
			s.dirties(tokens)
		},
		Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
			dLogSumExp, dPicked := b.orZeros(dOut[0], n.Out[0]), b.orZeros(dOut[1], n.Out[1])
			return []*Value{b.Apply(LogitGrad, nil, n.In[0], n.In[1], n.Out[0], dLogSumExp, dPicked), nil}
		}}
	LogitGrad.Def = Def{Operands: exactly(5), Overwrites: overwritesFirst,
		Meta: func(s *Signature) {
			tokens, classes := logitOperands(s)
			shards := s.shardsOf(classes)
			s.requireDType(Wide(s.In[0].DType), 2, 3, 4)
			s.operand(2, shards, tokens)
			s.operand(3, shards, tokens)
			s.operand(4, tokens)
			s.result(s.In[0].DType, tokens, classes)
		}}
}

func normOperands(s *Signature, a NormAttrs) (x []factor, width factor) {
	s.requireFloat()
	s.requireDim(0, 0)
	s.requireDType(s.In[0].DType, 1)
	width = s.whole(0)
	x = append(s.free(len(s.In[0].Shape)-1), width)
	s.operand(0, x...)
	s.operand(1, width)
	if a.Eps <= 0 { // a row of padding then divides zero by zero
		s.require(false, "eps must be positive")
	}
	return x, width
}

func logitOperands(s *Signature) (tokens, classes factor) {
	s.requireFloat()
	s.requireIndex(1)
	f := s.free(2)
	s.operand(0, f...)
	s.operand(1, f[0])
	return f[0], f[1]
}
