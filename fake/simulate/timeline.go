package simulate

import (
	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A watcher hears of the trips that an actor is about to put behind it. Their times are the actor's
// if they were replayed, and otherwise those that the block had alone.
type watcher func(a *actor, block int, times int64, replayed bool)

func (w watcher) saw(a *actor, block int, times int64, replayed bool) {
	if w != nil {
		w(a, block, times, replayed)
	}
}

// Timeline plays a step as Plan does, and shows visit the runs of each program's first rank, in that rank's
// order. A Run's Spans serve only during the call. A transfer's span leaves out the wait for its peer.
func Timeline(plan *lir.Plan, target cost.Target, visit func(perf.Run)) {
	ranks, plays := plan.Job.Ranks(), make([][]*play, len(plan.Programs))
	for i, p := range plan.Programs {
		_, plays[i] = alone(p, plan.Job.Mesh, target.Pricer(ranks[i][0]))
	}
	var spans []perf.Span
	watch := func(a *actor, block int, times int64, replayed bool) {
		program, p := plan.Job.ProgramOf(a.rank), a.plays[block]
		if a.rank != ranks[program][0] {
			return
		}
		spans = spans[:0]
		for i, l := range p.launches {
			end := a.clock + l.end
			if replayed {
				end = a.ends[i]
			}
			spans = append(spans, perf.Span{Instr: l.instr, Start: max(end-(l.end-l.start), 0), End: end})
		}
		visit(perf.Run{Program: program, Block: block, Times: times, Period: p.now, Spans: spans})
	}
	if len(plays) > 1 {
		together(plan, plays, target.GPU.StepLatency, watch)
		return
	}
	a := &actor{plays: plays[0], clock: target.GPU.StepLatency}
	for _, call := range plan.Programs[0].Schedule {
		watch(a, call.Block, call.Times, false)
		a.clock += float64(call.Times) * a.plays[call.Block].now
	}
}
