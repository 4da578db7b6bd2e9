// Package cost prices work on a cluster of GPUs, in seconds.
package cost

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/perf"
)

// Target is a cluster of identical nodes.
type Target struct {
	GPU         GPU
	GPUsPerNode int
	// Network is the line rate between nodes, in bytes a second for each GPU.
	Network float64
	// Framework, unless nil, runs the model in place of Lockstep's own kernels. lockstep.Options.Kernels sets it.
	Framework perf.Framework
}

// Placement says how many ranks a group has and over how many nodes they are
// spread. Each rank brings its own network card.
type Placement struct {
	Ranks, Nodes int
}

// Place locates a group of distinct ranks, given in any order. Consecutive
// ranks fill a node; a Target without GPUsPerNode is a single node.
func (t Target) Place(ranks []int) Placement {
	if t.GPUsPerNode <= 0 {
		return Placement{Ranks: len(ranks), Nodes: min(len(ranks), 1)}
	}
	if !slices.IsSorted(ranks) {
		ranks = slices.Sorted(slices.Values(ranks))
	}
	nodes := 0
	for i, rank := range ranks {
		if i == 0 || rank/t.GPUsPerNode != ranks[i-1]/t.GPUsPerNode {
			nodes++
		}
	}
	return Placement{Ranks: len(ranks), Nodes: nodes}
}
