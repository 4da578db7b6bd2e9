package lockstep

import (
	"fmt"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/runtime"
)

// Routing says how a step's tokens were spread over the ranks that hold the experts; see [runtime.Routing].
type Routing runtime.Routing

// Routing describes the latest step of a job from graph.TraceForImbalance. It is zero for any other.
func (s *Session) Routing() Routing { return Routing(s.runtime().Routing()) }

// routingAssumptions say what an estimate takes a mixture's routing to be.
func (p *Program) routingAssumptions() []string {
	job := p.result.Job
	routes := func(g *ir.Graph) bool {
		return slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.GroupedMatMul })
	}
	if !slices.ContainsFunc(job.Programs, routes) {
		return nil
	}
	if math.IsInf(job.Imbalance(), 1) {
		return []string{"routing is balanced, so every rank's experts get as many rows as it sends; exchanges are priced with their padding"}
	}
	assumes := fmt.Sprintf("the routing's imbalance is %.4g: the busiest rank's experts get that multiple of an even share, "+
		"and exchanges are priced at that size, padding included", min(job.Imbalance(), job.Routing.Worst))
	if p.result.LastResort() != nil {
		assumes += "; a step with more is redone by a roomier and slower program, which the peak memory covers"
	}
	return []string{assumes}
}

// exposedExchange is the seconds for which the slowest rank waits for the experts' tokens.
func (e Estimate) exposedExchange() (seconds float64) {
	for _, x := range e.Exposed {
		if x.Op == ir.AllToAll.Name && x.Axis == "ep" {
			seconds += x.Seconds
		}
	}
	return seconds
}
