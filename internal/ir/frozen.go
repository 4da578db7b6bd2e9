package ir

import "slices"

// Frozen marks, by node ID, what is the same in every step: constants, state that the graph does not update, nodes
// that run Once, and views of these.
func (g *Graph) Frozen() []bool {
	updated := map[string]bool{}
	for _, n := range g.Nodes {
		if n.Op == Update {
			updated[n.Name()] = true
		}
	}
	frozen := make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		frozen[n.ID] = n.Op == Const || n.Op == State && !updated[n.Name()] || (n.Op.Class == View || n.Once) && n.MayRunOnce(frozen)
	}
	return frozen
}

// MayRunOnce reports whether a node only computes from frozen values. A collective may not, because each process
// decides alone when to run such nodes again.
func (n *Node) MayRunOnce(frozen []bool) bool {
	changes := func(v *Value) bool { return !frozen[v.Node.ID] }
	return len(n.In) > 0 && n.Op.Class != Collective && !n.Accumulates() && !slices.ContainsFunc(n.In, changes)
}

// Updates reports whether a step of the graph changes any state.
func (g *Graph) Updates() bool {
	return slices.ContainsFunc(g.Nodes, func(n *Node) bool { return n.Op == Update })
}
