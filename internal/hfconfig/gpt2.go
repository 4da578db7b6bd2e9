package hfconfig

import "fmt"

// gpt2Aliases gives, for GPT-2's own keys, the common name that transformers also accepts.
var gpt2Aliases = map[string]string{
	"n_layer":     "num_hidden_layers",
	"n_embd":      "hidden_size",
	"n_head":      "num_attention_heads",
	"n_positions": "max_position_embeddings",
}

func readGPT2(f fields) Config {
	c := Config{
		Hidden:    aliasedSize(f, "n_embd", MaxSize),
		Layers:    aliasedSize(f, "n_layer", MaxLayers),
		Heads:     aliasedSize(f, "n_head", MaxSize),
		Positions: aliasedSize(f, "n_positions", MaxSize),
		Vocab:     f.size("vocab_size", MaxSize),

		Tied:       f.flag("tie_word_embeddings", true),
		NormEps:    f.nonNegative("layer_norm_epsilon", 1e-5),
		Activation: readActivation(f, "activation_function", GELUTanh),
		QKVBias:    true,
		OutBias:    true,
		MLPBias:    true,

		EmbedDropout:     f.dropout("embd_pdrop", 0.1),
		ResidualDropout:  f.dropout("resid_pdrop", 0.1),
		AttentionDropout: f.dropout("attn_pdrop", 0.1),

		UnscaledAttention:   !f.flag("scale_attn_weights", true),
		ScaleByInverseLayer: f.flag("scale_attn_by_inverse_layer_idx", false),
	}
	if c.Hidden%c.Heads != 0 {
		f.fail(fmt.Errorf("n_head (%d) must divide n_embd (%d)", c.Heads, c.Hidden))
	}
	c.KVHeads, c.HeadSize = c.Heads, c.Hidden/c.Heads
	if c.FFN = f.sizeOr("n_inner", 4*c.Hidden); c.FFN > MaxSize {
		f.fail(fmt.Errorf("n_inner, which is 4 × n_embd unless given, is %d; the limit is %d", c.FFN, MaxSize))
	}
	return c
}

func aliasedSize(f fields, key string, most int64) int64 {
	alias := gpt2Aliases[key]
	if !f.has(alias) {
		return f.size(key, most)
	}
	size := f.size(alias, most)
	if own := f.integer(key, size, 1, most); own != size {
		f.fail(fmt.Errorf("%s (%d) and %s (%d) name the same size, but differ", key, own, alias, size))
	}
	return size
}
