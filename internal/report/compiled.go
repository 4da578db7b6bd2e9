package report

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
	"github.com/lockstep-ml/lockstep/lower"
)

// Simulated is the timeline of the first rank of each program.
func Simulated(plan *lir.Plan, target cost.Target) (*Timeline, error) {
	t, ranks := newTimeline(simulate.Plan(plan, target)[0].Seconds), plan.Job.Ranks()
	recorders, tracks := make([]*recorder, min(len(ranks), maxPrograms)), []*track{}
	for i := range recorders {
		p := plan.Programs[i]
		tracks = append(tracks, newTrack(t, rankName(ranks[i]), p.ArenaBytes, p.Streams, len(recorders)))
		var err error
		if recorders[i], err = newRecorder(tracks[i], p, plan.Job.Programs[i]); err != nil {
			return nil, err
		}
	}
	simulate.Timeline(plan, target, func(run perf.Run) {
		if run.Program < len(recorders) {
			recorders[run.Program].record(run)
		}
	})
	t.finish(tracks, len(ranks))
	return t, nil
}

func rankName(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	return fmt.Sprintf("rank %d, one of %s", ranks[0], humanize.Comma(int64(len(ranks))))
}

// A recorder puts one program's runs on a track.
type recorder struct {
	*track
	graph *ir.Graph
	roles []lir.Role
	curve *curve
}

func newRecorder(k *track, p *lir.Program, g *ir.Graph) (*recorder, error) {
	usage, err := lower.MemoryUsage(p, g)
	r := &recorder{track: k, graph: g, roles: lir.Roles(g), curve: newCurve(g, usage, k)}
	counts := make([]int64, len(p.Blocks))
	for i, block := range p.Blocks {
		for _, in := range block.Instrs {
			if in.Kind == lir.Launch || in.Kind == lir.Communicate {
				counts[i]++
			}
		}
	}
	for _, call := range p.Schedule {
		r.launches += call.Times * counts[call.Block]
	}
	return r, err
}

func (r *recorder) record(run perf.Run) {
	count, trips := int64(len(run.Spans)), run.Times
	if trips > maxUnrolled/max(count, 1)/int64(r.programs) {
		trips = 1
	}
	for trip := range trips {
		shift := float64(trip) * run.Period
		r.curve.follow(run.Spans, shift)
		for _, s := range run.Spans {
			in, span := s.Instr, Span{Start: s.Start + shift, End: s.End + shift, Busy: s.End - s.Start, Launches: 1}
			r.add(in.Stream, r.phase(in), span, func() (string, string, string) { return in.Node.Op.Name, shapes(in), in.Node.Pos })
		}
	}
	if rest := run.Times - trips; rest > 0 {
		for _, s := range run.Spans {
			r.merge(s.Instr.Stream, r.phase(s.Instr), Span{
				Start: s.Start + run.Period, End: s.End + float64(rest)*run.Period,
				Busy: float64(rest) * (s.End - s.Start), Launches: rest,
			})
		}
		r.seen += rest * count
	}
}

func (r *recorder) phase(in *lir.Instr) int {
	switch n := in.Node; {
	case in.Kind == lir.Communicate:
		return commPhase
	case n.Phase == ir.Forward && inGraph(r.graph, n) && len(n.Out) > 0 && r.roles[n.Out[0].ID] <= lir.Optimizer:
		return weightsPhase
	default:
		return int(n.Phase)
	}
}

// inGraph is false for the copies that lowering adds.
func inGraph(g *ir.Graph, n *ir.Node) bool { return n.ID < len(g.Nodes) && g.Nodes[n.ID] == n }

func shapes(in *lir.Instr) string {
	list := func(operands []lir.Operand) string {
		const shown = 3
		var words []string
		for _, o := range operands[:min(len(operands), shown)] {
			words = append(words, ir.Mesh{}.Format(ir.Type{DType: o.DType, Shape: o.Shape}))
		}
		if len(operands) > shown {
			words = append(words, fmt.Sprint(len(operands)-shown, " more"))
		}
		return strings.Join(words, ", ")
	}
	return strings.TrimSpace(list(in.In) + " → " + list(in.Out))
}
