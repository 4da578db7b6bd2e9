package lower

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A collective is worth moving if it has at least one part in smallShare of the volume of the largest beside it.
const smallShare = 1024

// An outerLaunch stands just before or after a pipeline, and is free to run among its calls. It is a large collective,
// or light work on the way to or from one.
type outerLaunch struct {
	*ir.Node
	after []*outerLaunch // the earlier ones that use its buffers
	// It may be launched before the launch at any moment from release to due. One from after the pipeline is never due.
	release, due int
	// prepares marks work that waits for no collective, such as the cast before a gather. It is launched with its reader.
	prepares bool

	placed bool
	moment int     // that of the launch which it precedes
	end    float64 // in seconds
}

const never = math.MaxInt

// outerLaunches finds the launches that may move into the pipeline, in their order. The search goes by buffers and not
// by values, since results may have been planned to overwrite operands.
func (l *lowering) outerLaunches(t *timeline) []*outerLaunch {
	m := l.memory
	s := &outerSearch{lowering: l, timeline: t, firstUse: map[*buffer]int{}, lastUse: map[*buffer]int{}}
	for _, launches := range t.launches[t.First:t.End()] {
		for _, n := range launches {
			for b, writes := range m.uses(n) {
				if b.permanent && writes || !b.permanent && b.within == nil && !m.isLocal(b) {
					s.noteUse(b, t.first[n.ID], t.last[n.ID])
				}
			}
		}
	}
	before := s.fromBefore(s.launchesOnce(t.First - 1))
	after := s.fromAfter(s.launchesOnce(t.End()))
	return slices.Concat(s.link(before), s.link(after))
}

type outerSearch struct {
	*lowering
	*timeline
	// The moments between which a buffer is taken. Reading a permanent one does not count, since no moved launch writes it.
	firstUse, lastUse map[*buffer]int
}

func (s *outerSearch) noteUse(b *buffer, first, last int) {
	if known, used := s.firstUse[b]; !used || first < known {
		s.firstUse[b] = first
	}
	s.lastUse[b] = max(s.lastUse[b], last)
}

// noteUses takes all of a launch's buffers between two moments.
func (s *outerSearch) noteUses(n *ir.Node, first, last int) {
	for b, writes := range s.memory.uses(n) {
		if writes || !b.permanent {
			s.noteUse(b, first, last)
		}
	}
}

// launchesOnce lists a section's launches, unless it is a loop.
func (s *outerSearch) launchesOnce(section int) []*ir.Node {
	if s.lowering.graph.Loops(section) {
		return nil
	}
	return s.launches[section]
}

// fromBefore finds what can be put off until the pipeline needs it: large collectives, what prepares their operands,
// and what reads their results.
func (s *outerSearch) fromBefore(launches []*ir.Node) (found []*outerLaunch) {
	large, related := s.largeCollective(launches), map[*buffer]bool{}
	follows := make([]bool, len(launches))
	for i, n := range launches {
		follows[i] = large(n) || s.usesAny(n, related)
		for _, v := range n.Out {
			related[s.memory.bufferOf[v.ID]] = follows[i]
		}
	}
	clear(related)
	for i, n := range slices.Backward(launches) {
		due := never
		for b := range s.memory.uses(n) {
			if first, used := s.firstUse[b]; used {
				due = min(due, first)
			}
		}
		// A collective that the user wrote never starts later than it stands.
		written := n.Op.Class == ir.Collective && !n.Inserted
		if written || due == never || due < s.starts[0] || !s.movable(n) || !follows[i] && !s.usesAny(n, related) {
			s.noteUses(n, n.ID, n.ID)
			continue
		}
		s.noteUses(n, due, due)
		s.markUses(n, related)
		found = append(found, &outerLaunch{Node: n, due: due})
	}
	slices.Reverse(found)
	return found
}

// fromAfter finds what can start before the pipeline has ended: large collectives, and all that leads to them.
func (s *outerSearch) fromAfter(launches []*ir.Node) (found []*outerLaunch) {
	releases := make([]int, len(launches))
	for i, n := range launches {
		last := s.starts[0] - 1
		for b := range s.memory.uses(n) {
			last = max(last, s.lastUse[b])
		}
		if !s.movable(n) {
			last = s.end()
		}
		s.noteUses(n, last, last)
		releases[i] = last + 1
	}
	large, needed := s.largeCollective(launches), map[*buffer]bool{}
	for i, n := range slices.Backward(launches) {
		if releases[i] < s.end() && (large(n) || s.usesAny(n, needed)) {
			s.markUses(n, needed)
			found = append(found, &outerLaunch{Node: n, release: releases[i], due: never})
		}
	}
	slices.Reverse(found)
	return found
}

// movable reports whether a launch is light work or a collective on a side stream, on whose place no peer and no
// named tensor depends.
func (s *outerSearch) movable(n *ir.Node) bool {
	for b, writes := range s.memory.uses(n) {
		if writes && b.permanent {
			return false
		}
	}
	if n.Op.Class == ir.Collective {
		return s.streamOf[n.ID] != lir.ComputeStream && !n.Effect && !n.Transfers()
	}
	return s.streamOf[n.ID] == lir.ComputeStream && n.Op.Flops == nil && n.Op.Custom == nil
}

// largeCollective returns a test for the collectives that are worth moving, among some launches.
func (s *outerSearch) largeCollective(launches []*ir.Node) func(*ir.Node) bool {
	volume := func(n *ir.Node) int64 {
		if n.Op.Class != ir.Collective || !s.movable(n) {
			return 0
		}
		return n.Volume()
	}
	least := int64(1)
	for _, n := range launches {
		least = max(least, volume(n)/smallShare)
	}
	return func(n *ir.Node) bool { return volume(n) >= least }
}

func (s *outerSearch) usesAny(n *ir.Node, set map[*buffer]bool) bool {
	for b := range s.memory.uses(n) {
		if set[b] {
			return true
		}
	}
	return false
}

func (s *outerSearch) markUses(n *ir.Node, set map[*buffer]bool) {
	for b := range s.memory.uses(n) {
		set[b] = !b.permanent
	}
}

// link makes the launches that use one buffer keep their order.
func (s *outerSearch) link(launches []*outerLaunch) []*outerLaunch {
	latest := map[*buffer]*outerLaunch{}
	for _, o := range launches {
		o.prepares = o.Op.Class != ir.Collective
		for b := range s.memory.uses(o.Node) {
			if earlier := latest[b]; earlier != nil && earlier != o {
				o.after, o.prepares = append(o.after, earlier), o.prepares && earlier.prepares
			}
			if !b.permanent {
				latest[b] = o
			}
		}
	}
	return launches
}
