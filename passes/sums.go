package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// sumInPlace has the product or scatter that makes a term add it to its sum, so that the term is never
// stored. That is how weight gradients are summed over micro-batches:
//
//	before                              after
//	%dw = matmul %dy %x                 %sum2 = matmul %dy %x %sum      adds to %sum, in its memory
//	%sum2 = accumulate %sum %dw
//
// Where a merged product gives several terms, their sums become rows of one tensor too.
func sumInPlace(g *ir.Graph, _ *Config) {
	addsTerm := func(n *ir.Node) bool {
		return n.Op == ir.Accumulate || n.Op == ir.Add && unlabelled(n.In[1]).Node.Op == ir.Slice
	}
	if !slices.ContainsFunc(g.Nodes, addsTerm) {
		return
	}
	readBy, users, changed := readers(g), g.Users(), false
	for _, kernel := range g.Nodes {
		if !kernel.Op.TakesEpilogue(ir.KeepSum) || kernel.Epilogue().Has(ir.AddTensor) {
			continue
		}
		made := kernel.Out[0]
		additions, ok := additionsOf(g, made, readBy[made.ID], users)
		if !ok {
			continue
		}
		sum := wholeSum(g, made, additions)
		if sum == nil {
			continue
		}
		kernel.In, changed = append(kernel.In, sum), true
		epilogue := kernel.Epilogue().With(ir.AddTensor)
		if additions[0].Op == ir.Accumulate {
			epilogue = epilogue.With(ir.KeepSum)
		}
		kernel.SetEpilogue(epilogue)
		for _, a := range additions {
			a.becomeViewOf(g, made)
		}
	}
	if changed {
		g.Renumber()
		reorder(g, nil)
		dropDead(g)
	}
}

// An addition adds some rows of a kernel's result to a sum.
type addition struct {
	*ir.Node
	sum   *ir.Value
	start int64
}

// rowsOf is the value of which v is some rows, or all, and the first of them.
func rowsOf(v *ir.Value) (whole *ir.Value, start int64) {
	v = unlabelled(v)
	if slice, ok := v.Node.Attrs.(ir.SliceAttrs); ok && slice.Dim == 0 {
		return unlabelled(v.Node.In[0]), slice.Start
	}
	return v, 0
}

// additionsOf gives the readers of a result, if they are all additions of one kind.
func additionsOf(g *ir.Graph, made *ir.Value, readers []*ir.Node, users [][]*ir.Node) (additions []addition, ok bool) {
	for _, n := range readers {
		if n.Op != ir.Add && n.Op != ir.Accumulate || n.Op != readers[0].Op || !together(n, made.Node) {
			return nil, false
		}
		sum, term := n.In[0], n.In[1]
		whole, start := rowsOf(term)
		if whole != made || !slices.Equal(sum.Local, term.Local) {
			return nil, false
		}
		if n.Op == ir.Add && len(readers) == 1 && made.Node.Op != ir.GroupedOuter { // fuse has decided on those
			return nil, false
		}
		inLoop := func(m *ir.Node) bool { return m.Section < afterLoop(g, n.Section) }
		if later := users[n.Out[0].ID]; n.Op == ir.Accumulate && (len(later) == 0 || slices.ContainsFunc(later, inLoop)) {
			return nil, false
		}
		additions = append(additions, addition{n, sum, start})
	}
	return additions, len(additions) > 0
}

func afterLoop(g *ir.Graph, section int) int {
	if g.Pipeline.Has(section) {
		return g.Pipeline.End()
	}
	return section + 1
}

// wholeSum is a value shaped like the kernel's result, at hand there, that holds each sum in the rows
// of its term. It is nil if there is none.
func wholeSum(g *ir.Graph, made *ir.Value, additions []addition) *ir.Value {
	first := additions[0].sum
	if len(additions) == 1 && slices.Equal(first.Local, made.Local) {
		return first
	}
	whole, _ := rowsOf(first)
	if whole.Node.Op == ir.Expand && whole.Base().Node.Op == ir.Const && whole.Base().Elements() == 1 {
		if slices.ContainsFunc(additions, func(a addition) bool { return a.sum.Base() != whole.Base() }) {
			return nil
		}
		filled := ir.NewNode(ir.Expand, nil, whole.Node.Context, slices.Clone(whole.Node.In), localType(made, made.Local))
		g.Nodes = append(g.Nodes, filled)
		return filled.Out[0]
	}
	elsewhere := func(a addition) bool {
		of, start := rowsOf(a.sum)
		return of != whole || start != a.start
	}
	if whole.Node.ID >= made.Node.ID || !slices.Equal(whole.Local, made.Local) || slices.ContainsFunc(additions, elsewhere) {
		return nil
	}
	return whole
}

// becomeViewOf has the addition stand for its rows of the kernel's result, once that holds the sums.
func (a addition) becomeViewOf(g *ir.Graph, made *ir.Value) {
	if a.Op == ir.Accumulate {
		a.Context = ir.Context{Pos: a.Pos, Section: afterLoop(g, a.Section)}
	}
	a.Op, a.Attrs, a.In = ir.Relabel, nil, []*ir.Value{made}
	if rows := a.Out[0].Local; !slices.Equal(rows, made.Local) {
		a.Op, a.Attrs = ir.Slice, ir.SliceAttrs{Start: a.start, Size: rows[0]}
	}
}
