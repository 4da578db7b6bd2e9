package nn

import (
	"strings"

	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// families has a row for each model_type. A family is that row, and the file with its read function.
var families = map[string]family{
	"deepseek_v3": {"DeepseekV3ForCausalLM", readDeepSeekV3},
	"gemma2":      {"Gemma2ForCausalLM", readGemma2},
	"gemma3_text": {"Gemma3ForCausalLM", readGemma3},
	"glm4_moe":    {"Glm4MoeForCausalLM", readGLM4MoE},
	"gpt2":        {"GPT2LMHeadModel", readGPT2},
	"gpt_oss":     {"GptOssForCausalLM", readGPTOSS},
	"kimi_k2":     {"DeepseekV3ForCausalLM", readDeepSeekV3},
	"llama":       {"LlamaForCausalLM", readLlama},
	"llama4_text": {"Llama4ForCausalLM", readLlama4},
	"minimax_m2":  {"MiniMaxM2ForCausalLM", readMiniMaxM2},
	"mistral":     {"MistralForCausalLM", readMistral},
	"mixtral":     {"MixtralForCausalLM", readMixtral},
	"olmo2":       {"Olmo2ForCausalLM", readOlmo2},
	"phi3":        {"Phi3ForCausalLM", readPhi3},
	"qwen2":       {"Qwen2ForCausalLM", readQwen2},
	"qwen3":       {"Qwen3ForCausalLM", readQwen3},
	"qwen3_moe":   {"Qwen3MoeForCausalLM", readQwen3MoE},
}

type family struct {
	class string // in transformers
	// read reads a config's keys. Those that only this family has stay in the closures of the blueprint.
	read func(f hfconfig.Fields) (hfconfig.Config, blueprint)
}

// A blueprint is how a family builds the model of one config.
type blueprint struct {
	// declare is given the config again, since a planner cuts it to fewer layers.
	declare func(s *Sequences, c hfconfig.Config) Decoder
	// embedding names the token embedding, which files of a tied model may hold under the head's name.
	embedding string
	// learnedPositions means that no sequence can be longer than the config's Positions.
	learnedPositions bool
	// traits are the family's own settings that change the model's function but no shape; see Model.Architecture.
	traits []string
	// storedAs, unless nil, says how the files hold a parameter.
	storedAs func(param string) storage
	// predictionLayers is how many blocks for multi-token prediction may follow the model's own in its files.
	predictionLayers int64
	// multimodal says that the files may hold a larger model, of which this is the text model.
	multimodal bool
	// nested says that transformers opens those files only as the larger model, whose names an adapter must have.
	nested bool
	// renamed, unless nil, turns the published names of tensors into those that transformers 5 uses in memory.
	// Files may have either.
	renamed *strings.Replacer
}

// modelOf finds a config's family, and has it read the config.
func modelOf(f hfconfig.Fields) (*Model, error) {
	text, multimodal := textModels[f.ModelType()]
	if multimodal {
		f = text.fields(f)
	}
	family, err := hfconfig.Family(f, families, textModels)
	if err != nil {
		return nil, err
	}
	f.RequireStock(family.class)
	config, blueprint := family.read(f)
	blueprint.multimodal, blueprint.nested = multimodal, multimodal && !text.whole
	config, err = f.Complete(config, family.class)
	if err != nil {
		return nil, err
	}
	return &Model{config: &config, blueprint: &blueprint}, nil
}
