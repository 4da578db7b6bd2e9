package cuda

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
)

// BenchmarkKernels prints the least time of each launch, at the sizes of GPT-2 and Llama-3.2-1B.
func BenchmarkKernels(b *testing.B) {
	for _, m := range []struct{ batch, seq, width, heads, group, vocabulary int64 }{
		{32, 1024, 768, 12, 1, 50_304}, {8, 2048, 2048, 8, 4, 128_256},
	} {
		tokens := m.batch * m.seq
		report(b, lowered(b, nil, func(t *tracer) {
			x, hidden := t.input(ir.BF16, tokens, m.width), t.input(ir.BF16, tokens, 4*m.width)
			table, angles := matrix(ir.BF16, m.vocabulary, m.width), t.input(ir.F32, m.seq, 32)
			t.outputs(t.op(ir.GELU, hidden), t.op(ir.Add, hidden, t.input(ir.BF16, 4*m.width)), t.op(ir.Neg, t.Flip(x)),
				t.op(ir.Neg, t.Slice(hidden, 1, m.width, m.width)),
				t.Reduce(x, ir.Sum, []int{0}), t.Reduce(hidden, ir.Sum, []int{0}), t.Reduce(hidden, ir.Sum, []int{1}),
				t.Reduce(t.inputOf(table), ir.SumSquares, []int{0, 1}),
				t.op(ir.Rotary, t.Reshape(x, []int64{m.batch, m.seq, m.heads * m.group, 64}), angles, angles),
				t.op(ir.MatMul, t.Flip(x), hidden))
			t.outputs(adamW(t, m.vocabulary*m.width)...)
			traceNorm(t, ir.BF16, tokens, m.width, m.group == 1)
			traceLookup(t, table, ir.I32, tokens)
			traceLogits(t, matrix(ir.BF16, tokens/4, m.vocabulary))
			traceAttention(t, ir.BF16, true, m.batch, m.seq, m.heads, m.group, 64)
			traceAttention(t, ir.F32, true, 2, 512, m.heads, m.group, 64)
		}), Options{})
	}
}

// BenchmarkEpilogues sets each product that has an epilogue after cuBLASLt's bare one, and ends with LoRA's thin gradients.
func BenchmarkEpilogues(b *testing.B) {
	report(b, lowered(b, nil, func(t *tracer) {
		input := func(shape ...int64) *ir.Value { return t.input(ir.BF16, shape...) }
		beside := func(m, k, n int64, fused func(x, w *ir.Value) []*ir.Value) {
			x, w := input(m, k), t.Flip(input(n, k))
			t.outputs(t.op(ir.MatMul, x, w))
			t.outputs(fused(x, w)...)
		}
		loss := func(x, w *ir.Value) []*ir.Value {
			m := x.Local[0]
			dPicked, small := t.input(ir.F32, m), t.op(ir.Mul, x, t.Scalar(ir.BF16, 0.02))
			return t.ApplyAll(ir.LinearLoss, nil, nil, small, w, t.input(ir.I32, m), t.Reshape(t.op(ir.Neg, dPicked), []int64{1, m}), dPicked)
		}
		beside(16384, 2048, 16384, func(x, w *ir.Value) []*ir.Value { return swiGLU(t, x, w) })
		beside(16384, 2048, 8192, func(x, w *ir.Value) []*ir.Value { return swiGLUGrad(t, x, w, input(16384, 8192), input(16384, 8192)) })
		beside(32768, 768, 3072, func(x, w *ir.Value) []*ir.Value { return biasedGELU(t, x, w, input(3072)) })
		beside(32768, 768, 3072, func(x, w *ir.Value) []*ir.Value { return geluGrad(t, x, w, input(32768, 3072)) })
		beside(16384, 2048, 3072, func(x, w *ir.Value) []*ir.Value {
			angles := t.input(ir.F32, 2048, 32)
			return t.ApplyAll(ir.RotaryMatMul, ir.RotaryMatMulAttrs{Widths: []int{2048, 512, 512}, Turned: 2}, nil, x, w, angles, angles)
		})
		beside(32768, 768, 50304, loss)
		for _, columns := range []int64{14336, 4096, 1024} {
			traceThinGrad(t, ir.BF16, 0, 4096, columns, 16)
		}
	}), Options{})
}

// BenchmarkStandIn shows the fastest link that a stand-in can imitate.
func BenchmarkStandIn(b *testing.B) {
	report(b, gathering(b, 1<<24), Options{StandIn: taking(0)})
	report(b, gathering(b, 1<<10), Options{StandIn: taking(100 * time.Microsecond)})
}

// BenchmarkWatchdog times all that the watchdog adds to the GPU's work: a kernel after each collective.
func BenchmarkWatchdog(b *testing.B) {
	const collectives = 1000
	r := open(b, gathering(b, 1), Options{StandIn: taking(0)})
	publish, err := newCompiler(b.Context(), r.gpu, &r.owned).bind(kernels.Publish(r.progress.onDevice, r.progress.onHost))
	require.NoError(b, err)
	gpu := drivertest.Open(b)
	graph := gpu.Capture(func() (err error) {
		for range collectives {
			err = errors.Join(err, publish(gpu.Stream))
		}
		return err
	})
	for b.Loop() {
		require.NoError(b, errors.Join(graph.Launch(gpu.Stream), gpu.Stream.Synchronize()))
	}
	require.EqualValues(b, b.N*collectives, r.progress.ended())
	b.ReportMetric(b.Elapsed().Seconds()*1e6/float64(b.N*collectives), "µs/collective")
}

func report(b *testing.B, plan *lir.Plan, o Options) {
	start := time.Now()
	r := open(b, plan, o)
	defer r.Close()
	fmt.Println("opened in", time.Since(start))
	prime(b, r, r.program, 0)
	var least []Timing
	for range max(b.N, 5) {
		timings, err := r.Profile(b.Context(), 0)
		require.NoError(b, err)
		for i := range least {
			timings[i].Duration = min(timings[i].Duration, least[i].Duration)
		}
		least = timings
	}
	for _, t := range least {
		n := t.Instr.Node
		fmt.Printf("%-15s %-22v -> %-22v %8.1f µs %6.0f GB/s\n", n.Op.Name, fmt.Sprint(n.In[0].Local), fmt.Sprint(n.Out[0].Local),
			t.Duration.Seconds()*1e6, n.Bytes()/t.Duration.Seconds()/1e9)
	}
}
