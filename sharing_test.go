package lockstep_test

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// side is large enough for a GPU to tune the product.
const side = 1024

func weights(b *graph.Builder, rows int, l graph.Layout) graph.Value {
	return b.State("w", graph.F32, []int{rows, side}, l, graph.Constant(1))
}

// doubling doubles w in each step.
func doubling(rows int, l graph.Layout) func(*graph.Builder) {
	return func(b *graph.Builder) {
		b.State("before", graph.F32, []int{3}, graph.Layout{}, graph.Constant(5))
		w := weights(b, rows, l)
		b.Update(w, w.Scale(2))
	}
}

// looking gives w's mean, plus 100 from a state of its own.
func looking(rows int, l graph.Layout) func(*graph.Builder) {
	return func(b *graph.Builder) {
		w := weights(b, rows, l)
		b.Output("mean", w.Mean().Add(b.State("own", graph.F32, nil, graph.Layout{}, graph.Constant(100))))
	}
}

func opened(t *testing.T, p *lockstep.Program, o lockstep.RunOptions) *lockstep.Session {
	s, err := p.Open(t.Context(), o)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func meanOf(t *testing.T, s *lockstep.Session) any {
	stepTimes(t, s, 1)
	return elementsOf(t)(s.Get("mean"))
}

func requireSharing(t *testing.T, backend lockstep.Backend, trainer, looker *lockstep.Program) {
	training := opened(t, trainer, lockstep.RunOptions{Backend: backend})
	stepTimes(t, training, 1)
	first := opened(t, looker, lockstep.RunOptions{ShareState: training})
	require.EqualValues(t, 102, meanOf(t, first), "w is not drawn again")
	for range 3 {
		require.NoError(t, training.Enqueue(t.Context()))
	}
	require.EqualValues(t, 116, meanOf(t, first), "queued steps end first")

	second := opened(t, looker, lockstep.RunOptions{ShareState: first})
	require.NoError(t, first.Close())
	stepTimes(t, training, 1)
	require.EqualValues(t, 132, meanOf(t, second))

	require.NoError(t, training.Close())
	stepTimes(t, opened(t, trainer, lockstep.RunOptions{Backend: backend}), 1) // it would reuse freed memory
	require.EqualValues(t, 132, meanOf(t, second))
	stepTimes(t, opened(t, trainer, lockstep.RunOptions{ShareState: second}), 1)
	require.EqualValues(t, 164, meanOf(t, second), "a borrower may update")
}

func TestSharedState(t *testing.T) {
	l := graph.Sharded("dp")
	requireSharing(t, lockstep.Host, programOf(t, "dp=2", doubling(8, l)), programOf(t, "dp=2", looking(8, l)))
}

func TestAWeightInFP8FollowsTheSessionThatUpdatesIt(t *testing.T) {
	training := opened(t, programOf(t, "", doubling(8, graph.Layout{})), lockstep.RunOptions{Backend: lockstep.Host})
	frozen := opened(t, programOf(t, "", func(b *graph.Builder) {
		x := b.State("x", graph.BF16, []int{2, 8}, graph.Layout{}, graph.Constant(0.125))
		w := weights(b, 8, graph.Layout{}).Cast(graph.BF16)
		b.FP8(func() { b.Output("mean", x.MatMul(w).Cast(graph.F32).Mean()) })
		b.Update(x, x.Abs())
	}), lockstep.RunOptions{ShareState: training})
	require.EqualValues(t, 1, meanOf(t, frozen))
	stepTimes(t, training, 2)
	require.EqualValues(t, 4, meanOf(t, frozen))
}

func TestGPUSharedState(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU: ", err)
	}
	requireSharing(t, lockstep.CUDA, programOf(t, "", doubling(side, graph.Layout{})), programOf(t, "", func(b *graph.Builder) {
		w := weights(b, side, graph.Layout{})
		ones := b.State("ones", graph.F32, []int{side, side}, graph.Layout{}, graph.Constant(1.0/side))
		b.Output("mean", ones.MatMul(w).Mean().Shift(100))
	}))
}

func TestSharedStateAcrossProcesses(t *testing.T) {
	l := graph.Sharded("dp")
	looker := programOf(t, "dp=2", looking(8, l))
	errs := inCluster(t, programOf(t, "dp=2", doubling(8, l)), func(_ *lockstep.Cluster, training *lockstep.Session) error {
		s, err := looker.Open(t.Context(), lockstep.RunOptions{ShareState: training})
		if err != nil {
			return err
		}
		err = errors.Join(training.Enqueue(t.Context()), s.Step(t.Context()), training.Step(t.Context()), s.Step(t.Context()))
		assert.EqualValues(t, 104, elementsOf(t)(s.Get("mean")))
		return errors.Join(err, s.Close())
	})
	require.NoError(t, errors.Join(errs...))
}

func TestSharingRefusesWhatDoesNotMatch(t *testing.T) {
	l := graph.Sharded("dp")
	onRank := func(rank int) func(*graph.Builder) {
		return func(b *graph.Builder) {
			if b.Rank() == rank {
				b.Output("x", b.State("one", graph.F32, nil, graph.Layout{}, graph.Init{}).Shift(1))
			}
		}
	}
	training := sessionOf(t, "dp=2", func(b *graph.Builder) { doubling(8, l)(b); onRank(0)(b) })
	for want, p := range map[string]*lockstep.Program{
		`state "w" is f32\[8.*f32\[4`: programOf(t, "dp=2", looking(4, l)),
		`state "w" is`:                programOf(t, "dp=2", looking(8, graph.Layout{})),
		`mesh is "dp=2".*"dp=4"`:      programOf(t, "dp=4", looking(8, l)),
		`rank 1 needs state "one"`:    programOf(t, "dp=2", onRank(1)),
		"no state":                    programOf(t, "dp=2", func(*graph.Builder) {}),
	} {
		_, err := p.Open(t.Context(), lockstep.RunOptions{ShareState: training})
		require.Regexp(t, want, err)
	}
	looker := programOf(t, "dp=2", looking(8, l))
	_, err := looker.Open(t.Context(), lockstep.RunOptions{ShareState: training, Backend: lockstep.Fake})
	require.ErrorContains(t, err, "another backend")
	require.NoError(t, training.Close())
	_, err = looker.Open(t.Context(), lockstep.RunOptions{ShareState: training})
	require.ErrorContains(t, err, "closed")
}

func heap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func TestSharedStateIsAllocatedOnceAndCloseReleasesIt(t *testing.T) {
	const rows, bytes = 8 << 10, 32 << 20
	trainer, looker := programOf(t, "", doubling(rows, graph.Layout{})), programOf(t, "", looking(rows, graph.Layout{}))
	require.Less(t, looker.WorkingMemory(), int64(bytes/10))
	start := heap()
	training := opened(t, trainer, lockstep.RunOptions{Backend: lockstep.Host})
	s := opened(t, looker, lockstep.RunOptions{ShareState: training})
	require.InDelta(t, start+bytes, heap(), bytes/4)
	require.NoError(t, errors.Join(training.Close(), s.Close()))
	require.InDelta(t, start, heap(), bytes/4)
}

func TestCompileLeavesRoomForAnotherProgram(t *testing.T) {
	job, err := graph.Trace(nil, doubling(8, graph.Layout{}))
	require.NoError(t, err)
	looker := programOf(t, "", looking(8, graph.Layout{}))
	both := programOf(t, "", doubling(8, graph.Layout{})).PeakMemory() + looker.WorkingMemory()
	_, err = lockstep.Compile(job, lockstep.Options{MemoryLimit: both, LeaveRoomFor: looker})
	require.NoError(t, err)
	_, err = lockstep.Compile(job, lockstep.Options{MemoryLimit: both - 1, LeaveRoomFor: looker})
	require.ErrorAs(t, err, new(*lockstep.MemoryError))
}

// endless is a step of a million trips, each with a collective.
func endless(b *graph.Builder) {
	w := weights(b, 64, graph.Sharded("dp"))
	b.Output("sum", b.Accumulate(1<<20, func(i graph.Value) []graph.Value {
		return []graph.Value{w.Mul(i.Cast(graph.F32)).Sum().Sqrt()}
	})[0])
}

func TestAContextEndsAStepAndCloseLeavesNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	program := programOf(t, "dp=2", endless)
	training := sessionOf(t, "dp=2", doubling(64, graph.Sharded("dp")))
	s := opened(t, program, lockstep.RunOptions{ShareState: training})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, s.Step(ctx), context.DeadlineExceeded)
	require.ErrorIs(t, s.Step(t.Context()), context.DeadlineExceeded)
	require.ErrorContains(t, training.Step(t.Context()), "shares this one's state has failed")
	require.NoError(t, s.Close())
	stepTimes(t, training, 1)

	_, err := program.Open(ctx, lockstep.RunOptions{Backend: lockstep.Host})
	require.ErrorIs(t, err, context.DeadlineExceeded)

	busy := opened(t, program, lockstep.RunOptions{Backend: lockstep.Host})
	require.NoError(t, errors.Join(busy.Enqueue(t.Context()), busy.Close(), training.Close()))

	for _, err := range inCluster(t, program, func(c *lockstep.Cluster, s *lockstep.Session) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(1+c.Rank()*1000)*50*time.Millisecond)
		defer cancel()
		return s.Step(ctx)
	}) {
		require.ErrorContains(t, err, "rank 0")
	}
}
