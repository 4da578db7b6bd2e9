package cuda

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cublas"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cudnn"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

const (
	tuneBudget = time.Second
	// Products of fewer flops than tuneLeastFlops are over too soon to tell their algorithms apart.
	tuneLeastFlops = 1e9
	// A timed batch repeats a product up to about tuneBatchFlops, to hide the cost of launching it.
	tuneBatchFlops = 5e10
	tuneMostRuns   = 8
	// The first round also loads each algorithm's code, so there are at least two.
	tuneLeastRounds, tuneMostRounds = 2, 5
	// tuneMargin is how much faster than cuBLASLt's own choice another must be, lest noise decide.
	tuneMargin = 1.02
)

// tune times the algorithms of the products that weigh most in a step, until the budget is spent. It
// works in the arena, which holds nothing yet, and only reads the states that are lent.
func (b *binder) tune(plans []*productPlan) error {
	plans = slices.DeleteFunc(plans, func(p *productPlan) bool {
		return p.Plan == nil || !b.canTune(p, p.example)
	})
	if len(plans) == 0 {
		return nil
	}
	b.timing.Lock()
	defer b.timing.Unlock()
	slices.SortStableFunc(plans, func(p, q *productPlan) int { return cmp.Compare(q.stepFlops, p.stepFlops) })
	clock, err := b.owned.newEvents(2, driver.NewTimingEvent)
	if err != nil {
		return err
	}
	left := tuneBudget
	for i := 0; i < len(plans) && left > 0; i++ {
		run, err := b.rehearse(plans[i])
		if err != nil {
			return err
		}
		start := time.Now()
		if err := b.chooseAlgorithm(plans[i], run, clock, left/time.Duration(len(plans)-i)); err != nil {
			return blame(plans[i].example, err)
		}
		left -= time.Since(start)
	}
	return nil
}

func (b *binder) canTune(plan choice, example *lir.Instr) bool {
	isLent := func(o lir.Operand) bool { return b.memory.loans.Has(o.Offset) }
	return plan.Candidates() > 1 && example.Node.Flops() >= tuneLeastFlops && !slices.ContainsFunc(example.Out, isLent) &&
		!b.options.ShareGPU // others' work would drown the timings
}

// rehearse fills a product's operands with noise, and returns a batch of runs on them.
func (b *binder) rehearse(p *productPlan) (action, error) {
	in := b.inArena(p.example)
	var noise []kernels.Launch
	for i, factor := range in.In[:2] {
		if !b.memory.loans.Has(p.example.In[i].Offset) {
			noise = append(noise, kernels.Noise(factor, b.target))
		}
	}
	fill, err := b.compiler.bind(noise...)
	if err != nil {
		return nil, err
	}
	return batchOf(p.action(in), in), fill(b.setup)
}

// inArena locates an instruction as if the caller had given no memory of its own.
func (b *binder) inArena(in *lir.Instr) *lir.Instr {
	notCallers := memory{arena: b.memory.arena, loans: b.memory.loans, lent: b.memory.lent}
	return notCallers.locate(in)
}

func batchOf(run action, in *lir.Instr) action {
	runs := min(1+int(tuneBatchFlops/in.Node.Flops()), tuneMostRuns)
	return func(s driver.Stream) (err error) {
		for i := 0; i < runs && err == nil; i++ {
			err = run(s)
		}
		return err
	}
}

// tuneAttention times a plan's engines on whatever the arena holds.
func (b *binder) tuneAttention(plan *cudnn.Plan, example *lir.Instr) error {
	if !b.canTune(plan, example) {
		return nil
	}
	b.timing.Lock()
	defer b.timing.Unlock()
	clock, err := b.owned.newEvents(2, driver.NewTimingEvent)
	if err != nil {
		return err
	}
	in := b.inArena(example)
	return b.chooseAlgorithm(plan, batchOf(runAttention(plan, attentionTensors(in), in.Scratch.Offset), in), clock, tuneBudget/10)
}

// A choice is a library's plan that holds several algorithms.
type choice interface {
	Candidates() int
	Select(candidate int) error
}

// chooseAlgorithm takes the candidates in turn, so that a drifting clock favours none.
func (b *binder) chooseAlgorithm(p choice, run action, clock []driver.Event, share time.Duration) error {
	least := slices.Repeat([]float64{math.Inf(1)}, p.Candidates())
	deadline := time.Now().Add(share)
	for round := 0; round < tuneLeastRounds || round < tuneMostRounds && time.Now().Before(deadline); round++ {
		for candidate := range least {
			if err := errors.Join(context.Cause(b.ctx), p.Select(candidate)); err != nil {
				return err
			}
			elapsed, err := b.measure(run, clock[0], clock[1])
			if err == nil {
				least[candidate] = min(least[candidate], elapsed.Seconds())
			} else if !errors.Is(err, cublas.ErrUnsupported) && !errors.Is(err, cudnn.ErrUnsupported) {
				return err
			}
		}
	}
	least[0] /= tuneMargin
	return p.Select(slices.Index(least, slices.Min(least)))
}

func (b *binder) measure(run action, start, end driver.Event) (time.Duration, error) {
	if err := errors.Join(timed(run, start, end)(b.setup), b.setup.Synchronize()); err != nil {
		return 0, err
	}
	return driver.Elapsed(start, end)
}
