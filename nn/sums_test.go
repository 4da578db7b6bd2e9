package nn_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// Only bf16 products are merged, so the tests in f32 never meet sums that share a tensor.
func TestSummingInMergedProductsChangesNoGradient(t *testing.T) {
	model := modelOf(t, smallLlama, config{"hidden_size": 16, "head_dim": 8, "intermediate_size": 24})
	for _, s := range []setup{{}, {mesh: "pp=2"}, {mesh: "pp=2,dp=2", recipe: nn.Recipe{Schedule: graph.ZeroBubble}}} {
		for _, batch := range []int{2, 6} {
			t.Run(fmt.Sprint(s.mesh, " batch ", batch), func(t *testing.T) {
				s.microBatch, s.recipe.DType = 1, graph.BF16
				apart := s
				apart.options.DisablePasses = []string{"sum-in-place"}
				with, _ := s.compile(t, model, batch, 8)
				without, _ := apart.compile(t, model, batch, 8)
				require.NotEqual(t, without.Fingerprint(), with.Fingerprint())

				data := tokens.Random(int64(model.Vocabulary()), 1)
				requireFollows(t, apart.start(t, model, batch, 8).train(data, 1), s.start(t, model, batch, 8).train(data, 1), 1e-6)
			})
		}
	}
}
