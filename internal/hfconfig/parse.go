package hfconfig

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// family is what sets a model_type apart in transformers.
type family struct {
	architecture string
	read         func(fields) Config
}

var families = map[string]family{
	"gpt2":      {"GPT2LMHeadModel", readGPT2},
	"llama":     {"LlamaForCausalLM", readLlama},
	"mistral":   {"MistralForCausalLM", readMistral},
	"mixtral":   {"MixtralForCausalLM", readMixtral},
	"qwen3_moe": {"Qwen3MoeForCausalLM", readQwen3MoE},
	"qwen2":     {"Qwen2ForCausalLM", readQwen2},
	"qwen3":     {"Qwen3ForCausalLM", readQwen3},
}

var activations = map[string]Activation{
	"silu": SiLU, "swish": SiLU,
	"gelu_new": GELUTanh, "gelu_pytorch_tanh": GELUTanh, "gelu_fast": GELUTanh,
	"gelu": GELU, "gelu_python": GELU,
	"relu": ReLU,
}

func keyList[V any](table map[string]V) string {
	return strings.Join(slices.Sorted(maps.Keys(table)), ", ")
}

func parseText(text string) (Config, error) {
	members, err := parseObject(text)
	if err != nil {
		return Config{}, err
	}
	f := fields{members: members, err: &err}
	if !f.has("model_type") {
		return Config{}, fmt.Errorf("the required key model_type is missing; supported: %s", keyList(families))
	}
	modelType := f.text("model_type", "")
	family, ok := families[modelType]
	if !ok {
		f.unsupported("model_type", keyList(families))
		return Config{}, err
	}
	if f.has("quantization_config") {
		f.fail(errors.New("quantization_config is not supported; supported: unquantized f32, bf16 and f16 models"))
	}
	if f.flag("add_cross_attention", false) {
		f.unsupported("add_cross_attention", "decoder-only models")
	}
	// transformers takes a null here for false.
	if !f.flag("is_causal", f.absent("is_causal")) {
		f.unsupported("is_causal", "true")
	}
	refuseCustomClass(f, family.architecture)
	config := family.read(f)
	config.WeightsFile = f.text("transformers_weights", "")
	config.InitStd = f.nonNegative("initializer_range", 0.02)
	if err != nil {
		return Config{}, err
	}
	config.ModelType, config.source = modelType, text
	return config, nil
}

// refuseCustomClass lets auto_map name a copy of the stock class, as the configs of many stock models do.
func refuseCustomClass(f fields, stock string) {
	const key = "AutoModelForCausalLM"
	classes := f.nested("auto_map")
	if class := classes.text(key, stock); class[strings.LastIndexByte(class, '.')+1:] != stock {
		f.fail(fmt.Errorf("auto_map names the custom code %s, which is not supported; remove auto_map to take the model for a stock %s",
			excerpt(classes.members[key]), stock))
	}
}

func readActivation(f fields, key string, fallback Activation) Activation {
	activation, ok := activations[f.text(key, fallback.String())]
	if !ok {
		f.unsupported(key, keyList(activations))
	}
	return activation
}
