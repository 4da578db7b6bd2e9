package main

import _ "embed"

// Each is one layer of its real size, with a small vocabulary. DeepSeek's has 32 of its 256 experts, so that it fits on one GPU.
var (
	//go:embed layers/deepseek-v3.json
	deepSeekLayer string
	//go:embed layers/gpt-oss-20b.json
	gptOSSLayer string
	//go:embed layers/gemma-2-9b.json
	gemmaLayer string
)

// layerRace trains one layer of a family beside transformers' own code for it.
func layerRace(model, config string, batch int) race {
	return race{
		preset: model + "-layer", config: config, batch: batch, seq: 4096, modes: []mode{torchCompile}, peerScript: "train_transformers.py",
	}
}
