package perf

import "github.com/lockstep-ml/lockstep/internal/ir"

// A Framework prices nodes as the kernels that other software, such as PyTorch, would run for them. A program
// that is compiled for one can be estimated, but not run.
type Framework interface {
	Work(n *ir.Node) Work
}

// Work is what a Framework runs for one node, on an idle GPU at its full clock.
type Work struct {
	// Arithmetic is the seconds of the kernels that use the tensor cores, and Other those of the rest.
	// Host is the CPU's time to launch them all.
	Arithmetic, Other, Host float64
	// Bytes is their memory traffic, and Workspace the memory that they need beyond the node's own values.
	Bytes     float64
	Workspace int64
}

// A Use is how long a collective keeps a rank's link within the node, and its network card, busy.
type Use struct{ Link, Card float64 }

// Stretch is how many times longer a collective with these shares of its duration takes, given the sum of those of
// all that run. Only its own share of the time waits for an oversubscribed link or card.
func (u Use) Stretch(demand Use) float64 {
	return 1 + max(u.Link*(demand.Link-1), u.Card*(demand.Card-1), 0)
}

// AssumedFP8Speedup serves a profile that has no fp8_speedup. It is what an H200 measures; the peaks differ by 2.
const AssumedFP8Speedup = 1.81
