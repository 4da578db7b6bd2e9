package nn

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/hfconfig"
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

func parse(t *testing.T, text string) hfconfig.Config {
	model, err := parseModel(text)
	require.NoError(t, err, text)
	return *model.config
}

func requireSameModel(t *testing.T, want, got hfconfig.Config) {
	want.Export, got.Export, want.ExportBF16, got.ExportBF16 = "", "", "", ""
	want.WeightsFile, got.WeightsFile = "", ""
	want.Notes, got.Notes, want.Quantized, got.Quantized = nil, nil, false, false
	want.Inexact, got.Inexact = nil, nil
	require.Equal(t, want, got)
}

const llama3Rope = `"factor":8,"low_freq_factor":1,"high_freq_factor":4,"original_max_position_embeddings":128`

func withLlama3Rope(c *hfconfig.Config) {
	c.Rope = hfconfig.Rope{Theta: 5e5, Size: 8, Kind: hfconfig.RopeLlama3, Factor: 8, SlowTurns: 1, FastTurns: 4, OriginalPositions: 128}
}

// settings lists how each config differs from its base in TestSettings.
var settings = []struct {
	modelType, more string
	change          func(*hfconfig.Config)
}{
	{"llama", `"hidden_size":64.0,"rms_norm_eps":null,"a":NaN,"b":[-Infinity,Infinity],"c":"NaN \" [{"`, func(*hfconfig.Config) {}},
	{"llama", `"num_key_value_heads":null,"head_dim":32`, func(c *hfconfig.Config) { c.KVHeads, c.HeadSize, c.Rope.Size = 8, 32, 32 }},
	{"llama", `"hidden_act":"gelu","tie_word_embeddings":true`, func(c *hfconfig.Config) { c.Activation, c.Tied = hfconfig.GELU, true }},
	{"llama", `"rope_scaling":{"type":"linear","factor":2}`, func(c *hfconfig.Config) { c.Rope.Kind, c.Rope.Factor = hfconfig.RopeLinear, 2 }},
	{"llama", `"rope_theta":5e5,"rope_scaling":{"rope_type":"llama3",` + llama3Rope + "}", withLlama3Rope},
	{"llama", `"rope_parameters":{"rope_theta":5e5,"rope_type":"llama3",` + llama3Rope + "}", withLlama3Rope},
	{"llama", `"original_max_position_embeddings":32,"rope_theta":5e5,"rope_scaling":{"rope_type":"llama3",` + llama3Rope + "}", func(c *hfconfig.Config) {
		withLlama3Rope(c)
		c.Rope.OriginalPositions = 32
	}},
	{"llama", `"auto_map":{"AutoModelForCausalLM":"org/a.b--modeling.LlamaForCausalLM"}`, func(*hfconfig.Config) {}},
	{"llama", `"auto_map":{"AutoTokenizer":["words.Words",null]}`, func(*hfconfig.Config) {}},
	{"llama", `"is_causal":true`, func(*hfconfig.Config) {}},
	{"qwen2", `"sliding_window":0,"use_sliding_window":true`, func(c *hfconfig.Config) {}},
	{"llama", `"pad_token_id":0`, func(c *hfconfig.Config) { c.HasPad = true }},
	{"llama", `"pad_token_id":-100`, func(c *hfconfig.Config) { c.HasPad, c.PadToken = true, -100 }},
	{"gpt2", `"pad_token_id":100`, func(*hfconfig.Config) {}},
	{"mistral", ``, func(c *hfconfig.Config) { c.SlidingWindow = 4096 }},
	{"mistral", `"sliding_window":null`, func(*hfconfig.Config) {}},
	{"qwen2", `"sliding_window":16,"max_window_layers":0`, func(c *hfconfig.Config) {}},
	{"qwen2", `"sliding_window":16,"use_sliding_window":true`, func(c *hfconfig.Config) {}},
	{"qwen3", `"sliding_window":16,"use_sliding_window":true,"max_window_layers":0`, func(c *hfconfig.Config) { c.SlidingWindow = 16 }},
	{"gpt2", `"n_embd":null,"hidden_size":64,"n_inner":null`, func(*hfconfig.Config) {}},
	{"gpt2", `"n_inner":96`, func(c *hfconfig.Config) { c.FFN = 96 }},
	{"olmo2", `"rms_norm_eps":1e-6`, func(c *hfconfig.Config) { c.HasPad, c.PadToken = true, 1 }},
	{"olmo2", `"pad_token_id":null`, func(c *hfconfig.Config) { c.NormEps = 1e-5 }},
}

func TestSettings(t *testing.T) {
	for _, s := range settings {
		want := hfconfig.Config{
			ModelType: s.modelType, Layers: 2, Hidden: 64, Heads: 8, KVHeads: 4, HeadSize: 8, FFN: 96,
			Vocab: 100, Positions: 512, NormEps: 1e-6, InitStd: 0.02, Rope: hfconfig.Rope{Theta: 10000, Size: 8},
		}
		if s.modelType == "gpt2" {
			want.KVHeads, want.FFN, want.NormEps, want.Rope, want.Activation = 8, 256, 1e-5, hfconfig.Rope{}, hfconfig.GELUTanh
			want.Tied, want.AttentionDropout = true, 0.1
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
		{llama("") + strings.Repeat(" ", hfconfig.MaxFileBytes), "too large"},
		{sample("mamba", ""), `"mamba" is not supported; supported: deepseek_v3, gemma2,`},
		{sample("mamba", ""), "lockstep capture"},
		{sample("gemma3n", ""), "and the text models of gemma3,"},
		{sample("deepseek_v3", `"qk_rope_head_dim":7`), "qk_rope_head_dim is 7; it must be even"},
		{sample("minimax_m2", `"rotary_dim":10`), "rotary_dim is 10; it must be even, and at most head_dim"},
		{`{"model_type":"gemma3"}`, "text_config is missing"},
		{`{"model_type":"gemma3","text_config":{}}`, "text_config.hidden_size is missing"},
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
		{llama(`"rope_scaling":{"type":"longrope","short_factor":[1,1],"long_factor":[1,1]}`), "a list of 4 positive numbers"},
		{sample("phi3", `"pad_token_id":0,"partial_rotary_factor":0.4`), "an even number of a head's 8 features"},
		{llama(`"head_dim":7`), "even"},
		{llama(`"attention_dropout":1`), "attention_dropout"},
		{llama(`"rope_scaling":{"factor":2}`), "rope_scaling.rope_type is missing"},
		{llama(`"rope_scaling":{"type":"linear"}`), "rope_scaling.factor is missing"},
		{sample("gpt2", `"add_cross_attention":true`), "add_cross_attention"},
		{sample("gpt2", `"is_causal":false`), "is_causal false is not supported"},
		{llama(`"auto_map":{"AutoModelForCausalLM":"own.MyLlamaForCausalLM"}`), `auto_map names the custom code "own.MyLlamaForCausalLM"`},
		{llama(`"is_causal":null`), "is_causal null is not supported"},
		{sample("mistral", `"sliding_window":0`), "sliding_window is 0; it must be positive, or null"},
		{sample("gpt2", `"hidden_size":32`), "differ"},
		{sample("mistral", `"layer_types":["full_attention"]`), "layer_types has 1 entries"},
		{sample("mixtral", `"num_experts_per_tok":2`), "num_local_experts"},
		{sample("mixtral", `"num_local_experts":2,"num_experts_per_tok":3`), "must not exceed"},
		{sample("mixtral", `"num_local_experts":4,"num_experts":2,"num_experts_per_tok":1`), "num_local_experts (4) and num_experts (2)"},
		{sample("qwen3_moe", `"num_experts":2,"num_experts_per_tok":1`), "moe_intermediate_size"},
	} {
		_, err := parseModel(c.text)
		require.ErrorContains(t, err, c.cause)
	}
}

func TestASettingThatCostsNothingStopsOnlyTraining(t *testing.T) {
	for cause, text := range map[string]string{
		`"mish" is not supported`:    sample("llama", `"hidden_act":"mish"`),
		`"dynamic" is not supported`: sample("llama", `"rope_scaling":{"type":"dynamic","factor":2}`),
		"partial_rotary_factor 0.5":  sample("llama", `"rope_parameters":{"partial_rotary_factor":0.5}`),
		"router_jitter_noise":        sample("mixtral", `"num_local_experts":2,"num_experts_per_tok":1,"router_jitter_noise":0.1`),
	} {
		path := filepath.Join(t.TempDir(), configFile)
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := Open(path)
		require.ErrorContains(t, err, cause)
		model, err := OpenShapes(path)
		require.NoError(t, err)
		require.Contains(t, model.Notes()[0], cause)
	}
}

func TestAMultimodalQuantizedConfigStandsForItsPlainTextModel(t *testing.T) {
	got := parse(t, `{"model_type":"qwen3_vl","tie_word_embeddings":true,"quantization_config":{"bits":4},"vision_config":{},`+
		`"text_config":`+sample("qwen3_vl_text", "")+"}")
	require.Len(t, got.Notes, 2)
	require.NotRegexp(t, "quantization|vision|_vl", got.Export)
	requireSameModel(t, parse(t, sample("qwen3", `"rope_theta":5e5,"tie_word_embeddings":true`)), got)
	requireSameModel(t, parse(t, got.Export), got)
}

func TestMiniMaxTurnsItsRotaryDimAndTellsTransformers(t *testing.T) {
	c := parse(t, sample("minimax_m2", `"rotary_dim":4,"num_local_experts":2,"num_experts_per_tok":1`))
	require.EqualValues(t, 4, c.Rope.Size)
	require.Contains(t, c.Export, `"partial_rotary_factor": 0.5`)
}

func TestGemma3ScalesRopeUnderTheOldKeyAndTellsTransformers(t *testing.T) {
	c := parse(t, sample("gemma3_text", `"rope_scaling":{"type":"linear","factor":4}`))
	require.Equal(t, hfconfig.RopeLinear, c.Rope.Kind)
	require.Len(t, c.Notes, 1)
	require.Contains(t, c.Export, `"rope_type": "linear"`)
	require.Empty(t, parse(t, c.Export).Notes)
}

func TestLatentAttentionScalesItsScoresUnderAnyRopeScaling(t *testing.T) {
	const latent = `"num_key_value_heads":8,"kv_lora_rank":8,"qk_rope_head_dim":2,"qk_nope_head_dim":4,"v_head_dim":4,` +
		`"n_routed_experts":16,"num_experts_per_tok":2,"moe_intermediate_size":8,`
	// 1.2965 is the square of transformers' yarn_get_mscale(4, 1).
	for kind, want := range map[string]float64{"default": 0, "linear": 1.2965, "yarn": 1.2965, "longrope": 1.2965} {
		scaling := `"rope_scaling":{"rope_type":"` + kind + `","factor":4,"mscale_all_dim":1,"short_factor":[1],"long_factor":[2]}`
		require.InDelta(t, want, parse(t, sample("deepseek_v3", latent+scaling)).Rope.ScoreFactor, 1e-4, kind)
	}
}

func TestLlama4sTextModelTiesItsOwnHead(t *testing.T) {
	text := sample("llama4_text", `"tie_word_embeddings":true,"num_local_experts":2,"num_experts_per_tok":1,"intermediate_size_mlp":8`)
	require.True(t, parse(t, `{"model_type":"llama4","tie_word_embeddings":false,"text_config":`+text+"}").Tied)
}

func TestReadDecodesAndNamesTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "my config.json")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+sample("llama", "\r\n\"note\":\"caf\xe9\"")), 0o600))
	got, err := Open(path)
	require.NoError(t, err)
	requireSameModel(t, parse(t, sample("llama", "")), *got.config)

	require.NoError(t, os.WriteFile(path, []byte("{"), 0o600))
	_, err = Open(path)
	require.ErrorContains(t, err, path+": line 1, column 2")
}

func TestAFamilysOwnKeysShapeItsModel(t *testing.T) {
	count := func(modelType, more string) int64 {
		model, err := parseModel(sample(modelType, more))
		require.NoError(t, err)
		parameters, err := model.Parameters()
		require.NoError(t, err)
		return parameters
	}
	const layers, queries, keys, hidden, ffn = 2, 64, 32, 64, 96
	plain := count("llama", "")
	require.EqualValues(t, layers*(queries+2*keys+hidden), count("llama", `"attention_bias":true`)-plain)
	require.EqualValues(t, layers*(2*ffn+hidden), count("llama", `"mlp_bias":true`)-plain)
	require.EqualValues(t, layers*(queries+2*keys), count("qwen2", "")-plain)
	require.EqualValues(t, layers*(queries+keys), count("olmo2", "")-plain)
}

func TestPresetsHaveTheirPublishedSizesAndExport(t *testing.T) {
	counts := map[string]int64{
		"tiny": 656_512, "gpt2": 124_439_808, "llama-3.2-1b": 1_235_814_400, "mixtral-8x7b": 46_702_792_704,
		"llama-3.1-8b": 8_030_261_248, "llama-3.1-70b": 70_553_706_496, "llama-3.1-405b": 405_853_388_800,
		"gemma-2-9b": 9_241_705_984, "gemma-3-27b": 27_009_346_304, "gpt-oss-20b": 20_914_757_184, "gpt-oss-120b": 116_829_156_672,
		"llama-4-scout": 107_769_861_120, "deepseek-v3": 671_026_404_352, "kimi-k2": 1_026_408_209_408,
	}
	require.Len(t, Presets(), len(counts))
	for _, name := range Presets() {
		model, err := Open(strings.ToUpper(name))
		require.NoError(t, err)
		parameters, err := model.Parameters()
		require.NoError(t, err)
		require.Equal(t, counts[name], parameters, name)
		require.Contains(t, model.config.Export, families[model.config.ModelType].class)
		require.Contains(t, model.config.Export, `"torch_dtype": "float32"`)
		requireSameModel(t, *model.config, parse(t, model.config.Export))
	}
}

func TestExportKeepsTheFilesKeysAsTransformersSpellsThem(t *testing.T) {
	text := parse(t, sample("mistral", `"hidden_size":64.0,"dtype":"bfloat16","limits":[0, Infinity],"eos_token_id":7,`+
		`"attention_dropout":0,"tie_word_embeddings":1,"sliding_window":null,"pad_token_id":null`)).Export
	for _, member := range []string{
		`"hidden_size": 64,`, `"dtype": "float32"`, `"limits": [0, Infinity]`, `"eos_token_id": 7`, `"head_dim": 8`,
		`"attention_dropout": 0.0`, `"tie_word_embeddings": true`, `"sliding_window": null`, `"pad_token_id": null`,
	} {
		require.Contains(t, text, member)
	}
}

func TestExportNamesNoOtherFiles(t *testing.T) {
	config := parse(t, sample("llama", `"transformers_weights":"own.safetensors","auto_map":{"AutoModel":"own.Model"}`))
	require.Equal(t, "own.safetensors", config.WeightsFile)
	require.NotContains(t, config.Export, "own.")
}

func FuzzConfig(f *testing.F) {
	for _, s := range settings {
		f.Add(sample(s.modelType, s.more))
	}
	f.Fuzz(func(t *testing.T, text string) {
		model, err := parseModel(text)
		if err != nil {
			return
		}
		require.Zero(t, model.config.Heads%model.config.KVHeads)
		require.Positive(t, model.config.HeadSize)
		requireSameModel(t, *model.config, parse(t, model.config.Export))
	})
}

func TestWeightsGivenAsTheModelAreNamedAsSuch(t *testing.T) {
	path := filepath.Join(t.TempDir(), "model.safetensors")
	require.NoError(t, os.WriteFile(path, []byte("{"), 0o644))
	_, err := Open(path)
	require.ErrorContains(t, err, "holds weights, not a config")
}
