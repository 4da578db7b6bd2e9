package plan

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A trace of attention grows with cp, so the outlines of those wider than this are scaled from a narrower one's.
const wideContext = 128

// An outline is what a trace of a layer or two, with no pass run on it, tells of a split. It costs far less than a
// sample, and keeps the samples from being spent on splits that cannot win.
type outline struct {
	// share is the part of a layer's state that one rank holds. Only the experts' part is divided by ep.
	share float64
	// exchange is the seconds for which one sequence's activations travel in a layer, and reduction those for which
	// the gradients of its replicated weights do.
	exchange, reduction float64
	// refusal says why the model cannot be split so, such as ep without experts.
	refusal error
}

func (s *search) outline(sizes split) outline {
	if _, known := s.outlines[sizes]; !known {
		s.outlines[sizes] = s.traceOutline(sizes)
	}
	return s.outlines[sizes]
}

// roughOutline is no worse than a mesh's outline. It leaves out cp, so that few traces serve all meshes.
func (s *search) roughOutline(m Mesh) outline {
	o := s.outline(split{m[ep], 1, m[tp]})
	o.exchange /= float64(m[cp])
	return o
}

// outlineOfEnds is for the embedding and the head, which have no experts.
func outlineOfEnds(m Mesh) outline { return outline{share: 1 / float64(m[tp])} }

// expertShare is the part of a layer's state that belongs to its experts.
func (s *search) expertShare() float64 {
	if halved := s.outline(split{2, 1, 1}); halved.refusal == nil {
		return 2 * (1 - halved.share)
	}
	return 0
}

func (s *search) traceOutline(sizes split) outline {
	l := oneRank
	l.Mesh[ep], l.Mesh[cp], l.Mesh[tp] = sizes[0], sizes[1], sizes[2]
	o := outline{share: 1 / float64(l.Mesh[ep]*l.Mesh[tp])}
	if l.Mesh.axes() == 0 {
		return o
	}
	// What the model refuses of one axis alone, it refuses with any others.
	for _, alone := range []split{{l.Mesh[ep], 1, 1}, {1, 1, l.Mesh[tp]}} {
		if alone != sizes && s.outline(alone).refusal != nil {
			o.refusal = s.outline(alone).refusal
			return o
		}
	}
	ways := divisors(l.Mesh[cp])
	if i, _ := slices.BinarySearch(ways, wideContext); i < len(ways)-1 {
		return s.widened(sizes, ways[i])
	}
	depth := min(shallow, s.Layers)
	job, err := s.Trace(l, l.Mesh[ep], depth)
	if err != nil {
		o.refusal = err
		return o
	}

	g, pricer, one := job.Programs[job.ProgramOf(0)], s.Target.Pricer(0), s.one[s.ladder[0]]
	roles, state := lir.Roles(g), -one.ends.state/float64(l.Mesh[tp])
	for _, n := range g.Nodes {
		switch {
		case n.Op == ir.State:
			state += float64(n.Out[0].Bytes())
		case n.Op.Class != ir.Collective || len(n.Out) == 0:
		case roles[n.Out[0].ID] == lir.Gradient:
			o.reduction += pricer.Seconds(n) / float64(depth)
		case n.Layer != ir.NoLayer:
			o.exchange += pricer.Seconds(n) / float64(depth)
		}
	}
	o.share = min(max(state/float64(depth)/max(one.layer.state, 1), o.share), 1)
	// The ends' gradients are among those reduced.
	o.reduction *= o.share * one.layer.weights / max(o.share*one.layer.weights+one.ends.weights/float64(l.Mesh[tp]*depth), 1)
	return o
}

// widened scales the outline of a split with a narrower cp. Every rank still gathers all the keys, but what ep and tp
// exchange shrinks with its share of the tokens.
func (s *search) widened(sizes split, narrower int) outline {
	o, others := s.outline(split{sizes[0], narrower, sizes[2]}), s.outline(split{sizes[0], 1, sizes[2]}).exchange
	o.exchange = max(o.exchange-others/float64(narrower), 0) + others/float64(sizes[1])
	return o
}

// refuses says why the model cannot take a mesh, or returns nil. It rules out most of the meshes of a large cluster.
func (s *search) refuses(m Mesh) error {
	if m[pp] > 1 && s.pipelineRefusal() != nil {
		return s.pipelineRefusal()
	}
	return s.roughOutline(m).refusal
}
