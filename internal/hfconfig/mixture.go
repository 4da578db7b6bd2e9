package hfconfig

import "fmt"

// MaxExperts bounds the experts of one layer.
const MaxExperts = 4096

// ReadMixture is ReadExperts for a family whose routers may have an auxiliary loss.
func ReadMixture(f Fields, key, alias string) Mixture {
	m := ReadExperts(f, key, alias)
	weight := f.NonNegative("router_aux_loss_coef", 0.001)
	if f.Flag("output_router_logits", false) {
		m.BalanceLoss = weight
	}
	return m
}

// ReadExperts reads what all mixtures have in common. transformers takes key and alias for one count of experts.
func ReadExperts(f Fields, key, alias string) Mixture {
	m := Mixture{Experts: f.AliasedSize(key, alias, MaxExperts), PerToken: f.Size("num_experts_per_tok", MaxExperts)}
	if m.PerToken > m.Experts {
		f.Fail(fmt.Errorf("num_experts_per_tok (%d) must not exceed the number of experts (%d)", m.PerToken, m.Experts))
	}
	return m
}
