package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// maxLowRank is the longest inner dimension with which a product is bound by the memory of its result.
const maxLowRank = 256

// lowRankFirst reorders each sum of products so that those of low rank, such as LoRA's, come first:
//
//	before                          after
//	%y = matmul %x %w               %u = matmul %t %b %skip addend
//	%u = matmul %t %b %y addend     %y = matmul %x %w %u addend
//	%z = add %skip %u
//
// A full product reads its addend while it computes, where one of low rank would spend as long on that as on the rest.
// The low-rank terms also become neighbours, so that merge-matmul makes them one, and fuse-matmul takes that one into
// the full product after it.
func lowRankFirst(g *ir.Graph) {
	if !slices.ContainsFunc(g.Nodes, isLowRank) {
		return
	}
	users, keys := g.Users(), ir.Iotas(len(g.Nodes))
	for _, last := range g.Nodes {
		if !isTerm(last) || continues(last, users) {
			continue
		}
		terms := termsBefore(last, users)
		low := slices.DeleteFunc(slices.Clone(terms), func(n *ir.Node) bool { return !isLowRank(n) })
		if len(low) == 0 || len(low) == len(terms) {
			continue
		}
		assignFactors(terms, append(low, slices.DeleteFunc(slices.Clone(terms), isLowRank)...))
		absorbFinalSum(terms, users)
		for _, n := range terms {
			keys[n.ID] = last.ID
		}
	}
	reorder(g, keys)
}

func isTerm(n *ir.Node) bool {
	return n.Op == ir.MatMul && !n.Accumulates() && len(n.Out[0].Local) == 2
}

func isLowRank(n *ir.Node) bool {
	return isTerm(n) && n.In[0].Local[1] <= min(maxLowRank, slices.Min(n.Out[0].Local)/2)
}

// addendOf is nil for a node that has none.
func addendOf(n *ir.Node) *ir.Value {
	if i := n.EpilogueOperand(ir.AddTensor); i >= 0 {
		return n.In[i]
	}
	return nil
}

// continues reports whether a product is only ever the addend of another.
func continues(n *ir.Node, users [][]*ir.Node) bool {
	sum := n.Out[0]
	if len(users[sum.ID]) != 1 {
		return false
	}
	next := users[sum.ID][0]
	return isTerm(next) && alike(n, next) && addendOf(next) == sum && !slices.Contains(next.In[:2], sum)
}

// termsBefore lists the products of the sum that ends in last, in order.
func termsBefore(last *ir.Node, users [][]*ir.Node) []*ir.Node {
	terms := []*ir.Node{last}
	for v := addendOf(last); v != nil && isTerm(v.Node) && continues(v.Node, users); v = addendOf(v.Node) {
		terms = append(terms, v.Node)
	}
	slices.Reverse(terms)
	return terms
}

// assignFactors has each term multiply what its counterpart in the other order did. The epilogues stay in place.
func assignFactors(terms, order []*ir.Node) {
	was := make([]ir.Node, len(order))
	for i, n := range order {
		was[i] = ir.Node{Context: n.Context, Attrs: n.Attrs, In: slices.Clone(n.In[:2])}
	}
	for i, n := range terms {
		epilogue := n.Epilogue()
		n.Pos, n.Attrs = was[i].Pos, was[i].Attrs
		copy(n.In, was[i].In)
		n.SetEpilogue(epilogue)
	}
}

// absorbFinalSum makes what is added to the whole sum, such as a residual, the addend of its first term.
func absorbFinalSum(terms []*ir.Node, users [][]*ir.Node) {
	first, total := terms[0], terms[len(terms)-1].Out[0]
	if len(users[total.ID]) != 1 || addendOf(first) != nil {
		return
	}
	sum := users[total.ID][0]
	if sum.Op != ir.Add || !together(sum, first) {
		return
	}
	other := sum.In[1-slices.Index(sum.In, total)]
	if other.Node.ID < total.Node.ID && slices.Equal(other.Local, total.Local) {
		first.SetEpilogue(first.Epilogue().With(ir.AddTensor))
		first.In = append(first.In, other)
		sum.Op, sum.In = ir.Relabel, []*ir.Value{total}
	}
}
