package captured

import (
	"fmt"
	"slices"
	"sort"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

// A clock says, for each lane by its index, how many runs had been launched up to its last call that is
// known to have ended. Clocks are shared, and never changed.
type clock []int

func (c clock) covers(t *task) bool { return t.lane.index < len(c) && c[t.lane.index] > t.run }

func (c clock) join(d clock) clock {
	if len(c) < len(d) {
		c, d = d, c
	}
	if len(d) == 0 || &c[0] == &d[0] {
		return c
	}
	joined := c
	for i, known := range d {
		if known > c[i] {
			if &joined[0] == &c[0] {
				joined = slices.Clone(c)
			}
			joined[i] = known
		}
	}
	return joined
}

// An access is a task's use of a range of one storage.
type access struct {
	task *task
	location
	operand
}

// conflicts is sure of its answer: a strided tensor counts only if it lies wholly within the call's buffer.
func (a access) conflicts(call access) bool {
	end, callEnd := a.Offset+a.bytes, call.Offset+call.bytes
	overlap := max(a.Offset, call.Offset) < min(end, callEnd)
	return overlap && (a.written || call.written) && (a.dense || call.Offset <= a.Offset && end <= callEnd)
}

// findRace looks for a use of a call's buffers that nothing orders after the call's end.
func (a *actor) findRace() *fault.Report {
	clocks, inFlight := map[*task]clock{}, map[int][]access{}
	for _, t := range a.tasks {
		now := clocks[t.previous]
		for _, before := range t.after {
			now = now.join(clocks[before])
		}
		uses := a.accesses(t)
		for _, use := range uses {
			for _, earlier := range inFlight[use.Storage] {
				if !now.covers(earlier.task) && use.conflicts(earlier) {
					return raceReport(use, earlier)
				}
			}
		}
		if t.call != nil {
			own := make(clock, t.lane.index+1)
			own[t.lane.index] = t.run + 1
			now = now.join(own)
			for _, use := range uses {
				// A later call on the same lane and bytes ends later, so it stands for the earlier.
				inFlight[use.Storage] = append(slices.DeleteFunc(inFlight[use.Storage], func(old access) bool {
					return old.task.lane == t.lane && old.location == use.location && old.operand == use.operand
				}), use)
			}
		}
		if now != nil {
			clocks[t] = now
		}
	}
	return nil
}

func (a *actor) accesses(t *task) (uses []access) {
	if t.run < 0 {
		return nil
	}
	if t.call != nil {
		read, written := t.call.buffers()
		for i, b := range slices.Concat(read, written) {
			uses = append(uses, access{t, b.location, operand{bytes: b.bytes(), dense: true, written: i >= len(read)}})
		}
	} else {
		x := &a.rank.runs[t.run]
		for i, o := range a.rank.ops[x.op].operands {
			uses = append(uses, access{t, x.locations[i], o})
		}
	}
	return slices.DeleteFunc(uses, func(use access) bool { return use.Storage == onHost })
}

func raceReport(use, earlier access) *fault.Report {
	c := earlier.task.call
	r := c.rank
	x := &r.runs[use.task.run]
	headline := fmt.Sprintf("rank %d reads the result of a call before waiting for it", r.Number)
	if use.written {
		headline = fmt.Sprintf("rank %d writes to the buffer of a call before waiting for it", r.Number)
	}
	var user string
	if x.call != nil {
		user = x.call.String()
	} else {
		step := sort.Search(len(r.steps), func(i int) bool { return r.steps[i].runs > use.task.run })
		user = r.ops[x.op].Name + r.where("", x.place, step)
	}
	return fault.New(fault.Race, []int{r.Number}, headline, "the call: "+c.String(), "the use: "+user,
		"call wait() on the call's handle first, on the stream of the use")
}
