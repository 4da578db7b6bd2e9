package lockstep_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

const stackDepth, stackWidth, stackHidden = 6, 4096, 16384

// traceStack traces residual perceptrons: few nodes, and sizes at which layouts differ.
func traceStack(step nn.Step, layers int) (*graph.Job, error) {
	shape, err := step.InputShape()
	if err != nil {
		return nil, err
	}
	return graph.Trace(step.Mesh, func(b *graph.Builder) {
		net := nn.NewNet(b, step.Recipe)
		layout := graph.Layout{Dims: append([]graph.Dim{{}}, net.Batch().Dims...)}
		data := b.Input("x", graph.BF16, []int{shape[0], shape[1] * shape[2], stackWidth}, layout)
		var parts []graph.Part
		for i := range layers {
			up := net.Linear(fmt.Sprint("up", i), stackWidth, stackHidden, nn.LinearOptions{Split: nn.SplitOutputs})
			down := net.Linear(fmt.Sprint("down", i), stackHidden, stackWidth, nn.LinearOptions{Split: nn.SplitInputs})
			parts = append(parts, func(index graph.Value, in []graph.Value) (out []graph.Value) {
				if i == 0 {
					in = []graph.Value{data.Gather(index)}
				}
				b.Layer(fmt.Sprint(i), func() { out = []graph.Value{in[0].Add(down.Apply(up.Apply(in[0]).GELU()))} })
				return out
			})
		}
		net.TrainParts(shape[0], append(parts, func(_ graph.Value, in []graph.Value) []graph.Value {
			return []graph.Value{in[0].SumSquares()}
		})...)
	})
}

func stackSearch(gpus int, o lockstep.Options) lockstep.Search {
	held := graph.Mesh{{Name: "ep", Size: 1}, {Name: "cp", Size: 1}}
	return lockstep.Search{
		GPUs: gpus, Options: o, Layers: stackDepth, Trace: traceStack,
		Step: nn.Step{Mesh: held, Batch: 4, Seq: 4096, Recipe: nn.Recipe{DType: graph.BF16}},
	}
}

// everyLayout lists what a search of two GPUs chooses from.
func everyLayout(step nn.Step) (all []nn.Step) {
	for _, axis := range []string{"pp", "dp", "fsdp", "tp"} {
		step.Mesh = graph.Mesh{{Name: axis, Size: 2}}
		for _, step.MicroBatch = range []int{1, 2, 4} {
			for variant := range max(map[string]int{"pp": 9, "fsdp": 3}[axis], 1) {
				step.Recipe.ZeRO, step.Recipe.Schedule, step.Recipe.Interleave = 1+variant%3, graph.Schedule(variant%3), 1+variant/3
				all = append(all, step)
			}
		}
	}
	return all
}

func TestPlanFindsWhatAnExhaustiveSearchDoes(t *testing.T) {
	if testing.Short() {
		t.Skip("compiles every layout")
	}
	for name, o := range map[string]lockstep.Options{
		"one node":       {},
		"a slow network": {Hardware: lockstep.Hardware{GPUsPerNode: 1, Network: 5e9}},
		"little memory":  {MemoryLimit: 7 << 30},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			search, fastest := stackSearch(2, o), math.Inf(1)
			for _, step := range everyLayout(search.Step) {
				if job, err := traceStack(step, stackDepth); err == nil {
					if program, err := lockstep.Compile(job, o); err == nil {
						fastest = min(fastest, program.Estimate().StepSeconds)
					}
				}
			}
			choices, err := lockstep.Plan(t.Context(), search)
			require.NoError(t, err)
			assert.InEpsilon(t, fastest, choices[0].Estimate.StepSeconds, 0.005)
			for i, c := range choices {
				assert.True(t, c.Estimate.Fits)
				assert.GreaterOrEqual(t, c.Estimate.StepSeconds, choices[max(i-1, 0)].Estimate.StepSeconds)
			}
		})
	}
}

func TestPlanRepeatsAndKeepsToWhatIsHeld(t *testing.T) {
	search := stackSearch(6, lockstep.Options{Recompute: lockstep.RecomputeFull})
	search.Step.Mesh, search.Step.MicroBatch = append(search.Step.Mesh, graph.Axis{Name: "pp", Size: 3}), 2
	search.Step.Recipe.ZeRO, search.HoldSchedule = 2, true
	choices, err := lockstep.Plan(t.Context(), search)
	require.NoError(t, err)
	for _, c := range choices {
		assert.Equal(t, []int{6, 3, 2, 2}, []int{c.Step.Mesh.Ranks(), c.Step.Mesh.Size("pp"), c.Step.MicroBatch, c.Step.Recipe.ZeRO})
		assert.Equal(t, graph.OneForwardOneBackward, c.Step.Recipe.Schedule)
		assert.Equal(t, lockstep.RecomputeFull, c.Recompute)
	}
	again, err := lockstep.Plan(t.Context(), search)
	require.NoError(t, err)
	assert.Equal(t, choices, again)
}

func TestPlanSaysHowManyGPUsWouldDo(t *testing.T) {
	if testing.Short() {
		t.Skip("searches many cluster sizes")
	}
	o := lockstep.Options{MemoryLimit: 5 << 30}
	_, err := lockstep.Plan(t.Context(), stackSearch(1, o))
	noFit, ok := errors.AsType[*lockstep.NoFitError](err)
	require.True(t, ok, err)
	assert.Equal(t, 4, noFit.GPUs) // weights, gradients and AdamW take 12 GiB
	_, err = lockstep.Plan(t.Context(), stackSearch(noFit.GPUs, o))
	require.NoError(t, err)

	_, err = lockstep.Plan(t.Context(), stackSearch(1, lockstep.Options{MemoryLimit: 1}))
	assert.Equal(t, &lockstep.NoFitError{}, err)
}

func TestPlanPassesOverLayoutsThatTheModelRefuses(t *testing.T) {
	search := stackSearch(4, lockstep.Options{Hardware: lockstep.Hardware{GPUsPerNode: 1, Network: 1e9}})
	search.Layers, search.Trace = 4, func(step nn.Step, layers int) (*graph.Job, error) {
		if step.Mesh.Size("pp") > 1 || step.Mesh.Size("tp") > 1 {
			return nil, errors.New("data parallelism only")
		}
		return traceStack(step, layers)
	}
	choices, err := lockstep.Plan(t.Context(), search)
	require.NoError(t, err)
	for _, c := range choices {
		assert.Equal(t, 4, c.Step.Mesh.Size("dp")*c.Step.Mesh.Size("fsdp"))
	}

	for _, axis := range []string{"pp", "tp"} {
		search.Step.Mesh = graph.Mesh{{Name: axis, Size: 2}}
		_, err = lockstep.Plan(t.Context(), search)
		assert.ErrorContains(t, err, "data parallelism only")
	}
}

func TestPlanRefusesBadSearches(t *testing.T) {
	for want, spoil := range map[string]func(*lockstep.Search){
		"number of GPUs": func(s *lockstep.Search) { s.GPUs = 1 << 30 },
		"no layout of 11 GPUs": func(s *lockstep.Search) {
			s.GPUs, s.Step.Mesh = 11, append(s.Step.Mesh, graph.Axis{Name: "tp", Size: 1})
		},
		"the batch (0)":        func(s *lockstep.Search) { s.Step.Batch = 0 },
		"layers, not 0":        func(s *lockstep.Search) { s.Layers = 0 },
		"function that traces": func(s *lockstep.Search) { s.Trace = nil },
		"cannot hold rows=2":   func(s *lockstep.Search) { s.Step.Mesh = graph.Mesh{{Name: "rows", Size: 2}} },
		"no ZeRO stage 4":      func(s *lockstep.Search) { s.Step.Recipe.ZeRO = 4 },
		"there is no schedule": func(s *lockstep.Search) { s.Step.Recipe.Schedule = 9 },
		"must not be negative": func(s *lockstep.Search) { s.Step.Recipe.Interleave = -1 },
		"in f32 or bf16":       func(s *lockstep.Search) { s.Step.Recipe.DType = 200 },
	} {
		search := stackSearch(2, lockstep.Options{})
		spoil(&search)
		_, err := lockstep.Plan(t.Context(), search)
		assert.ErrorContains(t, err, want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := lockstep.Plan(ctx, stackSearch(2, lockstep.Options{}))
	assert.ErrorIs(t, err, context.Canceled)
}

func TestPlanMayGiveTheHeadAStageOfItsOwn(t *testing.T) {
	search := stackSearch(stackDepth+1, lockstep.Options{})
	search.Step.Mesh = append(search.Step.Mesh, graph.Axis{Name: "tp", Size: 1})
	choices, err := lockstep.Plan(t.Context(), search)
	require.NoError(t, err)
	assert.Equal(t, graph.Mesh{{Name: "pp", Size: stackDepth + 1}}, choices[0].Step.Mesh)
}
