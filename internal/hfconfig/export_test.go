package hfconfig

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func export(t *testing.T, config Config) string {
	text, err := config.JSON()
	require.NoError(t, err)
	return string(text)
}

func parameterCount(c Config) int64 {
	attention := 2 * c.Hidden * c.HeadSize * (c.Heads + c.KVHeads)
	count := c.Vocab * c.Hidden
	if !c.Tied {
		count *= 2
	}
	if c.ModelType == "gpt2" {
		return count + (c.Positions+2)*c.Hidden + c.Layers*(attention+2*c.Hidden*c.FFN+c.FFN+9*c.Hidden)
	}
	mlps := 3*c.Hidden*c.FFN*max(c.Mixture.Experts, 1) + c.Mixture.Experts*c.Hidden
	return count + c.Hidden + c.Layers*(attention+mlps+2*c.Hidden)
}

func TestPresetsHaveTheirPublishedSizesAndExport(t *testing.T) {
	counts := map[string]int64{
		"tiny": 656_512, "gpt2": 124_439_808, "llama-3.2-1b": 1_235_814_400, "mixtral-8x7b": 46_702_792_704,
		"llama-3.1-8b": 8_030_261_248, "llama-3.1-70b": 70_553_706_496, "llama-3.1-405b": 405_853_388_800,
	}
	require.Len(t, Presets(), len(counts))
	for _, name := range Presets() {
		config, ok := Preset(strings.ToUpper(name))
		require.True(t, ok)
		require.Equal(t, counts[name], parameterCount(config), name)
		text := export(t, config)
		require.Contains(t, text, families[config.ModelType].architecture)
		require.Contains(t, text, `"torch_dtype": "float32"`)
		requireSameModel(t, config, parse(t, text))
	}
	_, ok := Preset("huge")
	require.False(t, ok)
}

func TestExportKeepsTheFilesKeys(t *testing.T) {
	text := export(t, parse(t, sample("llama", `"hidden_size":64.0,"dtype":"bfloat16","limits":[0, Infinity],"eos_token_id":7`)))
	for _, member := range []string{`"hidden_size": 64,`, `"dtype": "float32"`, `"limits": [0, Infinity]`, `"eos_token_id": 7`} {
		require.Contains(t, text, member)
	}
}

func TestExportNamesNoOtherFiles(t *testing.T) {
	config := parse(t, sample("llama", `"transformers_weights":"own.safetensors","auto_map":{"AutoModel":"own.Model"}`))
	require.Equal(t, "own.safetensors", config.WeightsFile)
	require.NotContains(t, export(t, config), "own.")
}

func TestExportFollowsChangedFields(t *testing.T) {
	for _, s := range settings {
		config := parse(t, sample(s.modelType, s.more))
		config.Layers, config.AttentionDropout = 3, 0.25
		requireSameModel(t, config, parse(t, export(t, config)))
	}
}

func TestExportRefusesWhatTheModelTypeCannotSay(t *testing.T) {
	config, _ := Preset("tiny")
	config.QKNorm = true
	_, err := config.JSON()
	require.ErrorContains(t, err, "no keys")
}
