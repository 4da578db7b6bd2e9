package nn

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/hfconfig"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
	"github.com/lockstep-ml/lockstep/internal/textfile"
)

// The files of a PEFT adapter's folder.
const (
	adapterConfigFile  = "adapter_config.json"
	adapterWeightsFile = "adapter_model.safetensors"
	pickledAdapterFile = "adapter_model.bin"
)

// adapterConfig has the keys of PEFT's LoraConfig that we read and write.
type adapterConfig struct {
	Type           string  `json:"peft_type"`
	Task           string  `json:"task_type"`
	Base           string  `json:"base_model_name_or_path"`
	Rank           int     `json:"r"`
	Alpha          float64 `json:"lora_alpha"`
	RankStabilized bool    `json:"use_rslora"`
	Dropout        float64 `json:"lora_dropout"`
	// Targets is a list of names, or one regular expression.
	Targets    json.RawMessage    `json:"target_modules"`
	Parameters []string           `json:"target_parameters,omitempty"`
	Ranks      map[string]float64 `json:"rank_pattern,omitempty"`
	Alphas     map[string]float64 `json:"alpha_pattern,omitempty"`
	// Version says how the adapters of experts are laid out.
	Version string `json:"peft_version,omitempty"`
	// Transposed describes the model's own weights, and not the adapter's.
	Transposed bool `json:"fan_in_fan_out"`
}

var (
	// knownAdapterKeys are those of adapterConfig, and those that do not bear on what a stored adapter computes.
	knownAdapterKeys = []string{
		"peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora", "target_modules", "fan_in_fan_out",
		"lora_dropout", "target_parameters", "rank_pattern", "alpha_pattern",
		"auto_mapping", "inference_mode", "megatron_core", "peft_version", "qalora_group_size", "revision", "eva_config",
	}
	// switchedOff matches the values with which any other key asks for nothing.
	switchedOff = regexp.MustCompile(`^(null|false|0(\.0)?|"none"|\{\s*\}|\[\s*\])$`)
	// plainInits are the values of init_lora_weights that leave the model's own weights as they are. PiSSA, for one, does not.
	plainInits = []string{"true", `"gaussian"`, `"eva"`, `"orthogonal"`}
)

var numberedExpert = regexp.MustCompile(`\.experts\.\d+\.`)

// ReadLoRA reads the settings of the PEFT adapter in a folder. It refuses, by name, a key that asks for anything
// but plain LoRA. Model.OpenAdapter then opens its weights.
func ReadLoRA(folder string) (*LoRA, error) {
	path := filepath.Join(folder, adapterConfigFile)
	text, err := textfile.Read(path, hfconfig.MaxFileBytes)
	if err != nil {
		return nil, err
	}
	l, err := parseLoRA(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	// Only the tensors' names tell an adapter for transformers 4. OpenAdapter reports what is wrong with the file.
	if files, err := safetensors.OpenFile(filepath.Join(folder, adapterWeightsFile)); err == nil {
		defer files.Close()
		l.stored.expertByExpert = slices.ContainsFunc(files.Names(), numberedExpert.MatchString)
	}
	return l, nil
}

func parseLoRA(text []byte) (*LoRA, error) {
	var keys map[string]json.RawMessage
	c := adapterConfig{Rank: 8, Alpha: 8} // PEFT's defaults
	if err := json.Unmarshal(text, &keys); err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &c); err != nil {
		return nil, err
	}
	switch {
	case c.Type != "LORA":
		return nil, fmt.Errorf("peft_type is %.40q, and only LORA is supported", c.Type)
	case c.Task != "" && c.Task != "CAUSAL_LM":
		return nil, fmt.Errorf("task_type is %.40q, and only CAUSAL_LM is supported", c.Task)
	case c.Alpha == 0:
		return nil, errors.New("lora_alpha is 0, so the adapter would have no effect")
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		value := string(keys[key])
		plainInit := key == "init_lora_weights" && slices.Contains(plainInits, value)
		if !plainInit && !slices.Contains(knownAdapterKeys, key) && !switchedOff.MatchString(value) {
			return nil, fmt.Errorf("%.100s is %.60s, which is not supported", key, strings.Join(strings.Fields(value), " "))
		}
	}
	stored, err := storedLoRAOf(c)
	if err != nil {
		return nil, err
	}
	l := &LoRA{Rank: c.Rank, Alpha: c.Alpha, RankStabilized: c.RankStabilized, Dropout: c.Dropout, Targets: stored.modules, stored: stored}
	return l, l.settle()
}

// LoRA returns the settings of the model's adapters, or nil if it has none.
func (m *Model) LoRA() *LoRA {
	if m.tuning == nil || m.tuning.LoRA == nil {
		return nil
	}
	return new(*m.tuning.LoRA)
}

// OpenAdapter opens the weights of the PEFT adapter in a folder, and checks that they are those of the model's adapters.
func (m *Model) OpenAdapter(folder string) (*Weights, error) {
	if m.LoRA() == nil {
		return nil, errors.New("the model has no adapters; see Model.Tuned")
	}
	if !holds(folder, adapterWeightsFile) && holds(folder, pickledAdapterFile) {
		return nil, fmt.Errorf("%s holds %s, but only %s is read; load the adapter in PEFT, and save it with safe_serialization=True",
			folder, pickledAdapterFile, adapterWeightsFile)
	}
	path := filepath.Join(folder, adapterWeightsFile)
	files, err := safetensors.OpenFile(path)
	if err != nil {
		return nil, err
	}
	w := &Weights{files: files, tensors: m.tuning.adapterTensors}
	if err := w.matchAdapter(m); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, err), files.Close())
	}
	return w, nil
}

// storedHead is the copy of the head's own weight that PEFT saves beside its adapter.
const storedHead = "lm_head.base_layer.weight"

func (w *Weights) matchAdapter(m *Model) error {
	renamed := cmp.Or(m.blueprint.renamed, strings.NewReplacer())
	err := w.files.Rename(func(name string) string { return renamed.Replace(plainName(strings.TrimPrefix(name, peftPrefix))) })
	if err != nil {
		return err
	}
	used := map[string]bool{}
	for _, t := range w.tensors {
		s, err := w.find([]source{{Entry: safetensors.Entry{Name: renamed.Replace(t.runtimeName), Shape: t.Shape}}})
		if err != nil {
			return err
		}
		w.sources, used[s.Name] = append(w.sources, s), true
	}
	for _, name := range w.files.Names() {
		if name == storedHead {
			err = m.checkStoredHead(w.files)
		} else if !used[name] {
			err = fmt.Errorf("the adapter holds %.200s, for which the model has no place; embeddings take no adapter", name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkStoredHead refuses an adapter whose copy of the head is not the model's, since PEFT would use that copy.
func (m *Model) checkStoredHead(adapter *safetensors.Set) error {
	base, err := m.OpenWeights()
	if err != nil || base == nil {
		return err
	}
	defer base.Close()
	differs := fmt.Errorf("its %s is not the model's own head, which an adapter cannot replace here", storedHead)
	i := slices.IndexFunc(base.tensors, func(t fileTensor) bool { return t.Name == headName || t.isEmbedding && m.config.Tied })
	if shape, _ := adapter.Shape(storedHead); !slices.Equal(shape, base.tensors[i].Shape) {
		return differs
	}
	// The training may have loaded the model in 16 bits.
	alike := func(a, b float32) bool { return math.Abs(float64(a-b)) <= math.Abs(float64(a))/128+1e-7 }
	const chunk = 1 << 20
	for start, total := int64(0), base.tensors[i].elements(); start < total; start += chunk {
		own, errOwn := base.files.Part(base.sources[i].Name, start, min(chunk, total-start))
		stored, errStored := adapter.Part(storedHead, start, min(chunk, total-start))
		if err := cmp.Or(errOwn, errStored); err != nil || !slices.EqualFunc(own, stored, alike) {
			return cmp.Or(err, differs)
		}
	}
	return nil
}

// adapterConfig is the text of the adapter_config.json that goes with the model's adapters.
func (m *Model) adapterConfig() (text []byte, err error) {
	l, sites := m.tuning.LoRA, m.tuning.sites
	var c adapterConfig
	if l.stored != nil {
		c = l.stored.config
	} else if c, err = m.tuning.targetsForPEFT(); err != nil {
		return nil, err
	}
	c.Type, c.Task, c.Base = "LORA", "CAUSAL_LM", ""
	c.Rank, c.Alpha, c.RankStabilized, c.Dropout = l.Rank, l.Alpha, l.RankStabilized, l.Dropout
	c.Transposed = slices.ContainsFunc(sites, func(s site) bool { return s.kind == linearSite && s.transposed })
	if m.folder != "" {
		if c.Base, err = filepath.Abs(m.folder); err != nil {
			return nil, err
		}
	}
	text, err = json.MarshalIndent(c, "", "  ")
	return append(text, '\n'), err
}

// targetsForPEFT sorts the Targets into those of modules and those of parameters.
func (r *tuning) targetsForPEFT() (c adapterConfig, err error) {
	modules := []string{}
	for _, target := range r.LoRA.targets() {
		for _, s := range r.sites {
			name := target
			if target == allLinear {
				name = s.shortName()
			} else if r.nested {
				name = nestedName(target)
			}
			// From 0.19 on, PEFT hands the experts any module's target that ends like one of their matrices, and so
			// leaves out dense layers and shared experts. It takes a parameter's as it is, but only without dropout.
			mistaken := r.expertNames[s.shortName()] && r.LoRA.Dropout == 0
			switch {
			case !s.names(target):
			case s.isModule() && !mistaken:
				modules = append(modules, name)
			case s.kind == stackSite:
				c.Parameters, c.Version = append(c.Parameters, name), expertLayoutVersion
			default:
				c.Parameters = append(c.Parameters, strings.TrimSuffix(name, ".weight")+".weight")
			}
		}
	}
	slices.Sort(modules)
	slices.Sort(c.Parameters)
	c.Parameters = slices.Compact(c.Parameters)
	c.Targets, err = json.Marshal(slices.Compact(modules))
	return c, err
}
