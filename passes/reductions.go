package passes

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// joinLogitPasses makes cross-entropy and its gradient one pass over the logits, where the gradient
// can be scaled before the statistics are known: that is, unless the classes are sharded.
func joinLogitPasses(g *ir.Graph) {
	joined := false
	for _, n := range g.Nodes {
		if n.Op != ir.LogitGrad {
			continue
		}
		stats := n.In[2].Node
		if stats.Op != ir.LogitStats || !together(n, stats) || !slices.Equal(n.In[:2], stats.In) ||
			!availableAt(stats, n.In[3], map[*ir.Node]bool{}) || !availableAt(stats, n.In[4], map[*ir.Node]bool{}) {
			continue
		}
		gradient := &ir.Value{Type: n.Out[0].Type, Local: n.Out[0].Local, Node: stats}
		stats.Op, stats.In, stats.Out = ir.LogitLoss, append(stats.In, n.In[3:]...), append(stats.Out, gradient)
		n.Op, n.In, joined = ir.Relabel, []*ir.Value{gradient}, true
	}
	if joined {
		reorder(g, nil)
	}
}

// availableAt reports whether v is made before n, or can be by moving only light work.
func availableAt(n *ir.Node, v *ir.Value, seen map[*ir.Node]bool) bool {
	from := v.Node
	if from.ID < n.ID || seen[from] {
		return true
	}
	seen[from] = true
	light := !from.Launches() || reformats(from) || from.Op == ir.Gather || from.Op == ir.Iota // The last two make masks of rows.
	return from != n && !fixed(from) && light &&
		!slices.ContainsFunc(from.In, func(w *ir.Value) bool { return !availableAt(n, w, seen) })
}

// joinSquares makes one launch of the whole-tensor sums of squares that are only added up, as a
// gradient's norm has them. It takes only tensors that are kept past the sum anyway, and leaves
// what a collective delivers: that sum hides behind the next collective.
func joinSquares(g *ir.Graph) {
	uses, lastRead := useCounts(g), lastReads(g)
	total := make([]*ir.Node, g.Values) // the last addition that a value goes into unchanged
	for _, n := range slices.Backward(g.Nodes) {
		for i := 0; n.Op == ir.Add && len(n.Out[0].Local) == 0 && i < len(n.In); i++ {
			if v := n.In[i]; uses[v.ID] == 1 && together(v.Node, n) {
				total[v.ID] = cmp.Or(total[n.Out[0].ID], n)
			}
		}
	}
	type launch struct {
		sum   *ir.Node
		dtype ir.DType
	}
	open, absorbed := map[launch]*ir.Node{}, make([]bool, g.Values)
	for _, n := range slices.Backward(g.Nodes) {
		if n.Op != ir.Fold || n.Fold().Reducer != ir.SumSquares || total[n.Out[0].ID] == nil {
			continue
		}
		x, sum := n.In[0], total[n.Out[0].ID]
		if d := x.Type.DType; !d.IsFloat() || n.Out[0].Type.DType != ir.Wide(d) ||
			x.Base().Node.Op.Class == ir.Collective || lastRead[x.Base().ID] < sum.ID {
			continue
		}
		key := launch{sum, x.Type.DType}
		if host := open[key]; host != nil && len(host.In) < ir.MaxSquared {
			host.Op, host.Attrs, host.In, absorbed[n.Out[0].ID] = ir.SquaredNorm, nil, append(host.In, x), true
		} else {
			open[key] = n
		}
	}
	if !slices.Contains(absorbed, true) {
		return
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		i := slices.IndexFunc(n.In, func(v *ir.Value) bool { return absorbed[v.ID] })
		switch {
		case i < 0:
			return true
		case absorbed[n.In[1-i].ID]:
			absorbed[n.Out[0].ID] = true
		default:
			e.replace(n.Out[0], n.In[1-i])
		}
		return false
	})
	dropDead(g)
}

// lastReads gives, by the ID of a base value, the ID of the last node other than a view that reads it.
func lastReads(g *ir.Graph) []int {
	last := make([]int, g.Values)
	for id, n := range g.Nodes {
		for i := 0; n.Op.Class != ir.View && i < len(n.In); i++ {
			last[n.In[i].Base().ID] = id
		}
	}
	return last
}

// absorbTotals has a norm's gradient sum the rows of its result, if that is what the fold does.
func absorbTotals(n, fold *ir.Node) bool {
	attrs, x, sum := n.Attrs.(ir.NormGradAttrs), fold.In[0], fold.Out[0]
	if attrs.Totals || attrs.Frozen || x != n.Out[0] || fold.Fold().Reducer != ir.Sum || !slices.Equal(fold.Fold().Dims, ir.Iotas(len(x.Local)-1)) ||
		!sum.Type.Equal(n.Out[1].Type) || sum.Elements() > kernels.WidestTotals {
		return false
	}
	attrs.Totals = true
	n.Attrs, n.Out, sum.Node = attrs, slices.Insert(n.Out, 3, sum), n
	return true
}

// markFrozenNorms spares a norm's gradient its column sums, if nothing reads them.
func markFrozenNorms(g *ir.Graph) {
	uses, changed := useCounts(g), false
	for _, n := range g.Nodes {
		attrs, ok := n.Attrs.(ir.NormGradAttrs)
		if ok && attrs.ColumnSums() == 2 && uses[n.Out[1].ID]+uses[n.Out[2].ID] == 0 {
			attrs.Frozen = true
			n.Attrs, n.Out, changed = attrs, slices.Delete(n.Out, 1, 3), true
		}
	}
	if changed {
		g.Renumber()
	}
}

// absorbFolds has an elementwise launch reduce one of its results on the way, which it then need
// not store unless something else reads it. A norm's gradient can do so too.
func absorbFolds(g *ir.Graph) {
	uses := useCounts(g)
	g.Nodes = slices.DeleteFunc(g.Nodes, func(fold *ir.Node) bool {
		if fold.Op != ir.Fold {
			return false
		}
		x := fold.In[0]
		n := x.Node
		if n.Op == ir.NormGrad && together(n, fold) {
			return absorbTotals(n, fold)
		}
		if n.Op.Class != ir.Elementwise || n.Op == ir.Accumulate || !together(n, fold) {
			return false
		}
		region, i := n.Region(), slices.Index(n.Out, x)
		body := &ir.Region{Steps: region.Steps, Results: append(slices.Clone(region.Results), region.Results[i])}
		if uses[x.ID] == 1 {
			body.Results, n.Out = slices.Delete(body.Results, i, i+1), slices.Delete(n.Out, i, i+1)
		}
		n.Op, n.Attrs = ir.FusedFold, ir.FusedFoldAttrs{FoldAttrs: fold.Fold(), Body: body}
		n.Out, fold.Out[0].Node = append(n.Out, fold.Out[0]), n
		return true
	})
	g.Renumber()
}
