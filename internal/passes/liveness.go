package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// liveness is the memory that a graph needs in its present order, were every launch to finish
// before the next. The arena is larger by fragmentation, scratch and what side streams hold.
type liveness struct {
	bytes []int64 // by value ID: what its node allocates for it
	dies  []int   // by value ID: the node after which it is freed
	at    []int64 // by node ID
}

// LivePeak is the least memory that the graph can run in without moving or repeating a node.
func LivePeak(g *ir.Graph) int64 { return slices.Max(append(newLiveness(g).at, 0)) }

func newLiveness(g *ir.Graph) *liveness {
	l := &liveness{bytes: make([]int64, g.Values), dies: make([]int, g.Values), at: make([]int64, len(g.Nodes))}
	sectionEnd := make([]int, len(g.Repeats))
	for _, n := range g.Nodes {
		sectionEnd[n.Section] = n.ID
	}
	var live int64
	for _, n := range g.Nodes {
		for _, v := range n.Out {
			if l.dies[v.ID] = n.ID; n.Launches() {
				l.bytes[v.ID] = v.Bytes()
			} else if n.Op.Class == ir.Leaf {
				live += v.Bytes()
			}
		}
		for i, v := range n.In {
			base := v.Base()
			switch l.dies[base.ID] = n.ID; {
			case n.Op == ir.Output:
				live += v.Bytes()
				fallthrough
			case n.Op == ir.Update: // written straight into the named tensor
				l.bytes[base.ID] = 0
			case g.Repeats[n.Section] > 1 && base.Node.Section != n.Section && (n.Op != ir.Accumulate || i > 0):
				l.dies[base.ID] = sectionEnd[n.Section]
			}
		}
	}
	freed := make([]int64, len(g.Nodes))
	for _, n := range g.Nodes {
		var made int64
		for _, v := range n.Out {
			made += l.bytes[v.ID]
			freed[l.dies[v.ID]] += l.bytes[v.ID]
		}
		live += made
		if l.at[n.ID] = live; n.Op.Overwrites != nil && (n.Op != ir.MatMul || n.Attrs.Addend) {
			l.at[n.ID] -= min(made, freed[n.ID])
		}
		live -= freed[n.ID]
	}
	return l
}

func (l *liveness) allocates(n *ir.Node) (bytes int64) {
	for _, v := range n.Out {
		bytes += l.bytes[v.ID]
	}
	return bytes
}
