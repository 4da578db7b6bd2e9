package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestArchitectureTellsFunctionsApart(t *testing.T) {
	llama3 := func(low, high, positions int) config {
		return config{"rope_scaling": config{
			"rope_type": "llama3", "factor": 2, "low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": positions,
		}}
	}
	linear := func(factor int) config {
		return config{"rope_scaling": config{"rope_type": "linear", "factor": factor}}
	}
	mistral := config{"model_type": "mistral", "sliding_window": 4}
	qwen := config{"model_type": "qwen3_moe", "moe_intermediate_size": 8}
	seen := map[string]bool{}
	for _, configs := range [][]config{
		{smallLlama}, {smallLlama, linear(2)}, {smallLlama, linear(4)},
		{smallLlama, llama3(1, 4, 8)}, {smallLlama, llama3(2, 4, 8)}, {smallLlama, llama3(1, 3, 8)}, {smallLlama, llama3(1, 4, 16)},
		{smallLlama, mistral}, {smallLlama, mistral, {"sliding_window": 5}}, {smallLlama, mistral, {"sliding_window": nil}},
		{smallLlama, mistral, {"layer_types": []string{"full_attention", "sliding_attention"}}},
		{smallLlama, mistral, {"layer_types": []string{"sliding_attention", "full_attention"}}},
		{smallLlama, smallMixture}, {smallLlama, smallMixture, {"num_experts_per_tok": 3}},
		{smallLlama, smallMixture, qwen}, {smallLlama, smallMixture, qwen, {"norm_topk_prob": true}},
		{smallGPT2}, {smallGPT2, {"scale_attn_weights": false}}, {smallGPT2, {"scale_attn_by_inverse_layer_idx": true}},
	} {
		words := modelOf(t, configs...).Architecture()
		require.NotContains(t, seen, words)
		seen[words] = true
	}
}

func TestArchitectureKeepsItsWordingAndOmitsTrainingSettings(t *testing.T) {
	training := config{"attention_dropout": 0.1, "output_router_logits": true, "pad_token_id": 0, "max_position_embeddings": 32}
	require.Equal(t, "mixtral, 12 heads, 2 key-value heads, silu, norm eps 1e-05, rope theta 1e+06, window 4, top 2 experts, normalized routing",
		modelOf(t, smallLlama, smallMixture, training, config{"sliding_window": 4}).Architecture())
}
