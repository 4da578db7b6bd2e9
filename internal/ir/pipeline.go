package ir

import (
	"fmt"
	"slices"
)

// MaxRuns bounds a pipeline's sections times its trips.
const MaxRuns = 1 << 20

// A Pipeline is a stretch of sections that all run equally often, in the order that Calls gives. The
// k-th run of one reads the values of the k-th run of another, however many runs lie between. So a
// stage's forward and backward passes are each traced once, for all micro-batches.
//
// A Pipeline does not change once its graph is finished.
type Pipeline struct {
	First int      // the index of its first section
	Names []string // of its sections
	// Calls are groups of sections, counted from First. A group is launched as one block, so its
	// sections overlap where their data allows.
	Calls [][]int

	runs [][]int32 // by section, counted from First: the call in which each trip runs
}

// Has reports whether a section is in the pipeline, which may be nil.
func (p *Pipeline) Has(section int) bool { return p != nil && section >= p.First && section < p.End() }

// End is the index of the section that follows.
func (p *Pipeline) End() int { return p.First + len(p.Names) }

// Trips is how often each section runs.
func (p *Pipeline) Trips() int { return len(p.runs[0]) }

// EdgeCalls lists, ascending, the calls in which some section runs for the first or the last time.
func (p *Pipeline) EdgeCalls() (calls []int) {
	for _, runs := range p.runs {
		calls = append(calls, int(runs[0]), int(runs[len(runs)-1]))
	}
	slices.Sort(calls)
	return slices.Compact(calls)
}

// InFlight is the most values at once that runs of one section have made and the readers still need.
// A value is held for the whole of the calls at both ends.
func (p *Pipeline) InFlight(maker int, readers []int) (most int) {
	made, oldest := p.runs[maker-p.First], 0
	for trip, call := range made {
		for !slices.ContainsFunc(readers, func(s int) bool { return p.runs[s-p.First][oldest] >= call }) {
			oldest++
		}
		most = max(most, trip-oldest+1)
	}
	return most
}

func (p *Pipeline) equal(q *Pipeline) bool {
	if p == nil || q == nil {
		return p == q
	}
	return p.First == q.First && slices.EqualFunc(p.Calls, q.Calls, slices.Equal)
}

// Loops reports whether a section is the body of a loop or part of a pipeline.
func (g *Graph) Loops(section int) bool { return g.Repeats[section] > 1 || g.Pipeline.Has(section) }

// LoopEnds gives, by section, the ID of the last node of the loop or pipeline that it is part of. What
// a section reads from outside must last until then.
func (g *Graph) LoopEnds() []int {
	ends := make([]int, len(g.Repeats))
	for _, n := range g.Nodes {
		ends[n.Section] = n.ID
	}
	if p := g.Pipeline; p != nil {
		piped := ends[p.First:p.End()]
		copy(piped, slices.Repeat([]int{slices.Max(piped)}, len(piped)))
	}
	return ends
}

// Carries reports whether a section reads v from the same trip of another section of its pipeline.
func (g *Graph) Carries(v *Value, section int) bool {
	from := v.Base().Node
	return from.Section != section && g.Pipeline.Has(section) && g.Pipeline.Has(from.Section) && from.Launches()
}

// reachable reports whether a section may read v. Only sums leave a loop, and only when it has ended.
func (g *Graph) reachable(v *Value, section int) bool {
	if from := v.Node.Section; from == section || !g.Loops(from) {
		return true
	} else if g.Pipeline.Has(from) && g.Pipeline.Has(section) {
		return !v.Base().Node.Accumulates()
	}
	return v.Node.Accumulates()
}

// EachCall visits what a step runs, in order: some sections, a number of times.
func (g *Graph) EachCall(visit func(sections []int, times int64)) {
	p := g.Pipeline
	for section, times := range g.Repeats {
		if !p.Has(section) {
			visit([]int{section}, times)
		} else if section == p.First {
			var sections []int
			for _, call := range p.Calls {
				sections = sections[:0]
				for _, s := range call {
					sections = append(sections, p.First+s)
				}
				visit(sections, 1)
			}
		}
	}
}

// beginPipeline starts a pipeline with no sections yet.
func (b *Builder) beginPipeline() {
	if b.graph.Pipeline != nil {
		b.Fail("pipeline: a program has at most one")
	}
	b.graph.Pipeline = &Pipeline{First: len(b.graph.Repeats)}
}

func (b *Builder) beginPipedSection(name string, trips int64) {
	p := b.graph.Pipeline
	if p.Names = append(p.Names, name); int64(len(p.Names))*trips > MaxRuns {
		b.Fail("pipeline: its sections times its trips are past the limit of %d", MaxRuns)
	}
	b.BeginSection(trips)
}

func (b *Builder) endPipeline() {
	p := b.graph.Pipeline
	p.runs = make([][]int32, len(p.Names))
	for i, call := range p.Calls {
		for _, s := range call {
			p.runs[s] = append(p.runs[s], int32(i))
		}
	}
	b.BeginSection(1)
	if err := b.graph.checkCalls(); err != nil {
		b.Fail("pipeline: %v", err)
	}
}

// checkCalls holds the calls to running each section once a trip, after the sections that it reads.
func (g *Graph) checkCalls() error {
	p := g.Pipeline
	if p == nil {
		return nil
	}
	sources := make([][]int, len(p.Names))
	for _, n := range g.Nodes {
		for _, v := range n.In {
			if s, from := n.Section-p.First, v.Base().Node.Section-p.First; g.Carries(v, n.Section) && !slices.Contains(sources[s], from) {
				sources[s] = append(sources[s], from)
			}
		}
	}
	done := make([]int64, len(p.Names))
	for _, call := range p.Calls {
		for _, s := range call {
			for _, from := range sources[s] {
				if done[from] <= done[s] {
					return fmt.Errorf("trip %d of section %s is called before that of %s, which it reads", done[s], p.Names[s], p.Names[from])
				}
			}
			done[s]++
		}
	}
	for s, count := range done {
		if trips := g.Repeats[p.First+s]; count != trips {
			return fmt.Errorf("section %s is called %d times, not %d", p.Names[s], count, trips)
		}
	}
	return nil
}
