package nn

import (
	"fmt"
	"slices"
)

// Groups is an Optimizer that gives groups of parameters their own optimizer, rate or decay. Each parameter
// belongs to the first group that matches it. It is an error if a parameter has no group, or a group no parameter.
//
// Clipping still takes the norm over all groups. To freeze parameters, see Net.Freeze and Model.Tuned.
type Groups []Group

// A Group is some parameters that are updated alike. The zero Group is all that are left, under DefaultAdamW.
type Group struct {
	// Match picks parameters by their names and whole shapes; nil picks all.
	Match func(name string, shape []int) bool
	// Optimizer updates them; nil stands for DefaultAdamW.
	Optimizer Optimizer
	// RateInput and DecayInput, if set, name f32 scalar inputs that take the place of LearningRate and WeightDecay.
	// Set them as you do those. Groups may share one.
	RateInput, DecayInput string
	// DecayVectors has the group's vectors, such as biases and gains, decay too.
	DecayVectors bool
}

// Step has each group's optimizer update its parameters.
func (groups Groups) Step(u *Update) error {
	groups.declareInputs(u.step)
	members, groupOf := make([][]*Param, len(groups)), map[string]int{}
	for _, p := range u.everywhere {
		i := slices.IndexFunc(groups, func(g Group) bool { return g.Match == nil || g.Match(p.name, p.master.Shape()) })
		if i < 0 {
			return fmt.Errorf("parameter %q is in no group; end the groups with one that has no Match", p.name)
		}
		members[i], groupOf[p.name] = append(members[i], p), i
	}
	for i, g := range groups {
		if len(members[i]) == 0 && g.Match != nil {
			return fmt.Errorf("group %d of %d matches no parameter that trains and is not in an earlier group%s", i+1, len(groups), sampleName(u.everywhere))
		}
		own := *u
		own.everywhere = members[i]
		own.Params = slices.DeleteFunc(slices.Clone(u.Params), func(p Trainable) bool { return groupOf[p.Name] != i })
		if err := g.step(&own); err != nil {
			return fmt.Errorf("group %d of %d: %w", i+1, len(groups), err)
		}
	}
	return nil
}

// declareInputs comes before any update, since an input that is not finite skips the step for every group.
func (groups Groups) declareInputs(s *optimizerStep) {
	for _, g := range groups {
		for _, name := range []string{g.RateInput, g.DecayInput} {
			if name != "" {
				s.setting(name)
			}
		}
		if inner, nested := g.Optimizer.(Groups); nested {
			inner.declareInputs(s)
		}
	}
}

func (g Group) step(u *Update) error {
	if g.RateInput != "" {
		u.Rate = u.step.setting(g.RateInput)
	}
	if g.DecayInput != "" {
		u.Decay = u.step.setting(g.DecayInput)
	}
	for i := range u.Params {
		u.Params[i].Decays = u.Params[i].Decays || g.DecayVectors
	}
	if g.Optimizer == nil {
		return DefaultAdamW().Step(u)
	}
	return g.Optimizer.Step(u)
}

func sampleName(params []*Param) string {
	if len(params) == 0 {
		return ""
	}
	return "; they have names such as " + params[len(params)/2].name
}
