package graph_test

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func register(def graph.OpDef) *graph.Op {
	op, err := graph.Register(def)
	if err != nil {
		panic(err)
	}
	return op
}

func likeOperands(in []graph.Type, _ []float64) ([]graph.Type, error) { return in, nil }

var (
	metaOnly = register(graph.OpDef{Name: "meta_only", Meta: likeOperands})
	broken   = register(graph.OpDef{Name: "broken", Meta: likeOperands, Host: func(_, _ []graph.Buffer, params []float64) error {
		return fmt.Errorf("the kernel gave up at %v", params[0])
	}})
	late = register(graph.OpDef{Name: "late", Meta: likeOperands, Host: func(in, out []graph.Buffer, _ []float64) error {
		time.Sleep(20 * time.Millisecond)
		copy(out[0].Bytes, in[0].Bytes)
		return nil
	}})
)

// lateCopy holds up its stream.
func lateCopy(x value) value { return late.Apply(nil, x)[0] }

// rowExp sums exp(params[0] × x) along each row.
var rowExp = register(graph.OpDef{
	Name: "row_exp", BatchDims: 1,
	Meta: func(in []graph.Type, params []float64) ([]graph.Type, error) {
		if len(in) != 1 || len(in[0].Shape) != 2 || in[0].DType != graph.F64 || len(params) != 1 {
			return nil, errors.New("it takes an f64 matrix and a factor")
		}
		return []graph.Type{{DType: graph.F64, Shape: in[0].Shape[:1]}}, nil
	},
	Gradient: func(in, _, dOut []value, params []float64) []value {
		return []value{in[0].Scale(params[0]).Exp().Scale(params[0]).Mul(dOut[0].Reshape(-1, 1))}
	},
	Cost: func(in, _ []graph.Type, _ []float64) (flops, bytes float64) { return 0, 1e12 * float64(in[0].Shape[0]) },
	Host: func(in, out []graph.Buffer, params []float64) error {
		sums := graph.Elements[float64](out[0])
		clear(sums)
		for i, x := range graph.Elements[float64](in[0]) {
			sums[i/in[0].Shape[1]] += math.Exp(params[0] * x)
		}
		return nil
	},
	CUDA: func(in, _ []graph.Type, params []float64) graph.Kernel {
		return graph.Kernel{Entry: "row_exp", Grid: [3]uint32{uint32(in[0].Shape[0])}, Source: fmt.Sprintf(`
extern "C" __global__ void row_exp(const double* x, double* sums) {
	double sum = 0;
	for (int i = 0; i < %[1]d; i++) sum += exp(%[2]v * x[blockIdx.x * %[1]d + i]);
	sums[blockIdx.x] = sum;
}`, in[0].Shape[1], params[0])}
	},
})

var (
	customRows   = formula{shapes: [][]int{{5, 3}}, trace: func(x []value) value { return rowExp.Apply([]float64{0.5}, x[0].Neg())[0] }}
	composedRows = formula{shapes: [][]int{{5, 3}}, trace: func(x []value) value { return x[0].Scale(-0.5).Exp().Sum(1) }}
)

func requireComposedResult(t *testing.T, got *lockstep.Session) {
	want := run(t, "", composedRows.step([]graph.Layout{whole}))
	for _, name := range []string{"y", "loss", "dx0"} {
		requireClose(t, get(t, want, name), get(t, got, name), name)
	}
}

func TestCustomOpUnderAnyLayout(t *testing.T) {
	for _, layout := range []graph.Layout{whole, graph.Sharded("dp"), graph.Sharded("dp", "tp"), graph.Sharded("tp,dp")} {
		requireComposedResult(t, run(t, "dp=2,tp=2", customRows.step([]graph.Layout{layout})))
	}
}

func TestGPUCustomOp(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("no GPU:", err)
	}
	requireComposedResult(t, stepped(t, compiled(t, "", customRows.step([]graph.Layout{whole})), lockstep.CUDA))
}

func TestCustomOpIsPricedOnItsShard(t *testing.T) {
	estimate := func(mesh string) lockstep.Estimate {
		return compiled(t, mesh, func(b *graph.Builder) {
			b.Output("y", rowExp.Apply([]float64{1}, b.Input("x", graph.F64, []int{8, 3}, graph.Sharded("dp")))[0])
		}).Estimate()
	}
	one, four := estimate("dp=1"), estimate("dp=4")
	require.Greater(t, one.StepSeconds, 1.0, "8 TB take seconds")
	require.InEpsilon(t, one.StepSeconds/4, four.StepSeconds, 1e-3)
	require.Empty(t, four.Collectives)
}

func TestCustomOpInASavedGraph(t *testing.T) {
	job, err := graph.Trace(meshOf(t, "dp=2"), customRows.step([]graph.Layout{graph.Sharded("dp")}))
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, job.WriteText(&text))
	path := filepath.Join(t.TempDir(), "job.graph")
	require.NoError(t, os.WriteFile(path, []byte(text.String()), 0o600))
	job, err = graph.Load(path)
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	requireComposedResult(t, stepped(t, program, lockstep.Host))

	_, err = graph.Parse("other", []byte(strings.ReplaceAll(text.String(), "row_exp", "unregistered")))
	require.ErrorContains(t, err, "unregistered")
}

func TestAMetaRuleAloneTracesAndEstimates(t *testing.T) {
	program := compiled(t, "", func(b *graph.Builder) { b.Output("y", metaOnly.Apply(nil, vector(b, 1, 2))[0]) })
	require.Positive(t, program.Estimate().StepSeconds)
	y, err := stepped(t, program, lockstep.Fake).Get("y")
	require.NoError(t, err)
	require.Equal(t, []int{2}, y.Shape)

	_, err = program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
	require.Regexp(t, "meta_only.*custom_test.go.*supply Host", err)
	_, err = program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.CUDA})
	require.Regexp(t, "meta_only.*supply CUDA", err)
	_, err = graph.Trace(nil, func(b *graph.Builder) {
		x := vector(b, 1)
		b.Grad(metaOnly.Apply(nil, x)[0].Sum(), x)
	})
	require.ErrorContains(t, err, "supply Gradient")
}

func TestCustomOpErrors(t *testing.T) {
	for _, def := range []graph.OpDef{
		{Name: "matmul", Meta: likeOperands}, {Name: "late", Meta: likeOperands}, {Name: "two words", Meta: likeOperands},
		{Name: "no_meta"}, {Meta: likeOperands},
	} {
		_, err := graph.Register(def)
		require.Error(t, err, def.Name)
	}
	_, err := graph.Trace(nil, func(b *graph.Builder) { rowExp.Apply(nil, vector(b, 1)) })
	require.Regexp(t, "custom_test.go.*row_exp.*it takes an f64 matrix", err)

	for want, params := range map[string][]float64{"gave up at 7": {7}, "index out of range": nil} {
		program := compiled(t, "r=2", func(b *graph.Builder) {
			b.Output("y", broken.Apply(params, vector(b, 1))[0].AllReduce(graph.Over("r"), graph.Sum))
		})
		require.ErrorContains(t, opened(t, program, lockstep.Host).Step(t.Context()), want)
	}
}
