package hfconfig

import (
	"cmp"
	"fmt"
	"slices"
)

// classDefaults holds the values of a transformers class for keys that a file leaves out.
// Zero means that the class derives the value, or has Llama's.
type classDefaults struct {
	positions, kvHeads, headSize int64
	normEps, ropeTheta           float64
}

func readLlama(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 2048})
	c.QKVBias = f.flag("attention_bias", false)
	c.OutBias = c.QKVBias
	c.MLPBias = f.flag("mlp_bias", false)
	return c
}

func readMistral(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 131072, kvHeads: 8})
	readWindow(f, &c, defaultWindow, 0, f.texts("layer_types"))
	return c
}

func readQwen2(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 32768, kvHeads: 32})
	c.QKVBias = true
	readQwenWindow(f, &c)
	return c
}

func readQwen3(f fields) Config {
	c := readLlamaLike(f, classDefaults{positions: 32768, kvHeads: 32, headSize: 128})
	c.QKVBias = f.flag("attention_bias", false)
	c.OutBias = c.QKVBias
	c.QKNorm = true
	readQwenWindow(f, &c)
	return c
}

func readLlamaLike(f fields, defaults classDefaults) Config {
	c := Config{
		Hidden: f.size("hidden_size", MaxSize),
		Layers: f.size("num_hidden_layers", MaxLayers),
		Heads:  f.size("num_attention_heads", MaxSize),
		FFN:    f.size("intermediate_size", MaxSize),
		Vocab:  f.size("vocab_size", MaxSize),
		// With rotary positions this sizes no weight, and the first Llama configs lack it.
		Positions: f.sizeOr("max_position_embeddings", defaults.positions),

		Tied:             f.flag("tie_word_embeddings", false),
		NormEps:          f.nonNegative("rms_norm_eps", cmp.Or(defaults.normEps, 1e-6)),
		Activation:       readActivation(f, "hidden_act", SiLU),
		AttentionDropout: f.dropout("attention_dropout", 0),
	}
	if !f.has("head_dim") && c.Hidden%c.Heads != 0 {
		f.fail(fmt.Errorf("num_attention_heads (%d) must divide hidden_size (%d) unless head_dim is given", c.Heads, c.Hidden))
	}
	c.KVHeads = derivedSize(f, "num_key_value_heads", c.Heads, defaults.kvHeads)
	c.HeadSize = derivedSize(f, "head_dim", c.Hidden/c.Heads, defaults.headSize)
	switch {
	case c.Heads%c.KVHeads != 0:
		f.fail(fmt.Errorf("num_key_value_heads (%d) must divide num_attention_heads (%d)", c.KVHeads, c.Heads))
	case c.HeadSize%2 != 0:
		f.fail(fmt.Errorf("head_dim is %d; rotary positions need it to be even", c.HeadSize))
	case c.Heads*c.HeadSize > MaxSize:
		f.fail(fmt.Errorf("num_attention_heads × head_dim is %d; the limit is %d", c.Heads*c.HeadSize, MaxSize))
	}
	c.HasPad, c.PadToken = f.has("pad_token_id"), f.integer("pad_token_id", 0, -c.Vocab, c.Vocab-1)
	c.RopeTheta, c.RopeScaling = readRope(f, c.Positions, cmp.Or(defaults.ropeTheta, 10000))
	return c
}

// derivedSize reads a size that follows from the others. Where transformers would fill in a
// different constant, either choice could silently give the wrong model, so the key is required.
func derivedSize(f fields, key string, derived, classDefault int64) int64 {
	if f.absent(key) && classDefault != 0 && classDefault != derived {
		f.fail(fmt.Errorf("the required key %s is missing: the other sizes imply %d, but transformers would assume %d",
			key, derived, classDefault))
	}
	return f.sizeOr(key, derived)
}

const (
	fullLayer     = "full_attention"
	slidingLayer  = "sliding_attention"
	defaultWindow = 4096
)

func readQwenWindow(f fields, c *Config) {
	if f.flag("use_sliding_window", false) {
		readWindow(f, c, defaultWindow, f.integer("max_window_layers", 28, 0, MaxSize), f.texts("layer_types"))
	}
}

// readWindow reads the sliding window. Unless kinds says otherwise, the first fullLayers attend to
// everything. kinds is layer_types, in the families for which transformers reads it.
func readWindow(f fields, c *Config, fallback, fullLayers int64, kinds []string) {
	window := f.integer("sliding_window", 0, 0, MaxSize)
	if f.absent("sliding_window") {
		window = fallback
	}
	if slices.ContainsFunc(kinds, func(kind string) bool { return kind != fullLayer && kind != slidingLayer }) {
		f.unsupported("layer_types", fullLayer+", "+slidingLayer)
	} else if len(kinds) > 0 && int64(len(kinds)) != c.Layers {
		f.fail(fmt.Errorf("layer_types has %d entries for %d layers", len(kinds), c.Layers))
		return
	}
	var full LayerSet
	for layer := range c.Layers {
		if len(kinds) > 0 && kinds[layer] == fullLayer || len(kinds) == 0 && layer < fullLayers {
			full.add(layer)
		} else if c.SlidingWindow = window; window == 0 && f.has("sliding_window") {
			// To transformers this is a window that hides every token, not the lack of one.
			f.reject("sliding_window", "positive, or null for no window")
		}
	}
	if c.SlidingWindow > 0 {
		c.FullLayers = full
	}
}
