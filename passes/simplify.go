package passes

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// simplify folds views into one another and rewrites collectives into cheaper ones. Two transposes become one or
// none, a collective among one rank disappears, and a rank that keeps only its chunk of a sum receives only that:
//
//	before                              after
//	%sum = all_reduce %x group=dp       %own = reduce_scatter %x group=dp
//	%own = shard %sum group=dp
func simplify(g *ir.Graph, _ *Config) {
	shards := false
	edit(g, func(e *editor, n *ir.Node) bool {
		shards = shards || n.Op == ir.Shard
		switch {
		case n.Op == ir.Transpose && n.In[0].Node.Op == ir.Transpose:
			return foldTransposes(e, n)
		case (n.Op.Class == ir.Collective && !n.Transfers() || n.Op == ir.Shard) && n.Collective().Group.Size() == 1:
			for i, v := range n.Out {
				e.alias(v, n.In[i])
			}
			return false
		}
		return true
	})
	dropDead(g)
	if !shards {
		return
	}

	uses := useCounts(g)
	for _, n := range g.Nodes {
		if n.Op == ir.Shard {
			foldIntoCollective(n, uses)
		}
	}
	dropDead(g)
}

func unlabelled(v *ir.Value) *ir.Value {
	for v.Node.Op == ir.Relabel || v.Node.Op == ir.Detach {
		v = v.Node.In[0]
	}
	return v
}

func foldTransposes(e *editor, n *ir.Node) (keep bool) {
	first, order := n.In[0].Node, make([]int, len(n.Out[0].Local))
	for i, d := range n.Attrs.(ir.TransposeAttrs).Order {
		order[i] = first.Attrs.(ir.TransposeAttrs).Order[d]
	}
	if slices.IsSorted(order) {
		e.alias(n.Out[0], first.In[0])
		return false
	}
	n.In[0], n.Attrs = first.In[0], ir.TransposeAttrs{Order: order}
	return true
}

// foldIntoCollective rewrites the keeping of one chunk: after an all-reduce it is a reduce-scatter,
// and after an all-gather it is what the rank had before.
func foldIntoCollective(shard *ir.Node, uses []int32) {
	var views []*ir.Node
	v := shard.In[0]
	for ; uses[v.ID] == 1 && (v.Node.Op == ir.Relabel || v.Node.Op == ir.Transpose); v = v.Node.In[0] {
		views = append(views, v.Node)
	}
	gather := unlabelled(shard.In[0]).Node
	switch c := v.Node; {
	case gather.Op == ir.AllGather && len(gather.In) == 1 && gather.Section == shard.Section &&
		gather.Collective().Group.Equal(shard.Collective().Group):
		shard.Op, shard.Attrs, shard.In[0] = ir.Relabel, nil, gather.In[0]
		uses[gather.In[0].ID]++
	case c.Op == ir.AllReduce && len(c.In) == 1 && uses[v.ID] == 1 && !fixed(c) && !fixed(shard) && c.Section == shard.Section &&
		c.Collective().Group.Equal(shard.Collective().Group):
		if len(views) == 0 {
			shard.In[0] = c.In[0]
		} else {
			views[len(views)-1].In[0] = c.In[0]
		}
		shard.Op, shard.Attrs = ir.ReduceScatter, c.Attrs
		shard.Inserted, shard.Why = true, cmp.Or(c.Why, "sums a tensor of which each rank keeps one chunk")
	}
}
