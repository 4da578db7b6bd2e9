package nn

import (
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// readMiniMaxM2 reads Mixtral with sigmoid routing, OLMo's norms on queries and keys, and heads of which a part turns.
func readMiniMaxM2(f hfconfig.Fields) (hfconfig.Config, blueprint) {
	defaults := hfconfig.Defaults{Positions: 196608, KVHeads: 8, HeadSize: 128, RopeTheta: 5e6, RotaryShare: 1}
	c := hfconfig.ReadRotaryDecoder(f, defaults)
	if size := f.SizeOrNull("rotary_dim"); size > 0 && size != c.Rope.Size && f.Absent("partial_rotary_factor") {
		if size%2 != 0 || size > c.HeadSize {
			f.Reject("rotary_dim", "even, and at most head_dim")
		}
		// The published weights were trained with rotary_dim. The export names it in a way that transformers reads.
		f.Set("partial_rotary_factor", float64(size)/float64(c.HeadSize))
		c = hfconfig.ReadRotaryDecoder(f, defaults)
		if c.Rope.Size == size {
			f.Note("rotary_dim turns %d features of each head, as in the makers' code; transformers reads only partial_rotary_factor", size)
		}
	}
	c.Mixture = hfconfig.ReadExperts(f, "num_local_experts", "num_experts")
	c.Mixture.FFN, c.Mixture.Normalized = c.FFN, true
	refuseJitter(f)
	if f.Flag("output_router_logits", false) && f.NonNegative("router_aux_loss_coef", 0.001) > 0 {
		f.Inexact("output_router_logits", "false")
	}
	experts := MixtureOptions{Matrices: mixtralMatrices, Router: RouterOptions{Sigmoid: true, ChoiceBias: "e_score_correction_bias"}}
	model := stockDecoder(func(b stockBlock) Layer {
		attention := b.attention(false, false)
		b.normAllHeads(attention)
		return b.preNorm(attention, b.mixture("block_sparse_moe", experts))
	})
	model.renamed = mixtralRenamed
	return c, model
}
