package check

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// maxStreamCells bounds a block's streams times its instructions and span boundaries, and with that the
// memory of the clocks and histories.
const maxStreamCells = 1 << 25

// A tick is an instruction's place in its block, from 1.
type tick int32

// A clock holds, for each stream, the last of its instructions that is known to come before some point.
type clock []tick

// An access is a launch's use of a span.
type access struct {
	span  lir.Span
	write bool
}

func appendAccesses(all []access, x *lir.Instr) []access {
	for _, o := range x.In {
		all = append(all, access{o.Span(), false})
	}
	for _, o := range x.Out {
		all = append(all, access{o.Span(), true})
	}
	if x.Scratch.Bytes > 0 {
		all = append(all, access{x.Scratch, true})
	}
	return all
}

// A raceCheck follows one block. Calls never overlap once the fork and join rule holds, so blocks can be
// taken one at a time.
type raceCheck struct {
	plan    *lir.Plan
	program int
	block   *lir.Block

	streams []*stream // nil where the block does not use one
	used    []int
	events  map[int]clock
	pieces  lir.Pieces
}

type stream struct {
	clock         clock
	reads, writes history
}

func checkStreams(plan *lir.Plan, program int, block *lir.Block) error {
	count := len(plan.Programs[program].Streams)
	r := &raceCheck{plan: plan, program: program, block: block, streams: make([]*stream, count), events: map[int]clock{}}
	r.use(lir.ComputeStream)
	for i := range block.Instrs {
		r.use(block.Instrs[i].Stream)
	}
	if len(r.used) > 1 {
		r.pieces = lir.CutArena(block.Instrs)
	}
	if count*(len(block.Instrs)+r.pieces.Count) > maxStreamCells {
		return fmt.Errorf("block %s is too large to check for races: it has %d instructions and the program %d streams; "+
			"pin nodes to fewer streams", block.Name, len(block.Instrs), count)
	}
	for _, s := range r.used {
		r.streams[s].clock = make(clock, count)
	}
	for i := range block.Instrs {
		if report := r.step(tick(i + 1)); report != nil {
			return report
		}
	}
	for _, s := range r.used {
		if last := r.streams[s].clock[s]; r.streams[lir.ComputeStream].clock[s] < last {
			return r.report("the block ends before the compute stream has waited for another", r.describe(last))
		}
	}
	return nil
}

func (r *raceCheck) use(s int) {
	if r.streams[s] == nil {
		r.streams[s], r.used = &stream{}, append(r.used, s)
	}
}

func (r *raceCheck) step(now tick) *fault.Report {
	x := &r.block.Instrs[now-1]
	own := r.streams[x.Stream]
	own.clock[x.Stream] = now
	if x.Kind == lir.Wait {
		event := r.events[x.Event]
		if event == nil {
			return r.report("a stream waits for an event that was not recorded earlier in the block", r.describe(now))
		}
		for _, s := range r.used {
			own.clock[s] = max(own.clock[s], event[s])
		}
	}
	switch {
	case own.clock[lir.ComputeStream] == 0:
		return r.report("a stream begins before it has waited for the compute stream", r.describe(now))
	case x.Kind == lir.Record && r.events[x.Event] != nil:
		return r.report("an event is recorded twice", r.describe(now))
	case x.Kind == lir.Record:
		r.events[x.Event] = slices.Clone(own.clock)
	case x.Kind != lir.Wait && len(r.used) > 1:
		return r.launch(now, own)
	}
	return nil
}

// launch holds a launch to the latest conflicting one on each other stream. If that is ordered before it,
// so are all the earlier ones.
func (r *raceCheck) launch(now tick, own *stream) *fault.Report {
	var buffer [8]access
	for _, a := range appendAccesses(buffer[:0], &r.block.Instrs[now-1]) {
		first, end := r.pieces.Next()
		for _, s := range r.used {
			other, known := r.streams[s], own.clock[s]
			if then := other.writes.latestAfter(known, first, end); then != 0 {
				return r.raceReport(then, true, now, a)
			}
			if !a.write {
				continue
			}
			if then := other.reads.latestAfter(known, first, end); then != 0 {
				return r.raceReport(then, false, now, a)
			}
		}
		if a.write {
			own.writes.mark(now, first, end, r.pieces.Count)
		} else {
			own.reads.mark(now, first, end, r.pieces.Count)
		}
	}
	return nil
}

func (r *raceCheck) raceReport(then tick, wrote bool, now tick, later access) *fault.Report {
	candidates := appendAccesses(nil, &r.block.Instrs[then-1])
	earlier := candidates[slices.IndexFunc(candidates, func(a access) bool {
		return a.write == wrote && a.span.Offset < later.span.End() && later.span.Offset < a.span.End()
	})]
	return r.report("no event orders two launches that use the same memory",
		r.describe(then)+" "+earlier.String(), r.describe(now)+" "+later.String())
}

func (a access) String() string {
	verb := "reads"
	if a.write {
		verb = "writes"
	}
	return fmt.Sprintf("%s bytes %d-%d", verb, a.span.Offset, a.span.End()-1)
}

func (r *raceCheck) describe(at tick) string {
	x := &r.block.Instrs[at-1]
	var what string
	switch x.Kind {
	case lir.Record:
		what = fmt.Sprint("record of event ", x.Event)
	case lir.Wait:
		what = fmt.Sprint("wait for event ", x.Event)
	default:
		what = located(x.Node.Op.Name, x.Node)
	}
	return fmt.Sprintf("instruction %d on stream %q: %s", at-1, r.plan.Programs[r.program].Streams[x.Stream], what)
}

func (r *raceCheck) report(what string, lines ...string) *fault.Report {
	ranks := r.plan.Job.Ranks()[r.program]
	return fault.New(fault.Race, ranks, fmt.Sprintf("%s, block %s: %s", fault.RankNames(ranks), r.block.Name, what), lines...)
}
