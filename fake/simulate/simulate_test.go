package simulate_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/perf"
	"github.com/lockstep-ml/lockstep/passes"
)

// The programs use one size of each op, so their times are sums of these prices.
const bytes = 2 * 8192 * 8192

var (
	target = steady()
	// An all-reduce is shorter than a matmul.
	reduce   = target.CollectiveSeconds(cost.AllReduce, bytes, target.Place([]int{0, 1}))
	slowdown = target.GPU.Slowdown(1)
)

// steady is the default target with a clock that never moves, and no host.
func steady() cost.Target {
	t := compile.DefaultTarget()
	t.GPU.Throttle, t.GPU.ClockSpread, t.GPU.StepLatency = 0, 0, 0
	return t
}

func play(t *testing.T, text string) perf.Step { return playOn(t, target, text) }

// playOn simulates a program in the order written.
func playOn(t *testing.T, target cost.Target, text string) perf.Step {
	t.Helper()
	names := passes.Names()
	job, err := ir.ParseJob("test", []byte("lockstep graph 1\nmesh dp=2,tp=2\n"+
		"%x: bf16[8192, 8192] varying(dp,tp) = input name=\"x\"\n"+text))
	require.NoError(t, err)
	job.After = names[len(names)-1]
	plan, err := compile.Job(job, compile.Options{})
	require.NoError(t, err)
	return simulate.Plan(plan, target)[0]
}

func matMul(t *testing.T) float64 { return play(t, "%y = matmul %x %x").Seconds }

func TestKernelsTakeTheirArithmeticOrTheirTraffic(t *testing.T) {
	even := target
	even.GPU.Multiprocessors = 128 // so that the tiles fill whole waves
	step := playOn(t, even, "%y = matmul %x %x")
	require.Equal(t, 2.0*8192*8192*8192, step.Flops)
	require.InEpsilon(t, step.Flops/(target.GPU.BF16Flops*target.GPU.MatmulEfficiency), step.Seconds, 0.05)
	require.InEpsilon(t, 2*target.GPU.CopySeconds(2*bytes), play(t, "%y = neg %x\n%z = neg %y").Seconds, 1e-9)
}

func TestTheClockFollowsTheLoadAndTheSlowestGPU(t *testing.T) {
	hot, uneven := target, target
	hot.GPU.Throttle, uneven.GPU.ClockSpread = 0.5, 0.1
	const product = "%y = matmul %x %x\n"
	require.Greater(t, playOn(t, hot, product).Seconds, 1.3*matMul(t))
	const resting = product + "repeat 9 {\ncontext stream=\"compute\"\n%z = all_reduce %x group=tp\n}"
	require.InEpsilon(t, play(t, resting).Seconds, playOn(t, hot, resting).Seconds, 1e-9)
	require.InEpsilon(t, 1.16*matMul(t), playOn(t, uneven, product).Seconds, 0.01)
}

func TestIndependentElementwiseKernelsShareALaunch(t *testing.T) {
	var text string
	for i := range 10 {
		text += fmt.Sprintf("%%s%d: f32[64] = state name=\"s%d\"\n%%n%d = neg %%s%d\nupdate %%n%d name=\"s%d\"\n", i, i, i, i, i, i)
	}
	require.InEpsilon(t, target.GPU.CopySeconds(10*2*64*4), play(t, text).Seconds, 1e-9)
}

func TestAChainAddsUp(t *testing.T) {
	for _, stream := range []string{"compute", "side"} {
		step := play(t, "%a = matmul %x %x\ncontext stream=\""+stream+"\"\n%b = all_reduce %a group=tp\ncontext\n%c = matmul %b %b")
		require.InEpsilon(t, 2*matMul(t)+reduce, step.Seconds, 1e-9)
		require.InEpsilon(t, reduce, step.CommSeconds, 1e-9)
		require.InEpsilon(t, reduce, step.ExposedSeconds, 1e-9)
		require.Len(t, step.Exposures, 1)
		require.Equal(t, "test:6", step.Exposures[0].Node.Pos)
		require.Contains(t, step.Exposures[0].Because, map[string]string{"compute": "compute stream", "side": "independent work"}[stream])
	}
}

func TestAHiddenCollectiveCostsOnlyItsSlowdown(t *testing.T) {
	step := play(t, "context stream=\"side\"\n%a = all_reduce %x group=tp\ncontext\n%b = matmul %x %x")
	require.Greater(t, slowdown, 1.0)
	require.InEpsilon(t, reduce+matMul(t)-reduce/slowdown, step.Seconds, 1e-9)
	require.InEpsilon(t, reduce, step.CommSeconds, 1e-9)
	require.Zero(t, step.ExposedSeconds)
}

func TestStreamsRunSideBySide(t *testing.T) {
	const first, second = "context stream=\"a\"\n%a = all_reduce %x group=tp\n", "%b = all_reduce %x group=dp"
	require.InEpsilon(t, 2*reduce, play(t, first+second).Seconds, 1e-9)
	apart := first + "context stream=\"b\"\n" + second
	shared := play(t, apart)
	require.Greater(t, shared.Seconds, 1.5*reduce, "both need the link")
	require.Less(t, shared.Seconds, 2*reduce, "their latencies overlap")
	require.InEpsilon(t, 2*shared.Seconds, shared.CommSeconds, 1e-9)
	pairs := target
	pairs.GPUsPerNode = 2
	require.InEpsilon(t, playOn(t, pairs, second).Seconds, playOn(t, pairs, apart).Seconds, 1e-9, "one has the link and one the card")
	require.InEpsilon(t, 2*matMul(t), play(t, "%a = matmul %x %x\ncontext stream=\"b\"\n%b = matmul %x %x").Seconds, 1e-9,
		"kernels share the GPU")
}

func TestRepeatsMultiplyAndRecomputationIsNoUsefulWork(t *testing.T) {
	step := play(t, "repeat 512 {\n%a = matmul %x %x\n%b = all_reduce %a group=tp\ncontext stage=recompute\n%c = matmul %x %x\n}")
	require.InEpsilon(t, 512*(2*matMul(t)+reduce), step.Seconds, 1e-9)
	require.Equal(t, 512*2.0*8192*8192*8192, step.Flops)
	require.Equal(t, []perf.Traffic{{Op: "all_reduce", Group: "tp", Count: 512, Bytes: 512 * bytes}}, step.Traffic)
}

func TestTrafficCountsTheLargerBuffer(t *testing.T) {
	step := play(t, "%a = all_gather %x group=tp\n%b = reduce_scatter %x group=dp"+
		"\n%c: bf16[8192, 8192] = exchange %x to=dp+1 from=dp+1")
	require.Equal(t, []perf.Traffic{
		{Op: "all_gather", Group: "tp", Count: 1, Bytes: 2 * bytes}, {Op: "reduce_scatter", Group: "dp", Count: 1, Bytes: bytes},
		{Op: "send", Group: "dp", Count: 1, Bytes: bytes}, {Op: "recv", Group: "dp", Count: 1, Bytes: bytes},
	}, step.Traffic)
}

func TestAReceiveWaitsForItsSender(t *testing.T) {
	job, err := ir.ParseJob("test", []byte(`lockstep graph 1
		mesh pp=3,tp=2
		program pp=0
		  %x: bf16[8192, 8192] = input name="x"
		  %y = matmul %x %x
		  send %y to=pp+1
		end
		program pp=1
		  %x: bf16[8192, 8192] = recv from=pp-1
		  %y = matmul %x %x
		  %z = matmul %y %y
		  send %z to=pp+1
		end
		program pp=2
		  %x: bf16[8192, 8192] = recv from=pp-1
		  output %x name="y"
		end`))
	require.NoError(t, err)
	plan, err := compile.Job(job, compile.Options{})
	require.NoError(t, err)
	steps := simulate.Plan(plan, target)
	transfer := steps[0].CommSeconds
	for stage, bubble := range []float64{2*matMul(t) + transfer, matMul(t), 3*matMul(t) + transfer} {
		require.InEpsilon(t, 3*matMul(t)+2*transfer, steps[stage].Seconds, 1e-9)
		require.InEpsilon(t, bubble, steps[stage].BubbleSeconds, 1e-9)
		require.InEpsilon(t, steps[stage].CommSeconds, steps[stage].ExposedSeconds, 1e-9)
	}
}
