package captured

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

// agree refuses a meeting whose parties make different calls.
func (m *meeting) agree() error {
	if m.parties[0].transfer != nil {
		return m.transfersAgree()
	}
	first := m.parties[0].task.call
	if slices.ContainsFunc(m.parties, func(p party) bool { return difference(first, p.task.call) != "" }) {
		return m.disagreement()
	}
	if first.Op == allToAll {
		return m.splitsAgree()
	}
	return nil
}

// difference names the first thing in which two collectives differ, or is empty.
func difference(c, d *call) string {
	ours, theirs := c.compared(), d.compared()
	switch {
	case c.Op != d.Op:
		return "the kind of collective"
	case len(ours) != len(theirs):
		return "the number of tensors"
	case !slices.EqualFunc(ours, theirs, func(a, b buffer) bool { return a.Elements == b.Elements }):
		return "the element count"
	case !slices.EqualFunc(ours, theirs, func(a, b buffer) bool { return a.DType == b.DType }):
		return "the dtype"
	case c.Reduction != d.Reduction:
		return "the reduction"
	case c.Op.rooted() && c.Root != d.Root:
		return "the root"
	}
	return ""
}

// compared is what must be equal on all members. The parts of a gathered or scattered list may be uneven,
// so there it is the whole. An all-to-all's counts are compared pair by pair.
func (c *call) compared() []buffer {
	whole := func(parts []buffer, counted bool) []buffer {
		var sum buffer
		for _, part := range parts {
			sum.DType = part.DType
			if counted {
				sum.Elements += part.Elements
			}
		}
		return []buffer{sum}
	}
	switch c.Op {
	case allGather:
		return whole(c.Outputs, true)
	case reduceScatter:
		return whole(c.Inputs, true)
	case allToAll:
		return whole(c.Inputs, false)
	}
	return c.contribution()
}

type side = fault.Side[*call]

func (m *meeting) disagreement() *fault.Report {
	var sides []*side
	for _, p := range m.parties {
		c := p.task.call
		i := slices.IndexFunc(sides, func(s *side) bool { return difference(s.Call, c) == "" })
		if i < 0 {
			i, sides = len(sides), append(sides, &side{Call: c})
		}
		sides[i].Ranks = append(sides[i].Ranks, c.rank.Number)
	}
	fault.SortSides(sides)
	return fault.Disagree(sides, difference(sides[0].Call, sides[len(sides)-1].Call), func(s *side) string { return s.Call.String() })
}

func (m *meeting) splitsAgree() error {
	members := m.parties[0].task.call.group.Ranks
	positions := make([]int, len(m.parties))
	for i, p := range m.parties {
		positions[i] = slices.Index(members, p.task.call.rank.Number)
	}
	for i, from := range m.parties {
		for k, to := range m.parties {
			sender, receiver := from.task.call, to.task.call
			if sent, expected := sender.Sends[positions[k]], receiver.Receives[positions[i]]; sent != expected {
				return pairReport(sender, receiver, fmt.Sprintf("sends %d elements in an all-to-all", sent), fmt.Sprint(expected))
			}
		}
	}
	return nil
}

func (m *meeting) transfersAgree() error {
	if len(m.parties) < 2 {
		return nil
	}
	from, to := m.parties[0], m.parties[1]
	if to.transfer.Send {
		from, to = to, from
	}
	sent, expected := from.transfer.buffer, to.transfer.buffer
	if sent.Elements == expected.Elements && sent.DType == expected.DType {
		return nil
	}
	return pairReport(from.task.call, to.task.call, "sends "+sent.String(), expected.String())
}

func pairReport(sender, receiver *call, sends, expects string) *fault.Report {
	from, to := sender.rank.Number, receiver.rank.Number
	return fault.New(fault.Disagreement, slices.Compact([]int{min(from, to), max(from, to)}),
		fmt.Sprintf("rank %d %s, where rank %d expects %s", from, sends, to, expects),
		fmt.Sprintf("rank %d: %v", from, sender), fmt.Sprintf("rank %d: %v", to, receiver))
}
