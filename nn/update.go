package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// An Optimizer traces the change that one step makes to some parameters. AdamW, SGD and Groups are optimizers,
// and docs/extending.md shows how to write another.
//
// Step runs while the job is traced, once for each stage of a pipeline, and not while it trains. So whatever
// changes from step to step must be state or an input of the graph, and not a Go variable.
type Optimizer interface {
	Step(u *Update) error
}

// An Update is what an optimizer works on. To hand some parameters or another rate to a second optimizer,
// give it a changed copy.
type Update struct {
	Builder *graph.Builder
	// Rate and Decay are f32 scalars: the inputs LearningRate and WeightDecay, or those that a Group names.
	Rate, Decay graph.Value
	// Params are the parameters to update. In a pipeline they are those of the stage being traced.
	Params []Trainable

	step *optimizerStep
	// everywhere is Params with the parameters of the other stages too.
	everywhere []*Param
}

// A Trainable is a parameter as an optimizer sees it. Like all values, its tensors have their whole shapes
// however they are sharded, so that a product or a norm means the same on any mesh.
type Trainable struct {
	Name string
	// Weight is the f32 master copy, from before the update.
	Weight graph.Value
	// Decays says whether weight decay applies. It does to all but vectors, unless a Group says otherwise.
	Decays bool

	step *optimizerStep
	// grad is not yet clipped. It is unset for a parameter that no gradient reaches.
	grad graph.Value
}

// An optimizerStep is what all the Updates of one step share.
type optimizerStep struct {
	b *graph.Builder
	// finite is false in a step that is skipped, and clipping is the factor of every gradient.
	finite, clipping graph.Value
	settings         map[string]graph.Value // by the name of the input
	counts           map[string]graph.Value // by the name of the state
	// held has the parameters that get no gradient, and their state. That state is declared but never changes, so a
	// checkpoint has the same tensors whichever parameters the loss depends on.
	held    map[graph.Value]bool
	changed map[graph.Value]bool
}

func (p Trainable) reached() bool { return p.grad != graph.Value{} }

// Grad is the gradient of the step's mean loss, clipped, and laid out as Weight is. If no gradient reaches the
// parameter, it is zeros, and Update.Set leaves the parameter and its state as they are.
func (p Trainable) Grad() graph.Value {
	p.step.b.Helper()
	if !p.reached() {
		return p.Weight.Scale(0)
	}
	return p.grad.Mul(p.step.clipping)
}

// State declares f32 zeros that are shaped and sharded as the parameter is. They last from step to step, and
// checkpoints hold them as "kind.name", where name is the parameter's.
func (p Trainable) State(kind string) graph.Value {
	p.step.b.Helper()
	return p.StateOfType(kind, p.Weight.Type(), graph.Init{})
}

// StateOfType is State with any dtype, shape, layout and first value.
func (p Trainable) StateOfType(kind string, t graph.Type, init graph.Init) graph.Value {
	p.step.b.Helper()
	state := p.step.b.State(kind+"."+p.Name, t.DType, t.Shape, t.Layout, init)
	if !p.reached() {
		p.step.held[state] = true
	}
	return state
}

// Set gives a parameter's Weight, or any state of the optimizer, its value for the next step. A step that is
// skipped leaves the old value. x may have any layout.
func (u *Update) Set(state, x graph.Value) {
	u.Builder.Helper()
	if !u.step.held[state] {
		u.step.set(state, x)
	}
}

func (s *optimizerStep) set(state, x graph.Value) {
	s.b.Helper()
	s.requireLike(state, x)
	s.commit(state, s.finite.Select(x.Reshard(state.Type().Layout), state))
}

func (s *optimizerStep) requireLike(state, x graph.Value) {
	s.b.Helper()
	if x.DType() != state.DType() || !slices.Equal(x.Shape(), state.Shape()) {
		s.b.Fail("a state is %v%v and its new value is %v%v; they must have one dtype and shape", state.DType(), state.Shape(), x.DType(), x.Shape())
	}
}

func (s *optimizerStep) commit(state, x graph.Value) {
	s.b.Helper()
	s.b.Update(state, x)
	s.changed[state] = true
}

// Count is the number of this update as an f32 scalar, from 1. Steps that were skipped do not count. It is kept
// in an i64 state of the given name, which several groups may share.
func (u *Update) Count(name string) graph.Value {
	s := u.step
	s.b.Helper()
	if _, declared := s.counts[name]; !declared {
		s.counts[name] = s.b.State(name, graph.I64, nil, graph.Layout{}, graph.Init{})
	}
	return s.counts[name].Shift(1).Cast(graph.F32)
}

// An Element is what an elementwise rule knows of a parameter. The rule assigns new values to Weight and State.
type Element struct {
	Weight, Grad graph.Value
	State        []graph.Value
	Decays       bool
}

// Elementwise updates every parameter by a rule in which each element depends only on itself and on scalars.
// Element.State has a Trainable.State for each of the given kinds.
//
// A loop over Params gives the same numbers, but this traces the rule only once for all parameters of one type,
// so a large model compiles sooner. Compute scalars outside the rule; see graph.Builder.Formula.
func (u *Update) Elementwise(kinds []string, rule func(e *Element)) {
	s := u.step
	s.b.Helper()
	byDecay := map[bool]func(...graph.Value) []graph.Value{true: s.formula(rule, true), false: s.formula(rule, false)}
	for _, p := range u.Params {
		in := []graph.Value{p.grad, p.Weight}
		for _, kind := range kinds {
			in = append(in, p.State(kind))
		}
		if p.reached() {
			for i, x := range byDecay[p.Decays](in...) {
				s.commit(in[1+i], x)
			}
		}
	}
}

// formula takes a gradient that is not yet clipped, the weight and its state, and gives the new weight and state.
func (s *optimizerStep) formula(rule func(e *Element), decays bool) func(...graph.Value) []graph.Value {
	return s.b.Formula(func(in []graph.Value) []graph.Value {
		s.b.Helper()
		old := in[1:]
		e := Element{Weight: old[0], Grad: in[0].Mul(s.clipping), State: slices.Clone(old[1:]), Decays: decays}
		rule(&e)
		updated := append([]graph.Value{e.Weight}, e.State...)
		if len(updated) != len(old) {
			s.b.Fail("an elementwise rule was given %d states and left %d", len(old)-1, len(e.State))
		}
		for i, x := range updated {
			s.requireLike(old[i], x)
			updated[i] = s.finite.Select(x, old[i])
		}
		return updated
	})
}

// setting declares an f32 scalar input that skips the step unless it is finite.
func (s *optimizerStep) setting(name string) graph.Value {
	s.b.Helper()
	if _, declared := s.settings[name]; !declared {
		if len(s.changed) > 0 {
			s.b.Fail("a group names the input %q after an optimizer has begun to update; put Groups outermost", name)
		}
		s.settings[name] = s.b.Input(name, graph.F32, nil, graph.Layout{})
		s.finite = s.finite.And(s.settings[name].IsFinite())
	}
	return s.settings[name]
}
