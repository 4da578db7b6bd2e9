package nn

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// ExportOrder is Exporter.Order with no options.
func (m *Model) ExportOrder() ([]string, error) { return Exporter{Model: m}.Order() }

// Export is Exporter.Write with no options.
func (m *Model) Export(folder string, get func(name string) (*tensor.Dense, error)) error {
	return Exporter{Model: m}.Write(folder, get)
}

// An Exporter writes a model for transformers, or its adapters for PEFT.
type Exporter struct {
	Model *Model
	// BF16 rounds the weights to the nearest bfloat16. Otherwise they are f32.
	BF16 bool
	// Merge writes the whole model, with its adapters added into the weights.
	Merge bool
	// Base, unless nil, supplies the frozen weights. They are then exact, even if the training kept them in bf16.
	Base *Weights
}

type getter = func(name string) (*tensor.Dense, error)

// WritesAdapter reports whether the export is a PEFT folder.
func (e Exporter) WritesAdapter() bool { return e.Model.LoRA() != nil && !e.Merge }

func (e Exporter) tensors() ([]fileTensor, error) {
	if e.WritesAdapter() {
		return e.Model.tuning.adapterTensors, nil
	}
	if _, adapted := e.adapterOf(headName); adapted && e.Model.config.Tied {
		return nil, errors.New("the head's adapter cannot be merged, since the head is tied to the embedding, which has none")
	}
	return e.Model.fileTensors()
}

func (e Exporter) readsBase(param string) bool { return e.Base != nil && e.Model.tuning.freezes(param) }

func (e Exporter) adapterOf(param string) (ad adapter, adapted bool) {
	if e.Model.tuning != nil {
		ad, adapted = e.Model.tuning.adapters[param]
	}
	return ad, adapted
}

// Order names the states in the order in which Write asks for them. In a cluster, the ranks that do not export
// collect them in this order.
func (e Exporter) Order() ([]string, error) {
	tensors, err := e.tensors()
	var names []string
	for _, t := range tensors {
		for i := 0; t.expert == 0 && i < len(t.parts); i++ {
			name := t.parts[i].name
			if !e.readsBase(name) {
				names = append(names, name)
			}
			if ad, adapted := e.adapterOf(name); adapted {
				names = append(names, ad.a, ad.b)
			}
		}
	}
	return names, err
}

// Write writes config.json and safetensors that transformers loads, or a PEFT adapter's two files. It asks get for
// one state at a time, and holds no more than that. It also copies the tokenizer's files and generation_config.json
// from the model's folder. It replaces those files whichever model's they are. A failure to write the weights
// leaves them as they were.
func (e Exporter) Write(folder string, get func(name string) (*tensor.Dense, error)) error {
	tensors, err := e.tensors()
	if err != nil {
		return err
	}
	format, configName, config := safetensors.Format{BF16: e.BF16}, configFile, []byte(e.Model.config.Export)
	if e.WritesAdapter() {
		format.File, configName = adapterWeightsFile, adapterConfigFile
		if config, err = e.Model.adapterConfig(); err != nil {
			return err
		}
	} else if e.BF16 {
		config = []byte(e.Model.config.ExportBF16)
	}
	entries := make([]safetensors.Entry, len(tensors))
	for i, t := range tensors {
		entries[i] = t.Entry
	}
	var params []float32 // those of the tensor being written
	err = format.Write(folder, entries, func(safetensors.Entry) (data []float32, err error) {
		t := tensors[0]
		tensors = tensors[1:]
		if t.expert == 0 {
			params = nil // so that two large tensors are never held at once
			if params, err = e.collect(t, get); err != nil {
				return nil, err
			}
		}
		if t.ofExpert() {
			data = make([]float32, t.elements())
			t.eachRow(data, params, func(own, stacked []float32) { copy(own, stacked) })
			return data, nil
		}
		return t.pack(params), nil
	})
	if err != nil {
		return err
	}
	if err := replaceFile(folder, configName, config); err != nil {
		return err
	}
	return e.Model.copyCompanions(folder)
}

// collect gets the parameters that a tensor is made from, one after another, with their adapters merged.
func (e Exporter) collect(t fileTensor, get getter) (data []float32, err error) {
	for _, p := range t.parts {
		source := get
		if e.readsBase(p.name) {
			source = e.Base.param
		}
		values, err := floatsOf(source, p.name, p.shape...)
		if err != nil {
			return nil, err
		}
		ad, adapted := e.adapterOf(p.name)
		if len(t.parts) == 1 && !adapted {
			return values, nil // This spares a copy of the embedding, which is the largest.
		}
		data = append(data, values...)
		if !adapted {
			continue
		}
		a, err := floatsOf(get, ad.a, slices.Concat([]int{ad.rank}, p.shape[1:])...)
		if err != nil {
			return nil, err
		}
		b, err := floatsOf(get, ad.b, slices.Concat(p.shape[:len(p.shape)-1], []int{ad.rank})...)
		if err != nil {
			return nil, err
		}
		ad.mergeInto(data[len(data)-len(values):], a, b, p.shape)
	}
	return data, nil
}

func floatsOf(get getter, name string, shape ...int) ([]float32, error) {
	x, err := get(name)
	if err != nil {
		return nil, err
	}
	if x.Dtype() != tensor.Float32 || !slices.Equal(x.Shape(), shape) {
		return nil, fmt.Errorf("%s is %v %v, not float32 %v", name, x.Dtype(), x.Shape(), shape)
	}
	return x.Float32s(), nil
}
