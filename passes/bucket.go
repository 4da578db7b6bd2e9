package passes

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	maxBucket = 64
	// A collective is worth merging while it takes at most smallCollective times the latency of an
	// empty one, and a bucket is full at fullBucket times. Past that, little is saved, and coarser
	// pieces are harder to hide.
	smallCollective, fullBucket = 4, 8
)

// bucket launches small collectives together, as one NCCL group, so that they share one latency. No data is copied.
//
//	before                              after
//	%a = all_reduce %x group=dp         %a, %b = all_reduce %x %y group=dp
//	%b = all_reduce %y group=dp
//
// Collectives that need only parameters move up to the first of their bucket. The others wait for the last, but
// never while real work waits for them.
func bucket(g *ir.Graph, c *Config) {
	bucketEarly(g, c)
	bucketLate(g, c)
}

// bucketEarly merges the collectives that depend on nothing but leaves.
func bucketEarly(g *ir.Graph, c *Config) {
	fromLeaves := madeFromLeaves(g)
	// No collective comes before an early node but so many that agree on a scale, so that merging makes no cycle.
	early, agreements := slices.Clone(fromLeaves), make([]int, len(g.Nodes))
	for id, n := range g.Nodes {
		for _, v := range n.In {
			from, before := v.Node, agreements[v.Node.ID]
			agrees := from.Op == ir.AllReduce && from.Collective().Reducer == ir.Max
			if agrees {
				before++
			}
			early[id] = early[id] && early[from.ID] && (agrees || from.Op.Class != ir.Collective)
			agreements[id] = max(agreements[id], before)
		}
	}
	buckets := fillBuckets(g, c, func(n *ir.Node) (level, deadline int) {
		if early[n.ID] {
			return agreements[n.ID], len(g.Nodes)
		}
		return 0, -1
	})
	for _, b := range buckets {
		b.mergeInto(g, b.members[0])
	}
	if len(buckets) > 0 {
		dropMerged(g)
		reorder(g, nil)
	}
}

// bucketLate merges the collectives that have equally many others after them on their longest paths, since
// those cannot depend on one another.
func bucketLate(g *ir.Graph, c *Config) {
	height, needed := make([]int, len(g.Nodes)), slices.Repeat([]int{len(g.Nodes)}, len(g.Nodes))
	for id, n := range slices.Backward(g.Nodes) {
		after, by := height[id], needed[id]
		if n.Op.Class == ir.Collective {
			after++
		}
		if heavy(n) || fixed(n) {
			by = id
		}
		for _, v := range n.In {
			height[v.Node.ID], needed[v.Node.ID] = max(height[v.Node.ID], after), min(needed[v.Node.ID], by)
		}
	}
	buckets := fillBuckets(g, c, func(n *ir.Node) (level, deadline int) { return height[n.ID], needed[n.ID] })
	if len(buckets) == 0 {
		return
	}
	for _, b := range buckets {
		b.mergeInto(g, b.members[len(b.members)-1])
	}
	dropMerged(g)

	keys := slices.Repeat([]int{-1}, len(g.Nodes))
	var follow func(n *ir.Node) int // moves a node down to the last bucket that it depends on
	follow = func(n *ir.Node) int {
		if keys[n.ID] < 0 {
			keys[n.ID] = n.ID
			for _, v := range n.In {
				keys[n.ID] = max(keys[n.ID], follow(v.Node))
			}
		}
		return keys[n.ID]
	}
	for _, n := range g.Nodes {
		follow(n)
	}
	reorder(g, keys)
}

// A collectiveBucket is collectives that are to be launched as one.
type collectiveBucket struct {
	members  []*ir.Node
	level    int
	deadline int // no member may stand after this node
	bytes    int64
}

func (b *collectiveBucket) matches(n *ir.Node, level int) bool {
	m := b.members[0]
	if b.level != level || n.Op != m.Op || !together(n, m) || (n.Phase == ir.Recompute) != (m.Phase == ir.Recompute) {
		return false
	}
	own, theirs := n.Collective(), m.Collective()
	return own.Group.Equal(theirs.Group) && own.Reducer == theirs.Reducer && own.Root == theirs.Root
}

// fillBuckets groups the collectives of equal level, in order, and returns the groups of two or more. A node whose
// deadline comes before it joins none.
func fillBuckets(g *ir.Graph, c *Config, classify func(*ir.Node) (level, deadline int)) []*collectiveBucket {
	var all, open []*collectiveBucket
	forced := c.forces("bucket")
	for _, n := range g.Nodes {
		if n.Op.Class != ir.Collective || len(n.In) != 1 || fixed(n) {
			continue
		}
		level, deadline := classify(n)
		if deadline < n.ID {
			continue
		}
		latency := c.Pricer.Resized(n, 0, 1)
		if !forced && c.Pricer.Seconds(n) > smallCollective*latency {
			continue
		}
		open = slices.DeleteFunc(open, func(b *collectiveBucket) bool {
			return b.deadline < n.ID || len(b.members) == maxBucket || b.matches(n, level) && !forced &&
				c.Pricer.Resized(n, b.bytes+n.Volume(), len(b.members)+1) > fullBucket*latency
		})
		i := slices.IndexFunc(open, func(b *collectiveBucket) bool { return b.matches(n, level) })
		if i < 0 {
			i, open = len(open), append(open, &collectiveBucket{level: level, deadline: deadline})
			all = append(all, open[i])
		}
		b := open[i]
		b.members, b.deadline, b.bytes = append(b.members, n), min(b.deadline, deadline), b.bytes+n.Volume()
	}
	return slices.DeleteFunc(all, func(b *collectiveBucket) bool { return len(b.members) == 1 })
}

// mergeInto gives one member the operands and results of all, and leaves nil in the graph in place of the others.
func (b *collectiveBucket) mergeInto(g *ir.Graph, host *ir.Node) {
	var in, out []*ir.Value
	for _, n := range b.members {
		in, out, g.Nodes[n.ID] = append(in, n.In...), append(out, n.Out...), nil
	}
	host.In, host.Out, g.Nodes[host.ID] = in, out, host
	if host.Inserted {
		host.Why = fmt.Sprintf("%s, with %d more tensors", host.Why, len(in)-1)
	}
	for _, v := range out {
		v.Node = host
	}
}

func dropMerged(g *ir.Graph) {
	g.Nodes = slices.DeleteFunc(g.Nodes, func(n *ir.Node) bool { return n == nil })
	g.Renumber()
}
