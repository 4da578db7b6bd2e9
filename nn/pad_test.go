package nn_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// unmovedTokens lists the rows of the embedding that a step without decay leaves as they were.
func unmovedTokens(t *testing.T, s setup, model *nn.Model) (unmoved []int) {
	r := s.start(t, model, 16, 31)
	require.NoError(t, r.SetFloat(nn.WeightDecay, 0))
	rows := func() [][]float32 {
		table, err := r.weight("model.embed_tokens.weight")
		require.NoError(t, err)
		return slices.Collect(slices.Chunk(slices.Clone(table.Float32s()), table.Shape()[1]))
	}
	before := rows()
	r.train(tokens.Random(int64(model.Vocabulary()), 1), 1)
	for token, row := range rows() {
		if slices.Equal(before[token], row) {
			unmoved = append(unmoved, token)
		}
	}
	return unmoved
}

func TestThePadTokenLearnsNothingFromItsLookups(t *testing.T) {
	require.Empty(t, unmovedTokens(t, setup{}, modelOf(t, smallLlama)))
	require.Empty(t, unmovedTokens(t, setup{}, modelOf(t, smallLlama, config{"pad_token_id": 3, "tie_word_embeddings": true})))
	require.Equal(t, []int{36}, unmovedTokens(t, setup{}, modelOf(t, smallLlama, config{"pad_token_id": -1})))
	for _, s := range []setup{
		{}, {mesh: "fsdp=2,cp=2,tp=2"}, {mesh: "pp=2,ep=2", options: lockstep.Options{Recompute: lockstep.RecomputeFull}},
		{mesh: "dp=2,tp=3", microBatch: 2, recipe: nn.Recipe{NoSequenceParallel: true}},
	} {
		require.Equal(t, []int{0}, unmovedTokens(t, s, modelOf(t, smallLlama, smallMixture, config{"pad_token_id": 0})), s.mesh)
	}
}
