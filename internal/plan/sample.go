package plan

import (
	"errors"
	"math"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/lower"
	"github.com/lockstep-ml/lockstep/passes"
)

// The difference between these two depths gives a layer's load. A lone layer overlaps unlike the rest.
const shallow, deep = 2, 4

// spendingPass is the first that spends spare memory on speed, which a shallow model has too much of.
var spendingPass = slices.Index(passes.Names(), "hoist")

// A load is what a piece of a model asks of one rank.
type load struct {
	seconds float64 // in a step
	update  float64 // the part of seconds that handles weights and not data
	// Bytes: of master weights; of all state; of all that stays through the passes; and of what one
	// micro-batch keeps for its backward pass.
	weights, state, static, kept float64
	// transientGradients is the most bytes of gradients at once, beyond those that stay through the passes.
	transientGradients float64
}

func (a load) plus(times float64, b load) load {
	return load{
		a.seconds + times*b.seconds, a.update + times*b.update, a.weights + times*b.weights,
		a.state + times*b.state, a.static + times*b.static, a.kept + times*b.kept,
		a.transientGradients + times*b.transientGradients,
	}
}

// A sample is the load of each layer, and of the ends: all else, such as the embedding and the loss.
type sample struct {
	layer, ends load
	sharing
}

// sharing is the seconds that a layer's gathers and reductions take, for each micro-batch and once a step.
type sharing struct{ each, once float64 }

// sample compiles a few layers of one stage, and also returns how many nodes that took.
func (p *Problem) sample(l Layout, batch int, mode passes.Mode) (s sample, nodes int, err error) {
	l.Mesh[pp] = 1
	depths := []int{shallow, min(deep, p.Layers)}
	if p.Layers <= shallow {
		depths = []int{p.Layers}
	}
	// The deepest goes first, so that it is compiled while the other is traced.
	var running sync.WaitGroup
	loads, peaks, errs := make([]load, len(depths)), make([]float64, len(depths)), make([]error, len(depths))
	for i, depth := range slices.Backward(depths) {
		job, err := p.Trace(l, batch, depth)
		if err != nil {
			running.Wait()
			return s, nodes, err
		}
		nodes += size(job)
		running.Go(func() { loads[i], peaks[i], errs[i] = p.measure(job, mode) })
	}
	running.Wait()
	if err := errors.Join(errs...); err != nil {
		return s, nodes, err
	}
	last := len(loads) - 1
	if added := loads[last].plus(-1, loads[0]); added.seconds > 0 {
		// The whole model's peak may lie elsewhere than at the turn.
		added.static = max(added.static, peaks[last]-peaks[0]-added.kept, added.static+added.transientGradients-added.kept)
		s.layer = load{}.plus(1/float64(depths[last]-depths[0]), added)
	} else { // the depth makes no difference, so the sample is the whole model
		s.layer, depths[last] = load{}.plus(1/float64(p.Layers), loads[last]), p.Layers
	}
	s.ends = loads[last].plus(-float64(depths[last]), s.layer)
	s.ends.seconds = max(s.ends.seconds, 0)
	s.ends.static += peaks[last] - loads[last].static - loads[last].kept
	return s, nodes, nil
}

func size(job *ir.Job) (nodes int) {
	for _, g := range job.Programs {
		nodes += len(g.Nodes)
	}
	return nodes
}

// measure compiles and simulates rank 0's program with memory to spare. The peak is the least that it needs.
func (p *Problem) measure(job *ir.Job, mode passes.Mode) (total load, peak float64, err error) {
	g, pricer := job.Programs[job.ProgramOf(0)].Clone(), p.Target.Pricer(0)
	config := &passes.Config{
		Pricer: pricer, Recompute: passes.Recompute{Mode: mode}, Ceiling: math.MaxInt64 / 2, Disable: p.Disable, Force: p.Force,
	}
	passes.Run(g, config, 0, spendingPass)
	peak = float64(passes.LivePeak(g))
	roles := lir.Roles(g)
	total = atTurn(g, roles)
	for _, n := range g.Nodes {
		if n.Launches() && len(n.Out) > 0 && (roles[n.Out[0].ID] == lir.Parameter || roles[n.Out[0].ID] == lir.Optimizer) {
			total.update += pricer.Seconds(n)
		}
	}
	if !slices.Contains(p.Force, "hoist") { // It acts on the layers at a pass's edges, so it must not count for each layer.
		config.Disable = append(slices.Clip(p.Disable), "hoist")
	}
	passes.Run(g, config, spendingPass, len(passes.Names()))
	program, err := lower.Graph(g, job.TransferGroup(), p.Target)
	if err != nil {
		return total, 0, err
	}
	usage, err := lower.MemoryUsage(program, g)
	if err != nil {
		return total, 0, err
	}
	var gradients int64
	for _, live := range usage.Live {
		gradients = max(gradients, live[lir.Gradient])
	}
	total.transientGradients += float64(gradients)
	alone := &ir.Job{Mesh: job.Mesh, Programs: []*ir.Graph{g}}
	total.seconds = simulate.Plan(&lir.Plan{Job: alone, Programs: []*lir.Program{program}}, p.Target)[0].Seconds
	return total, peak, nil
}

// atTurn sums the memory that is live where the last micro-batch turns from its forward pass to its backward pass.
func atTurn(g *ir.Graph, roles []lir.Role) (total load) {
	turn, trip := len(g.Nodes), -1
	for _, n := range g.Nodes {
		if n.Phase == ir.Backward && n.Trip > trip && n.Flops() > 0 {
			turn, trip = n.ID, n.Trip
		}
	}
	needed := make([]bool, g.Values)
	for _, n := range g.Nodes[turn:] {
		for _, v := range n.In {
			needed[v.Base().ID] = true
		}
	}
	for _, n := range g.Nodes {
		for _, v := range n.Out {
			switch bytes := float64(v.Bytes()); {
			case n.Op == ir.State:
				total.state, total.static = total.state+bytes, total.static+bytes
				if roles[v.ID] == lir.Parameter {
					total.weights += bytes
				}
			case n.ID >= turn || !needed[v.ID]:
			case roles[v.ID] == lir.Activation:
				total.kept += bytes
			case roles[v.ID] == lir.Gradient:
				total.static, total.transientGradients = total.static+bytes, total.transientGradients-bytes
			default:
				total.static += bytes
			}
		}
	}
	return total
}
