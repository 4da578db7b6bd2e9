package nn

import (
	"encoding/json"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// gptOSSLimit clamps both factors of an expert's SwiGLU.
const gptOSSLimit = 7

// readGPTOSS reads a decoder with attention sinks, a window in every other block, and experts with biases.
func readGPTOSS(f hfconfig.Fields) (hfconfig.Config, blueprint) {
	if !f.Has("rope_scaling") && !f.Has("rope_parameters") {
		f.Set("rope_scaling", json.RawMessage(`{"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096}`))
	}
	c := hfconfig.ReadRotaryDecoder(f, hfconfig.Defaults{Positions: 131072, KVHeads: 8, HeadSize: 64, NormEps: 1e-5, RopeTheta: 150000})
	hfconfig.ReadWindow(f, &c, 128, 0, hfconfig.LayerTypes(f, c.Layers, 2))
	c.Mixture = hfconfig.ReadMixture(f, "num_local_experts", "num_experts")
	c.Mixture.FFN, c.Mixture.Normalized = c.FFN, true
	// The makers' code reads this key, and transformers does not.
	if f.NonNegative("swiglu_limit", gptOSSLimit) != gptOSSLimit {
		f.Note("swiglu_limit is ignored, as in transformers, where it is always %d", gptOSSLimit)
	}
	bias := f.Flag("attention_bias", true)
	experts := MixtureOptions{Bias: true, Router: RouterOptions{Name: "router", Bias: true},
		Activation: LayerFunc(gptOSSGate), UpActivation: LayerFunc(gptOSSUp)}
	model := stockDecoder(func(b stockBlock) Layer {
		attention := b.attention(bias, bias)
		attention.Sinks = b.s.Param(b.prefix+"self_attn.sinks", []int{int(c.Heads)}, graph.Normal(0, c.InitStd))
		return b.preNorm(attention, b.mixture("mlp", experts))
	})
	model.storedAs = func(param string) storage {
		s := storedAsStacks(param)
		s.interleaved = strings.Contains(s.tensor, ".gate_up_proj")
		s.saysTransposed = true
		return s
	}
	return c, model
}

func gptOSSGate(x graph.Value) graph.Value {
	x = clampedAbove(x)
	return x.Mul(x.Scale(1.702).Sigmoid())
}

func gptOSSUp(x graph.Value) graph.Value { return clampedAbove(clampedAbove(x).Neg()).Neg().Shift(1) }

// clampedAbove gives x its whole gradient where it equals the limit, as PyTorch's clamp does.
func clampedAbove(x graph.Value) graph.Value {
	limit := x.Builder().Scalar(x.DType(), gptOSSLimit)
	return x.Greater(limit).Select(limit, x)
}
