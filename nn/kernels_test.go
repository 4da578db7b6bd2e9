package nn_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// These passes act only in 16 bits, where the other tests of models do not go.
func TestPaddingAndFusedProductsKeepTheNumbers(t *testing.T) {
	const batch, seq = 4, 12
	aligned := config{"hidden_size": 16, "intermediate_size": 16}
	for name, model := range map[string]*nn.Model{
		"odd":     modelOf(t, smallLlama, smallMixture),
		"aligned": modelOf(t, smallLlama, smallMixture, aligned),
		"gpt-oss": open(t, "testdata/gpt-oss"), "llama4": open(t, "testdata/llama4"), "deepseek-v3": open(t, "testdata/deepseek-v3"),
		"dense":           modelOf(t, smallLlama, aligned),
		"odd with biases": modelOf(t, smallGPT2, config{"n_positions": seq}),
		"with biases":     modelOf(t, smallGPT2, config{"n_positions": seq, "n_inner": 16}),
	} {
		data, recipe := tokens.Random(int64(model.Vocabulary()), 1), nn.Recipe{DType: graph.BF16}
		setups := []setup{
			{}, {mesh: "fsdp=2,tp=2", options: lockstep.Options{Recompute: lockstep.RecomputeFull}},
			{mesh: "cp=2", microBatch: 2, options: lockstep.Options{Recompute: lockstep.RecomputeSelective}}, {mesh: "pp=2", microBatch: 1},
		}
		switch name {
		case "aligned":
			setups = append(setups, setup{mesh: "ep=2,tp=2"})
		case "gpt-oss", "llama4", "deepseek-v3":
			setups = setups[:1]
		}
		for _, s := range setups {
			t.Run(fmt.Sprint(name, " ", s.mesh), func(t *testing.T) {
				s.recipe = recipe
				plain := s
				plain.options.DisablePasses = []string{"pad", "merge-matmul", "fuse-experts", "fuse-matmul"}
				s.options.ForcePasses = []string{"pad"}
				if name != "gpt-oss" { // whose routing turns on the last bit of a residual sum
					s.options.ForcePasses = append(s.options.ForcePasses, "fuse-matmul")
				}
				requireFollows(t, plain.start(t, model, batch, seq).train(data, 2), s.start(t, model, batch, seq).train(data, 2), 0.02)
			})
		}
	}
}

func TestAdaptersInFusedKernelsKeepTheNumbers(t *testing.T) {
	const batch, seq = 4, 64
	for name, base := range map[string]*nn.Model{
		"llama": modelOf(t, smallLlama, config{"hidden_size": 64, "intermediate_size": 64}),
		"gpt2":  modelOf(t, smallGPT2, config{"n_embd": 64, "n_head": 2, "n_positions": seq}),
	} {
		model, err := base.Tuned(nn.Tuning{LoRA: &nn.LoRA{Rank: 8, Alpha: 256}})
		require.NoError(t, err)
		data := tokens.Random(int64(model.Vocabulary()), 1)
		for _, s := range []setup{
			{}, {mesh: "fsdp=2,tp=2", options: lockstep.Options{Recompute: lockstep.RecomputeFull}}, {mesh: "pp=2", microBatch: 1},
		} {
			t.Run(fmt.Sprint(name, " ", s.mesh), func(t *testing.T) {
				s.recipe = nn.Recipe{DType: graph.BF16}
				plain := s
				plain.options.DisablePasses, s.options.ForcePasses = []string{"merge-matmul", "fuse-matmul"}, []string{"fuse-matmul"}
				program, _ := s.compile(t, model, batch, seq)
				text := fusedText(t, program)
				require.Contains(t, text, "thin_matmul_grad")
				require.Contains(t, text, "more_pairs")
				requireFollows(t, plain.start(t, model, batch, seq).train(data, 3), s.start(t, model, batch, seq).train(data, 3), 0.02)
			})
		}
	}
}

func TestAFusedLossAndRotaryKeepTheNumbers(t *testing.T) {
	const batch, seq = 4, 12
	model := modelOf(t, smallLlama)
	data := tokens.Random(int64(model.Vocabulary()), 1)
	for _, s := range []setup{{}, {mesh: "fsdp=2", microBatch: 1, options: lockstep.Options{Recompute: lockstep.RecomputeFull}}} {
		t.Run(s.mesh, func(t *testing.T) {
			s.recipe = nn.Recipe{DType: graph.BF16}
			plain := s
			plain.options.DisablePasses, s.options.ForcePasses = []string{"fuse-matmul"}, []string{"fuse-matmul"}
			program, _ := s.compile(t, model, batch, seq)
			text := fusedText(t, program)
			require.Contains(t, text, "linear_loss")
			require.Contains(t, text, "rotary_matmul")
			requireFollows(t, plain.start(t, model, batch, seq).train(data, 3), s.start(t, model, batch, seq).train(data, 3), 0.02)
		})
	}
}

func TestPackingKeepsTheFusions(t *testing.T) {
	model := modelOf(t, smallLlama, config{"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8})
	launches := func(packed bool) map[string]int {
		job, err := model.Trace(nn.Step{Batch: 4, Seq: 64, Packed: packed, Recipe: nn.Recipe{DType: graph.BF16}})
		require.NoError(t, err)
		program, err := lockstep.Compile(job, lockstep.Options{ForcePasses: []string{"fuse-matmul"}})
		require.NoError(t, err)
		text, counts := fusedText(t, program), map[string]int{}
		for _, op := range []string{"matmul", "rotary_matmul", "linear_loss"} {
			counts[op] = strings.Count(text, "= "+op+" ")
		}
		return counts
	}
	require.Equal(t, launches(false), launches(true))
}

func fusedText(t *testing.T, program *lockstep.Program) string {
	job, err := program.After("fuse-matmul")
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, job.WriteText(&text))
	return text.String()
}
