package runtime

import (
	"strings"

	"github.com/lockstep-ml/lockstep/internal/lir"
)

// Routing says how a step's tokens were spread over the ranks that hold the experts. See docs/experts.md.
type Routing struct {
	// Imbalance is the load of the step's fullest exchange, as a multiple of its even share.
	Imbalance float64
	// Room is the imbalance that the program which completed the step has room for. It may be +Inf.
	Room float64
	// Redone counts the attempts at the step that overflowed before that. They changed nothing.
	Redone int
}

// Routing describes the latest step of a job from graph.TraceForImbalance, alike on all ranks. It is zero for
// any other job, before the first step, and on Fake and Rehearsal.
func (s *Session) Routing() Routing { return Routing(s.inner.Routed()) }

// fingerprints identifies the roomier plans, on which ranks must agree too.
func fingerprints(roomier []*lir.Plan) string {
	var each []string
	for _, plan := range roomier {
		each = append(each, plan.Fingerprint())
	}
	return strings.Join(each, " ")
}
