package lockstep_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

func estimateOf(t *testing.T, job *graph.Job, err error) lockstep.Estimate {
	t.Helper()
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	e := program.Estimate()
	m := e.Memory
	require.Equal(t, e.PeakMemoryBytes, m.Parameters+m.Gradients+m.Optimizer+m.Activations+m.Buffers)
	require.InEpsilon(t, e.StepSeconds, e.ComputeSeconds+e.ExposedCommSeconds+e.BubbleSeconds, 1e-9)
	return e
}

func TestMemoryIsSplitByPlaceAndNotByName(t *testing.T) {
	const width, rows, matrix = 1024, 1 << 16, 4 * 1024 * 1024
	job, err := graph.Trace(nil, func(b *graph.Builder) {
		weights := b.State("momentum", graph.F32, []int{width, width}, graph.Layout{}, graph.Normal(0, 1))
		momentum := b.State("weights", graph.F32, []int{2, width, width}, graph.Layout{}, graph.Init{})
		x := b.Input("x", graph.F32, []int{4, rows, width}, graph.Layout{})
		gradient := b.Accumulate(4, func(i graph.Value) []graph.Value {
			return b.Grad(x.Gather(i).MatMul(weights).GELU().MatMul(weights).SumSquares(), weights)
		})[0]
		moved := momentum.Scale(0.9).Add(gradient)
		b.Update(momentum, moved)
		b.Update(weights, weights.Sub(moved.Sum(0)))
	})
	m := estimateOf(t, job, err).Memory
	assert.EqualValues(t, matrix, m.Parameters)
	assert.EqualValues(t, 2*matrix, m.Optimizer)
	assert.InDelta(t, 2*matrix, m.Gradients, matrix) // the sum, and perhaps its next terms
	assert.GreaterOrEqual(t, m.Activations, int64(3*4*rows*width))
	assert.GreaterOrEqual(t, m.Buffers, int64(4*4*rows*width))
}

func TestTheSplitFollowsZeRO(t *testing.T) {
	const elements = stackDepth * 2 * stackWidth * stackHidden
	for _, c := range []struct {
		mesh                             string
		zero                             int
		parameters, gradients, optimizer float64 // bytes for each element
	}{
		{"dp=1", 3, 4 + 2, 4, 8},
		{"fsdp=4", 1, 1 + 2, 4, 2},
		{"pp=2,tp=2", 1, 1 + 0.5, 1, 2},
	} {
		mesh, err := graph.ParseMesh(c.mesh)
		require.NoError(t, err)
		step := nn.Step{Mesh: mesh, Batch: 16, Seq: 1 << 15, MicroBatch: 1, Recipe: nn.Recipe{ZeRO: c.zero, DType: graph.BF16}}
		job, err := traceStack(step, stackDepth)
		m := estimateOf(t, job, err).Memory
		assert.InEpsilon(t, c.parameters*elements, m.Parameters, 0.01, c.mesh)
		assert.InEpsilon(t, c.gradients*elements, m.Gradients, 0.35, c.mesh)
		assert.InEpsilon(t, c.optimizer*elements, m.Optimizer, 0.01, c.mesh)
	}
}

func TestBill(t *testing.T) {
	e := lockstep.Estimate{Ranks: 10, StepSeconds: 8.64}
	bill := e.Bill(lockstep.Budget{Tokens: 2e10, StepTokens: 1e6, Price: 3})
	assert.InEpsilonSlice(t, []float64{2, 480, 1440}, []float64{bill.Days, bill.GPUHours, bill.Cost}, 1e-12)
	assert.Zero(t, e.Bill(lockstep.Budget{Tokens: 1, Price: 3}))
}
