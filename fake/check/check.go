// Package check proves, before anything runs, that a job's ranks agree on their communication, that
// they cannot deadlock, and that no two streams race. docs/check.md states the model.
//
// Each program is cut down to a script of its calls. Ranks that nothing tells apart are collapsed into
// one actor, and the actors then play their scripts under the strict model, skipping ahead in repeats.
//
// The functions here take the compiler's own types. From another program, call fake.Check.
package check

import (
	"cmp"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// Job checks agreement and deadlock on the order of the graphs' nodes. A refusal is a *fault.Report; any
// other error says that the job is past the check's limits.
func Job(job *ir.Job) error {
	if err := jobWithin(job, maxSteps); err != nil {
		return err
	}
	return checkSubjects(cmp.Or(job.Traced, job))
}

func jobWithin(job *ir.Job, steps int64) error {
	scripts := make([]script, len(job.Programs))
	for i, g := range job.Programs {
		calls := mapped(g.Sections(), nodeCalls)
		g.EachCall(func(sections []int, times int64) {
			for _, s := range sections {
				scripts[i] = scripts[i].then(calls[s], times)
			}
		})
	}
	return play(job, scripts, steps)
}

// Plan checks agreement and deadlock on the launch order of the final programs, and races between their
// streams. Its errors are as Job's.
func Plan(plan *lir.Plan) error {
	inits, steps := make([]script, len(plan.Programs)), make([]script, len(plan.Programs))
	for i, p := range plan.Programs {
		blocks := make([][]call, len(p.Blocks))
		for b := range p.Blocks {
			if err := checkStreams(plan, i, &p.Blocks[b]); err != nil {
				return err
			}
			blocks[b] = instrCalls(p, p.Blocks[b].Instrs)
		}
		for _, c := range p.Init {
			inits[i] = inits[i].then(blocks[c.Block], c.Times)
		}
		for _, c := range p.Schedule {
			steps[i] = steps[i].then(blocks[c.Block], c.Times)
		}
	}
	if err := play(plan.Job, inits, maxSteps); err != nil {
		return err
	}
	return play(plan.Job, steps, maxSteps)
}
