package report

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A curve follows one rank's memory.
type curve struct {
	graph *ir.Graph
	usage lir.Usage
	track *track
	// By section: the launch that opens it, and how often it has begun and ended.
	opener       []*ir.Node
	begun, ended []int64
}

func newCurve(g *ir.Graph, usage lir.Usage, k *track) *curve {
	sections := len(g.Repeats)
	return &curve{
		graph: g, usage: usage, track: k,
		opener: make([]*ir.Node, sections), begun: make([]int64, sections), ended: make([]int64, sections),
	}
}

// follow takes in one trip of a block. A run of a section is taken to end when another begins.
func (c *curve) follow(spans []perf.Span, shift float64) {
	pipeline := c.graph.Pipeline
	piped := slices.ContainsFunc(spans, func(s perf.Span) bool { return pipeline.Has(s.Instr.Node.Section) })
	var kept lir.ByRole
	for _, s := range spans {
		n := s.Instr.Node
		// What was woven into the pipeline from outside has its level for the place that it came from.
		if !inGraph(c.graph, n) || piped && !pipeline.Has(n.Section) {
			continue
		}
		if c.opener[n.Section] == nil {
			c.opener[n.Section] = n
		}
		if piped && c.opener[n.Section] == n {
			copy(c.ended, c.begun)
			c.begun[n.Section]++
			kept = c.kept()
		}
		if s.Instr.Stream == lir.ComputeStream {
			level := Level{s.Start + shift, c.usage.Live[n.ID]}
			for role, bytes := range kept {
				level.Bytes[role] += bytes
			}
			c.track.level(level)
		}
	}
}

// kept is what the pipeline holds for its micro-batches in flight.
func (c *curve) kept() (kept lir.ByRole) {
	for _, k := range c.usage.Kept {
		freed := c.begun[k.Maker]
		for _, reader := range k.Readers {
			freed = min(freed, c.ended[reader])
		}
		for role, bytes := range k.Bytes {
			kept[role] += (c.begun[k.Maker] - freed) * bytes
		}
	}
	return kept
}
