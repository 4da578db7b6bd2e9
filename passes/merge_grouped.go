package passes

import (
	"bytes"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// The experts' products merge as dense ones do. Their weights [out, experts, in] are stacked along out.

// mergeableGrouped reports whether n is a bare grouped product of 16-bit matrices, with the given op.
func (m *merger) mergeableGrouped(n *ir.Node, op *ir.Op) bool {
	return n.Op == op && m.untouched(n) && n.Stream == "" && n.In[0].Type.DType.Size() == 2 && !n.GroupedForm().Fuses()
}

// likeGrouped reports whether n is a product of the same kind as first, over the same runs.
func (m *merger) likeGrouped(n, first *ir.Node) bool {
	return m.mergeableGrouped(n, first.Op) && alike(n, first) && n.In[2] == first.In[2] &&
		bytes.Equal(n.AppendAttrs(nil), first.AppendAttrs(nil))
}

func byWeights(a, b *ir.Node) int { return a.In[1].Base().ID - b.In[1].Base().ID }

func weightsOf(n *ir.Node) *ir.Value { return n.In[1] }

// mergeGroupedSiblings rewrites the projections of the same rows as slices of one.
func (m *merger) mergeGroupedSiblings(first *ir.Node) {
	if !m.mergeableGrouped(first, ir.GroupedMatMul) || !first.GroupedForm().Transposed {
		return
	}
	x := first.In[0]
	siblings := slices.DeleteFunc(slices.Clone(m.users[x.ID]), func(n *ir.Node) bool {
		return !m.likeGrouped(n, first) || !m.stackable(n.In[1]) || n.Out[0].Local[1]%8 != 0
	})
	if len(siblings) < 2 || siblings[0] != first {
		return
	}
	slices.SortStableFunc(siblings, byWeights)
	results := operands(siblings, result)
	total := width(results, 1)
	// A slice that the backward pass reads would keep all the others alive.
	kept := func(v *ir.Value) bool {
		return slices.ContainsFunc(m.readBy[v.ID], func(n *ir.Node) bool { return first.Phase == ir.Forward && n.Phase != ir.Forward })
	}
	if slices.ContainsFunc(results, func(v *ir.Value) bool { return kept(v) != kept(results[0]) || !m.readInPlace(v, []int64{total, 1}) }) {
		return
	}
	t := localType(results[0], []int64{x.Local[0], total})
	m.slice(siblings, m.add(first, first.ID, ir.GroupedMatMul, first.Attrs, t, x, m.stack(first, operands(siblings, weightsOf)), first.In[2]), 1)
}

// mergeGroupedSum rewrites a·A + b·B as [a b]·[A; B], which is the gradient of two merged projections.
// The gradients of A and B, which are the only other readers that a and b may have, become slices of one.
func (m *merger) mergeGroupedSum(sum *ir.Node) {
	if sum.Op != ir.Add || !m.untouched(sum) {
		return
	}
	terms := []*ir.Node{sum.In[0].Node, sum.In[1].Node}
	for _, n := range terms {
		if n.Op != ir.GroupedMatMul || !m.likeGrouped(n, terms[0]) || !alike(n, sum) || n.GroupedForm().Transposed ||
			!m.stackable(n.In[1]) || len(m.users[n.Out[0].ID]) != 1 {
			return
		}
	}
	slices.SortStableFunc(terms, byWeights)
	parts := operands(terms, func(n *ir.Node) *ir.Value { return n.In[0] })
	weightGrads, ok := m.groupedWeightGrads(terms, parts)
	if !ok || terms[0] == terms[1] || !slices.Equal(sum.In[0].Local, sum.In[1].Local) {
		return
	}
	joined, ends := m.concat(sum, 1, parts), terms[0].In[2]
	if len(weightGrads) > 0 {
		n := weightGrads[0]
		t := localType(n.Out[0], resized(n.Out[0].Local, 0, joined.Local[1]))
		m.slice(weightGrads, m.add(n, sum.ID, ir.GroupedOuter, n.Attrs, t, joined, n.In[1], n.In[2]), 0)
	}
	sum.Op, sum.Attrs, sum.In = ir.GroupedMatMul, terms[0].Attrs, []*ir.Value{joined, m.stack(sum, operands(terms, weightsOf)), ends}
	for _, n := range append(terms, sum) {
		m.keys[n] = n.ID
	}
}

// groupedWeightGrads finds each part's outer product with the same rows. It fails if a part has any other reader
// than that and its term, or if the parts cannot be written side by side.
func (m *merger) groupedWeightGrads(terms []*ir.Node, parts []*ir.Value) (grads []*ir.Node, ok bool) {
	ready := 0 // where all the parts exist
	for i, part := range parts {
		maker := part.Base().Node
		_, fits := kernels.CanWrite(part, []int64{width(parts, 1), 1})
		if !fits || !m.untouched(part.Node) || !m.untouched(maker) || part.Local[1]%8 != 0 || maker.Section != terms[i].Section {
			return nil, false
		}
		ready = max(ready, maker.ID)
		for _, n := range m.readBy[part.Base().ID] {
			switch {
			case n == terms[i]:
			case m.mergeableGrouped(n, ir.GroupedOuter) && n.In[0] == part && together(n, terms[i]) && len(grads) == i &&
				(i == 0 || m.likeGrouped(n, grads[0]) && n.In[1] == grads[0].In[1]):
				grads = append(grads, n)
			default:
				return nil, false
			}
		}
	}
	// No part may wait for a result that the merged launch gives.
	for _, n := range grads {
		if readers := m.readBy[n.Out[0].ID]; len(readers) > 0 && readers[0].ID <= ready {
			return nil, false
		}
	}
	return grads, len(grads)%len(terms) == 0
}
