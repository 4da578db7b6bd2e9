package ir

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
)

// MaxParts bounds the parts of one model.
const MaxParts = 1 << 13

// flopsPerByte is about what a GPU can compute while it moves a byte. The cuts must not depend on the
// target, since a traced job may be compiled for any.
const flopsPerByte = 200

// A ModelPart takes the number of a micro-batch and the results of the part before it. The last one's
// result is the loss.
type ModelPart func(index *Value, in []*Value) []*Value

// A cutting is what every stage must know of the others. It is worked out once for a whole trace.
type cutting struct {
	shape  pipeline.Shape
	parts  []partSurvey
	bounds []int // chunk c is parts[bounds[c]:bounds[c+1]]
	calls  [][][]pipeline.Task
	// holders gives, by a state's name, the stages that read it, ascending.
	holders map[string][]int
	reached map[string]bool // the states that get a gradient, by name
}

// A partSurvey is what tracing a part's forward pass has shown.
type partSurvey struct {
	in     []Type
	draws  uint64 // the random tensors of this part
	states []string
	flows  []gradientFlow // one for each result
}

// cutModel surveys the parts and deals them to the stages.
func (b *Builder) cutModel(shape pipeline.Shape, parts []ModelPart) *cutting {
	c := &cutting{shape: shape, calls: shape.Calls(), holders: map[string][]int{}}
	costs := make([]float64, len(parts))
	var in []Type
	for i, part := range parts {
		survey := partSurvey{in: in}
		in, costs[i] = b.survey(&survey, part)
		c.parts = append(c.parts, survey)
	}
	c.reached = reachedStates(c.parts)
	c.bounds = pipeline.Balance(costs, shape.Chunks())
	for chunk := range shape.Chunks() {
		stage := shape.StageOf(chunk)
		for _, part := range c.parts[c.bounds[chunk]:c.bounds[chunk+1]] {
			for _, name := range part.states {
				if at, known := slices.BinarySearch(c.holders[name], stage); !known {
					c.holders[name] = slices.Insert(c.holders[name], at, stage)
				}
			}
		}
	}
	return c
}

// survey traces one part on stand-ins for its inputs, and then takes it out of the graph again.
func (b *Builder) survey(s *partSurvey, part ModelPart) (out []Type, cost float64) {
	g, loop := b.graph, b.loop
	first, values := len(g.Nodes), g.Values
	standIn := func(t Type) *Value { return b.emit(Recv, nil, nil, []Type{t}).Out[0] }
	in := make([]*Value, len(s.in))
	for i, t := range s.in {
		in[i] = standIn(t)
	}
	b.loop.index = standIn(Type{DType: I64})
	results := part(b.loop.index, in)
	for _, v := range results {
		b.requireAtHand(v, b.Pos)
		s.flows = append(s.flows, flowFrom(v, in))
		out = append(out, v.Type)
		out[len(out)-1].Partial = nil
	}

	seen := map[*Node]bool{}
	var findStates func(n *Node)
	findStates = func(n *Node) {
		for _, v := range n.In {
			b.requireAtHand(v, n.Pos)
			if from := v.Node; from.ID < first && !seen[from] {
				if seen[from] = true; from.Op == State {
					s.states = append(s.states, from.Name())
				}
				findStates(from)
			}
		}
	}
	findStates(&Node{In: results}) // A part may hand on a state without computing anything from it.
	for _, n := range g.Nodes[first:] {
		if findStates(n); n.Launches() && n.Op.Class != Collective {
			cost += max(n.Flops(), flopsPerByte*n.Bytes())
		}
		for _, v := range n.Out {
			delete(b.source, v)
		}
	}
	s.draws = b.loop.draws - loop.draws
	g.Nodes, g.Values, b.loop = g.Nodes[:first], values, loop
	clear(b.reshards)
	return out, cost
}

// requireAtHand refuses a value of a part that was surveyed earlier, which may be on another stage.
func (b *Builder) requireAtHand(v *Value, pos string) {
	if n := v.Node; n.ID >= len(b.graph.Nodes) || b.graph.Nodes[n.ID] != n {
		b.Pos = pos
		b.Fail("pipeline: a part uses a value that another part made (%s); pass it on as a result", n.Pos)
	}
}
