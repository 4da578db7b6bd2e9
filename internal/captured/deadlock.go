package captured

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

// deadlock follows waits from a stuck call until they come round, or reach a rank that never makes the call.
func deadlock(t *task) *fault.Report {
	var path []fault.Wait
	var calls []*call
	for visited := map[*meeting]int{}; ; {
		m := t.meetings[slices.IndexFunc(t.meetings, func(m *meeting) bool { return m.arrived < len(m.parties)+len(m.missing) })]
		if start, seen := visited[m]; seen {
			return fault.Cycle(path[start:], cycleAdvice(calls[start:])...)
		}
		w := fault.Wait{Call: t.call.String}
		var late *task
		for _, p := range m.parties {
			if p.task.state != queued {
				w.Present = append(w.Present, p.task.call.rank.Number)
				continue
			}
			w.Awaited = append(w.Awaited, p.task.call.rank.Number)
			if late == nil {
				late = p.task
			}
		}
		if len(m.missing) > 0 {
			return missingReport(t.call, m)
		}
		visited[m], path, calls = len(path), append(path, w), append(calls, t.call)
		t = late.heldUpBy()
	}
}

// heldUpBy finds the call of the same rank that keeps a queued task from its turn.
func (t *task) heldUpBy() *task {
	for t.state == queued {
		if t.previous != nil && t.previous.state != done {
			t = t.previous
		} else {
			t = t.after[slices.IndexFunc(t.after, func(before *task) bool { return before.state != done })]
		}
	}
	return t
}

func missingReport(c *call, m *meeting) *fault.Report {
	w := fault.Wait{Call: c.String}
	for _, p := range m.parties {
		w.Present = append(w.Present, p.task.call.rank.Number)
	}
	for _, r := range m.missing {
		w.Awaited = append(w.Awaited, r.Number)
	}
	instead := fault.RanksThat(w.Awaited, "finishes", "finish")
	if m.missing[0].Ending.How == Cut {
		instead = fault.RanksThat(w.Awaited, "goes", "go") + " on to later steps"
	}
	if slices.ContainsFunc(m.missing[0].groups, func(g *group) bool { return g.Name != c.group.Name && slices.Equal(g.Ranks, c.group.Ranks) }) {
		return fault.Unanswered(w, instead, "they use different groups of the same ranks: every rank must call new_group for every group, in one order")
	}
	return fault.Unanswered(w, instead)
}

func cycleAdvice(calls []*call) []string {
	if slices.ContainsFunc(calls, func(c *call) bool { return c.Op != send && c.Op != recv }) {
		return nil
	}
	return []string{"a send blocks until its receive: reorder the transfers, or pass them together to batch_isend_irecv"}
}
