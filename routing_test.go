package lockstep_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/lower"
	"github.com/lockstep-ml/lockstep/passes"
	"github.com/lockstep-ml/lockstep/runtime"
)

// The sizes of routedStep. If all tokens pick the first two experts, then with ep=8 one rank gets 8 times its share.
const routedTrips, routedTokens, routedExperts, routedWidth = 4, 512, 16, 8

// routedStep trains experts on the choices that it is given. It draws random numbers, and its updates know nothing of overflow.
func routedStep(chunks int) func(b *graph.Builder) {
	return func(b *graph.Builder) {
		byToken := graph.Layout{Dims: []graph.Dim{{}, {Axes: []string{"ep"}}}}
		all := b.Input("choices", graph.I32, []int{routedTrips, routedTokens, 2}, byToken)
		w := b.State("w", graph.F64, []int{routedWidth, routedExperts, routedWidth}, byToken, graph.Normal(0, 0.3))
		steps := b.State("steps", graph.I64, nil, graph.Layout{}, graph.Init{})
		options := graph.RouteOptions{Experts: routedExperts, Axis: "ep", Chunks: chunks}
		expert := func(rows graph.Value, project func(_, _ graph.Value) graph.Value) graph.Value {
			return project(rows, w).Tanh()
		}
		sums := b.Accumulate(routedTrips, func(index graph.Value) []graph.Value {
			draw := func(width int) graph.Value {
				return b.Uniform([]int{routedTokens, width}, graph.Sharded("ep")).Cast(graph.F64)
			}
			choices := all.Gather(index.Cast(graph.I32))
			mixed := draw(routedWidth).Mix(choices, draw(2), options, expert)
			loss := mixed.Route(choices, options, expert).SumSquares()
			return []graph.Value{loss, b.Grad(loss, w)[0]}
		})
		b.Output("loss", sums[0])
		b.Update(w, w.Sub(sums[1].Scale(1e-4)))
		b.Update(steps, steps.Shift(1))
	}
}

func routedJob(t *testing.T, ranks, chunks int) *graph.Job {
	job, err := graph.TraceForImbalance(graph.Mesh{{Name: "ep", Size: ranks}}, 1.25, routedStep(chunks))
	require.NoError(t, err)
	return job
}

func routedSession(t *testing.T, job *graph.Job, o lockstep.Options) *lockstep.Session {
	program, err := lockstep.Compile(job, o)
	require.NoError(t, err)
	return opened(t, program, lockstep.RunOptions{Backend: lockstep.Host, Seed: 3})
}

// skewed is even routing, except that in one micro-batch a share of the tokens picks the first two experts.
func skewed(share float64) tensor.Tensor {
	random, choices := rand.New(rand.NewPCG(1, 2)), []int32{}
	for i := range routedTrips * routedTokens {
		if i/routedTokens == 2 && random.Float64() < share {
			choices = append(choices, 0, 1)
		} else {
			choices = append(choices, int32(i%routedExperts), int32((i+5)%routedExperts))
		}
	}
	return tensor.New(tensor.WithShape(routedTrips, routedTokens, 2), tensor.WithBacking(choices))
}

func stepSkewed(t *testing.T, s *lockstep.Session, share float64) lockstep.Routing {
	require.NoError(t, s.Set("choices", skewed(share)))
	require.NoError(t, s.Step(t.Context()))
	return s.Routing()
}

func requireSameTraining(t *testing.T, want, got *lockstep.Session) {
	elements := elementsOf(t)
	require.InEpsilon(t, elements(want.Get("loss")), elements(got.Get("loss")), 1e-12)
	require.InDeltaSlice(t, elements(want.Get("w")), elements(got.Get("w")), 1e-12)
	require.Equal(t, elements(want.Get("steps")), elements(got.Get("steps")))
	require.Equal(t, want.Steps(), got.Steps())
}

func TestAStepThatOverflowsIsRedoneAndLeavesNoTrace(t *testing.T) {
	for chunks := 1; chunks <= 2; chunks++ {
		alone, spread := routedSession(t, routedJob(t, 1, 1), lockstep.Options{}), routedSession(t, routedJob(t, 8, chunks), lockstep.Options{})
		for _, step := range []struct {
			share  float64
			redone bool
		}{{0, false}, {0.3, true}, {0.3, false}, {1, true}, {0, false}} {
			stepSkewed(t, alone, step.share)
			routing := stepSkewed(t, spread, step.share)
			requireSameTraining(t, alone, spread)
			require.Equal(t, step.redone, routing.Redone > 0, step)
			require.LessOrEqual(t, routing.Imbalance, routing.Room*1.05, "capacities are rounded up")
			if step.share == 1 {
				require.Equal(t, lockstep.Routing{Imbalance: 8, Room: math.Inf(1), Redone: 1}, routing)
			}
		}
	}
}

func TestSteadySkewSettlesAndACheckpointRemembersIt(t *testing.T) {
	job, folder := routedJob(t, 8, 1), t.TempDir()
	original, resumed := routedSession(t, job, lockstep.Options{}), routedSession(t, job, lockstep.Options{})
	settled := stepSkewed(t, original, 0.3)
	require.Positive(t, settled.Redone)
	settled.Redone = 0
	require.Equal(t, settled, stepSkewed(t, original, 0.3))
	for range 10 {
		stepSkewed(t, original, 0)
	}
	require.NoError(t, original.Save(t.Context(), folder, lockstep.Notes{}))
	_, err := resumed.Restore(t.Context(), folder, "")
	require.NoError(t, err)
	for calm := 10; calm <= 16; calm++ {
		routing := stepSkewed(t, original, 0)
		require.Equal(t, routing, stepSkewed(t, resumed, 0))
		require.Equal(t, calm == 16, routing.Room < settled.Room, "after %d calm steps", calm)
	}
	require.Equal(t, elementsOf(t)(original.Get("w")), elementsOf(t)(resumed.Get("w")))
}

func TestAProbeLeavesTheChoiceOfProgram(t *testing.T) {
	s := routedSession(t, routedJob(t, 8, 1), lockstep.Options{})
	require.NoError(t, s.Set("choices", skewed(1)))
	require.NoError(t, s.Probe(t.Context()))
	require.Equal(t, 1.25, stepSkewed(t, s, 0).Room)
}

// tightLimit holds routedStep's first program, but not all tokens at once on one rank.
const tightLimit = 200 << 10

func TestTheLastResortTakesTurnsToFitTheMemory(t *testing.T) {
	job := routedJob(t, 8, 1)
	tight := lockstep.Options{MemoryLimit: tightLimit}
	program, err := lockstep.Compile(job, tight)
	require.NoError(t, err)
	require.LessOrEqual(t, program.PeakMemory(), tight.MemoryLimit)
	compiled, err := program.After("")
	require.NoError(t, err)
	require.Regexp(t, `room inf worst 8 turns [248]`, string(textOf(t, compiled)))

	alone, spread := routedSession(t, routedJob(t, 1, 1), lockstep.Options{}), routedSession(t, job, tight)
	stepSkewed(t, alone, 1)
	stepSkewed(t, spread, 1)
	requireSameTraining(t, alone, spread)
}

func textOf(t *testing.T, job *graph.Job) []byte {
	var text bytes.Buffer
	require.NoError(t, job.WriteText(&text))
	return text.Bytes()
}

func TestAJobsTextHoldsItsLastResort(t *testing.T) {
	text := textOf(t, routedJob(t, 8, 1))
	job, err := graph.Parse("job", text)
	require.NoError(t, err)
	require.Equal(t, string(text), string(textOf(t, job)))
	alone, spread := routedSession(t, routedJob(t, 1, 1), lockstep.Options{}), routedSession(t, job, lockstep.Options{})
	stepSkewed(t, alone, 1)
	require.Equal(t, 1, stepSkewed(t, spread, 1).Redone)
	requireSameTraining(t, alone, spread)

	// The text's last resort takes one turn, which needs more memory than the first program.
	_, err = lockstep.Compile(job, lockstep.Options{MemoryLimit: tightLimit})
	var tooLarge *lockstep.MemoryError
	require.ErrorAs(t, err, &tooLarge)
	require.ErrorContains(t, err, "if every token picks the experts of one rank")
	require.False(t, tooLarge.Program.Estimate().Fits)

	_, err = graph.Parse("job", text[:bytes.LastIndex(text, []byte("lockstep graph"))])
	require.ErrorContains(t, err, "must be followed by a second job")
	_, err = graph.Parse("job", []byte(strings.Replace(string(text), "room inf", "room 2", 1)))
	require.ErrorContains(t, err, "must be followed by a second job")
}

func TestARewriteHoldsInTheRoomierPrograms(t *testing.T) {
	toSine := func(n passes.Node) *passes.Replacement {
		if n.Op() != "tanh" {
			return nil
		}
		return &passes.Replacement{From: n.Operands(), Formula: func(x []graph.Value) graph.Value { return x[0].Sin() }}
	}
	rewritten := func(job *graph.Job) *lockstep.Session {
		job, err := passes.Rewrite(job, toSine)
		require.NoError(t, err)
		return routedSession(t, job, lockstep.Options{})
	}
	traced := routedJob(t, 8, 1)
	read, err := graph.Parse("job", textOf(t, traced))
	require.NoError(t, err)
	for _, job := range []*graph.Job{traced, read} {
		alone, spread := rewritten(routedJob(t, 1, 1)), rewritten(job)
		for _, share := range []float64{0, 0.3, 1} {
			stepSkewed(t, alone, share)
			stepSkewed(t, spread, share)
			requireSameTraining(t, alone, spread)
		}
		require.Greater(t, spread.Routing().Room, 1.25)
	}

	profile, _ := cost.Builtin("h100-80gb")
	fused, err := passes.Apply(traced, passes.Options{Target: profile.Target(), Until: "fuse"})
	require.NoError(t, err)
	_, err = passes.Rewrite(fused, toSine)
	require.ErrorContains(t, err, "rewrite it as it was traced")
}

func TestAnOverflowWithoutARoomierProgramIsAnErrorAndChangesNothing(t *testing.T) {
	profile, _ := cost.Builtin("h100-80gb")
	scheduled, err := passes.Apply(routedJob(t, 8, 1), passes.Options{Target: profile.Target()})
	require.NoError(t, err)
	program, err := lower.Job(scheduled, profile.Target())
	require.NoError(t, err)
	s, err := runtime.Open(t.Context(), program, runtime.Options{Backend: runtime.Host})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Set("choices", skewed(1)))
	require.ErrorContains(t, s.Step(t.Context()), "overflow their exchange")
	steps, err := s.GetFloat("steps")
	require.NoError(t, err)
	require.Zero(t, steps)
	require.Zero(t, s.Steps())
}

func TestTraceForImbalanceRefuses(t *testing.T) {
	mesh := graph.Mesh{{Name: "ep", Size: 2}}
	for _, imbalance := range []float64{0, 0.9, math.NaN()} {
		_, err := graph.TraceForImbalance(mesh, imbalance, routedStep(1))
		require.ErrorContains(t, err, "must be at least 1")
	}
	_, err := graph.TraceForImbalance(mesh, 1.25, func(b *graph.Builder) {
		early := b.State("early", graph.F32, nil, graph.Layout{}, graph.Init{})
		b.Update(early, early.Shift(1))
		routedStep(1)(b)
	})
	require.ErrorContains(t, err, "every exchange must come before the first Update")

	calls := 0
	fickle, err := graph.TraceForImbalance(mesh, 1.25, func(b *graph.Builder) {
		calls++
		b.Output("calls", b.Input("x", graph.F32, []int{calls}, graph.Layout{}))
		routedStep(1)(b)
	})
	require.NoError(t, err)
	_, err = lockstep.Compile(fickle, lockstep.Options{})
	require.ErrorContains(t, err, "becomes another job")
}
