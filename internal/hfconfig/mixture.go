package hfconfig

import (
	"encoding/json"
	"fmt"
	"slices"
)

// MaxExperts bounds the experts of one layer.
const MaxExperts = 4096

func readMixtral(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 131072, kvHeads: 8, normEps: 1e-5, ropeTheta: 1e6})
	readWindow(f, &c, 0, 0, nil)
	c.Mixture = readMixture(f, "num_local_experts", "num_experts")
	c.Mixture.FFN, c.Mixture.Normalized = c.FFN, true
	if f.nonNegative("router_jitter_noise", 0) != 0 {
		f.unsupported("router_jitter_noise", "0.0")
	}
	return c
}

func readQwen3MoE(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 32768, kvHeads: 4})
	c.QKVBias = f.flag("attention_bias", false)
	c.OutBias, c.QKNorm = c.QKVBias, true
	if f.flag("use_sliding_window", false) {
		readWindow(f, &c, defaultWindow, 0, nil)
	}
	c.Mixture = readMixture(f, "num_experts", "num_local_experts")
	c.Mixture.FFN, c.Mixture.Normalized = f.size("moe_intermediate_size", MaxSize), f.flag("norm_topk_prob", false)

	var dense []float64
	if key := "mlp_only_layers"; f.has(key) && json.Unmarshal([]byte(f.members[key]), &dense) != nil {
		f.reject(key, "a list of layer numbers")
	}
	step := f.sizeOr("decoder_sparse_step", 1)
	for layer := range c.Layers {
		if (layer+1)%step != 0 || slices.Contains(dense, float64(layer)) {
			c.Mixture.DenseLayers.add(layer)
		}
	}
	return c
}

// readMixture takes the count of experts from either of the keys that transformers treats as one.
func readMixture(f fields, key, alias string) Mixture {
	if !f.has(key) && f.has(alias) {
		key = alias
	}
	m := Mixture{Experts: f.size(key, MaxExperts), PerToken: f.size("num_experts_per_tok", MaxExperts)}
	if m.PerToken > m.Experts {
		f.fail(fmt.Errorf("num_experts_per_tok (%d) must not exceed %s (%d)", m.PerToken, key, m.Experts))
	}
	if weight := f.nonNegative("router_aux_loss_coef", 0.001); f.flag("output_router_logits", false) {
		m.BalanceLoss = weight
	}
	return m
}
