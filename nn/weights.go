package nn

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// A paramShape is a parameter's name and shape.
type paramShape struct {
	name              string
	shape             []int
	isBuffer          bool
	adaptable, routes bool
}

func (p paramShape) elements() int64 {
	count := int64(1)
	for _, size := range p.shape {
		count *= int64(size)
	}
	return count
}

// describe lists the model's parameters and buffers, by declaring them on one rank.
func (m *Model) describe() (params []paramShape, err error) {
	_, err = graph.Trace(nil, func(b *graph.Builder) {
		n := NewNet(b, Recipe{})
		m.declare(n)
		for _, p := range n.params {
			params = append(params, paramShape{name: p.name, shape: p.master.Shape(), adaptable: p.adaptable, routes: p.routes})
		}
		for _, b := range n.buffers {
			params = append(params, paramShape{name: b.name, shape: b.state.Shape(), isBuffer: true})
		}
	})
	return params, err
}

// A fileTensor is a tensor as transformers stores it. Usually it is one parameter. It may also be several
// parameters, joined along their first dimension and perhaps transposed (see blueprint.storedAs), or one
// expert's matrix from a parameter [out, experts, in].
type fileTensor struct {
	safetensors.Entry
	parts []paramShape
	storage
	expert      int
	isEmbedding bool
	runtimeName string // see blueprint.renamed
}

func (t fileTensor) ofExpert() bool {
	return len(t.parts[0].shape) == 3 && !t.transposed && !t.flattened.isSet()
}

func (t fileTensor) elements() int64 {
	count := int64(1)
	for _, size := range t.Shape {
		count *= size
	}
	return count
}

// eachRow visits the rows of an expert's matrix, and their places in the parameter.
func (t fileTensor) eachRow(matrix, param []float32, visit func(own, stacked []float32)) {
	shape := t.parts[0].shape
	for row := range shape[0] {
		visit(matrix[row*shape[2]:][:shape[2]], param[(row*shape[1]+t.expert)*shape[2]:][:shape[2]])
	}
}

func (m *Model) fileTensors() ([]fileTensor, error) { return m.tensorsStoredAs(m.blueprint.storedAs) }

func (m *Model) tensorsStoredAs(storedAs func(param string) storage) ([]fileTensor, error) {
	params, err := m.describe()
	var tensors []fileTensor
	index := map[string]int{}
	for _, p := range params {
		stored := storage{tensor: p.name}
		if storedAs != nil {
			stored = storedAs(p.name)
		}
		if len(p.shape) == 3 && !stored.transposed {
			for expert := range p.shape[1] {
				entry := safetensors.Entry{Name: strings.Replace(p.name, ".experts.", fmt.Sprint(".experts.", expert, "."), 1),
					Shape: []int64{int64(p.shape[0]), int64(p.shape[2])}}
				tensors = append(tensors, fileTensor{Entry: entry, parts: []paramShape{p}, expert: expert})
			}
			continue
		}
		name := stored.tensor
		if _, known := index[name]; !known {
			index[name] = len(tensors)
			tensors = append(tensors, fileTensor{Entry: safetensors.Entry{Name: name}, storage: stored})
		}
		t := &tensors[index[name]]
		t.parts = append(t.parts, p)
		t.Shape = t.joinedShape()
	}
	for i := range tensors {
		t := &tensors[i]
		t.isEmbedding, t.runtimeName = t.Name == m.blueprint.embedding+".weight", t.Name
		if m.blueprint.renamed != nil {
			t.runtimeName = m.blueprint.renamed.Replace(t.Name)
		}
	}
	return tensors, err
}

// Weights are the open safetensors files of a model's folder.
type Weights struct {
	files   *safetensors.Set
	tensors []fileTensor
	sources []source // of each tensor
	unused  []string
}

// OpenWeights opens the weights that came with the model and checks that they match it. It returns
// nil if there are none, and the model then starts from its seed. Weights in a format that it cannot
// read, such as PyTorch's or GGUF, are an error.
func (m *Model) OpenWeights() (*Weights, error) {
	if m.folder == "" {
		return nil, nil
	}
	tensors, err := m.fileTensors()
	if err != nil {
		return nil, err
	}
	files, err := m.openFiles()
	if errors.Is(err, safetensors.ErrNoWeights) {
		return nil, nil
	} else if err != nil {
		return nil, m.blameQuantization(err)
	}
	w := &Weights{files: files, tensors: tensors}
	err = w.match(m)
	if err != nil && m.blueprint.multimodal && m.blueprint.storedAs == nil {
		// Qwen3-VL stacks its experts, unlike the family that it exports as.
		stacked := &Weights{files: files}
		stacked.tensors, _ = m.tensorsStoredAs(storedAsStacks)
		if stacked.match(m) == nil {
			return stacked, nil
		}
	}
	if err != nil {
		return nil, errors.Join(m.blameQuantization(fmt.Errorf("%s: %w", m.folder, err)), files.Close())
	}
	return w, nil
}

func (m *Model) blameQuantization(err error) error {
	if !m.config.Quantized {
		return err
	}
	return fmt.Errorf("%w. The config has a quantization_config, and quantized weights cannot be trained; convert them to bf16 first", err)
}

func (m *Model) openFiles() (*safetensors.Set, error) {
	if m.config.WeightsFile == "" {
		return safetensors.Open(m.folder)
	}
	files, err := safetensors.OpenNamed(m.folder, m.config.WeightsFile)
	if err != nil {
		return nil, fmt.Errorf("transformers_weights in %s: %w", filepath.Join(m.folder, configFile), err)
	}
	return files, nil
}

// Load hands each parameter to set, such as a session's Set, one at a time.
func (w *Weights) Load(set func(name string, t tensor.Tensor) error) error {
	return w.load(func(fileTensor) bool { return true }, set)
}

// param reads one parameter.
func (w *Weights) param(name string) (param *tensor.Dense, err error) {
	holds := func(t fileTensor) bool {
		return slices.ContainsFunc(t.parts, func(p paramShape) bool { return p.name == name })
	}
	err = w.load(holds, func(part string, t tensor.Tensor) error {
		if part == name {
			param = t.(*tensor.Dense)
		}
		return nil
	})
	return param, err
}

func (w *Weights) load(wanted func(fileTensor) bool, set func(name string, t tensor.Tensor) error) error {
	var stack []float32
	for i, t := range w.tensors {
		if !wanted(t) {
			continue
		}
		data, err := w.files.Part(w.sources[i].Name, w.sources[i].start, t.elements())
		if err != nil {
			return err
		}
		data = t.unpack(data)
		if t.ofExpert() {
			if t.expert == 0 {
				stack = make([]float32, t.parts[0].elements())
			}
			t.eachRow(data, stack, func(own, stacked []float32) { copy(stacked, own) })
			if t.expert+1 < t.parts[0].shape[1] {
				continue
			}
			data = stack
		}
		for _, p := range t.parts {
			if err := set(p.name, tensor.New(tensor.WithShape(p.shape...), tensor.WithBacking(data[:p.elements()]))); err != nil {
				return err
			}
			data = data[p.elements():]
		}
	}
	return nil
}

// Files returns the paths of the files that hold the weights.
func (w *Weights) Files() []string { return w.files.Paths() }

// Unused names the stored tensors that are no part of the model, and that an export therefore lacks: those of
// other modalities, and of multi-token prediction.
func (w *Weights) Unused() []string { return slices.Clone(w.unused) }

// Close closes the files.
func (w *Weights) Close() error { return w.files.Close() }
