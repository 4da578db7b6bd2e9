package ir

// LinearLoss(x [t, k], w [k, v], targets, dLogSumExp, dPicked) is LogitLoss of the logits x·w, which are not stored. It
// gives both statistics, and then the logits' gradient in two factors: a matrix [t, v], and a scale [t, 1] for each
// of its rows. Only their product is defined, so a kernel can store a row before it knows the row's sum.
var LinearLoss = declare("linear_loss")

func init() {
	LinearLoss.Def = Def{Operands: exactly(5), Meta: linearLossMeta, Flops: pairsFlops}
}

func linearLossMeta(s *Signature) {
	s.requireFloat()
	dtype, wide := s.In[0].DType, Wide(s.In[0].DType)
	s.requireDType(dtype, 1)
	s.requireIndex(2)
	s.requireDType(wide, 3, 4)
	free, inner := s.free(2), s.whole(0)
	tokens, classes := free[0], free[1]
	shards := s.shardsOf(classes)
	s.operand(0, tokens, inner)
	s.operand(1, inner, classes)
	s.operand(2, tokens)
	s.operand(3, shards, tokens)
	s.operand(4, tokens)
	s.result(wide, shards, tokens)
	s.result(wide, tokens)
	s.result(dtype, tokens, classes)
	s.result(wide, tokens, s.whole(1))
	s.dirties(tokens)
}
