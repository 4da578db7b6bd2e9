package main

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// load hands each weight of a folder in testdata to set.
func load(t *testing.T, folder string, set func(name string, x tensor.Tensor) error) *nn.Model {
	model, err := nn.Open(filepath.Join("testdata", folder))
	require.NoError(t, err)
	weights, err := model.OpenWeights()
	require.NoError(t, err)
	require.NoError(t, errors.Join(weights.Load(set), weights.Close()))
	return model
}

func distance(x, y []float32) (d float64) {
	for i := range x {
		d = math.Hypot(d, float64(x[i]-y[i]))
	}
	return d
}

// followPyTorch trains as testdata/reference.py did. The tolerance is a share of how far each weight has moved.
func followPyTorch(t *testing.T, backend lockstep.Backend, mesh string, dtype graph.DType, tolerance float64) {
	start := map[string][]float32{}
	model := load(t, "start", func(name string, x tensor.Tensor) error {
		start[name] = append([]float32(nil), x.Data().([]float32)...)
		return nil
	})
	sizes := nn.Step{Mesh: must(graph.ParseMesh(mesh)), Batch: 4, Seq: 16, Recipe: nn.Recipe{Optimizer: optimizer(Muon{0.95, dtype})}}
	job, err := model.Trace(sizes)
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	s, err := program.Open(t.Context(), lockstep.RunOptions{Backend: backend})
	require.NoError(t, err)
	defer s.Close()
	load(t, "start", s.Set)

	var losses map[string][]float64
	require.NoError(t, json.Unmarshal(must(os.ReadFile("testdata/losses.json")), &losses))
	require.Len(t, losses[dtype.String()], 5)
	for _, want := range losses[dtype.String()] {
		require.NoError(t, step(t.Context(), s, must(sizes.InputShape()), model.Vocabulary()))
		require.InEpsilon(t, want, must(s.GetFloat(nn.Loss)), tolerance/20)
	}
	worst := 0.0
	load(t, dtype.String(), func(name string, x tensor.Tensor) error {
		want, got := x.Data().([]float32), must(must(s.Get(name)).Data()).Float32s()
		miss := distance(want, got) / distance(want, start[name])
		require.Less(t, miss, tolerance, name)
		worst = max(worst, miss)
		return nil
	})
	t.Logf("the worst weight is off by %.2g of its change", worst)
}

var tolerances = map[graph.DType]float64{graph.F32: 1e-3, graph.BF16: 0.1}

func TestMuonFollowsPyTorch(t *testing.T) {
	for dtype, tolerance := range tolerances {
		for _, mesh := range []string{"", "fsdp=2", "fsdp=2,tp=2", "pp=2,fsdp=4"} {
			t.Run(dtype.String()+" "+mesh, func(t *testing.T) { followPyTorch(t, lockstep.Host, mesh, dtype, tolerance) })
		}
	}
}

func TestGPUMuonFollowsPyTorch(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU: ", err)
	}
	for dtype, tolerance := range tolerances {
		t.Run(dtype.String(), func(t *testing.T) { followPyTorch(t, lockstep.CUDA, "", dtype, tolerance) })
	}
}

func TestMuonRefusesAVector(t *testing.T) {
	_, err := must(nn.Open("tiny")).Trace(nn.Step{Batch: 1, Seq: 1, Recipe: nn.Recipe{Optimizer: Muon{0.95, graph.BF16}}})
	require.ErrorContains(t, err, "Muon updates matrices")
}
