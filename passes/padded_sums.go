package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// joinPaddedSums writes the gradient of a tensor that was cut in two once, and not three times:
//
//	before                      after
//	%a = concat %da %zeros      %d = concat %da %db
//	%b = concat %zeros %db
//	%d = add %a %b
func joinPaddedSums(g *ir.Graph) {
	uses := useCounts(g)
	for _, n := range g.Nodes {
		isTerm := func(v *ir.Value) bool {
			return v.Node.Op == ir.Concat && uses[v.ID] == 1 && together(v.Node, n) && slices.Equal(v.Local, n.Out[0].Local)
		}
		if n.Op != ir.Add || !isTerm(n.In[0]) || !isTerm(n.In[1]) {
			continue
		}
		a, b := n.In[0].Node, n.In[1].Node
		complement := func(x, y *ir.Value) bool { return slices.Equal(x.Local, y.Local) && (isZeros(x) || isZeros(y)) }
		if a.Attrs != b.Attrs || !slices.EqualFunc(a.In, b.In, complement) {
			continue
		}
		n.Op, n.Attrs, n.In = ir.Concat, a.Attrs, slices.Clone(a.In)
		for i, part := range a.In {
			if isZeros(part) {
				n.In[i] = b.In[i]
			}
		}
	}
	dropDead(g)
}

func isZeros(v *ir.Value) bool {
	source := v.Base().Node
	return source.Op == ir.Const && !slices.ContainsFunc(source.Constant(), func(x float64) bool { return x != 0 })
}
