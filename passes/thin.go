package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// pairThinGradients has the two gradients of a product of low rank share one pass over dy, where a fast kernel takes them:
//
//	before                             after
//	%db = matmul (transpose %dy) %t    %dt, %db = thin_matmul_grad %dy %b %t
//	%dt = matmul %dy %b
func pairThinGradients(g *ir.Graph, c *Config) {
	if !slices.ContainsFunc(g.Nodes, isLowRank) {
		return
	}
	users := g.Users()
	// Each pair takes the place of its earlier product.
	pairs, paired := map[*ir.Node]*ir.Node{}, map[*ir.Node]bool{}
	for _, db := range g.Nodes {
		if !isBareProduct(db) || paired[db] || flipped(db.In[0]) == nil {
			continue
		}
		dy := flipped(db.In[0])
		for _, dt := range users[dy.ID] {
			if !isBareProduct(dt) || paired[dt] || dt.In[0] != dy || dt.Out[0].Type.DType != dy.Type.DType || !together(dt, db) || dt.Phase != db.Phase {
				continue
			}
			first, b, t := g.Nodes[min(dt.ID, db.ID)], dt.In[1], db.In[1]
			if b.Local[1] != t.Local[1] || b.Local[1] > slices.Min(dy.Local)/4 || max(b.Base().Node.ID, t.Base().Node.ID) >= first.ID {
				continue
			}
			both := ir.NewNode(ir.ThinMatMulGrad, ir.ThinMatMulGradAttrs{DType: db.Attrs.(ir.MatMulAttrs).DType}, first.Context,
				[]*ir.Value{dy, b, t}, dt.Out[0].Type, db.Out[0].Type)
			if readsInPlace(both) && hasFastKernel(both, c) {
				both.Out[0], both.Out[1] = dt.Out[0], db.Out[0]
				pairs[first], paired[dt], paired[db] = both, true, true
				break
			}
		}
	}
	if len(pairs) == 0 {
		return
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		if both := pairs[n]; both != nil {
			both.Out[0].Node, both.Out[1].Node = both, both
			e.nodes = append(e.nodes, both)
		}
		return !paired[n]
	})
	reorder(g, nil) // A view among the operands may stand later.
	dropDead(g)
}

func isBareProduct(n *ir.Node) bool {
	return isTerm(n) && len(n.In) == 2 && !n.Rounding().IsSet() && !fixed(n)
}
