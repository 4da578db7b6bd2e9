package lockstep_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// trainingLoop is a user's loop, which does not know its backend. It returns the loss of each step.
func trainingLoop(t *testing.T, backend lockstep.Backend, mesh graph.Mesh, batch int) (losses []*lockstep.Tensor) {
	model, err := nn.Open("tiny")
	require.NoError(t, err)
	job, err := model.Trace(nn.Step{Mesh: mesh, Batch: batch, Seq: 4})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: backend})
	require.NoError(t, err)
	defer session.Close()

	tokens := tensor.New(tensor.WithShape(1, batch, 4), tensor.Of(tensor.Int32))
	for range 3 {
		for name, x := range map[string]float64{nn.LearningRate: 1e-3, nn.WeightDecay: 0, nn.Clip: 1} {
			require.NoError(t, session.SetFloat(name, x))
		}
		require.NoError(t, session.Set(nn.Tokens, tokens))
		require.NoError(t, session.Set(nn.Targets, tokens))
		require.NoError(t, session.Step(t.Context()))
		loss, err := session.Get(nn.Loss)
		require.NoError(t, err)
		losses = append(losses, loss)
	}
	return losses
}

func TestATrainingLoopRunsUnchangedOnFake(t *testing.T) {
	small := graph.Mesh{{Name: "fsdp", Size: 2}, {Name: "tp", Size: 2}}
	losses := trainingLoop(t, lockstep.Host, small, 2)
	first, err := losses[0].Float()
	require.NoError(t, err)
	last, err := losses[2].Float()
	require.NoError(t, err)
	require.Less(t, last, first)

	for _, mesh := range []graph.Mesh{small, {{Name: "dp", Size: 1024}, {Name: "fsdp", Size: 8}, {Name: "tp", Size: 2}}} {
		loss := trainingLoop(t, lockstep.Fake, mesh, mesh.Ranks()/2)[2]
		require.Equal(t, losses[2].Type, loss.Type)
		_, err = loss.Float()
		require.ErrorIs(t, err, lockstep.ErrNoData)
		_, err = loss.Data()
		require.ErrorIs(t, err, lockstep.ErrNoData)
		require.ErrorContains(t, err, `"loss"`)
	}
}

func TestOneRanksNaNMakesAllSkipTheUpdate(t *testing.T) {
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 2}}, func(b *graph.Builder) {
		net := nn.NewNet(b, nn.Recipe{})
		layer, x := net.Linear("layer", 1, 3, nn.LinearOptions{}), b.Input("x", graph.F32, []int{2, 1}, net.Batch())
		net.Train(1, func(graph.Value) graph.Value { return layer.Apply(x).SumSquares() })
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
	require.NoError(t, err)
	defer session.Close()
	on := func(rank int, name string) any {
		x, err := session.GetOn(rank, name)
		require.NoError(t, err)
		data, err := x.Data()
		require.NoError(t, err)
		return data.Data()
	}
	for _, name := range []string{nn.LearningRate, nn.WeightDecay, nn.Clip} {
		require.NoError(t, session.SetFloat(name, 0.01))
	}
	for step, x := range []float64{1, 2, 3, math.NaN(), 4} {
		before := on(0, "layer.weight")
		require.NoError(t, session.Set("x", tensor.New(tensor.WithShape(2, 1), tensor.WithBacking([]float64{1, x}))))
		require.NoError(t, session.Step(t.Context()))
		after := on(0, "layer.weight")
		require.Equal(t, after, on(1, "layer.weight"))
		require.Equal(t, []any{step == 3, step == 3}, []any{on(0, nn.Skipped), on(1, nn.Skipped)})
		require.Equal(t, step == 3, before.([]float32)[0] == after.([]float32)[0])
	}
}

func TestCompileRefusesBadOptions(t *testing.T) {
	job, err := graph.Trace(nil, func(*graph.Builder) {})
	require.NoError(t, err)
	for want, o := range map[string]lockstep.Options{
		"negative":                 {MemoryLimit: -1},
		"recomputation mode":       {Recompute: 9},
		`no pass "fusion"`:         {DisablePasses: []string{"fusion"}},
		"cannot be disabled":       {DisablePasses: []string{"streams"}},
		"both disabled and forced": {DisablePasses: []string{"fuse"}, ForcePasses: []string{"fuse"}},
		"h100-80gb":                {Hardware: lockstep.Hardware{GPU: "h99"}},
		"must be positive":         {Hardware: lockstep.Hardware{Network: math.NaN()}},
	} {
		_, err := lockstep.Compile(job, o)
		require.ErrorContains(t, err, want)
	}
	for _, none := range []*graph.Job{nil, {}} {
		_, err = lockstep.Compile(none, lockstep.Options{})
		require.ErrorContains(t, err, "no job")
	}
	empty, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	require.Less(t, empty.Estimate().StepSeconds, 1e-4, "the host's part alone")
}

var hostOnly, errHostOnly = graph.Register(graph.OpDef{
	Name: "host_only",
	Meta: func(in []graph.Type, _ []float64) ([]graph.Type, error) { return in, nil },
	Host: func(in, out []graph.Buffer, _ []float64) error { copy(out[0].Bytes, in[0].Bytes); return nil },
})

func TestCompileHoldsAProgramToItsBackend(t *testing.T) {
	require.NoError(t, errHostOnly)
	job, err := graph.Trace(nil, func(b *graph.Builder) {
		b.Output("y", hostOnly.Apply(nil, b.Input("x", graph.F32, []int{2}, graph.Layout{}))[0])
	})
	require.NoError(t, err)
	_, err = lockstep.Compile(job, lockstep.Options{Backend: lockstep.Host})
	require.NoError(t, err)
	_, err = lockstep.Compile(job, lockstep.Options{Backend: lockstep.CUDA})
	require.Regexp(t, `host_only at .*training_test.go:\d+ has no kernel for the GPU`, err)
}
