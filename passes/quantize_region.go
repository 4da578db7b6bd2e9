package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A regionBuilder grows a region whose operands are not all known yet. Until it is done, step i is numbered i
// and operand i is numbered ^i.
type regionBuilder struct {
	operands []*ir.Value
	steps    []ir.Step
	results  []int
	included map[*ir.Value]int
}

func (b *regionBuilder) operand(v *ir.Value) int {
	if !slices.Contains(b.operands, v) {
		b.operands = append(b.operands, v)
	}
	return ^slices.Index(b.operands, v)
}

// step adds a step, unless there is one like it.
func (b *regionBuilder) step(op *ir.Op, d ir.DType, args ...int) int {
	i := slices.IndexFunc(b.steps, func(s ir.Step) bool { return s.Op == op && s.DType == d && slices.Equal(s.Args, args) })
	if i < 0 {
		i, b.steps = len(b.steps), append(b.steps, ir.Step{Op: op, DType: d, Args: args})
	}
	return i
}

// part gives a part's value, for which it may take in the region of the part's node.
func (b *regionBuilder) part(p part) int {
	if !p.computed {
		return b.operand(p.value)
	}
	if _, known := b.included[p.value]; !known {
		b.include(p.value.Node)
	}
	return b.included[p.value]
}

func (b *regionBuilder) include(n *ir.Node) {
	first := len(b.steps)
	operands := make([]int, len(n.In))
	for i, v := range n.In {
		operands[i] = b.operand(v)
	}
	own := renumbered(n.Region(), func(value int) int {
		if value < len(operands) {
			return operands[value]
		}
		return first + value - len(operands)
	})
	b.steps = append(b.steps, own.Steps...)
	if b.included == nil {
		b.included = map[*ir.Value]int{}
	}
	for i, v := range n.Out {
		b.included[v] = own.Results[i]
	}
}

// rounded gives a part over its scale, in 8 bits. The scale is a power of two, so its reciprocal is exact.
func (b *regionBuilder) rounded(p part, scale *ir.Value, format ir.DType) int {
	wide := b.step(ir.Cast, ir.F32, b.part(p))
	one := slices.IndexFunc(b.steps, func(s ir.Step) bool { return s.Op == ir.Const && s.DType == ir.F32 && s.Number == 1 })
	if one < 0 {
		one, b.steps = len(b.steps), append(b.steps, ir.Step{Op: ir.Const, DType: ir.F32, Number: 1})
	}
	reciprocal := b.step(ir.Div, ir.F32, one, b.operand(scale))
	return b.step(ir.Cast, format, b.step(ir.Mul, ir.F32, wide, reciprocal))
}

func (b *regionBuilder) region() *ir.Region {
	return renumbered(&ir.Region{Steps: b.steps, Results: b.results}, func(value int) int {
		if value < 0 {
			return ^value
		}
		return len(b.operands) + value
	})
}
