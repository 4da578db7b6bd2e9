package nn

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// A source says where the files hold the elements of a fileTensor: in the stored tensor Entry, from element start on.
type source struct {
	safetensors.Entry
	start int64
}

const headName = "lm_head.weight"

// sources lists where transformers may have saved the tensor, the usual place first.
func (t fileTensor) sources(tied bool) []source {
	sources := []source{{Entry: t.Entry}}
	if fused := t.fused(); fused.Name != t.Name {
		sources = append(sources, fused)
	}
	if t.Name == headName {
		return sources
	}
	for _, bare := range slices.Clone(sources) { // saved without its head
		_, bare.Name, _ = strings.Cut(bare.Name, ".")
		sources = append(sources, bare)
	}
	if tied && t.isEmbedding {
		sources = append(sources, source{Entry: safetensors.Entry{Name: headName, Shape: t.Shape}})
	}
	return sources
}

// fused is the tensor's place in the layout that transformers 5 computes with. There a mixture's experts are
// two tensors [experts, out, in], one of which has the gate's rows and then those of up.
func (t fileTensor) fused() source {
	name := t.runtimeName
	mlp, matrix, isExpert := strings.Cut(name, fmt.Sprint(".experts.", t.expert, "."))
	if !isExpert {
		return source{Entry: safetensors.Entry{Name: name, Shape: t.Shape}}
	}
	stack, matrices, place := "gate_up_proj", int64(2), int64(0)
	switch matrix {
	case "up_proj.weight":
		place = 1
	case "down_proj.weight":
		stack, matrices = "down_proj", 1
	}
	shape := []int64{int64(t.parts[0].shape[1]), matrices * t.Shape[0], t.Shape[1]}
	return source{safetensors.Entry{Name: mlp + ".experts." + stack, Shape: shape}, (int64(t.expert)*matrices + place) * t.elements()}
}

// ignorable matches what checkpoints hold beside their parameters: masks and rotary tables.
var ignorable = regexp.MustCompile(`\.attn\.(masked_)?bias$|\.inv_freq$`)

// wrappers matches what DistributedDataParallel, torch.compile and activation checkpointing add to the
// names of a model that is saved without being unwrapped.
var wrappers = regexp.MustCompile(`^(module\.|_orig_mod\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.`)

// plainName is a stored tensor's name in the bare text model.
func plainName(name string) string {
	return textPrefix.ReplaceAllString(kimiLayers.Replace(wrappers.ReplaceAllString(name, "")), "$1")
}

// match finds each tensor's source, and refuses weights that the model would not take whole.
func (w *Weights) match(m *Model) error {
	if err := w.files.Rename(plainName); err != nil {
		return err
	}
	used := map[string]bool{}
	var embedding string
	for _, t := range w.tensors {
		s, err := w.find(t.sources(m.config.Tied))
		if err != nil {
			return err
		}
		w.sources = append(w.sources, s)
		used[s.Name] = true
		if t.isEmbedding {
			embedding = s.Name
		}
	}
	for _, name := range w.files.Names() {
		// A model with no shared experts is saved with empty matrices for them.
		if shape, _ := w.files.Shape(name); used[name] || ignorable.MatchString(name) || slices.Contains(shape, 0) {
			continue
		} else if m.leavesOut(name) {
			w.unused = append(w.unused, name)
			continue
		} else if name != headName {
			return fmt.Errorf("the weights hold %s, for which config.json has no place", name)
		}
		if same, err := w.files.Equal(name, embedding); err != nil {
			return err
		} else if !same {
			return fmt.Errorf("config.json ties %s to %s, but the two differ; set tie_word_embeddings to false", name, embedding)
		}
	}
	return nil
}

// leavesOut reports whether a stored tensor belongs to a part of the published model that transformers' causal model lacks too.
func (m *Model) leavesOut(name string) bool {
	var layer int64
	if _, err := fmt.Sscanf(name, "model.layers.%d.", &layer); err == nil {
		return layer >= m.config.Layers && layer < m.config.Layers+m.blueprint.predictionLayers
	}
	return m.blueprint.multimodal && otherModality.MatchString(name)
}

// find returns the first of the sources that the files hold.
func (w *Weights) find(sources []source) (source, error) {
	for _, s := range sources {
		if shape, found := w.files.Shape(s.Name); found && slices.Equal(shape, s.Shape) {
			return s, nil
		} else if found {
			return source{}, fmt.Errorf("%s has shape %v where config.json implies %v", s.Name, shape, s.Shape)
		}
	}
	return source{}, fmt.Errorf("the weights lack %s", sources[0].Name)
}
