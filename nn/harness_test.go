package nn_test

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

type config = map[string]any

// The small models have sizes that divide by almost nothing.
var (
	smallLlama = config{
		"model_type": "llama", "vocab_size": 37, "hidden_size": 10, "intermediate_size": 13, "num_hidden_layers": 2, "head_dim": 4,
		"num_attention_heads": 12, "num_key_value_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.2,
	}
	smallGPT2 = config{
		"model_type": "gpt2", "vocab_size": 37, "n_embd": 24, "n_inner": 13, "n_layer": 2, "n_head": 12, "n_positions": 11,
		"initializer_range": 0.2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0,
	}
)

// modelOf opens the first config with the changes of the others.
func modelOf(t *testing.T, configs ...config) *nn.Model {
	merged := config{}
	for _, c := range configs {
		maps.Copy(merged, c)
	}
	text, err := json.Marshal(merged)
	require.NoError(t, err)
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "config.json"), text, 0o600))
	return open(t, folder)
}

func open(t *testing.T, source string) *nn.Model {
	model, err := nn.Open(source)
	require.NoError(t, err)
	return model
}

// A setup is a way to train: all of them must give the same numbers.
type setup struct {
	mesh       string
	microBatch int
	recipe     nn.Recipe
	options    lockstep.Options
}

type trainer struct {
	*lockstep.Session
	t     *testing.T
	shape []int
}

func (s setup) compile(t *testing.T, model *nn.Model, batch, seq int) (*lockstep.Program, []int) {
	t.Helper()
	mesh, err := graph.ParseMesh(s.mesh)
	require.NoError(t, err)
	step := nn.Step{Mesh: mesh, Batch: batch, Seq: seq, MicroBatch: s.microBatch, Recipe: s.recipe}
	job, err := model.Trace(step)
	require.NoError(t, err)
	shape, err := step.InputShape()
	require.NoError(t, err)
	program, err := lockstep.Compile(job, s.options)
	require.NoError(t, err)
	return program, shape
}

func (s setup) start(t *testing.T, model *nn.Model, batch, seq int) *trainer {
	t.Helper()
	program, shape := s.compile(t, model, batch, seq)
	return startProgram(t, model, program, shape)
}

func startProgram(t *testing.T, model *nn.Model, program *lockstep.Program, shape []int) *trainer {
	t.Helper()
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host, Seed: 5})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, session.Close()) })
	weights, err := model.OpenWeights()
	require.NoError(t, err)
	if weights != nil {
		require.NoError(t, weights.Load(session.Set))
		require.NoError(t, weights.Close())
	}
	for name, x := range map[string]float64{nn.LearningRate: 1e-3, nn.WeightDecay: 0.1, nn.Clip: 1} {
		require.NoError(t, session.SetFloat(name, x))
	}
	return &trainer{session, t, shape}
}

// A history is the loss and the gradient's norm of each step.
type history struct {
	Loss     []float64 `json:"loss"`
	GradNorm []float64 `json:"grad_norm"`
}

func (r *trainer) train(data *tokens.Data, steps int) (h history) {
	count := tensor.Shape(r.shape).TotalSize()
	window := make([]int32, count+1)
	read := func(name string) float64 {
		x, err := r.Get(name)
		require.NoError(r.t, err)
		number, err := x.Float()
		require.NoError(r.t, err)
		return number
	}
	for step := range steps {
		require.NoError(r.t, data.Window(int64(step*count), window))
		require.NoError(r.t, r.Set(nn.Tokens, tensor.New(tensor.WithShape(r.shape...), tensor.WithBacking(window[:count]))))
		require.NoError(r.t, r.Set(nn.Targets, tensor.New(tensor.WithShape(r.shape...), tensor.WithBacking(window[1:]))))
		require.NoError(r.t, r.Step(r.t.Context()))
		h.Loss, h.GradNorm = append(h.Loss, read(nn.Loss)), append(h.GradNorm, read(nn.GradNorm))
	}
	return h
}

func (r *trainer) weight(name string) (*tensor.Dense, error) {
	x, err := r.Get(name)
	if err != nil {
		return nil, err
	}
	return x.Data()
}

// requireFollows holds a history to the start of another.
func requireFollows(t *testing.T, want, got history, tolerance float64) {
	t.Helper()
	require.InEpsilonSlice(t, want.Loss[:len(got.Loss)], got.Loss, tolerance, "loss")
	require.InEpsilonSlice(t, want.GradNorm[:len(got.Loss)], got.GradNorm, tolerance, "gradient norm")
}
