package hfconfig

import (
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
)

// JSON returns the config.json of an f32 export. A parsed config keeps its file's keys, apart from those
// that name other files, and a field that was changed since replaces its key. It is an error if the
// result would not parse back to c.
func (c Config) JSON() ([]byte, error) {
	family, ok := families[c.ModelType]
	if !ok {
		return nil, fmt.Errorf("model_type %q is not supported; supported: %s", c.ModelType, keyList(families))
	}
	members, err := c.exportMembers()
	if err != nil {
		return nil, err
	}
	// These name files that an export lacks.
	delete(members, "transformers_weights")
	delete(members, "auto_map")
	if _, ok := members["architectures"]; !ok {
		members["architectures"] = "[" + quote(family.architecture) + "]"
	}
	// transformers renamed torch_dtype to dtype, and still reads the old name.
	if _, ok := members["dtype"]; ok {
		members.replace("dtype", quote("float32"))
		members.replace("torch_dtype", quote("float32"))
	} else {
		members["torch_dtype"] = quote("float32")
	}

	text := members.format("") + "\n"
	parsed, err := parseText(text)
	if err != nil {
		return nil, fmt.Errorf("exporting the config: %w", err)
	}
	if !parsed.sameModel(c) {
		return nil, errors.New("exporting the config: model_type " + c.ModelType + " has no keys for some of its settings")
	}
	return []byte(text), nil
}

func (c Config) sameModel(other Config) bool {
	c.source, c.WeightsFile = other.source, other.WeightsFile
	return c == other
}

func (c Config) exportMembers() (object, error) {
	if c.source == "" {
		return c.members(), nil
	}
	original, err := parseText(c.source)
	if err != nil {
		return nil, err
	}
	members, err := parseObject(c.source)
	if err != nil {
		return nil, err
	}
	if c.sameModel(original) {
		// transformers is stricter than Parse: it refuses 4096.0 for a size, and most nulls.
		for key, value := range c.plainMembers() {
			members.replace(key, value)
		}
	} else {
		delete(members, "rope_parameters")
		delete(members, originalPositions)
		delete(members, "layer_types")
		maps.Copy(members, c.members())
	}
	if c.ModelType == "gpt2" {
		plain := c.plainMembers()
		for key, alias := range gpt2Aliases {
			members.replace(alias, plain[key])
		}
	}
	return members, nil
}

// replace sets key only if the object has it.
func (o object) replace(key, value string) {
	if _, ok := o[key]; ok {
		o[key] = value
	}
}

// members returns every key that it takes to describe c.
func (c Config) members() object {
	members := c.plainMembers()
	if c.ModelType == "gpt2" {
		members["activation_function"] = quote(c.Activation.String())
		return members
	}
	members["hidden_act"] = quote(c.Activation.String())
	// Every version of transformers reads this older spelling.
	members["rope_theta"] = decimal(c.RopeTheta)
	members["rope_scaling"] = c.RopeScaling.json()
	if c.ModelType == "llama" {
		return members
	}
	members["sliding_window"] = null
	if c.SlidingWindow > 0 {
		members["sliding_window"] = whole(c.SlidingWindow)
	}
	if strings.HasPrefix(c.ModelType, "qwen") {
		members["use_sliding_window"] = strconv.FormatBool(c.SlidingWindow > 0)
		members["max_window_layers"] = "0"
	}
	return members
}

// plainMembers returns the keys whose value depends on no other key and has one right spelling.
func (c Config) plainMembers() object {
	members := object{
		"model_type":          quote(c.ModelType),
		"vocab_size":          whole(c.Vocab),
		"tie_word_embeddings": strconv.FormatBool(c.Tied),
		"initializer_range":   decimal(c.InitStd),
	}
	if c.ModelType == "gpt2" {
		maps.Copy(members, object{
			"n_layer":                         whole(c.Layers),
			"n_embd":                          whole(c.Hidden),
			"n_head":                          whole(c.Heads),
			"n_inner":                         whole(c.FFN),
			"n_positions":                     whole(c.Positions),
			"layer_norm_epsilon":              decimal(c.NormEps),
			"embd_pdrop":                      decimal(c.EmbedDropout),
			"resid_pdrop":                     decimal(c.ResidualDropout),
			"attn_pdrop":                      decimal(c.AttentionDropout),
			"scale_attn_weights":              strconv.FormatBool(!c.UnscaledAttention),
			"scale_attn_by_inverse_layer_idx": strconv.FormatBool(c.ScaleByInverseLayer),
		})
		return members
	}
	maps.Copy(members, object{
		"num_hidden_layers":       whole(c.Layers),
		"hidden_size":             whole(c.Hidden),
		"num_attention_heads":     whole(c.Heads),
		"num_key_value_heads":     whole(c.KVHeads),
		"head_dim":                whole(c.HeadSize),
		"intermediate_size":       whole(c.FFN),
		"max_position_embeddings": whole(c.Positions),
		"rms_norm_eps":            decimal(c.NormEps),
		"attention_dropout":       decimal(c.AttentionDropout),
		"pad_token_id":            null,
	})
	if c.HasPad {
		members["pad_token_id"] = whole(c.PadToken)
	}
	if c.ModelType == "llama" || strings.HasPrefix(c.ModelType, "qwen3") {
		members["attention_bias"] = strconv.FormatBool(c.QKVBias)
	}
	if c.ModelType == "llama" {
		members["mlp_bias"] = strconv.FormatBool(c.MLPBias)
	}
	if m := c.Mixture; m.Experts > 0 {
		members["num_local_experts"], members["num_experts_per_tok"] = whole(m.Experts), whole(m.PerToken)
	}
	if m := c.Mixture; c.ModelType == "qwen3_moe" {
		members["num_experts"], members["moe_intermediate_size"] = whole(m.Experts), whole(m.FFN)
		members["norm_topk_prob"] = strconv.FormatBool(m.Normalized)
	}
	return members
}

func (s RopeScaling) json() string {
	if s.Kind == RopeNone {
		return null
	}
	members := object{"rope_type": quote(s.Kind.String()), "factor": decimal(s.Factor)}
	if s.Kind == RopeLlama3 {
		members["low_freq_factor"] = decimal(s.LowFreqFactor)
		members["high_freq_factor"] = decimal(s.HighFreqFactor)
		members[originalPositions] = whole(s.OriginalPositions)
	}
	return members.format("  ")
}

func whole(value int64) string {
	return strconv.FormatInt(value, 10)
}

// decimal writes a number that Python reads as a float, as transformers' type checks demand.
func decimal(value float64) string {
	text := strconv.FormatFloat(value, 'g', -1, 64)
	if !strings.ContainsAny(text, ".e") {
		text += ".0"
	}
	return text
}
