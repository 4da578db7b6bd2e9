package hfconfig

import "strings"

var presets = []struct {
	name   string
	config Config
}{
	{"tiny", Config{
		ModelType: "llama", Layers: 4, Hidden: 128, Heads: 8, KVHeads: 4, HeadSize: 16, FFN: 256,
		Vocab: 256, Positions: 2048, NormEps: 1e-5, InitStd: 0.02, Activation: SiLU, RopeTheta: 10000,
	}},
	{"gpt2", Config{
		ModelType: "gpt2", Layers: 12, Hidden: 768, Heads: 12, KVHeads: 12, HeadSize: 64, FFN: 3072,
		Vocab: 50257, Positions: 1024, Tied: true, NormEps: 1e-5, InitStd: 0.02, Activation: GELUTanh,
		QKVBias: true, OutBias: true, MLPBias: true,
	}},
	{"llama-3.2-1b", llama3(32, Config{Layers: 16, Hidden: 2048, Heads: 32, FFN: 8192, Tied: true})},
	{"llama-3.1-8b", llama3(8, Config{Layers: 32, Hidden: 4096, Heads: 32, FFN: 14336})},
	{"mixtral-8x7b", Config{
		ModelType: "mixtral", Layers: 32, Hidden: 4096, Heads: 32, KVHeads: 8, HeadSize: 128, FFN: 14336,
		Vocab: 32000, Positions: 32768, NormEps: 1e-5, InitStd: 0.02, Activation: SiLU, RopeTheta: 1e6,
		Mixture: Mixture{Experts: 8, PerToken: 2, FFN: 14336, Normalized: true},
	}},
	{"llama-3.1-70b", llama3(8, Config{Layers: 80, Hidden: 8192, Heads: 64, FFN: 28672})},
	{"llama-3.1-405b", llama3(8, Config{Layers: 126, Hidden: 16384, Heads: 128, FFN: 53248})},
}

// llama3 completes c with what Llama 3.1 and 3.2 models of every size share.
func llama3(ropeFactor float64, c Config) Config {
	c.ModelType = "llama"
	c.KVHeads, c.HeadSize = 8, c.Hidden/c.Heads
	c.Vocab, c.Positions = 128256, 131072
	c.NormEps, c.InitStd, c.Activation = 1e-5, 0.02, SiLU
	c.RopeTheta = 500000
	c.RopeScaling = RopeScaling{Kind: RopeLlama3, Factor: ropeFactor, LowFreqFactor: 1, HighFreqFactor: 4, OriginalPositions: 8192}
	return c
}

// Preset returns the built-in model of that name, in any case. No preset has dropout.
func Preset(name string) (Config, bool) {
	for _, preset := range presets {
		if strings.EqualFold(preset.name, name) {
			return preset.config, true
		}
	}
	return Config{}, false
}

// Presets returns the names of the built-in models, smallest first.
func Presets() []string {
	names := make([]string, len(presets))
	for i, preset := range presets {
		names[i] = preset.name
	}
	return names
}
