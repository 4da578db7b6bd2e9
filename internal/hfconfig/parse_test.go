package hfconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// sample returns a small config. Keys in more override the earlier ones.
func sample(modelType, more string) string {
	sizes := `"hidden_size":64,"num_hidden_layers":2,"num_attention_heads":8,"num_key_value_heads":4,"head_dim":null,"intermediate_size":96,"max_position_embeddings":512`
	if modelType == "gpt2" {
		sizes = `"n_embd":64,"n_layer":2,"n_head":8,"n_positions":512`
	}
	if more != "" {
		more = "," + more
	}
	return `{"model_type":"` + modelType + `","vocab_size":100,` + sizes + more + "}"
}

func without(text, member string) string {
	return strings.Replace(text, member+",", "", 1)
}

func parse(t *testing.T, text string) Config {
	config, err := Parse([]byte(text))
	require.NoError(t, err, text)
	return config
}

func requireSameModel(t *testing.T, want, got Config) {
	want.source, got.source = "", ""
	want.WeightsFile, got.WeightsFile = "", ""
	require.Equal(t, want, got)
}

const llama3Rope = `"factor":8,"low_freq_factor":1,"high_freq_factor":4,"original_max_position_embeddings":128`

func withLlama3Rope(c *Config) {
	c.RopeTheta, c.RopeScaling = 5e5, RopeScaling{RopeLlama3, 8, 1, 4, 128}
}

// settings lists how each config differs from its base in TestSettings.
var settings = []struct {
	modelType, more string
	change          func(*Config)
}{
	{"llama", `"hidden_size":64.0,"rms_norm_eps":null,"a":NaN,"b":[-Infinity,Infinity],"c":"NaN \" [{"`, func(*Config) {}},
	{"llama", `"num_key_value_heads":null,"head_dim":32`, func(c *Config) { c.KVHeads, c.HeadSize = 8, 32 }},
	{"llama", `"attention_bias":true,"mlp_bias":true`, func(c *Config) { c.QKVBias, c.OutBias, c.MLPBias = true, true, true }},
	{"llama", `"hidden_act":"gelu","tie_word_embeddings":true`, func(c *Config) { c.Activation, c.Tied = GELU, true }},
	{"llama", `"rope_scaling":{"type":"linear","factor":2}`, func(c *Config) { c.RopeScaling = RopeScaling{Kind: RopeLinear, Factor: 2} }},
	{"llama", `"rope_theta":5e5,"rope_scaling":{"rope_type":"llama3",` + llama3Rope + "}", withLlama3Rope},
	{"llama", `"rope_parameters":{"rope_theta":5e5,"rope_type":"llama3",` + llama3Rope + "}", withLlama3Rope},
	{"llama", `"original_max_position_embeddings":32,"rope_theta":5e5,"rope_scaling":{"rope_type":"llama3",` + llama3Rope + "}", func(c *Config) {
		withLlama3Rope(c)
		c.RopeScaling.OriginalPositions = 32
	}},
	{"llama", `"auto_map":{"AutoModelForCausalLM":"org/a.b--modeling.LlamaForCausalLM"}`, func(*Config) {}},
	{"llama", `"auto_map":{"AutoTokenizer":["words.Words",null]}`, func(*Config) {}},
	{"llama", `"is_causal":true`, func(*Config) {}},
	{"qwen2", `"sliding_window":0,"use_sliding_window":true`, func(c *Config) { c.QKVBias = true }},
	{"llama", `"pad_token_id":0`, func(c *Config) { c.HasPad = true }},
	{"llama", `"pad_token_id":-100`, func(c *Config) { c.HasPad, c.PadToken = true, -100 }},
	{"gpt2", `"pad_token_id":100`, func(*Config) {}},
	{"mistral", ``, func(c *Config) { c.SlidingWindow = 4096 }},
	{"mistral", `"sliding_window":null`, func(*Config) {}},
	{"qwen2", `"sliding_window":16,"max_window_layers":0`, func(c *Config) { c.QKVBias = true }},
	{"qwen2", `"sliding_window":16,"use_sliding_window":true`, func(c *Config) { c.QKVBias = true }},
	{"qwen3", `"sliding_window":16,"use_sliding_window":true,"max_window_layers":0`, func(c *Config) { c.QKNorm, c.SlidingWindow = true, 16 }},
	{"gpt2", `"n_embd":null,"hidden_size":64,"n_inner":null`, func(*Config) {}},
	{"gpt2", `"n_inner":96,"scale_attn_weights":false,"scale_attn_by_inverse_layer_idx":true`, func(c *Config) {
		c.FFN, c.UnscaledAttention, c.ScaleByInverseLayer = 96, true, true
	}},
}

func TestSettings(t *testing.T) {
	for _, s := range settings {
		want := Config{
			ModelType: s.modelType, Layers: 2, Hidden: 64, Heads: 8, KVHeads: 4, HeadSize: 8, FFN: 96,
			Vocab: 100, Positions: 512, NormEps: 1e-6, InitStd: 0.02, RopeTheta: 10000,
		}
		if s.modelType == "gpt2" {
			want.KVHeads, want.FFN, want.NormEps, want.RopeTheta, want.Activation = 8, 256, 1e-5, 0, GELUTanh
			want.Tied, want.QKVBias, want.OutBias, want.MLPBias = true, true, true, true
			want.EmbedDropout, want.ResidualDropout, want.AttentionDropout = 0.1, 0.1, 0.1
		}
		s.change(&want)
		requireSameModel(t, want, parse(t, sample(s.modelType, s.more)))
	}
}

func TestLayerTypesCountOnlyInDenseFamilies(t *testing.T) {
	const more = `"use_sliding_window":true,"sliding_window":16,"layer_types":["full_attention","sliding_attention"],` +
		`"num_experts":2,"num_experts_per_tok":1,"moe_intermediate_size":8`
	for modelType, counts := range map[string]bool{"mistral": true, "qwen2": true, "qwen3": true, "mixtral": false, "qwen3_moe": false} {
		c := parse(t, sample(modelType, more))
		require.EqualValues(t, 16, c.SlidingWindow, modelType)
		require.Equal(t, counts, c.FullLayers.Has(0), modelType)
	}
}

func TestRefusals(t *testing.T) {
	llama := func(more string) string { return sample("llama", more) }
	for _, c := range []struct{ text, cause string }{
		{" ", "empty"},
		{"[1]", "expected a JSON object"},
		{"{}", "model_type is missing"},
		{"{\n \"é\": 1 2}", "line 2, column 9"},
		{"{\n\"a\": 1,\n}", "line 3, column 1: invalid JSON: remove the comma"},
		{"{// note\n}", "comments"},
		{llama("")[:30], "cut off"},
		{llama(`"a":` + strings.Repeat("[", 32)), "32 levels"},
		{llama("") + strings.Repeat(" ", MaxFileBytes), "too large"},
		{sample("gemma2", ""), `"gemma2" is not supported; supported: gpt2, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe`},
		{without(llama(""), `"hidden_size":64`), "hidden_size is missing"},
		{without(sample("gpt2", ""), `"n_head":8`), "n_head is missing"},
		{without(sample("qwen3", ""), `"head_dim":null`), "head_dim is missing"},
		{llama(`"vocab_size":null`), "vocab_size is null"},
		{llama(`"hidden_size":64.5`), "hidden_size is 64.5"},
		{llama(`"hidden_size":NaN`), "hidden_size is NaN"},
		{llama(`"hidden_size":"64"`), "without quotes"},
		{llama(`"intermediate_size":-1`), "intermediate_size is -1"},
		{llama(`"num_attention_heads":0`), "num_attention_heads is 0"},
		{llama(`"num_attention_heads":128`), "must divide hidden_size"},
		{llama(`"num_hidden_layers":1025`), "num_hidden_layers is 1025"},
		{llama(`"vocab_size":1e400`), "vocab_size is 1e400"},
		{llama(`"num_key_value_heads":3`), "num_key_value_heads (3) must divide"},
		{llama(`"pad_token_id":100`), "pad_token_id is 100; it must be a whole number from -100 to 99"},
		{llama(`"head_dim":7`), "even"},
		{llama(`"attention_dropout":1`), "attention_dropout"},
		{llama(`"hidden_act":"mish"`), `"mish" is not supported`},
		{llama(`"rope_scaling":{"type":"yarn"}`), `"yarn" is not supported`},
		{llama(`"rope_scaling":{"factor":2}`), "rope_scaling.rope_type is missing"},
		{llama(`"rope_scaling":{"type":"linear"}`), "rope_scaling.factor is missing"},
		{llama(`"rope_parameters":{"partial_rotary_factor":0.5}`), "partial_rotary_factor 0.5"},
		{llama(`"quantization_config":{}`), "quantization_config"},
		{sample("gpt2", `"add_cross_attention":true`), "add_cross_attention"},
		{sample("gpt2", `"is_causal":false`), "is_causal false is not supported"},
		{llama(`"auto_map":{"AutoModelForCausalLM":"own.MyLlamaForCausalLM"}`), `auto_map names the custom code "own.MyLlamaForCausalLM"`},
		{llama(`"is_causal":null`), "is_causal null is not supported"},
		{sample("mistral", `"sliding_window":0`), "sliding_window is 0; it must be positive, or null"},
		{sample("gpt2", `"hidden_size":32`), "differ"},
		{sample("mistral", `"layer_types":["full_attention"]`), "layer_types has 1 entries"},
		{sample("mixtral", `"num_experts_per_tok":2`), "num_local_experts"},
		{sample("mixtral", `"num_local_experts":2,"num_experts_per_tok":3`), "must not exceed"},
		{sample("mixtral", `"num_local_experts":2,"num_experts_per_tok":1,"router_jitter_noise":0.1`), "router_jitter_noise"},
		{sample("qwen3_moe", `"num_experts":2,"num_experts_per_tok":1`), "moe_intermediate_size"},
	} {
		_, err := Parse([]byte(c.text))
		require.ErrorContains(t, err, c.cause)
	}
}

func TestReadDecodesAndNamesTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "my config.json")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+sample("llama", "\r\n\"note\":\"caf\xe9\"")), 0o600))
	got, err := Read(path)
	require.NoError(t, err)
	requireSameModel(t, parse(t, sample("llama", "")), got)

	require.NoError(t, os.WriteFile(path, []byte("{"), 0o600))
	_, err = Read(path)
	require.ErrorContains(t, err, path+": line 1, column 2")
}

func FuzzParse(f *testing.F) {
	for _, s := range settings {
		f.Add([]byte(sample(s.modelType, s.more)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		config, err := Parse(data)
		if err != nil {
			return
		}
		require.Zero(t, config.Heads%config.KVHeads)
		require.Positive(t, config.HeadSize)
		requireSameModel(t, config, parse(t, export(t, config)))
		config.source = ""
		requireSameModel(t, config, parse(t, export(t, config)))
	})
}
