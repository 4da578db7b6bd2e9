package ir

import "slices"

// An Epilogue is the work that a kernel does on its first result before it stores it, which saves a pass
// over memory. The operands of its steps follow the op's own, in the order of the steps. So
//
//	matmul %x %w %b %r bias addend
//
// is x·w + b + r. The tag of an op's Epilogue field names the steps that the op takes.
type Epilogue []EpilogueStep

// An EpilogueStep is one row of the table of epilogues.
type EpilogueStep uint8

// The steps, in the order in which a kernel applies them.
const (
	// AddBias adds a vector to each row.
	AddBias EpilogueStep = iota
	// AddTensor adds a tensor of the result's own shape, the addend, which the result may overwrite.
	AddTensor
	// KeepSum makes the addend a loop's running sum, which the result replaces, as that of Accumulate does.
	KeepSum
)

var epilogueSteps = [...]struct {
	name     string
	operands int
	// meta describes the step's operands, the first of which has the given index.
	meta func(s *Signature, first int)
}{
	AddBias: {"bias", 1, func(s *Signature, first int) {
		out := s.results[0]
		last := len(out.factors) - 1
		s.requireDType(out.dtype, first)
		s.operand(first, out.factors[last])
		s.dirties(out.factors[:last]...)
	}},
	AddTensor: {"addend", 1, func(s *Signature, first int) {
		s.requireDType(s.results[0].dtype, first)
		s.operand(first, s.results[0].factors...)
	}},
	KeepSum: {"running", 0, func(s *Signature, _ int) {
		s.require(epilogueOf(s.Attrs).Has(AddTensor), "a running sum needs an addend")
	}},
}

func (step EpilogueStep) String() string { return epilogueSteps[step].name }

func epilogueStepNamed(name string) (step EpilogueStep) {
	for step.String() != name {
		step++
	}
	return step
}

// Has reports whether the epilogue has the step.
func (e Epilogue) Has(step EpilogueStep) bool { return slices.Contains(e, step) }

// With is a copy of the epilogue that has the step too.
func (e Epilogue) With(step EpilogueStep) Epilogue {
	return slices.Compact(slices.Sorted(slices.Values(append(slices.Clip(e), step))))
}

// Without is a copy of the epilogue that lacks the step.
func (e Epilogue) Without(step EpilogueStep) Epilogue {
	return slices.DeleteFunc(slices.Clone(e), func(s EpilogueStep) bool { return s == step })
}

func (e Epilogue) operands() (count int) {
	for _, step := range e {
		count += epilogueSteps[step].operands
	}
	return count
}

// TakesEpilogue reports whether the op's kernels can apply the step.
func (op *Op) TakesEpilogue(step EpilogueStep) bool {
	_, takes := op.field(step.String())
	return takes
}

// Epilogue is empty for most nodes.
func (n *Node) Epilogue() Epilogue { return epilogueOf(n.Attrs) }

func epilogueOf(a Attrs) Epilogue {
	switch a := a.(type) {
	case MatMulAttrs:
		return a.Epilogue
	case ScatterAttrs:
		return a.Epilogue
	case NormGradAttrs:
		return a.Epilogue
	case GroupedOuterAttrs:
		return a.Epilogue
	}
	return nil
}

// SetEpilogue replaces the epilogue of a node whose op has one. The caller supplies its operands.
func (n *Node) SetEpilogue(e Epilogue) { n.Attrs = withEpilogue(n.Attrs, e) }

func withEpilogue(a Attrs, e Epilogue) Attrs {
	switch a := a.(type) {
	case MatMulAttrs:
		a.Epilogue = e
		return a
	case ScatterAttrs:
		a.Epilogue = e
		return a
	case NormGradAttrs:
		a.Epilogue = e
		return a
	case GroupedOuterAttrs:
		a.Epilogue = e
		return a
	}
	panic("the op has no epilogue")
}

// EpilogueOperand is the index of the operand that a step of the node's epilogue reads, or -1 if the
// node lacks the step.
func (n *Node) EpilogueOperand(step EpilogueStep) int {
	e := n.Epilogue()
	i := slices.Index(e, step)
	if i < 0 {
		return -1
	}
	return len(n.In) - e[i:].operands()
}

// epilogue describes the operands that follow the op's own. The first result must be described already.
func (s *Signature) epilogue(own int) {
	e := epilogueOf(s.Attrs)
	if len(s.In) != own+e.operands() {
		s.require(false, "it takes %d operands", own+e.operands())
	}
	for i, step := range e {
		epilogueSteps[step].meta(s, own+e[:i].operands())
	}
	if len(e) == 0 {
		return
	}
	// The result cannot be a partial sum, because the epilogue would be applied to every term.
	s.linear = nil
	for f := range s.factors {
		s.factors[f].fixed = s.factors[f].fixed || !slices.Contains(s.results[0].factors, factor(f))
	}
}

func overwritesAddend(n *Node, out, in int) bool {
	return out == 0 && in == n.EpilogueOperand(AddTensor)
}
