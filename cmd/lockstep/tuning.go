package main

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// tuningFlags say which part of a model trains. They are part of a job, since they change its program.
type tuningFlags struct {
	flags   *pflag.FlagSet
	lora    nn.LoRA
	adapter string
	freeze  []string
}

func (t *tuningFlags) add(f *pflag.FlagSet) {
	t.flags = f
	f.IntVar(&t.lora.Rank, "lora", 0, "train only LoRA adapters of this rank")
	f.Float64Var(&t.lora.Alpha, "lora-alpha", 0, "the adapters' scale times their rank (default twice the rank)")
	f.StringSliceVar(&t.lora.Targets, "lora-targets", nil, "the layers that get adapters, such as q_proj,v_proj or all-linear,lm_head,experts.down_proj (default all-linear: every linear layer but the head)")
	f.Float64Var(&t.lora.Dropout, "lora-dropout", 0, "the chance that training zeroes an element of an adapter's input (default 0, or that of --adapter)")
	f.StringVar(&t.adapter, "adapter", "", "a PEFT folder whose LoRA adapter to start from, with its rank, alpha and targets")
	f.StringArrayVar(&t.freeze, "freeze", nil, "do not train the tensors in whose names this regular expression is found; repeatable")
}

func (t *tuningFlags) adapters() (*nn.LoRA, error) {
	given := t.flags.Changed
	varied := given("lora-alpha") || given("lora-targets")
	switch {
	case t.adapter != "" && (given("lora") || varied):
		return nil, errors.New("--adapter has its own rank, alpha and targets; leave out --lora, --lora-alpha and --lora-targets")
	case t.adapter != "":
		stored, err := nn.ReadLoRA(t.adapter)
		if err == nil && given("lora-dropout") {
			stored.Dropout = t.lora.Dropout
		}
		return stored, err
	case given("adapter"):
		return nil, errors.New("--adapter is empty; name a PEFT folder")
	case !given("lora") && (varied || given("lora-dropout")):
		return nil, errors.New("--lora-alpha, --lora-targets and --lora-dropout need --lora")
	case !given("lora"):
		return nil, nil
	case given("lora-alpha") && t.lora.Alpha == 0:
		return nil, errors.New("--lora-alpha must be positive")
	}
	for i, target := range t.lora.Targets {
		t.lora.Targets[i] = strings.TrimSpace(target)
	}
	return &t.lora, nil
}

// openModel opens --model, and freezes or adapts it.
func (j *jobFlags) openModel(open func(source string) (*nn.Model, error)) (*nn.Model, error) {
	model, err := open(j.model)
	if err != nil {
		return nil, err
	}
	var tuning nn.Tuning
	for _, text := range j.tuning.freeze {
		pattern, err := regexp.Compile(text)
		if err != nil {
			return nil, fmt.Errorf("--freeze: %w", err)
		}
		tuning.Freeze = append(tuning.Freeze, pattern)
	}
	if tuning.LoRA, err = j.tuning.adapters(); err != nil {
		return nil, err
	}
	return model.Tuned(tuning)
}

// identity tells apart the models whose checkpoints would hold the same tensors. Its wording never changes.
func (t *training) identity() string {
	if l := t.model.LoRA(); l != nil {
		return fmt.Sprintf("%s, LoRA of rank %d and alpha %g, rslora %t", t.model.Architecture(), l.Rank, l.Alpha, l.RankStabilized)
	}
	return t.model.Architecture()
}

// parameterCount mentions those that train if they are not simply all.
func parameterCount(trained, all int64) string {
	if trained == all {
		return units.Count(float64(all))
	}
	return fmt.Sprintf("%s (%s trained)", units.Count(float64(all)), units.Count(float64(trained)))
}
