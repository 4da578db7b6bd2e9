package hfconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/textfile"
	"github.com/lockstep-ml/lockstep/internal/units"
)

var activations = map[string]Activation{
	"silu": SiLU, "swish": SiLU,
	"gelu_new": GELUTanh, "gelu_pytorch_tanh": GELUTanh, "gelu_fast": GELUTanh,
	"gelu": GELU, "gelu_python": GELU,
	"relu": ReLU,
}

func keyList[V any](table map[string]V) string {
	return strings.Join(slices.Sorted(maps.Keys(table)), ", ")
}

// Read parses the config.json at path.
func Read(path string) (Fields, error) {
	data, err := textfile.Read(path, MaxFileBytes)
	if err != nil {
		return Fields{}, err
	}
	f, err := Parse(data)
	if err != nil {
		return Fields{}, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// Parse parses a config.json in any encoding that [textfile.Decode] reads.
func Parse(data []byte) (Fields, error) {
	if len(data) > MaxFileBytes {
		return Fields{}, fmt.Errorf("%w: the limit is %s", textfile.ErrTooLarge, units.Bytes(MaxFileBytes))
	}
	decoded, err := textfile.Decode(data)
	if err != nil {
		return Fields{}, err
	}
	// Bytes of a legacy encoding can only be in remarks, but would make an export unreadable.
	members, err := parseObject(strings.ToValidUTF8(string(decoded), "\ufffd"))
	return Fields{members: members, spelled: object{}, findings: new(findings)}, err
}

// Family returns the row of families for the config's model_type. A refusal lists the multimodal types too.
func Family[Row, Text any](f Fields, families map[string]Row, multimodal map[string]Text) (Row, error) {
	row, known := families[f.ModelType()]
	supported := keyList(families) + ", and the text models of " + keyList(multimodal)
	if !f.Has("model_type") {
		f.Fail(fmt.Errorf("the required key model_type is missing; supported: %s", supported))
	} else if !known {
		f.Unsupported("model_type", supported+". To price any other model, record its PyTorch job with `lockstep capture`")
	}
	return row, f.err
}

const quantization = "quantization_config"

// ModelType is the config's model_type.
func (f Fields) ModelType() string { return f.Text("model_type", "") }

// TextModel is the config of a multimodal model's text model, taken for the given model_type. It gets those
// of the outer keys that bear on it. A text model that is not whole leaves its head, and the tying of it, to the outer one.
func (f Fields) TextModel(modelType string, whole bool) Fields {
	f.require("text_config")
	text := f.nested("text_config")
	text.members = merged(text.members, nil)
	for _, key := range []string{"bos_token_id", "eos_token_id", "transformers_weights", quantization} {
		if f.Has(key) && !text.Has(key) {
			text.members[key] = f.members[key]
		}
	}
	if key := "tie_word_embeddings"; f.Has(key) && !whole {
		text.members[key] = f.members[key]
	}
	delete(text.members, "architectures")
	text.Set("model_type", modelType)
	f.Note("the config is of a multimodal %s model, and stands for its text model alone; an export is a %s model", f.ModelType(), modelType)
	return text
}

// RequireStock refuses what would make the model other than the causal class of that name in transformers.
func (f Fields) RequireStock(class string) {
	if f.Flag("add_cross_attention", false) {
		f.Unsupported("add_cross_attention", "decoder-only models")
	}
	// transformers takes a null here for false.
	if !f.Flag("is_causal", f.Absent("is_causal")) {
		f.Unsupported("is_causal", "true")
	}
	refuseCustomClass(f, class)
}

// Complete adds to c the keys that every family has, and returns the first error of all that was read.
func (f Fields) Complete(c Config, class string) (Config, error) {
	c.ModelType = f.ModelType()
	c.WeightsFile = f.Text("transformers_weights", "")
	c.InitStd = f.NonNegative("initializer_range", 0.02)
	if f.Has(quantization) {
		c.Quantized = true
		f.Note("the config is of a quantized model, and stands for the unquantized one")
	}
	c.Notes, c.Inexact = f.notes, f.inexact
	c.Export, c.ExportBF16 = f.export(class, "float32"), f.export(class, "bfloat16")
	return c, f.err
}

// refuseCustomClass lets auto_map name a copy of the stock class, as the configs of many stock models do.
func refuseCustomClass(f Fields, stock string) {
	const key = "AutoModelForCausalLM"
	classes := f.nested("auto_map")
	if class := classes.Text(key, stock); class[strings.LastIndexByte(class, '.')+1:] != stock {
		f.Fail(fmt.Errorf("auto_map names the custom code %s, which is not supported; remove auto_map to take the model for a stock %s",
			excerpt(classes.members[key]), stock))
	}
}

// ReadActivation reads the name of a nonlinearity.
func ReadActivation(f Fields, key string, fallback Activation) Activation {
	activation, ok := activations[f.Text(key, fallback.String())]
	if !ok {
		f.Inexact(key, keyList(activations))
	}
	return activation
}
