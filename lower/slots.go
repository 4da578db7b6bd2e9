package lower

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

const (
	// periodSlack is how far past its largest ring a pipeline may look for a period; see alignPeriods.
	periodSlack = 4
	// periodSaving is the share of the rings' memory that a longer period must save.
	periodSaving = 0.05
)

// A ring holds the buffers that one section of a pipeline makes for some others. It has a slot for each
// micro-batch that can be in flight, and trip k uses slot k modulo their number.
type ring struct {
	*buffer         // all the slots; its members lie in the first
	sections  []int // the maker, then the readers
	slotBytes int64
	slots     int
}

func (r *ring) slot(trip int) lir.Span {
	return lir.Span{Offset: r.offset + int64(trip%r.slots)*r.slotBytes, Bytes: r.slotBytes}
}

// touch notes that a node uses a buffer, if that was made in the pipeline and is no sum.
func (m *memory) touch(b *buffer, n *ir.Node) {
	if p := m.graph.Pipeline; !b.permanent && p.Has(b.Node.Section) && !slices.Contains(b.sections, n.Section) {
		b.sections = append(b.sections, n.Section)
	}
}

// formRings takes the buffers that several sections use out of the arena's list, and puts rings there.
func (m *memory) formRings() {
	p, byUsers := m.graph.Pipeline, map[string]*ring{}
	if p == nil {
		return
	}
	m.buffers = slices.DeleteFunc(m.buffers, func(b *buffer) bool {
		if len(b.sections) < 2 {
			return false
		}
		key := fmt.Sprint(b.sections)
		r := byUsers[key]
		if r == nil {
			r = &ring{buffer: &buffer{}, sections: b.sections, slots: p.InFlight(b.sections[0], b.sections[1:])}
			byUsers[key], m.rings = r, append(m.rings, r)
		}
		b.offset, r.slotBytes, r.members = r.slotBytes, r.slotBytes+b.Bytes, append(r.members, b)
		return true
	})
	alignPeriods(m.rings, p.Trips())
	first := slices.IndexFunc(m.graph.Nodes, func(n *ir.Node) bool { return p.Has(n.Section) })
	for _, r := range m.rings {
		maker := r.members[0].Node
		if r.slotBytes > maxArenaBytes/int64(r.slots) {
			fail(maker, "the values in flight are together past the limit of 2^60 bytes")
		}
		members := r.members
		r.buffer = m.newBuffer(maker, nil, r.slotBytes*int64(r.slots))
		r.first, r.last, r.ring, r.members = first, m.loopEnd[p.First], r, members
		for _, b := range members {
			b.within = r.buffer
		}
	}
}

// alignPeriods adds slots until every ring's number divides one short period, at little cost in memory.
// A backend needs a block for each combination of slots that occurs: rings of 16 and 17 would make 272.
func alignPeriods(rings []*ring, trips int) {
	largest := 1
	for _, r := range rings {
		largest = max(largest, r.slots)
	}
	if trips <= periodSlack*largest {
		return
	}
	divisor := func(period, least int) int {
		for period%least != 0 {
			least++
		}
		return least
	}
	best, leastBytes := 0, 0.0
	for period := largest; period <= periodSlack*largest; period++ {
		var bytes float64
		for _, r := range rings {
			bytes += float64(divisor(period, r.slots)) * float64(r.slotBytes)
		}
		if best == 0 || bytes < (1-periodSaving)*leastBytes {
			best, leastBytes = period, bytes
		}
	}
	for _, r := range rings {
		r.slots = divisor(best, r.slots)
	}
}
