package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/passes"
)

const (
	// Within finalsBudget, all that comes near the best is compiled. Up to finalsLimit, only what should beat it.
	// Both count traced nodes.
	finalsBudget, finalsLimit = 120_000, 400_000
	// A search lists fewestListed layouts if it can, mostListed if that is cheap, and compiles at most maxFinalists.
	fewestListed, mostListed, maxFinalists = 4, 8, 32
	// mostRunning is how many it compiles at once. That decides which it picks, so it does not follow the machine.
	mostRunning = 2
	// margin is how far behind the best a prediction may be and still win.
	margin = 1.03
	// axisPenalty settles near ties for the mesh with fewer axes, whose prediction has less to get wrong.
	axisPenalty = 0.005
	// exposedShare is the share of a step spent waiting, past which a remedy may pay for itself.
	exposedShare = 0.05
)

// An Outcome is a layout compiled whole.
type Outcome struct {
	Layout
	// ExchangeSeconds is the part of ExposedSeconds that is spent on the experts' tokens.
	Seconds, ExposedSeconds, ExchangeSeconds float64
	PeakBytes                                int64
	Fits                                     bool
}

// A family is layouts whose predictions err alike.
type family struct {
	split
	zero, stages int
	schedule     pipeline.Schedule
}

func (l Layout) family() family { return family{l.split(), l.ZeRO, l.Mesh[pp], l.Schedule} }

func (l Layout) penalised(seconds float64) float64 {
	return seconds * (1 + axisPenalty*float64(l.Mesh.axes()))
}

// finals is the last level of the search. It compiles the layouts that look best whole, a few at a time, and
// corrects the predictions for each one's family by its result.
type finals struct {
	*search
	shortlist []*candidate
	tried     map[Layout]prediction
	// timeBias scales a family's predicted time, and memoryShare is the part of the memory that it may count on.
	timeBias, memoryShare map[family]float64

	running  []*finalist // the oldest first
	ranked   []Outcome
	spent    int
	answered bool // some layout has compiled, whether or not it fits
}

// A finalist is a layout that is being compiled. Its outcome and error are set when done is closed.
type finalist struct {
	Layout
	outcome Outcome
	err     error
	done    chan struct{}
}

// runFinals ranks the layouts that fit. In a hurry it starts no more once it has found one.
func (s *search) runFinals(ctx context.Context, shortlist []*candidate, hurry bool) ([]Outcome, error) {
	f := &finals{
		search: s, shortlist: shortlist, tried: map[Layout]prediction{},
		timeBias: map[family]float64{}, memoryShare: map[family]float64{},
	}
	for f.fill(hurry); len(f.running) > 0; {
		f.finishOldest()
		if ctx.Err() == nil && (!hurry || len(f.ranked) == 0) {
			f.fill(hurry)
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if len(f.tried) > 0 && !f.answered {
		return nil, s.unsuited()
	}
	if len(f.ranked) == 0 || hurry {
		return f.ranked, nil
	}
	f.startRemedies(f.ranked[0])
	for len(f.running) > 0 {
		f.finishOldest()
	}
	return f.ranked, ctx.Err()
}

// startRemedies starts compiling the variations of a winner that may wait less for communication.
func (f *finals) startRemedies(best Outcome) {
	if best.ExposedSeconds <= exposedShare*best.Seconds {
		return
	}
	// The least recomputation that fits leaves little memory to overlap with. So every layer is made to recompute at
	// least as much as any did.
	if highest := f.tried[best.Layout].highest; highest > 0 && !f.HoldRecompute {
		leaner := best.Layout
		leaner.Auto, leaner.Recompute = false, max(f.ladder[highest], passes.Selective)
		f.start(leaner)
	}
	if best.ExpertChunks == 0 && best.ExchangeSeconds > exposedShare*best.Seconds {
		chunked := best.Layout
		chunked.ExpertChunks = 2
		if f.Allow == nil || f.Allow(chunked) {
			f.start(chunked)
		}
	}
}

// fill starts compiling the next layouts, for as long as they are worth their cost.
func (f *finals) fill(hurry bool) {
	for len(f.running) < mostRunning && len(f.tried) < maxFinalists {
		p, seconds := f.next()
		if math.IsInf(seconds, 1) || !f.worthCompiling(seconds, hurry) {
			return
		}
		f.tried[p.Layout] = p
		f.start(p.Layout)
	}
}

func (f *finals) worthCompiling(seconds float64, hurry bool) bool {
	best := math.Inf(1)
	if len(f.ranked) > 0 {
		best = f.ranked[0].penalised(f.ranked[0].Seconds)
	}
	affordable := f.spent < finalsBudget && (len(f.ranked) < mostListed || seconds < best*margin)
	promising := f.spent < finalsLimit && seconds < best && (len(f.running) == 0 || len(f.ranked) > 0)
	// However large the model, a few layouts are tried, so that there is a list to choose from.
	needed := !hurry && len(f.ranked)+len(f.running) < fewestListed && (f.spent < finalsLimit || len(f.tried) < 2*fewestListed)
	return affordable || promising || needed
}

// next is the layout that looks best of those not tried, and its corrected step.
func (f *finals) next() (best prediction, least float64) {
	least = math.Inf(1)
	for _, c := range f.shortlist {
		rungs := f.rungs(c)
		for _, l := range f.schedules(c.Layout) {
			if _, tried := f.tried[l]; tried {
				continue
			}
			p := f.predict(l, rungs, cmp.Or(f.memoryShare[l.family()], 1))
			seconds := l.penalised(p.seconds * cmp.Or(f.timeBias[l.family()], 1))
			// A pipeline has much to learn from its family, so it had better wait for one that is being compiled.
			if l.Mesh[pp] > 1 && slices.ContainsFunc(f.running, func(e *finalist) bool { return e.family() == l.family() }) {
				seconds *= margin
			}
			if seconds < least {
				best, least = p, seconds
			}
		}
	}
	return best, least
}

// start traces a layout, and has it compiled while the next is chosen and traced.
func (f *finals) start(l Layout) {
	job, err := f.Trace(l, f.Batch, f.Layers)
	if err != nil {
		f.refused(l, err)
		return
	}
	e := &finalist{Layout: l, done: make(chan struct{})}
	f.running, f.spent = append(f.running, e), f.spent+size(job)
	go func() {
		defer close(e.done)
		e.outcome, e.err = f.Judge(l, job)
	}()
}

func (f *finals) refused(l Layout, err error) {
	f.refusal = cmp.Or(f.refusal, err)
	f.Progress(fmt.Sprintf("%v: %s", l, strings.SplitN(err.Error(), "\n", 2)[0]))
}

// finishOldest waits for the outcome of the finalist that started first, and learns from it. Taking them in that order
// keeps the search the same on every machine.
func (f *finals) finishOldest() {
	e := f.running[0]
	f.running = f.running[1:]
	<-e.done
	switch o, kind := e.outcome, e.family(); {
	case e.err != nil:
		f.refused(e.Layout, e.err)
	case !o.Fits:
		f.answered = true
		f.memoryShare[kind] = cmp.Or(f.memoryShare[kind], 1) * min(float64(f.MemoryLimit)/float64(o.PeakBytes), 1/margin)
		f.Progress(fmt.Sprintf("%v: needs %s", e.Layout, units.Bytes(o.PeakBytes)))
	default:
		if p, predicted := f.tried[e.Layout]; predicted {
			f.timeBias[kind] = min(o.Seconds/p.seconds, cmp.Or(f.timeBias[kind], math.Inf(1)))
		}
		f.ranked, f.answered = append(f.ranked, o), true
		f.Progress(fmt.Sprintf("%v: %s", e.Layout, units.Seconds(o.Seconds)))
	}
	slices.SortStableFunc(f.ranked, func(a, b Outcome) int { return cmp.Compare(a.Seconds, b.Seconds) })
}

func (l Layout) String() string {
	var axes []string
	for axis, size := range l.Mesh {
		if size > 1 {
			axes = append(axes, fmt.Sprint(Axes[axis], "=", size))
		}
	}
	text := fmt.Sprint(cmp.Or(strings.Join(axes, ","), "one rank"), ", micro-batch ", l.MicroBatch)
	if l.Mesh[fsdp] > 1 {
		text += fmt.Sprint(", ZeRO-", l.ZeRO)
	}
	if l.Mesh[pp] > 1 {
		text += fmt.Sprint(", ", scheduleNames[l.Schedule], " × ", l.Interleave)
	}
	if l.Mesh[ep] > 1 && l.ExpertChunks > 1 {
		text += fmt.Sprint(", tokens in ", l.ExpertChunks, " chunks")
	}
	if !l.Auto {
		text += fmt.Sprint(", recomputation ", l.Recompute)
	}
	return text
}

var scheduleNames = [...]string{pipeline.OneForwardOneBackward: "1f1b", pipeline.GPipe: "gpipe", pipeline.ZeroBubble: "zero-bubble"}
