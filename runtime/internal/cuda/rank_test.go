package cuda

import (
	"context"
	"fmt"
	"math"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
	"github.com/lockstep-ml/lockstep/lower"
)

func TestMain(m *testing.M) {
	if os.Getenv(rankVariable) != "" { // a rank that NCCL leaves stuck keeps its goroutines
		os.Exit(m.Run())
	}
	goleak.VerifyTestMain(m)
}

func customOp(name string, kernel func(*ir.Node) ir.CUDAKernel) *ir.Op {
	op, err := ir.RegisterCustom(name, &ir.Custom{CUDA: kernel,
		Meta: func(in []ir.Type, _ []float64) ([]ir.Type, error) { return in[:1], nil }}, ir.Def{})
	if err != nil {
		panic(err)
	}
	return op
}

func customSource(body string) func(*ir.Node) ir.CUDAKernel {
	return func(n *ir.Node) ir.CUDAKernel {
		return ir.CUDAKernel{Entry: "entry", Grid: [3]uint32{1}, Block: [3]uint32{uint32(n.In[0].Elements())},
			Source: `extern "C" __global__ void entry(const float* x, float* y) {` + body + `}`}
	}
}

var (
	triple   = customOp("triple", customSource("y[threadIdx.x] = 3 * x[threadIdx.x];"))
	broken   = customOp("broken", customSource("y[0] = undeclared;"))
	hostOnly = customOp("host_only", nil)
)

// applying has the op on a stream of its own, between input x and output y.
func applying(t *testing.T, op *ir.Op) *lir.Plan {
	return lowered(t, nil, func(b *tracer) {
		x := b.Declare(ir.Input, ir.NameAttrs{Name: "x"}, ir.Type{DType: ir.F32, Shape: []int64{4}})
		b.Pos, b.Stream = "model.go:7", "side"
		y := b.op(op, x)
		b.Stream = ""
		b.Output("y", b.op(ir.Neg, y))
	})
}

func TestOpenRefuses(t *testing.T) {
	plan := applying(t, triple)
	for want, o := range map[string]Options{
		"there is no rank 1 in a job of 1": {Rank: 1},
		`no stream "other"`:                {Streams: map[string]uintptr{"other": 1}},
		`"z", but the program has no such`: {Memory: map[string]uintptr{"z": 256}},
		"aligned to 16 bytes":              {Memory: map[string]uintptr{"x": 264}},
		"cannot be negative":               {Timeout: -1},
	} {
		_, err := Open(t.Context(), plan, o)
		assert.ErrorContains(t, err, want)
	}
	assert.NoError(t, Supports(plan.Programs[0]))
	assert.EqualError(t, Supports(applying(t, hostOnly).Programs[0]),
		"host_only at model.go:7 has no kernel for the GPU: supply CUDA where it is registered")
}

func TestOpenFailsClearlyOnTheDevice(t *testing.T) {
	needGPU(t)
	_, err := Open(t.Context(), applying(t, broken), Options{})
	assert.Regexp(t, `(?s)broken at model.go:7.*undeclared`, err)
	_, err = Open(t.Context(), applying(t, triple), Options{Device: 1000})
	assert.ErrorContains(t, err, "there is no GPU 1000")
	_, err = Open(t.Context(), lowered(t, nil, func(b *tracer) { b.input(ir.F32, 1<<40) }), Options{})
	assert.ErrorIs(t, err, driver.ErrOutOfMemory)
	assert.Regexp(t, `needs 4.* TiB, and the GPU has .* free of`, err)
}

func TestTheFirstProductsOfAStepAreLaunchedAhead(t *testing.T) {
	chain := func(products int, communicates bool) *lir.Plan {
		return lowered(t, twoRanks, func(b *tracer) {
			if communicates {
				summing(b)
			}
			x := b.input(ir.F32, 4, 4)
			for range products {
				x = b.op(ir.MatMul, b.op(ir.Sin, x), x)
			}
			b.outputs(x)
		})
	}
	lead := func(p *lir.Plan) int { return leadOf(p.Programs[0].Blocks[0].Instrs) }
	assert.Equal(t, 8, lead(chain(5, false)))
	assert.Zero(t, lead(chain(4, false)), "nothing would follow")
	assert.Zero(t, lead(chain(5, true)), "a collective may still be running")

	plan := chain(5, false)
	r := open(t, plan, Options{})
	assert.Len(t, r.graphs[0], 2)
	matchHost(t, plan, r)
}

func TestCallersStreamsAndMemory(t *testing.T) {
	for _, names := range [][]string{{"compute"}, {"compute", "side"}} {
		gpus := []*drivertest.GPU{drivertest.Open(t), drivertest.Open(t)}
		current, err := driver.CurrentContext()
		require.NoError(t, err)
		x, y := gpus[0].Upload(drivertest.Float32, []float64{1, 2, 3, 4}), gpus[0].Alloc(16)
		o := Options{Context: uintptr(current), Streams: map[string]uintptr{}, Memory: map[string]uintptr{"x": x, "y": y}}
		for i, name := range names {
			o.Streams[name] = uintptr(gpus[i].Stream)
		}
		r := open(t, applying(t, triple), o)
		assert.Equal(t, len(names) == 1, r.graphs[0] != nil, "whether the step is a graph")

		// Only the caller's stream orders these.
		require.NoError(t, gpus[0].Stream.Memset(x, 0, 4))
		require.NoError(t, r.Start(t.Context(), r.program.Schedule))
		assert.Equal(t, []float64{0, -6, -9, -12}, gpus[0].Download(drivertest.Float32, y, 4))
		assert.Equal(t, []float64{0, -6, -9, -12}, read(t, r, tensorNamed(r.program, "y")))

		assert.ErrorContains(t, r.Write(r.program.ArenaBytes, []byte{1}), "outside the arena")
		require.NoError(t, r.Close())
		assert.ErrorIs(t, r.Wait(t.Context()), errClosed)
		assert.NoError(t, gpus[0].Stream.Synchronize())
	}
}

func gathering(t testing.TB, size int64) *lir.Plan {
	return lowered(t, ir.Mesh{{Name: "x", Size: 8}}, func(b *tracer) {
		b.Pos, b.Stream = "model.go:9", "comm"
		x := b.Declare(ir.Input, ir.NameAttrs{Name: "x"}, ir.Type{DType: ir.F32, Shape: []int64{size}, Varying: b.Axes("x")})
		b.Output("y", b.Collective(ir.AllGather, ir.CollectiveAttrs{Group: ir.Group{Axes: b.Axes("x")}}, 0, x))
	})
}

func taking(d time.Duration) func(*lir.Instr) time.Duration {
	return func(*lir.Instr) time.Duration { return d }
}

func TestStandInFillsAndLasts(t *testing.T) {
	const duration = 20 * time.Millisecond
	for _, size := range []int64{3, 100_000} {
		r := open(t, gathering(t, size), Options{Rank: 5, StandIn: taking(duration)})
		prime(t, r, r.program, 5)
		timings, err := r.Profile(t.Context(), 0)
		require.NoError(t, err)
		assert.Equal(t, ir.AllGather, timings[0].Instr.Node.Op)
		assert.EqualValues(t, 1, timings[0].Times)
		assert.GreaterOrEqual(t, timings[0].Duration, duration)
		x, y := read(t, r, tensorNamed(r.program, "x")), read(t, r, tensorNamed(r.program, "y"))
		assert.True(t, slices.Equal(slices.Repeat(x, 8), y), "the result repeats the operand")
	}
}

func TestStandInReceivesNoise(t *testing.T) {
	for _, d := range []ir.DType{ir.BF16, ir.F16, ir.F32, ir.I32} {
		job, err := ir.ParseJob("", fmt.Appendf(nil, `lockstep graph 2
			mesh pp=2
			%%y: %v[100001] = recv from=pp-1
			output %%y name="y"`, d))
		require.NoError(t, err)
		program, err := lower.Graph(job.Programs[0], job.TransferGroup(), cost.Target{})
		require.NoError(t, err)
		r := open(t, &lir.Plan{Job: job, Programs: []*lir.Program{program}}, Options{Rank: 1, StandIn: taking(0)})
		require.NoError(t, r.Start(t.Context(), program.Schedule))
		require.NoError(t, r.Wait(t.Context()))
		y := read(t, r, tensorNamed(program, "y"))
		if !d.IsFloat() {
			assert.Equal(t, make([]float64, len(y)), y)
			continue
		}
		assert.False(t, slices.ContainsFunc(y, func(x float64) bool { return !(math.Abs(x) >= 0.125 && math.Abs(x) < 2) }), d)
		assert.Less(t, slices.Min(y), -1.9, d)
		assert.Greater(t, slices.Max(y), 1.9, d)
	}
}

func TestWaitEndsWithItsContext(t *testing.T) {
	r := open(t, gathering(t, 4), Options{Rank: 5, StandIn: taking(300 * time.Millisecond)})
	ctx, cancel := context.WithCancel(t.Context())
	require.NoError(t, r.Start(ctx, r.program.Schedule))
	cancel()
	err := r.Wait(ctx)
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "rank 5: waiting for all_gather at model.go:9")
	assert.Equal(t, err, r.Start(t.Context(), nil))
}

func TestPendingFollowsRepeatedBlocks(t *testing.T) {
	block := func() lir.Block {
		return lir.Block{Instrs: []lir.Instr{{Kind: lir.Communicate, Sequence: 1}, {}, {Kind: lir.Communicate, Sequence: 2}}}
	}
	program := &lir.Program{Blocks: []lir.Block{block(), {}, block()}}
	p, counts := newProgress(program)
	p.counts = make([]int64, counts)
	calls := []lir.Call{{Block: 2, Times: 3}, {Block: 1, Times: 1}, {Block: 0, Times: 1}, {Block: 2, Times: 1}}
	p.expect(calls...)
	for _, call := range calls {
		for range call.Times {
			for _, in := range p.collectives[call.Block] {
				require.Same(t, in, p.pending())
				p.counts[p.slot(call.Block, in)]++
			}
		}
	}
	assert.Nil(t, p.pending())
	assert.EqualValues(t, 10, p.ended())
}
