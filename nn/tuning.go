package nn

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
)

// A Tuning says which part of a model trains. The zero Tuning trains all of it.
type Tuning struct {
	// Freeze has patterns that are searched in the names that Hugging Face gives the tensors, in files or in
	// memory. Those that match do not train; see Net.Freeze. With LoRA they pick among the adapters' tensors.
	Freeze []*regexp.Regexp
	// LoRA, unless nil, freezes the whole model and trains adapters.
	LoRA *LoRA
}

// A tuning is a Tuning applied to one model's parameters.
type tuning struct {
	Tuning
	// frozen has the model's own frozen parameters and buffers, and frozenAdapters those of the adapters.
	frozen, frozenAdapters map[string]bool
	adapters               map[string]adapter // by the name of the weight
	sites                  []site             // those that have one
	expertNames            map[string]bool    // what transformers 4 called an expert's matrices
	adapterTensors         []fileTensor
	trained                int64
	nested                 bool // as in the blueprint
	// faults are what is wrong with the Tuning for this model. A model that is cut for planning overlooks them.
	faults []error
}

// Tuned returns the model with parts of it frozen, or with adapters. A pattern or a target that matches nothing
// is an error.
func (m *Model) Tuned(t Tuning) (*Model, error) {
	tuned := *m
	tuned.tuning = nil
	if t.LoRA == nil && len(t.Freeze) == 0 {
		return &tuned, nil
	}
	if t.LoRA != nil {
		t.LoRA = new(*t.LoRA)
		if err := t.LoRA.settle(); err != nil {
			return nil, err
		}
	}
	tensors, err := m.fileTensors()
	if err != nil {
		return nil, err
	}
	tuned.tuning = t.resolve(tensors, m)
	if faults := tuned.tuning.faults; len(faults) > 0 {
		return nil, faults[0]
	}
	return &tuned, nil
}

func (t Tuning) resolve(tensors []fileTensor, m *Model) *tuning {
	tied := m.config.Tied
	r := &tuning{Tuning: t, nested: m.blueprint.nested, frozen: map[string]bool{}, frozenAdapters: map[string]bool{}}
	if t.LoRA == nil {
		r.freezeMatches(tensors, tied, r.frozen)
	} else {
		for _, tensor := range tensors {
			for _, p := range tensor.parts {
				r.frozen[p.name] = true
			}
		}
		r.adapt(tensors, tied)
		r.freezeMatches(r.adapterTensors, false, r.frozenAdapters)
	}
	if r.trained == 0 {
		r.faults = append(r.faults, errors.New("every parameter is frozen, so there is nothing to train"))
	}
	return r
}

// freezeMatches adds the parameters that a pattern matches to frozen, and counts the others as trained.
func (r *tuning) freezeMatches(tensors []fileTensor, tied bool, frozen map[string]bool) {
	matched := make([]bool, len(r.Freeze))
	for _, t := range tensors {
		names := []string{t.Name, t.runtimeName}
		if t.ofExpert() {
			names = append(names, t.fused().Name)
		} else if tied && t.isEmbedding {
			names = append(names, headName)
		}
		freezes := false
		for i, pattern := range r.Freeze {
			if slices.ContainsFunc(names, pattern.MatchString) {
				matched[i], freezes = true, true
			}
		}
		if t.expert > 0 && freezes != frozen[t.parts[0].name] {
			r.faults = append(r.faults, fmt.Errorf("the patterns freeze only some experts of %s; a layer's experts freeze together", t.parts[0].name))
		}
		for _, p := range t.parts {
			if freezes {
				frozen[p.name] = true
			} else if t.expert == 0 && !p.isBuffer {
				r.trained += p.elements()
			}
		}
	}
	if i := slices.Index(matched, false); i >= 0 && len(tensors) > 0 {
		r.faults = append(r.faults, fmt.Errorf("the pattern `%s` freezes nothing; the tensors have names such as %s",
			r.Freeze[i], tensors[len(tensors)/2].Name))
	}
}

func (r *tuning) freezes(name string) bool { return r != nil && r.frozen[name] }

func (r *tuning) applyTo(s *Sequences) {
	if r == nil {
		return
	}
	s.Freeze(func(name string) bool { return r.frozen[name] || r.frozenAdapters[name] })
	if r.LoRA != nil {
		s.adapters, s.inputDropout = r.adapters, inputDropout{sequences: s, rate: r.LoRA.Dropout}
	}
}

// TrainedParameters counts the parameters that the optimizer updates, those of adapters included.
func (m *Model) TrainedParameters() (int64, error) {
	if m.tuning == nil {
		return m.Parameters()
	}
	return m.tuning.trained, nil
}

// Frozen names the states that keep the values of the model's own weights. A checkpoint need not hold them; see
// lockstep.RunOptions.Unsaved.
func (m *Model) Frozen() []string {
	if m.tuning == nil {
		return nil
	}
	return slices.Sorted(maps.Keys(m.tuning.frozen))
}
