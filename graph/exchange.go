package graph

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// This file takes rows to experts that are on other ranks. Each rank has a block of slots for each other. It fills
// them with rows and their choices, the blocks are exchanged, and the rows are then routed as on a single rank.
// Their results return through the same slots.

// TraceForImbalance is Trace for a job whose calls of Route and Mix exchange rows and drop none. Trace pads such an
// exchange to the worst case. Here it holds only imbalance times an even share, which must be at least 1 and may be +Inf.
// If a step needs more, it changes no state, and its session repeats it with a roomier program. See docs/experts.md.
//
// Those programs come from step too, which is called again when the job is compiled and when it is opened. So step
// must trace the same each time. Its exchanges must all come before its first Update.
func TraceForImbalance(mesh Mesh, imbalance float64, step func(b *Builder)) (*Job, error) {
	switch {
	case step == nil:
		return nil, errNoStep
	case !(imbalance >= 1):
		return nil, fmt.Errorf("the imbalance is %v; it is a multiple of an even share, and must be at least 1", imbalance)
	}
	return newJob(ir.TraceWithRoom(mesh.internal(), ir.Room{Imbalance: imbalance}, onInternalBuilder(step)))
}

// UnlessOverflowed is the bool condition, but false on all ranks in a step that overflows the room that TraceForImbalance
// gave it. It must come after every exchange. Update keeps the old state in such a step whatever the program does. That
// takes a pass over the state, which is saved if the new value is already a Select on such a condition.
func (b *Builder) UnlessOverflowed(condition Value) Value {
	if routedAll := b.here().RoutedAll(); routedAll != nil {
		return condition.And(b.wrap(routedAll))
	}
	return condition
}

// rowsFrom is Slice along the first dimension. It traces nothing if that keeps every row.
func (x Value) rowsFrom(start, end int) Value {
	if end-start == x.Shape()[0] {
		return x
	}
	return x.Slice(0, start, end)
}

// inParts applies an exchange to each part of this rank's rows, and joins the results. The operands have those rows.
func (r router) inParts(exchange func(operands ...Value) Value, operands ...Value) Value {
	turns := r.b.here().Room().Turns
	if r.CapacityFactor != 0 {
		return exchange(operands...)
	}
	parts := min(max(r.Chunks, turns, 1), r.rows)
	results := make([]Value, parts)
	for i := range results {
		own := make([]Value, len(operands))
		for j, v := range operands {
			own[j] = v.rowsFrom(i*r.rows/parts, (i+1)*r.rows/parts)
		}
		within(&r.b.ir.Transient, r.b.ir.Transient || turns > 0, func() { results[i] = exchange(own...) })
	}
	if parts == 1 {
		return results[0]
	}
	return results[0].Concat(0, results[1:]...)
}

// mixAcross is Mix for some of a rank's rows. It takes them, their choices and their weights.
func (r router) mixAcross(operands ...Value) Value {
	x, choices, weights := operands[0], operands[1], operands[2]
	rows := x.Shape()[0]
	load := r.workload(rows)
	to, picks := r.assignSlots(choices, r.capacityOf(float64(rows)*r.chanceOfVisit(), min(rows, r.mostChoices(rows))), load)
	arrived := r.send(to.dispatch(x), picks, to.dispatch(weights))
	return to.combine(r.sendBack(r.mixHere(arrived[0], arrived[1], arrived[2], load)))
}

// routeAcross is Route for some of a rank's rows, and takes them and their choices. Each choice has a result of its
// own, so each takes a slot.
func (r router) routeAcross(operands ...Value) Value {
	x, choices := operands[0], operands[1]
	rows := x.Shape()[0]
	load := r.workload(rows)
	slots, picks := r.assignSlots(choices.Reshape(-1, 1), r.capacityOf(load.Even/float64(r.ranks), r.mostChoices(rows)), load)
	to := placement{slots.places.Reshape(rows, r.k), rowOf(slots.rows, r.k)}
	arrived := r.send(to.dispatch(x), picks)
	results := r.routeHere(arrived[0], arrived[1], load)
	return to.separate(r.sendBack(results.Reshape(results.Shape()[0], -1)), slots.rows)
}

// send gives each rank its block of each value. They travel as one, so that a chunk's choices cannot queue behind
// the next chunk's rows.
func (r router) send(slots ...Value) []Value {
	return r.b.wrapAll(r.b.here().AllToAllBucket(r.axis, "takes tokens to their experts", r.b.unwrap(slots...)...))
}

func (r router) sendBack(results Value) Value {
	return r.b.wrap(r.b.here().AllToAllBucket(r.axis, "brings the experts' results back", results.v)[0])
}

// assignSlots places rows in blocks of the given capacity. It also returns each slot's choices among the experts
// of the rank that it goes to.
func (r router) assignSlots(choices Value, block ir.Capacity, load workload) (to placement, picks Value) {
	g := r.b.here()
	attrs := ir.AssignSlotsAttrs{Ranks: int64(r.ranks), PerRank: int64(r.Experts / r.ranks), Block: block.Rows, ExpectedRows: load.expected}
	out := r.b.wrapAll(g.ApplyAll(ir.AssignSlots, attrs, nil, choices.v))
	if load.watched {
		g.NoteDemand(block, out[3].v)
	}
	return placement{out[0], out[1]}, out[2]
}

// mostChoices is the most choices of so many rows that one rank can send another.
func (r router) mostChoices(rows int) int {
	return min(rows*r.k, min(rows, r.capacity())*(r.Experts/r.ranks))
}

// chanceOfVisit is the chance that a given rank holds any of a row's experts, if the row picks them at random.
func (r router) chanceOfVisit() float64 {
	elsewhere, others := 1.0, r.Experts-r.Experts/r.ranks
	for picked := range min(r.k, others+1) {
		elsewhere *= float64(others-picked) / float64(r.Experts-picked)
	}
	return 1 - elsewhere
}

// imbalance is the multiple of an even share that the exchange must hold.
func (r router) imbalance() float64 {
	if r.CapacityFactor != 0 {
		return math.Inf(1)
	}
	return r.b.ir.Room().Imbalance
}

func (r router) capacityOf(even float64, worst int) ir.Capacity {
	return ir.Capacity{Rows: int64(min(math.Ceil(even*r.imbalance()), float64(worst))), Worst: int64(worst), Even: even}
}

// workload sizes one rank's experts, if every rank sends the choices of so many rows. They are priced as the busiest
// rank's under the imbalance that the job assumes, and under even routing if it assumes none.
func (r router) workload(rows int) workload {
	load := workload{Capacity: r.capacityOf(float64(rows*r.k), r.ranks*r.mostChoices(rows)), watched: r.CapacityFactor == 0}
	load.expected = load.Rows
	if math.IsInf(r.imbalance(), 1) {
		load.expected = min(load.Rows, int64(rows*r.k))
	}
	return load
}
