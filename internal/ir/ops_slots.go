package ir

// AssignSlots(choices [n, k]) prepares the exchange that takes tokens to their experts' ranks. The exchange has a
// block of slots for each rank. A token takes one slot in the block of each rank that holds any of its experts, in the
// order of the tokens, until the block is full. A choice that names no expert goes nowhere. The i32 results are:
//
//	places  [n, k]           the slot of the token's first choice on each rank, and -1 for its other choices
//	tokens  [ranks×block]    the token in each slot, or -1
//	choices [ranks×block, k] that token's choices among the rank's own experts, counted from its first, or -1
//	counts  [ranks]          the tokens that asked for a slot in each block, whether or not they got one
//
// The first two are what Dispatch and Combine take.
var AssignSlots = declare("assign_slots")

// AssignSlotsAttrs are the attributes of AssignSlots.
type AssignSlotsAttrs struct {
	attrs
	Ranks   int64 `text:"ranks"`
	PerRank int64 `text:"experts"`
	Block   int64 `text:"block"`
	// ExpectedRows is how many choices are expected to arrive at a rank. Only a rehearsal depends on it.
	ExpectedRows int64 `text:"size"`
}

func init() {
	AssignSlots.Def = Def{Operands: exactly(1), Attrs: attrsOf[AssignSlotsAttrs](),
		Meta: func(s *Signature) {
			const most = 1 << 30
			a, n, k := s.Attrs.(AssignSlotsAttrs), s.whole(0), s.whole(0)
			s.requireDType(I32, 0)
			s.operand(0, n, k)
			s.require(a.Ranks >= 1 && a.Ranks <= MaxGroups && a.PerRank >= 1 && a.PerRank <= MaxGroups,
				"it takes 1 to %d ranks, each with 1 to %[1]d experts", MaxGroups)
			s.require(a.Block >= 1 && a.Block < most/a.Ranks/s.In[0].Shape[1] && Product(s.In[0].Shape) < most,
				"its blocks must have room, and it takes fewer than 2^30 choices in them and in all")
			slots := s.whole(a.Ranks * a.Block)
			s.result(I32, n, k)
			s.result(I32, slots)
			s.result(I32, slots, k)
			s.result(I32, s.whole(a.Ranks))
		}}
}
