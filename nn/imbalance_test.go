package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// With a vocabulary of two, nearly all tokens pick the same experts, so every mesh must redo its first step.
func TestSkewedRoutingGivesTheOneRankResult(t *testing.T) {
	const batch, seq, steps = 8, 7, 3
	model := modelOf(t, smallLlama, smallGLM, config{"n_routed_experts": 16, "num_attention_heads": 4, "attention_dropout": 0.1})
	balanced := func(r nn.Recipe) nn.Recipe {
		r.RouterBiasRate = 0.01
		return r
	}
	data := tokens.Random(2, 1)
	alone := setup{microBatch: 4, recipe: balanced(nn.Recipe{})}.start(t, model, batch, seq)
	want := alone.train(data, steps)
	for _, s := range []setup{
		{mesh: "ep=4", microBatch: 1, recipe: nn.Recipe{ExpertChunks: 3}},
		{mesh: "pp=2,ep=4", recipe: nn.Recipe{Schedule: graph.ZeroBubble}},
		{mesh: "pp=4,ep=4"},
		{mesh: "fsdp=2,ep=2,cp=2,tp=2", microBatch: 1, options: lockstep.Options{Recompute: lockstep.RecomputeFull}},
	} {
		t.Run(s.mesh, func(t *testing.T) {
			s.recipe = balanced(s.recipe)
			spread := s.start(t, model, batch, seq)
			requireFollows(t, want, spread.train(data, steps), 1e-4)
			require.Greater(t, spread.Routing().Room, nn.DefaultImbalance)
			require.Equal(t, routerBiases(t, alone), routerBiases(t, spread))
		})
	}
}
