package nn_test

import (
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

var smallGLM = config{"model_type": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4,
	"first_k_dense_replace": 0, "partial_rotary_factor": 1, "head_dim": 4}

func routerBiases(t *testing.T, r *trainer) (all []float32) {
	for _, layer := range []string{"0", "1"} {
		bias, err := r.weight("model.layers." + layer + ".mlp.gate.e_score_correction_bias")
		require.NoError(t, err)
		all = append(all, bias.Float32s()...)
	}
	return all
}

func TestRouterBiasesMoveAlikeOnAnyMesh(t *testing.T) {
	model, recipe := modelOf(t, smallLlama, smallGLM), nn.Recipe{RouterBiasRate: 1.0 / 64}
	after := func(s setup) []float32 {
		r := s.start(t, model, 4, 10)
		r.train(tokens.Random(int64(model.Vocabulary()), 1), 3)
		return routerBiases(t, r)
	}
	want := after(setup{recipe: recipe})
	require.Positive(t, slices.Max(want))
	require.Equal(t, make([]float32, len(want)), after(setup{}))
	zeroBubble := recipe
	zeroBubble.Schedule, zeroBubble.Interleave = graph.ZeroBubble, 2
	for _, s := range []setup{
		{mesh: "ep=2,cp=2,tp=2", microBatch: 1, recipe: recipe, options: lockstep.Options{Recompute: lockstep.RecomputeFull}},
		{mesh: "pp=2,fsdp=2", recipe: recipe, options: lockstep.Options{Recompute: lockstep.RecomputeFull}},
		{mesh: "pp=2", recipe: zeroBubble},
	} {
		require.Equal(t, want, after(s), s.mesh)
	}
}

func TestARouterBiasFallsForTheExpertsThatGetEveryToken(t *testing.T) {
	model := modelOf(t, smallLlama, smallGLM)
	r := setup{recipe: nn.Recipe{RouterBiasRate: 0.25}}.start(t, model, 2, 6)
	favoured := tensor.New(tensor.WithBacking([]float32{0, 5, 5, 0}))
	require.NoError(t, r.Set("model.layers.0.mlp.gate.e_score_correction_bias", favoured))
	r.train(tokens.Random(int64(model.Vocabulary()), 1), 1)
	require.Equal(t, []float32{0.25, 4.75, 4.75, 0.25}, routerBiases(t, r)[:4])

	_, err := open(t, "tiny").Trace(nn.Step{Batch: 1, Seq: 4, Recipe: nn.Recipe{RouterBiasRate: 0.1}})
	require.ErrorContains(t, err, "the model has none")
}

func TestAFrozenRouterBiasStaysWhileTheOthersMove(t *testing.T) {
	model, recipe := modelOf(t, smallLlama, smallGLM), nn.Recipe{RouterBiasRate: 0.25}
	tuned, err := model.Tuned(nn.Tuning{Freeze: []*regexp.Regexp{regexp.MustCompile(`layers\.0\.`)}})
	require.NoError(t, err)
	r := setup{mesh: "pp=2", recipe: recipe}.start(t, tuned, 2, 7)
	r.train(tokens.Random(int64(model.Vocabulary()), 1), 1)
	biases := routerBiases(t, r)
	require.Equal(t, make([]float32, 4), biases[:4])
	require.Positive(t, slices.Max(biases[4:]))

	tuned, err = model.Tuned(nn.Tuning{LoRA: &nn.LoRA{Rank: 2}})
	require.NoError(t, err)
	_, err = tuned.Trace(nn.Step{Batch: 1, Seq: 4, Recipe: recipe})
	require.ErrorContains(t, err, "none that is not frozen")
}

func TestRouterBiasesResumeOnAnotherMesh(t *testing.T) {
	model, recipe := modelOf(t, smallLlama, smallGLM), nn.Recipe{RouterBiasRate: 1.0 / 64}
	data, folder := tokens.Random(int64(model.Vocabulary()), 1), t.TempDir()
	first := setup{mesh: "pp=2", recipe: recipe}.start(t, model, 4, 7)
	first.train(data, 2)
	require.NoError(t, first.Save(t.Context(), folder, lockstep.Notes{}))
	second := setup{mesh: "ep=2,cp=2", recipe: recipe}.start(t, model, 4, 7)
	_, err := second.Restore(t.Context(), folder, "")
	require.NoError(t, err)
	requireFollows(t, first.train(data, 2), second.train(data, 2), 1e-5)
	require.Equal(t, routerBiases(t, first), routerBiases(t, second))
}
