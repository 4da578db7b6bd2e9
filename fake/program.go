package fake

import (
	"cmp"
	"errors"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/lower"
)

// A Fault is the check's report on ranks that disagree, can deadlock, or race.
type Fault struct {
	// Ranks are at fault: the odd ones, or all the parties where none is in the minority.
	Ranks  []int
	Report string
}

func (f *Fault) Error() string { return f.Report }

// Check proves that the members of each collective agree, that no rank can wait for ever, and that streams
// and events order all conflicting accesses to memory. A refusal is a *Fault.
func Check(p *lower.Program) error {
	plan, err := lir.Given((*lir.PlanRef)(p))
	if err != nil || plan.Checked {
		return err
	}
	if traced := plan.Job.Traced; traced != nil {
		err = check.Job(traced)
	}
	if err == nil {
		err = check.Plan(plan)
	}
	if report, ok := errors.AsType[*fault.Report](err); ok {
		return &Fault{Ranks: report.Ranks, Report: report.Error()}
	}
	return err
}

// A Step is a simulated step, as some ranks that do the same work see it. All times are in seconds.
type Step struct {
	Ranks []int
	// Seconds is the whole job's step. Communication sums these ranks' collectives, and Exposed is how long
	// their compute waits for those. Bubble is how long they wait for ranks that do other work.
	Seconds, Communication, Exposed, Bubble float64
}

// Simulate plays one step on the target's cost model. It gives a Step for each set of ranks that do the same
// work, such as a pipeline stage. A program that fails Check has no step time, and is refused.
func Simulate(p *lower.Program, target cost.Target) ([]Step, error) {
	if err := cmp.Or(target.Validate(), Check(p)); err != nil {
		return nil, err
	}
	plan := lir.Deref(lir.PlanRef(*p))
	ranks := plan.Job.Ranks()
	var steps []Step
	for i, s := range simulate.Plan(plan, target) {
		steps = append(steps, Step{
			Ranks: ranks[i], Seconds: s.Seconds, Communication: s.CommSeconds, Exposed: s.ExposedSeconds, Bubble: s.BubbleSeconds,
		})
	}
	return steps, nil
}
