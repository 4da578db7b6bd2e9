package check

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// deadlock follows waits from a rank that is stuck until they come round, or reach a rank that has finished.
func (s *playback) deadlock(rank int) *fault.Report {
	var path []fault.Wait
	var calls []*call
	visited := map[int]int{}
	for {
		if start, ok := visited[rank]; ok {
			return fault.Cycle(path[start:], cycleAdvice(calls[start:])...)
		}
		w := s.waitOf(rank)
		finished := slices.DeleteFunc(slices.Clone(w.Awaited), func(r int) bool { return s.actorOf[r].call != nil })
		if len(finished) > 0 {
			w.Awaited = finished
			return fault.Unanswered(w, fault.RanksThat(finished, "finishes its step", "finish their step"))
		}
		visited[rank], path, calls = len(path), append(path, w), append(calls, s.actorOf[rank].call)
		rank = w.Awaited[0]
	}
}

// waitOf is between real ranks, not actors.
func (s *playback) waitOf(rank int) fault.Wait {
	a := s.actorOf[rank]
	w := fault.Wait{Call: func() string { return a.call.describe(s.mesh, rank, 0) }}
	if a.communicator != nil {
		for _, other := range a.call.group.Members(rank) {
			if s.actorOf[other].communicator == a.communicator {
				w.Present = append(w.Present, other)
			} else {
				w.Awaited = append(w.Awaited, other)
			}
		}
		return w
	}
	w.Present = []int{rank}
	for _, t := range a.transfers {
		l, b := a.link(t.peer), s.actorOf[t.peer]
		mirror := b.link(l.mirror)
		if unstarted := mirror != nil && mirror.met && b.absent > 0; !l.met || a.absent == 0 && unstarted {
			w.Awaited = append(w.Awaited, t.written.Of(rank))
		}
	}
	slices.Sort(w.Awaited)
	w.Awaited = slices.Compact(w.Awaited)
	return w
}

func cycleAdvice(calls []*call) []string {
	switch {
	case slices.ContainsFunc(calls, func(c *call) bool { return c.node.Op == ir.Exchange }):
		return []string{"an exchange starts only when each peer is at one call with all the matching transfers"}
	case !slices.ContainsFunc(calls, func(c *call) bool { return !c.node.Transfers() }):
		return []string{"a send blocks until its receive: reorder the transfers, or make them one exchange on each side"}
	}
	return nil
}
