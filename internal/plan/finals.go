package plan

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/passes"
	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/internal/units"
)

const (
	finalsBudget = 200_000
	// A search compiles at least minFinalists layouts whole, whatever they cost, and at most maxFinalists.
	minFinalists, maxFinalists = 4, 32
	// listed is how many results it would like, even if the last of them cannot win.
	listed = 8
	// abreast is how many it compiles at once. That decides which it picks, so it does not follow the machine.
	abreast = 2
	// margin is how far behind the best a prediction may be and still win.
	margin = 1.03
	// axisDoubt settles near ties for the mesh with fewer axes, whose prediction has less to get wrong.
	axisDoubt = 0.005
	// exposedShare is the share of a step spent waiting, past which more recomputation may pay for itself.
	exposedShare = 0.05
)

// An Outcome is a layout compiled whole.
type Outcome struct {
	Layout
	Seconds, ExposedSeconds float64
	PeakBytes               int64
	Fits                    bool
}

// A kin is layouts whose predictions err alike.
type kin struct {
	cut
	zero, stages int
	schedule     pipeline.Schedule
}

func (l Layout) kin() kin { return kin{l.cut(), l.ZeRO, l.Mesh[pp], l.Schedule} }

// A contest compiles the layouts that look best, and corrects the predictions of their kin by each result.
type contest struct {
	*search
	shortlist   []*stage
	entered     map[Layout]prediction
	bias, share map[kin]float64 // of the time, and of the memory that may be counted on
	ranked      []Outcome
	spent       int
}

func (s *search) finals(ctx context.Context, shortlist []*stage, hurry bool) ([]Outcome, error) {
	c := &contest{search: s, shortlist: shortlist, entered: map[Layout]prediction{}, bias: map[kin]float64{}, share: map[kin]float64{}}
	for len(c.entered) < maxFinalists && !(hurry && len(c.ranked) > 0) {
		if len(c.entered) >= minFinalists && c.spent >= finalsBudget && (len(c.ranked) > 0 || c.spent >= 2*finalsBudget) {
			break
		}
		var round []Layout
		for len(round) < abreast {
			p := c.next(round)
			if math.IsInf(p.seconds, 1) {
				break
			}
			round, c.entered[p.Layout] = append(round, p.Layout), p
		}
		if len(round) == 0 {
			break
		} else if err := c.judge(ctx, round); err != nil {
			return nil, err
		}
	}
	if len(c.entered) > 0 && c.spent == 0 {
		return nil, s.unsuited()
	} else if len(c.ranked) == 0 || hurry || s.HoldRecompute {
		return c.ranked, nil
	}
	// The least recomputation that fits leaves little memory to overlap with.
	best := c.ranked[0]
	if rung := c.entered[best.Layout].highest; rung > 0 && best.ExposedSeconds > exposedShare*best.Seconds {
		best.Auto, best.Recompute = false, max(s.ladder[rung], passes.Selective)
		if err := c.judge(ctx, []Layout{best.Layout}); err != nil {
			return nil, err
		}
	}
	return c.ranked, nil
}

// next is the layout most worth compiling beside those of the round, whose kin wait to learn from them.
func (c *contest) next(round []Layout) prediction {
	best, least := prediction{seconds: math.Inf(1)}, math.Inf(1)
	if len(c.ranked) >= listed {
		least = c.ranked[0].Seconds * margin
	}
	for _, st := range c.shortlist {
		rungs := c.rungs(st)
		for _, l := range c.schedules(st.Layout) {
			if _, entered := c.entered[l]; entered {
				continue
			}
			p := c.predict(l, rungs, cmp.Or(c.share[l.kin()], 1))
			seconds := p.seconds * cmp.Or(c.bias[l.kin()], 1) * (1 + axisDoubt*float64(l.Mesh.axes()))
			if slices.ContainsFunc(round, func(other Layout) bool { return other.kin() == l.kin() }) {
				seconds *= margin
			}
			if seconds < least {
				best, least = p, seconds
			}
		}
	}
	return best
}

func (c *contest) judge(ctx context.Context, round []Layout) error {
	jobs, outcomes, errs := make([]*ir.Job, len(round)), make([]Outcome, len(round)), make([]error, len(round))
	var group sync.WaitGroup
	for i, l := range round {
		if jobs[i], errs[i] = c.Trace(l, c.Batch, c.Layers); errs[i] == nil {
			group.Go(func() { outcomes[i], errs[i] = c.Judge(l, jobs[i]) })
		}
	}
	group.Wait()
	for i, l := range round {
		if errs[i] != nil {
			c.refusal = cmp.Or(c.refusal, errs[i])
			c.Progress(fmt.Sprintf("%v: %s", l, strings.SplitN(errs[i].Error(), "\n", 2)[0]))
			continue
		}
		o, k := outcomes[i], l.kin()
		if c.spent += size(jobs[i]); !o.Fits {
			c.share[k] = cmp.Or(c.share[k], 1) * min(float64(c.MemoryLimit)/float64(o.PeakBytes), 1/margin)
			c.Progress(fmt.Sprintf("%v: needs %s", l, units.Bytes(o.PeakBytes)))
			continue
		}
		if p, predicted := c.entered[l]; predicted {
			c.bias[k] = min(o.Seconds/p.seconds, cmp.Or(c.bias[k], math.Inf(1)))
		}
		c.ranked = append(c.ranked, o)
		c.Progress(fmt.Sprintf("%v: %s", l, units.Seconds(o.Seconds)))
	}
	slices.SortStableFunc(c.ranked, func(a, b Outcome) int { return cmp.Compare(a.Seconds, b.Seconds) })
	return ctx.Err()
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
	if !l.Auto {
		text += fmt.Sprint(", recomputation ", l.Recompute)
	}
	return text
}

var scheduleNames = [...]string{pipeline.OneForwardOneBackward: "1f1b", pipeline.GPipe: "gpipe", pipeline.ZeroBubble: "zero-bubble"}
