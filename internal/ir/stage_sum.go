package ir

// Sum is the sum of a term over all micro-batches. A part calls it while its chunk is being traced.
func (s *PipelineStage) Sum(term *Value) *Value {
	if !s.b.graph.Pipeline.Has(s.b.Section) {
		s.b.Fail("pipeline: a sum over micro-batches must be taken inside a part")
	}
	return (&chunkTrace{PipelineStage: s, pos: s.b.Pos}).sum(term)
}
