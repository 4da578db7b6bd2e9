package nn_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

func requireOneRankResult(t *testing.T, model *nn.Model, microBatches int, tolerance float64, setups ...setup) {
	const batch, seq, steps = 12, 5, 3
	data := tokens.Random(int64(model.Vocabulary()), 1)
	want := setup{microBatch: batch / microBatches}.start(t, model, batch, seq).train(data, steps)
	for _, s := range setups {
		t.Run(fmt.Sprintf("%s micro-batch %d %v", s.mesh, s.microBatch, s.recipe), func(t *testing.T) {
			requireFollows(t, want, s.start(t, model, batch, seq).train(data, steps), tolerance)
		})
	}
}

func TestEveryMeshGivesTheOneRankResult(t *testing.T) {
	forced := lockstep.Options{ForcePasses: lockstep.Passes(), Recompute: lockstep.RecomputeFull}
	setups := []setup{
		{mesh: "tp=3"},
		{mesh: "tp=3", recipe: nn.Recipe{NoSequenceParallel: true}},
		{mesh: "tp=4", microBatch: 3},
		{mesh: "tp=4", recipe: nn.Recipe{UnfusedAttention: true}, options: lockstep.Options{Recompute: lockstep.RecomputeAttention}},
		{mesh: "fsdp=3"},
		{mesh: "fsdp=3,tp=2", microBatch: 1, options: forced},
		{mesh: "fsdp=2,tp=4", options: lockstep.Options{Recompute: lockstep.RecomputeSelective}},
		{mesh: "tp=2,dp=2"},
	}
	for zero := 1; zero <= 3; zero++ {
		setups = append(setups, setup{mesh: "dp=2,fsdp=2,tp=2", microBatch: 1, recipe: nn.Recipe{ZeRO: zero}},
			setup{mesh: "fsdp=2", microBatch: 1, recipe: nn.Recipe{ZeRO: zero}})
	}
	t.Run("llama", func(t *testing.T) { requireOneRankResult(t, modelOf(t, smallLlama), 1, 1e-4, setups...) })
	t.Run("gpt2", func(t *testing.T) { requireOneRankResult(t, modelOf(t, smallGPT2), 1, 1e-4, setups...) })
	t.Run("tied, with biases", func(t *testing.T) {
		model := modelOf(t, smallLlama, config{"tie_word_embeddings": true, "attention_bias": true, "mlp_bias": true})
		requireOneRankResult(t, model, 1, 1e-4, setups[0], setups[5], setups[6])
	})
	t.Run("normalised heads", func(t *testing.T) {
		requireOneRankResult(t, modelOf(t, smallLlama, config{"model_type": "qwen3"}), 1, 1e-4, setups[0], setups[6])
	})
}

func TestDropoutDoesNotDependOnTheMesh(t *testing.T) {
	model := modelOf(t, smallGPT2, config{"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2})
	full := lockstep.Options{Recompute: lockstep.RecomputeFull}
	requireOneRankResult(t, model, 1, 1e-4, setup{mesh: "tp=3"}, setup{mesh: "fsdp=3,tp=4", options: full})
	requireOneRankResult(t, model, 6, 1e-4, setup{mesh: "dp=2,tp=3", microBatch: 1, options: full})
}

func TestNarrowTypesStayClose(t *testing.T) {
	for _, c := range []config{smallLlama, smallGPT2} {
		requireOneRankResult(t, modelOf(t, c), 1, 0.02,
			setup{mesh: "dp=2,fsdp=2", microBatch: 1, recipe: nn.Recipe{ReduceDType: graph.BF16}},
			setup{mesh: "fsdp=2,tp=3", recipe: nn.Recipe{ZeRO: 1, DType: graph.BF16}},
			setup{mesh: "fsdp=2,tp=4", microBatch: 1, recipe: nn.Recipe{DType: graph.BF16, ReduceDType: graph.BF16}})
	}
}

func TestGradientsTravelOnceAStepWhereTheyAreReplicated(t *testing.T) {
	model := modelOf(t, smallLlama, config{"vocab_size": 64, "intermediate_size": 14}) // nothing is padded
	parameters, err := model.Parameters()
	require.NoError(t, err)
	reduced := func(s setup, axis string) (bytes int64) {
		program, _ := s.compile(t, model, 32, 4)
		for _, c := range program.Estimate().Collectives {
			if c.Axis == axis && c.Op != "all_gather" {
				bytes += c.Bytes
			}
		}
		return bytes
	}
	require.InEpsilon(t, 4*parameters, reduced(setup{mesh: "dp=2", microBatch: 1}, "dp"), 0.02)
	require.InEpsilon(t, 2*parameters, reduced(setup{mesh: "dp=2", microBatch: 1, recipe: nn.Recipe{ReduceDType: graph.BF16}}, "dp"), 0.02)
	require.InEpsilon(t, 4*parameters, reduced(setup{mesh: "fsdp=2", microBatch: 1, recipe: nn.Recipe{ZeRO: 1}}, "fsdp"), 0.02)
	require.InEpsilon(t, reduced(setup{mesh: "dp=2,fsdp=2", microBatch: 4}, "dp"), reduced(setup{mesh: "dp=2,fsdp=2", microBatch: 1}, "dp"), 0.01)
}

func TestImpossibleStepsAreRefused(t *testing.T) {
	model := modelOf(t, smallGPT2, config{"n_head": 6})
	for want, step := range map[string]nn.Step{
		"6 attention heads do not divide among tp=4": {Mesh: graph.Mesh{{Name: "tp", Size: 4}}, Batch: 1, Seq: 4},
		"batch of 3 does not divide":                 {Mesh: graph.Mesh{{Name: "dp", Size: 2}}, Batch: 3, Seq: 4},
		"micro-batch of 2":                           {Batch: 3, Seq: 4, MicroBatch: 2},
		"11 positions":                               {Batch: 1, Seq: 12},
		"positive":                                   {},
		"capacity factor":                            {Batch: 1, Seq: 4, Recipe: nn.Recipe{CapacityFactor: 1}},
		"ZeRO stage 4":                               {Batch: 1, Seq: 4, Recipe: nn.Recipe{ZeRO: 4}},
		"axis data":                                  {Mesh: graph.Mesh{{Name: "data", Size: 2}}, Batch: 2, Seq: 4},
	} {
		_, err := model.Trace(step)
		require.ErrorContains(t, err, want)
	}
}

func TestAutoRecomputesTheLeastThatFits(t *testing.T) {
	model := modelOf(t, smallLlama, config{"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 64, "num_hidden_layers": 4})
	estimate := func(o lockstep.Options) lockstep.Estimate {
		program, _ := setup{mesh: "fsdp=2,tp=2", recipe: nn.Recipe{DType: graph.BF16}, options: o}.compile(t, model, 8, 4096)
		return program.Estimate()
	}
	none, full := estimate(lockstep.Options{Recompute: lockstep.RecomputeNone}), estimate(lockstep.Options{Recompute: lockstep.RecomputeFull})
	require.Less(t, full.PeakMemoryBytes, none.PeakMemoryBytes)
	require.Equal(t, none, estimate(lockstep.Options{}))
	for quarter := range int64(4) {
		limit := full.PeakMemoryBytes + (none.PeakMemoryBytes-full.PeakMemoryBytes)*quarter/4
		auto := estimate(lockstep.Options{MemoryLimit: limit})
		require.LessOrEqual(t, auto.PeakMemoryBytes, limit)
		if quarter > 0 {
			require.Less(t, auto.StepSeconds, full.StepSeconds, auto.Recompute)
		}
	}
}
