package lockstep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/internal/plan"
	"github.com/lockstep-ml/lockstep/nn"
)

// A Search asks how to lay a model out on a cluster; docs/planning.md says how it is answered.
type Search struct {
	GPUs int
	// Step gives the batch, the sequence length and the recipe. The axes that its Mesh lists are held fixed,
	// and so are MicroBatch, ZeRO, Interleave and ExpertChunks unless they are 0.
	Step    nn.Step
	Options Options
	// A schedule and a recomputation are held too unless they are the zero ones. These hold even those.
	HoldSchedule, HoldRecompute bool
	// Allow, unless nil, says which layouts may be chosen, such as those that another framework can run.
	Allow func(step nn.Step) bool
	// Recomputes, unless empty, takes the place of RecomputeAuto: each choice has one of these in every layer.
	Recomputes []Recompute

	// Layers is how many like layers the model has, or 1 if it has none.
	Layers int
	// Trace traces the model with so many layers, as nn.Model.TraceLayers does. It must take any batch,
	// and a mesh of one rank. An error rules a layout out, and an error for a mesh of ep or tp alone rules out that
	// size of the axis. Calls do not overlap.
	Trace func(step nn.Step, layers int) (*graph.Job, error)
	// Progress, unless nil, is told in a line of each stage of the search.
	Progress func(line string)
}

// A Choice is a layout that fits. Tracing Step and compiling with Recompute gives exactly Estimate.
type Choice struct {
	Step      nn.Step
	Recompute Recompute
	Estimate  Estimate
}

// A NoFitError says that a search found no layout that fits in memory.
type NoFitError struct {
	// GPUs is a number on which one does, or 0 if none was found.
	GPUs int
}

func (e *NoFitError) Error() string {
	if e.GPUs == 0 {
		return fmt.Sprintf("no layout fits, nor does one on up to %d GPUs", plan.MaxRanks)
	}
	return fmt.Sprintf("no layout fits; %d GPUs would be enough", e.GPUs)
}

// Plan ranks layouts that fit, the fastest first, or returns a *NoFitError. It needs no device, and gives
// the same answer on every machine.
func Plan(ctx context.Context, s Search) ([]Choice, error) {
	if len(s.Recomputes) == 0 || s.Options.Recompute != RecomputeAuto {
		return s.plan(ctx, false)
	}
	// The most recomputation goes first: if that does not fit then nothing does, and its error says what would.
	var all []Choice
	for i, mode := range slices.Backward(slices.Sorted(slices.Values(s.Recomputes))) {
		s.Options.Recompute = mode
		first := i == len(s.Recomputes)-1
		choices, err := s.plan(ctx, !first)
		if first && err != nil || ctx.Err() != nil {
			return nil, cmp.Or(err, ctx.Err())
		}
		all = append(all, choices...)
	}
	slices.SortStableFunc(all, func(a, b Choice) int { return cmp.Compare(a.Estimate.StepSeconds, b.Estimate.StepSeconds) })
	return all, nil
}

func (s Search) plan(ctx context.Context, onlyThisSize bool) ([]Choice, error) {
	problem, err := s.problem()
	if err != nil {
		return nil, err
	}
	problem.OnlyThisSize = onlyThisSize
	if s.Allow != nil {
		problem.Allow = func(l plan.Layout) bool { return s.Allow(s.step(l, s.Step.Batch)) }
	}
	var lock sync.Mutex
	choices := map[plan.Layout]Choice{}
	problem.Judge = func(l plan.Layout, job *ir.Job) (plan.Outcome, error) {
		o := s.Options
		if !l.Auto && o.Recompute == RecomputeAuto {
			o.Recompute = Recompute(slices.Index(recomputeModes[:], l.Recompute))
		}
		program, err := Compile(publicJob(job), o)
		if tooLarge, ok := errors.AsType[*MemoryError](err); ok {
			return plan.Outcome{Layout: l, PeakBytes: tooLarge.Program.PeakMemory()}, nil
		} else if err != nil {
			return plan.Outcome{}, err
		}
		e := program.Estimate()
		lock.Lock()
		defer lock.Unlock()
		choices[l] = Choice{s.step(l, s.Step.Batch), o.Recompute, e}
		return plan.Outcome{
			Layout: l, Seconds: e.StepSeconds, ExposedSeconds: e.ExposedCommSeconds, ExchangeSeconds: e.exposedExchange(),
			PeakBytes: e.PeakMemoryBytes, Fits: e.Fits,
		}, nil
	}
	outcomes, enough, err := problem.Best(ctx, s.GPUs)
	if err != nil {
		return nil, err
	} else if len(outcomes) == 0 {
		return nil, &NoFitError{GPUs: enough}
	}
	ranked := make([]Choice, len(outcomes))
	for i, o := range outcomes {
		ranked[i] = choices[o.Layout]
	}
	return ranked, nil
}

func (s Search) problem() (*plan.Problem, error) {
	o, recipe := s.Options, s.Step.Recipe
	target, err := o.Hardware.target()
	switch {
	case err != nil:
		return nil, err
	case s.Trace == nil:
		return nil, errors.New("a search needs a function that traces the model")
	case int(o.Recompute) >= len(recomputeModes):
		return nil, fmt.Errorf("there is no recomputation mode %d", o.Recompute)
	case recipe.ZeRO < 0 || recipe.ZeRO > 3:
		return nil, fmt.Errorf("there is no ZeRO stage %d; choose 1, 2 or 3", recipe.ZeRO)
	case recipe.Schedule > graph.ZeroBubble:
		return nil, fmt.Errorf("there is no schedule %d", recipe.Schedule)
	case o.MemoryLimit < 0 || recipe.Interleave < 0 || s.Step.MicroBatch < 0:
		return nil, errors.New("the memory limit, the interleave and the micro-batch must not be negative")
	}
	if o, target, err = o.withKernels(target); err != nil {
		return nil, err
	}
	// Any layout needs at least one communicator. The finalists are compiled with room for all of theirs.
	least := cost.Communicator{Placement: cost.Placement{Ranks: 8, Nodes: 1}, Collectives: true}
	room := target.GPU.MemoryBytes - target.Reserve(least)
	p := &plan.Problem{
		Batch: s.Step.Batch, Seq: s.Step.Seq, Layers: s.Layers,
		WeightBytes: width(recipe.DType), GradientBytes: width(recipe.ReduceDType),
		Target: target, MemoryLimit: min(cmp.Or(o.MemoryLimit, room), room), Disable: o.DisablePasses, Force: o.ForcePasses,
		Held: plan.Layout{
			MicroBatch: s.Step.MicroBatch, ZeRO: recipe.ZeRO, Interleave: recipe.Interleave, ExpertChunks: recipe.ExpertChunks,
			Schedule: pipeline.Schedule(recipe.Schedule), Recompute: recomputeModes[o.Recompute], Auto: o.Recompute == RecomputeAuto,
		},
		HoldSchedule: s.HoldSchedule || recipe.Schedule != 0, HoldRecompute: s.HoldRecompute || o.Recompute != RecomputeAuto,
		Progress: s.Progress,
	}
	if recipe.FP8 { // Nearly all the weights are the layers', which travel in 8 bits.
		p.WeightBytes = 1
	}
	if recipe.CapacityFactor != 0 { // Chunks would have no effect.
		p.Held.ExpertChunks = 1
	}
	if p.Progress == nil {
		p.Progress = func(string) {}
	}
	for _, a := range s.Step.Mesh {
		axis := slices.Index(plan.Axes[:], a.Name)
		if axis < 0 || a.Size < 1 {
			return nil, fmt.Errorf("cannot hold %s=%d; the axes are %s, and sizes are positive",
				a.Name, a.Size, strings.Join(plan.Axes[:], ", "))
		}
		p.Held.Mesh[axis] = a.Size
	}
	p.Trace = func(l plan.Layout, batch, layers int) (*ir.Job, error) {
		job, err := s.Trace(s.step(l, batch), layers)
		if err != nil || job == nil || internalJob(job) == nil {
			return nil, cmp.Or(err, errors.New("the function that traces the model returned no job"))
		}
		// Every layout would be refused for these, so the search must end at its first trace.
		if !s.Options.Kernels.prices(internalJob(job)) {
			return nil, errUnpricedFP8
		}
		return internalJob(job), compile.CheckGPU(internalJob(job), target)
	}
	return p, nil
}

// width is the bytes of an element, in one of the two types that a recipe takes.
func width(d graph.DType) float64 {
	if d == graph.BF16 {
		return 2
	}
	return 4
}

func (s Search) step(l plan.Layout, batch int) nn.Step {
	step := s.Step
	step.Mesh, step.Batch, step.MicroBatch = nil, batch, l.MicroBatch
	step.Recipe.ZeRO, step.Recipe.Schedule, step.Recipe.Interleave = l.ZeRO, graph.Schedule(l.Schedule), l.Interleave
	step.Recipe.ExpertChunks = l.ExpertChunks
	for axis, size := range l.Mesh {
		if size > 1 {
			step.Mesh = append(step.Mesh, graph.Axis{Name: plan.Axes[axis], Size: size})
		}
	}
	return step
}
