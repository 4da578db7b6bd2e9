package cuda

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cudnn"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
	"github.com/lockstep-ml/lockstep/internal/nvidia/nvrtc"
)

var hopper = kernels.Target{Capability: kernels.Hopper, Multiprocessors: 132, SharedBytes: 228 << 10}

func launchesOf(p *lir.Program) (launches []kernels.Launch) {
	for _, block := range p.Blocks {
		for _, batch := range lir.Batches(block.Instrs) {
			if n := batch[0].Node; n != nil && n.Op == ir.Attention && n.Attrs.(ir.AttentionAttrs).Sinks {
				launches = append(launches, kernels.AddSinks(&batch[0]))
			}
			if k := kernels.Of(&batch[0]); k.Library == kernels.CuDNN && batch[0].Node.Attrs.(ir.AttentionAttrs).Ragged() {
				before, after := kernels.RaggedAt(batch[0].Node, 256).Around(&batch[0], hopper)
				launches = slices.Concat(launches, before, after)
			}
			if len(batch) == 1 {
				for k := kernels.Of(&batch[0]); k != nil; k = k.Substitute(&batch[0], hopper) {
					if k.Generate != nil {
						launches = append(launches, k.Launches(&batch[0], hopper)...)
					}
				}
				continue
			}
			members := make([]*lir.Instr, len(batch))
			for i := range batch {
				members[i] = &batch[i]
			}
			launches = append(launches, kernels.Batch(members, hopper)...)
		}
	}
	return launches
}

func TestKernelsCompile(t *testing.T) {
	_, _, err := nvrtc.Version()
	drivertest.RequireLibrary(t, err)
	launches := append(kernels.StandIn(&lir.Instr{}, 0, 1, hopper),
		kernels.Publish(0, 0), kernels.Noise(lir.Operand{DType: ir.BF16}, hopper))
	all := examples()
	for _, c := range featureCases() {
		all = append(all, c.example())
	}
	for _, e := range all {
		launches = append(launches, launchesOf(lowered(t, e.mesh(), e.trace).Programs[0])...)
	}
	var cubins memo[kernels.Source, []byte]
	var tasks errgroup.Group
	tasks.SetLimit(runtime.GOMAXPROCS(0))
	for _, l := range launches {
		tasks.Go(func() error {
			cubin, err := cubins.get(l.Source, func() ([]byte, error) { return nvrtc.Compile(l.Source.String(), 9, 0) })
			assert.True(t, err != nil || bytes.Contains(cubin, []byte(".text."+l.Entry+"\x00")), l.Entry)
			return err
		})
		if _, entry, _ := strings.Cut(l.Source.String(), " "+l.Entry+"("); l.Awaits {
			assert.Regexp(t, `^[^{]*\{\s*(await_previous_kernel|run_matmul)`, entry, l.Entry)
		}
	}
	require.NoError(t, tasks.Wait())
}

func TestDenseOperandsOfAnySizeShareAKernel(t *testing.T) {
	launches := launchesOf(lowered(t, nil, func(b *tracer) {
		b.outputs(b.op(ir.Neg, b.input(ir.F32, 8)), b.op(ir.Neg, b.input(ir.F32, 12, 1, 1<<20)))
	}).Programs[0])
	assert.Equal(t, launches[0].Source, launches[1].Source)
	assert.NotEqual(t, launches[0].Grid, launches[1].Grid)
}

func TestKernelsMatchTheHost(t *testing.T) {
	needGPU(t)
	for _, e := range examples() {
		for rank := range e.ranks {
			t.Run(fmt.Sprint(e.name, " on rank ", rank), func(t *testing.T) {
				t.Parallel()
				plan := lowered(t, e.mesh(), e.trace)
				matchHost(t, plan, open(t, plan, Options{Rank: rank}))
			})
		}
	}
}

func TestOwnMatMulMatchesTheHost(t *testing.T) {
	plan := lowered(t, nil, productExamples()[1].trace)
	for _, block := range plan.Programs[0].Blocks {
		for i := range block.Instrs {
			if in := &block.Instrs[i]; in.Node.Op == ir.MatMul {
				in.Kernel = kernels.Of(in).Substitute(in, hopper).ID
			}
		}
	}
	matchHost(t, plan, open(t, plan, Options{}))
}

// If the scratch were too small, attention would quietly take the slow kernel.
func TestAttentionScratchSuitsCuDNN(t *testing.T) {
	needGPU(t)
	for _, q := range [][]int64{{32, 1024, 12, 1, 64}, {8, 2048, 8, 4, 64}, {1, 8192, 8, 4, 128}, {1, 128, 1, 2, 16},
		{4, 2000, 8, 4, 64}, {5, 1777, 12, 1, 104}, {3, 50, 2, 2, 128}} {
		t.Run(fmt.Sprint(q), func(t *testing.T) {
			t.Parallel()
			drivertest.Open(t)
			handle, err := cudnn.NewHandle()
			require.NoError(t, err)
			defer handle.Close()
			a := cudnn.Attention{Batch: q[0], Seq: q[1], KVHeads: q[2], Heads: q[2] * q[3], HeadSize: q[4],
				Scale: 1, Causal: true, Type: cudnn.BFloat16}
			instrs := lowered(t, nil, func(b *tracer) { traceAttention(b, ir.BF16, true, q...) }).Programs[0].Blocks[0].Instrs
			for i, build := range []func(cudnn.Attention, int64) (*cudnn.Plan, error){handle.NewForward, handle.NewBackward} {
				plan, err := build(a, 1<<40)
				require.NoError(t, err)
				assert.LessOrEqual(t, plan.ScratchSize(), instrs[i].Scratch.Bytes)
				t.Logf("cuDNN needs %d of %d bytes", plan.ScratchSize(), instrs[i].Scratch.Bytes)
				assert.NoError(t, plan.Close())
			}
		})
	}
}

func TestParameterPast2To31Elements(t *testing.T) {
	const size = 1<<31 + 8
	plan := lowered(t, nil, func(b *tracer) {
		w := b.Declare(ir.State, ir.StateAttrs{Name: "w", Mean: 2}, ir.Type{DType: ir.BF16, Shape: []int64{size}})
		next := b.op(ir.Add, w, b.Scalar(ir.BF16, 1))
		b.Output("top", b.Reduce(next, ir.Max, []int{0}))
		b.Update("w", next)
	})
	r := open(t, plan, Options{})
	prime(t, r, r.program, 0)
	end := tensorNamed(r.program, "w")
	end.Span = lir.Span{Offset: end.Span.End() - 4, Bytes: 4}
	require.NoError(t, r.Start(t.Context(), r.program.Init))
	require.NoError(t, r.Write(end.Span.Offset+2, element.Encode(ir.BF16, []float64{7})))
	require.NoError(t, r.Start(t.Context(), slices.Repeat(r.program.Schedule, 2)))
	assert.Equal(t, []float64{4, 9}, read(t, r, end))
	assert.Equal(t, []float64{9}, read(t, r, tensorNamed(r.program, "top")))
}
