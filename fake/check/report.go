package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// maxItems keeps a report short whatever the size of a bucket.
const maxItems = 4

// listed joins the descriptions of count items, of which it shows a few from the given one.
func listed(count, from int, describe func(i int) string) string {
	var words []string
	if from > 0 {
		words = append(words, fmt.Sprintf("%d others", from))
	}
	for i := from; i < min(count, from+maxItems); i++ {
		words = append(words, describe(i))
	}
	if count > from+maxItems {
		words = append(words, fmt.Sprintf("and %d more", count-from-maxItems))
	}
	return strings.Join(words, ", ")
}

func (b buffer) String() string { return fmt.Sprintf("%d %v", b.elements, b.dtype) }

func located(what string, n *ir.Node) string {
	if n.Pos == "" {
		return what
	}
	return what + " at " + n.Pos
}

// describe says what a rank's call does, and where it was written. Of a long bucket it shows the operands
// from the given one.
func (c *call) describe(mesh ir.Mesh, rank, from int) string {
	a, text := c.node.Collective(), c.node.Op.Name
	if c.node.Transfers() {
		a := c.node.Transfer()
		return located(text+" of "+listed(len(a.To)+len(a.From), 0, func(i int) string {
			if i < len(a.To) {
				return fmt.Sprintf("%v to rank %d", c.in[i], a.To[i].Of(rank))
			}
			return fmt.Sprintf("%v from rank %d", c.out[i-len(a.To)], a.From[i-len(a.To)].Of(rank))
		}), c.node)
	}
	if c.reduces() {
		text += " (" + a.Reducer.String() + ")"
	}
	if len(c.in) > 0 {
		text += " of " + listed(len(c.in), from, func(i int) string { return c.in[i].String() })
	}
	if c.rooted() {
		text += fmt.Sprint(" with root ", member(a.Group, rank, c.root))
	}
	if c.group.Listed() {
		return located(text+" on "+fault.RankNames(c.group.Ranks), c.node)
	}
	return located(text+" on "+mesh.GroupName(c.group), c.node)
}

func outsiderReport(mesh ir.Mesh, c *call, outsiders []int) *fault.Report {
	return fault.New(fault.Disagreement, outsiders,
		fault.RanksThat(outsiders, "is not in the group that it calls", "are not in the group that they call")+" a collective on",
		fault.RankNames(outsiders)+": "+c.describe(mesh, outsiders[0], 0))
}

type side = fault.Side[*call]

// disagreement reports on the collective that an actor was the last to arrive at.
func (s *playback) disagreement(a *actor) *fault.Report {
	members := a.call.group.Members(a.rank)
	var sides []*side
	sideOf := map[*call]*side{}
	for _, rank := range members {
		c := s.actorOf[rank].call
		if sideOf[c] == nil {
			i := slices.IndexFunc(sides, func(other *side) bool { return other.Call.agrees(c) })
			if i < 0 {
				i, sides = len(sides), append(sides, &side{Call: c})
			}
			sideOf[c] = sides[i]
		}
		sideOf[c].Ranks = append(sideOf[c].Ranks, rank)
	}
	fault.SortSides(sides)
	what, operand := difference(sides[0].Call, sides[len(sides)-1].Call)
	return fault.Disagree(sides, what, func(one *side) string { return one.Call.describe(s.mesh, one.Ranks[0], operand) })
}

// difference names the first thing in which two collectives differ, and the operand from which to show them.
func difference(c, d *call) (what string, from int) {
	switch {
	case c.node.Op != d.node.Op:
		return "the kind of collective", 0
	case len(c.in) != len(d.in):
		return "the number of operands", 0
	}
	for i := range c.in {
		if c.in[i] != d.in[i] {
			return bufferDifference(c.in[i], d.in[i]), i - i%maxItems
		}
	}
	switch {
	case !slices.Equal(c.out, d.out):
		return "the size of the result", 0
	case c.reduces() && c.node.Collective().Reducer != d.node.Collective().Reducer:
		return "the reduction", 0
	}
	return "the root", 0
}

func bufferDifference(b, c buffer) string {
	if b.elements != c.elements {
		return "the element count"
	}
	return "the dtype"
}

func (s *playback) transferDisagreement(sender, receiver int, sent, expected buffer) *fault.Report {
	from, to := s.actorOf[sender].call.node, s.actorOf[receiver].call.node
	return fault.New(fault.Disagreement, slices.Compact([]int{min(sender, receiver), max(sender, receiver)}),
		"a send and its receive differ in "+bufferDifference(sent, expected),
		located(fmt.Sprintf("rank %d: %s of %v to rank %d", sender, from.Op.Name, sent, receiver), from),
		located(fmt.Sprintf("rank %d: %s of %v from rank %d", receiver, to.Op.Name, expected, sender), to))
}
