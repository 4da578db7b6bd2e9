package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// keepGradientsNarrow stores weight gradients in 16 bits, as they were traced, where all that reads their f32 cast
// can widen them on the way: the optimizer and the gradient's norm on one GPU. That halves three passes over memory.
// A gradient that is reduced or accumulated is left to widenResults.
func keepGradientsNarrow(g *ir.Graph) {
	if !slices.ContainsFunc(g.Nodes, widensGradient) {
		return
	}
	users, narrow := g.Users(), map[*ir.Value]*ir.Value{}
	for _, n := range g.Nodes {
		if !widensGradient(n) || !slices.ContainsFunc(users[n.Out[0].ID], sumsSquares) {
			continue
		}
		wide := n.Out[0]
		needsMemory := func(m *ir.Node) bool {
			maps := (m.Op.Scalar != nil || m.Op == ir.Fused) && slices.Equal(m.Out[0].Local, wide.Local)
			return !maps && !sumsSquares(m) || m.Section != n.Section || fixed(m)
		}
		if !slices.ContainsFunc(users[wide.ID], needsMemory) {
			narrow[wide] = n.In[0]
		}
	}
	if len(narrow) == 0 {
		return
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		for i, v := range n.In {
			switch {
			case narrow[v] == nil:
			case n.Op == ir.Fold:
				n.In[i], n.Attrs = narrow[v], withF32Result(n.Attrs)
			case n.Op == ir.Fused:
				n.In[i], n.Attrs = narrow[v], ir.FusedAttrs{Body: widening(n.Region(), i, len(n.In))}
			default: // A cast of its own, just before the reader, fuses with it.
				n.In[i] = e.add(n, ir.Cast, v.Node.Attrs, v.Type, narrow[v])
			}
		}
		return true
	})
	dropDead(g)
}

// widensGradient reports whether the node casts to f32 a 16-bit product of the kind that a weight's gradient is.
func widensGradient(n *ir.Node) bool {
	if n.Op != ir.Cast || fixed(n) || n.Out[0].Type.DType != ir.F32 || n.In[0].Type.DType.Size() != 2 {
		return false
	}
	product := n.In[0].Base().Node
	return product.Op == ir.GroupedOuter || product.Op == ir.MatMul && product.Phase == ir.Backward
}

func sumsSquares(n *ir.Node) bool { return n.Op == ir.Fold && n.Fold().Reducer == ir.SumSquares }

// widening is the region of so many operands with a new first step, which casts one of them to f32.
func widening(r *ir.Region, operand, operands int) *ir.Region {
	wider := renumbered(r, func(value int) int {
		switch {
		case value == operand:
			return operands
		case value >= operands:
			return value + 1
		}
		return value
	})
	wider.Steps = slices.Insert(wider.Steps, 0, ir.Step{Op: ir.Cast, DType: ir.F32, Args: []int{operand}})
	return wider
}
