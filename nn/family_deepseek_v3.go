package nn

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// readDeepSeekV3 reads a decoder with latent attention. After a few dense blocks it has many small experts, and shared ones.
func readDeepSeekV3(f hfconfig.Fields) (hfconfig.Config, blueprint) {
	// Kimi K2 is this model under a name that transformers does not know.
	f.Set("model_type", "deepseek_v3")
	// To transformers, head_dim is the part of a head that turns.
	rotarySize := f.Size("qk_rope_head_dim", hfconfig.MaxSize)
	if rotarySize%2 != 0 {
		f.Reject("qk_rope_head_dim", "even")
	}
	f.Set("head_dim", rotarySize)
	c := hfconfig.ReadRotaryDecoder(f, hfconfig.Defaults{Positions: 4096, KVHeads: 128})
	if c.KVHeads != c.Heads {
		f.Reject("num_key_value_heads", "num_attention_heads, since latent attention makes a key for each head")
	}
	f.Default("q_lora_rank", 1536)
	queryRank, latent := f.SizeOrNull("q_lora_rank"), f.Size("kv_lora_rank", hfconfig.MaxSize)
	keySize, valueSize := f.Size("qk_nope_head_dim", hfconfig.MaxSize), f.Size("v_head_dim", hfconfig.MaxSize)
	querySize, bias := keySize+c.HeadSize, f.Flag("attention_bias", false)
	experts := readDeepSeekExperts(f, &c, deepSeekExperts{dense: 3, router: RouterOptions{Groups: 8, GroupsPerToken: 4, Scale: 2.5}})
	outside := stock{interleavedRope: f.Flag("rope_interleave", f.Absent("rope_interleave"))}

	model := outside.decoder(func(b stockBlock) Layer {
		// These norms keep the default epsilon, whatever the config says.
		norm := func(name string, width int64) Layer { return b.s.RMSNorm(b.prefix+name, int(width), 1e-6) }
		toHeads := func(name string, in, size int64) Layer {
			return b.linear(name, in, c.Heads*size, SplitOutputs, c.Heads, false)
		}
		attention := &LatentAttention{
			Sequences: b.s, Rotary: b.rotary, KeySize: int(keySize), RotarySize: int(c.HeadSize), ValueSize: int(valueSize),
			Options: graph.AttentionOptions{Dropout: c.AttentionDropout, Scale: cmp.Or(c.Rope.ScoreFactor, 1) / math.Sqrt(float64(querySize))},

			Compress: b.linear("self_attn.kv_a_proj_with_mqa", c.Hidden, latent+c.HeadSize, Whole, 0, bias),
			Expand:   Chain{norm("self_attn.kv_a_layernorm", latent), toHeads("self_attn.kv_b_proj", latent, keySize+valueSize)},
			Output:   b.linear("self_attn.o_proj", c.Heads*valueSize, c.Hidden, SplitInputs, c.Heads, bias),
		}
		if queryRank == 0 {
			attention.Query = toHeads("self_attn.q_proj", c.Hidden, querySize)
		} else {
			attention.Query = Chain{b.linear("self_attn.q_a_proj", c.Hidden, queryRank, Whole, 0, bias),
				norm("self_attn.q_a_layernorm", queryRank), toHeads("self_attn.q_b_proj", queryRank, querySize)}
		}
		return b.preNorm(attention, experts.declare(b))
	})
	model.traits = []string{experts.String(), fmt.Sprint("interleaved rope ", outside.interleavedRope)}
	if c.Rope.Kind != hfconfig.RopeYaRN && c.Rope.ScoreFactor > 1 { // YaRN's own words have it.
		model.traits = append(model.traits, fmt.Sprintf("score factor %.6g", c.Rope.ScoreFactor))
	}
	model.predictionLayers = f.Integer("num_nextn_predict_layers", 1, 0, hfconfig.MaxLayers)
	return c, model
}

// deepSeekExperts are sigmoid-routed experts beside a shared MLP, which GLM has too.
type deepSeekExperts struct {
	dense, shared int64
	router        RouterOptions
}

func readDeepSeekExperts(f hfconfig.Fields, c *hfconfig.Config, defaults deepSeekExperts) deepSeekExperts {
	c.Mixture = hfconfig.ReadExperts(f, "n_routed_experts", "num_local_experts")
	c.Mixture.FFN, c.Mixture.Normalized = f.Size("moe_intermediate_size", hfconfig.MaxSize), f.Flag("norm_topk_prob", f.Absent("norm_topk_prob"))
	c.Mixture.DenseLayers = f.Integer("first_k_dense_replace", defaults.dense, 0, hfconfig.MaxSize)
	e := deepSeekExperts{shared: f.Integer("n_shared_experts", 1, 0, hfconfig.MaxExperts), router: RouterOptions{
		Sigmoid: true, ChoiceBias: "gate.e_score_correction_bias",
		Groups:         int(f.SizeOr("n_group", int64(defaults.router.Groups))),
		GroupsPerToken: int(f.SizeOr("topk_group", int64(defaults.router.GroupsPerToken))),
		Scale:          cmp.Or(f.PositiveOrNull("routed_scaling_factor"), defaults.router.Scale),
	}}
	if c.Mixture.Experts%int64(e.router.Groups) != 0 || e.router.GroupsPerToken > e.router.Groups {
		f.Fail(fmt.Errorf("n_group (%d) must divide the %d experts, and be at least topk_group (%d)", e.router.Groups, c.Mixture.Experts, e.router.GroupsPerToken))
	}
	// The makers' code reads these keys, and transformers does not.
	if f.SizeOr("moe_layer_freq", 1) != 1 {
		f.Unsupported("moe_layer_freq", "1")
	}
	if f.Text("scoring_func", "sigmoid") != "sigmoid" {
		f.Inexact("scoring_func", "sigmoid")
	}
	if f.Text("topk_method", "noaux_tc") != "noaux_tc" {
		f.Inexact("topk_method", "noaux_tc")
	}
	return e
}

func (e deepSeekExperts) declare(b stockBlock) Layer {
	if b.number < b.c.Mixture.DenseLayers {
		return b.mlp(false)
	}
	experts := Parallel{b.mixture("mlp", MixtureOptions{Router: e.router})}
	if e.shared > 0 {
		experts = append(experts, b.namedMLP("mlp.shared_experts", e.shared*b.c.Mixture.FFN, false))
	}
	return experts
}

func (e deepSeekExperts) String() string {
	return fmt.Sprintf("%d of %d groups of experts, scaled by %g", e.router.GroupsPerToken, e.router.Groups, e.router.Scale)
}
