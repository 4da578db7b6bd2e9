package cost

import "github.com/lockstep-ml/lockstep/internal/ir"

// frameworkSeconds is the duration of a node's kernels in the target's Framework.
func (p *Pricer) frameworkSeconds(n *ir.Node) float64 {
	work := p.Framework.Work(n)
	return p.hostStretch * (p.slowClock*work.Arithmetic + work.Other)
}

// Workspace is the working memory that the target's Framework needs for a node, or 0 if there is none.
func (t Target) Workspace(n *ir.Node) int64 {
	if t.Framework == nil {
		return 0
	}
	return t.Framework.Work(n).Workspace
}
