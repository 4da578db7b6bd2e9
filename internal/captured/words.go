package captured

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

// maxItems keeps a report short whatever the size of a call.
const maxItems = 4

func (g *group) name() string { return "[" + fault.RankList(g.Ranks) + "]" }

// some joins the first few items.
func some[T any](items []T) string {
	var words []string
	for _, item := range items[:min(len(items), maxItems)] {
		words = append(words, fmt.Sprint(item))
	}
	if len(items) > maxItems {
		words = append(words, fmt.Sprintf("and %d more", len(items)-maxItems))
	}
	return strings.Join(words, ", ")
}

func (t transfer) String() string {
	switch {
	case t.Send:
		return fmt.Sprintf("%v to rank %d", t.buffer, t.Peer)
	case t.Peer == anyRank:
		return fmt.Sprintf("%v from any rank", t.buffer)
	}
	return fmt.Sprintf("%v from rank %d", t.buffer, t.Peer)
}

// what says what a call does.
func (c *call) what() string {
	text := string(c.Op)
	if c.Op.transfers() {
		return text + " of " + some(c.Transfers)
	}
	if c.Reduction != "" {
		text += " (" + c.Reduction + ")"
	}
	if shown := c.contribution(); len(shown) > 0 {
		text += " of " + some(shown)
	}
	if c.Op.rooted() {
		text += fmt.Sprint(" with root ", c.Root)
	}
	return text + " on " + fault.RankNames(c.group.Ranks)
}

// contribution is the buffers that every member has, whichever is the root.
func (c *call) contribution() []buffer {
	if c.Op == scatter {
		return c.Outputs
	}
	return c.Inputs
}

func (c *call) String() string { return c.what() + c.rank.where(string(c.Op), c.Place, c.step) }

// where gives an op's line, and on a second line its step and the user's calls that led there.
func (r *Rank) where(op string, at, step int) string {
	p := r.places[at]
	text := " at " + p.line()
	var details []string
	if step > 0 {
		details = append(details, "after "+english.Plural(step, "step", ""))
	}
	if p.Via != "" && p.Via != op {
		details = append(details, "through "+p.Via)
	}
	if len(p.Frames) > 1 {
		var callers []string
		for _, f := range p.Frames[1:] {
			callers = append(callers, f.String())
		}
		details = append(details, "called from "+strings.Join(callers, " < "))
	}
	if len(details) == 0 {
		return text
	}
	return text + "\n      " + strings.Join(details, ", ")
}
