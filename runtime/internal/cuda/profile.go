package cuda

import (
	"context"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// A Timing is what one launch or collective took.
type Timing struct {
	Instr    *lir.Instr
	Times    int64         // how often it runs in a step
	Duration time.Duration // of one run, on average
}

// Profile runs one step of a variant, outside its graphs, and times each launch and collective. The events round
// each add a few microseconds. Timings are in the order of the blocks and their instructions.
func (r *Rank) Profile(ctx context.Context, variant int) ([]Timing, error) {
	program := *r.program
	program.Schedule = program.Variants()[variant].Schedule
	p := profiler{Rank: r, schedule: program.Schedule, totals: map[*lir.Instr]time.Duration{}}
	if err := r.run(func() error { return p.step(ctx) }); err != nil {
		return nil, err
	}
	var timings []Timing
	for block, times := range timesInStep(&program) {
		instrs := r.program.Blocks[block].Instrs
		for _, batch := range lir.Batches(instrs) {
			total, ran := p.totals[&batch[0]]
			if !ran {
				continue
			}
			// The members of a batch share its time by the bytes that they move.
			bytes := 0.0
			for _, in := range batch {
				bytes += max(in.Node.Bytes(), 1)
			}
			for i, in := range batch {
				share := max(in.Node.Bytes(), 1) / bytes / float64(times)
				timings = append(timings, Timing{&batch[i], times, time.Duration(float64(total) * share)})
			}
		}
	}
	return timings, nil
}

type profiler struct {
	*Rank
	schedule []lir.Call
	totals   map[*lir.Instr]time.Duration
}

func (p *profiler) step(ctx context.Context) error {
	for _, call := range p.schedule {
		more, err := p.owned.newEvents(max(2*len(p.actions[call.Block])-len(p.clocks), 0), driver.NewTimingEvent)
		if err != nil {
			return err
		}
		p.clocks = append(p.clocks, more...)
		for range call.Times {
			if err := p.block(ctx, call.Block); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *profiler) block(ctx context.Context, block int) error {
	instrs, actions := p.program.Blocks[block].Instrs, slices.Clone(p.actions[block])
	var working []int
	for i, batch := range lir.Batches(instrs) {
		if in := batch[0]; in.Kind == lir.Launch || in.Kind == lir.Communicate {
			working, actions[i] = append(working, i), timed(actions[i], p.clocks[2*i], p.clocks[2*i+1])
		}
	}
	p.progress.expect(lir.Call{Block: block, Times: 1})
	if err := p.watched(ctx, func(context.Context) error { return p.enqueue(instrs, p.streams, actions) }); err != nil {
		return err
	}
	if err := p.drain(ctx); err != nil {
		return err
	}
	for _, i := range working {
		elapsed, err := driver.Elapsed(p.clocks[2*i], p.clocks[2*i+1])
		if err != nil {
			return err
		}
		p.totals[&instrs[i]] += elapsed
	}
	return nil
}

// timed puts an action between two events.
func timed(act action, start, end driver.Event) action {
	return func(s driver.Stream) error {
		if err := start.Record(s); err != nil {
			return err
		}
		if err := act(s); err != nil {
			return err
		}
		return end.Record(s)
	}
}
