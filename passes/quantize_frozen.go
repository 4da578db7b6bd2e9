package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// isFrozen reports whether a factor is a weight that is rounded once. An evaluation has none, since the training
// beside it changes its state.
func (q *quantizer) isFrozen(f *factor) bool {
	changes := func(v *ir.Value) bool { return !q.frozen[v.Node.ID] }
	return q.frozen != nil && !slices.ContainsFunc(f.parts, func(p part) bool { return slices.ContainsFunc(p.operands(), changes) })
}

// roundFrozenOnce takes the scales and 8-bit forms of frozen weights out of the step. It leaves the transposes
// that the backward pass makes of those forms, which would take as much memory again.
func roundFrozenOnce(g *ir.Graph) {
	frozen := g.Frozen()
	for _, n := range g.Nodes {
		rounds := n.Op == ir.FindScale || n.Op == ir.Quantize || n.Op == ir.Concat && n.Out[0].Type.DType.IsFloat8()
		n.Once = n.Once || rounds && n.Section == 0 && !g.Loops(0) && n.Phase == ir.Forward && !fixed(n) && n.MayRunOnce(frozen)
		frozen[n.ID] = frozen[n.ID] || n.Once || n.Op.Class == ir.View && n.MayRunOnce(frozen)
	}
}
