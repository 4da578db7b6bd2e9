package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// widenResults has a kernel that accumulates in f32 write f32, where its result was rounded to 16
// bits only to be widened again. Weight gradients take this path.
func widenResults(g *ir.Graph) {
	uses := useCounts(g)
	for _, n := range g.Nodes {
		if n.Op != ir.Cast || n.Out[0].Type.DType != ir.F32 || ir.Wide(n.In[0].Type.DType) == n.In[0].Type.DType {
			continue
		}
		var path []*ir.Value // from the cast's operand back to the kernel's result
		for v := n.In[0]; uses[v.ID] == 1; v = v.Node.In[0] {
			path = append(path, v)
			if v.Node.Op.Class != ir.View {
				break
			}
		}
		if len(path) == 0 {
			continue
		}
		source := path[len(path)-1].Node
		switch {
		case source.Stream != n.Stream || source.Section != n.Section:
			continue
		case source.Op == ir.Cast && source.Phase == ir.Backward && source.In[0].Type.DType == ir.F32:
			source.Op, source.Attrs = ir.Relabel, nil
		case source.Op == ir.Fold || (source.Op == ir.GroupedOuter || source.Op == ir.MatMul) && len(source.Epilogue()) == 0:
			source.Attrs = withF32Result(source.Attrs)
		default:
			continue
		}
		for _, v := range path {
			v.Type = v.Type.WithDType(ir.F32)
		}
		n.Op, n.Attrs = ir.Relabel, nil
	}
	skipLabels(g)
}

// withF32Result is the attributes of a fold, a matmul or a grouped outer product that writes f32.
func withF32Result(attrs ir.Attrs) ir.Attrs {
	switch a := attrs.(type) {
	case ir.FoldAttrs:
		a.DType = ir.F32
		return a
	case ir.MatMulAttrs:
		a.DType = ir.F32
		return a
	}
	a := attrs.(ir.GroupedOuterAttrs)
	a.DType = ir.F32
	return a
}

// absorbSums folds an addition into the kernel that makes one of its terms: as a matmul's bias, or
// as the addend of a matmul, a scatter or a norm's gradient.
func absorbSums(g *ir.Graph) {
	uses, fromLeaves, readsAhead := useCounts(g), madeFromLeaves(g), false
	edit(g, func(e *editor, n *ir.Node) bool {
		if n.Op != ir.Add {
			return true
		}
		for i, term := range n.In {
			// The kernel stays where it is, so the other term must be at hand there.
			other := n.In[1-i]
			atHand := other.Node.ID < term.Node.ID || fromLeaves[other.Node.ID]
			if uses[term.ID] == 1 && atHand && absorb(n, term, other) {
				uses[term.ID], readsAhead = uses[n.Out[0].ID], readsAhead || other.Node.ID >= term.Node.ID
				if term.Type.Equal(n.Out[0].Type) {
					e.replace(n.Out[0], term)
					return false
				}
				n.Op, n.In = ir.Relabel, []*ir.Value{term}
				return true
			}
		}
		return true
	})
	if readsAhead {
		reorder(g, nil)
	}
}

func absorb(sum *ir.Node, term, other *ir.Value) bool {
	kernel := term.Node
	if kernel.Section != sum.Section || kernel.Stream != sum.Stream || kernel.Out[0] != term || kernel.Epilogue().Has(ir.AddTensor) ||
		!slices.Equal(term.Local, sum.Out[0].Local) {
		return false
	}
	if kernel.Op == ir.GroupedOuter { // With an addend it could not be merged, so it waits for sumInPlace.
		return false
	}
	step := ir.AddTensor
	if !slices.Equal(other.Local, term.Local) {
		step = ir.AddBias
	}
	if !kernel.Op.TakesEpilogue(step) || kernel.Epilogue().Has(step) ||
		step == ir.AddBias && !slices.Equal(other.Local, term.Local[len(term.Local)-1:]) {
		return false
	}
	kernel.SetEpilogue(kernel.Epilogue().With(step))
	kernel.In = append(kernel.In, other)
	return true
}
