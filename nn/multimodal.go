package nn

import (
	"regexp"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// A textModel says how the text model inside a multimodal one differs from a family.
type textModel struct {
	family string
	// whole says that the multimodal class holds the family's causal model, head and all, which transformers can open alone.
	whole bool
	// defaults and fixed are settings for which the multimodal class has another default, or only one value.
	defaults, fixed map[string]any
}

// textModels has a row for each multimodal model_type. With text alone, Qwen3-VL's three kinds of position agree,
// so its rotary positions are Qwen3's.
var textModels = map[string]textModel{
	"gemma3":   {family: "gemma3_text", fixed: map[string]any{"final_logit_softcapping": nil}},
	"kimi_k25": {family: "deepseek_v3"},
	"llama4":   {family: "llama4_text", whole: true},
	"qwen3_vl": {family: "qwen3", defaults: qwen3VLDefaults, fixed: map[string]any{"use_sliding_window": false}},
	"qwen3_vl_moe": {family: "qwen3_moe", defaults: qwen3VLDefaults,
		fixed: map[string]any{"use_sliding_window": false, "norm_topk_prob": true}},
}

var qwen3VLDefaults = map[string]any{"rope_theta": 500000, "max_position_embeddings": 128000}

func (t textModel) fields(multimodal hfconfig.Fields) hfconfig.Fields {
	f := multimodal.TextModel(t.family, t.whole)
	for key, value := range t.defaults {
		f.Default(key, value)
	}
	for key, value := range t.fixed {
		f.Set(key, value)
	}
	return f
}

// nestedName is what a multimodal model calls a module or a tensor of its text model, unless that is whole.
func nestedName(name string) string {
	if rest, found := strings.CutPrefix(name, "model."); found {
		return "model.language_model." + rest
	}
	return name
}

// kimiLayers undoes a slip of transformers, which saves Kimi K2.5's text layers under the name of the vision tower's.
var kimiLayers = strings.NewReplacer("language_model.model.blocks.", "language_model.model.layers.")

var (
	// textPrefix matches what a multimodal model puts into the names of its text model's tensors.
	textPrefix = regexp.MustCompile(`^language_model\.|^(model\.)language_model\.`)
	// otherModality matches the names of its other tensors.
	otherModality = regexp.MustCompile(`^(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|mm_projector)\.`)
)
