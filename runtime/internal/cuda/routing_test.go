package cuda

import (
	"github.com/lockstep-ml/lockstep/internal/ir"
)

func routingExamples() []example {
	return []example{
		single(func(b *tracer) {
			for _, count := range []int64{5, 70_001} {
				sorted := b.ApplyAll(ir.SortIDs, ir.SortIDsAttrs{Groups: 37}, nil, b.input(ir.I32, count))
				b.outputs(append(sorted, b.op(ir.Permute, sorted[1], b.input(ir.BF16, count, 24), sorted[0]))...)
			}
		}, "sort and permute"),
		single(func(b *tracer) {
			for _, block := range []int64{700, 2500} {
				attrs := ir.AssignSlotsAttrs{Ranks: 5, PerRank: 3, Block: block}
				slots := b.ApplyAll(ir.AssignSlots, attrs, nil, b.input(ir.I32, 2500, 6))
				b.outputs(append(slots, b.op(ir.Dispatch, slots[0], slots[1], b.input(ir.BF16, 2500, 6)))...)
			}
		}, "assign slots"),
	}
}
