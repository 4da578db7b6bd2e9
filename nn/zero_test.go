package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/nn"
)

func TestZeRO2NeverHoldsAllTheWholeGradients(t *testing.T) {
	model := modelOf(t, smallLlama, config{"hidden_size": 1536, "head_dim": 128, "intermediate_size": 6144, "num_hidden_layers": 24})
	parameters, err := model.Parameters()
	require.NoError(t, err)
	for _, microBatches := range []int{2, 5} {
		s := setup{mesh: "fsdp=8", microBatch: 1, recipe: nn.Recipe{ZeRO: 2}, options: lockstep.Options{Recompute: lockstep.RecomputeFull}}
		program, _ := s.compile(t, model, 8*microBatches, 2048)
		// In f32 the weights in use take 4 bytes each, and the shards of state and gradients 2.
		require.Less(t, program.PeakMemory(), 8*parameters, "%d micro-batches", microBatches)
	}
}
