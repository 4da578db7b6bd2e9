// Package simulate plays a plan on the cost model, stream by stream.
//
// The functions here take the compiler's own types. From another program, call fake.Simulate.
package simulate

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// Plan plays one step, and returns each program's view of it. Each block is played once, as if its peers
// were always ready; then the programs are played together, to find where they are not.
func Plan(plan *lir.Plan, target cost.Target) []perf.Step {
	count := len(plan.Programs)
	steps, plays := make([]perf.Step, count), make([][]*play, count)
	for i, ranks := range plan.Job.Ranks() {
		steps[i], plays[i] = alone(plan.Programs[i], plan.Job.Mesh, target.Pricer(ranks[0]))
	}
	if count == 1 {
		return steps
	}
	end := together(plan, plays, target.GPU.StepLatency, nil)
	for i := range steps {
		steps[i].Seconds, steps[i].BubbleSeconds = end, max(end-steps[i].Seconds, 0)
	}
	return steps
}

// alone plays the step of a rank whose peers keep pace with it. It also returns the plays, by block.
func alone(p *lir.Program, mesh ir.Mesh, pricer *cost.Pricer) (step perf.Step, plays []*play) {
	type cause struct {
		pos, group, because string
		op                  *ir.Op
		stage               ir.Phase
	}
	exposures := map[cause]int{}
	runs := make([]int64, len(p.Blocks))
	for _, call := range p.Schedule {
		runs[call.Block] += call.Times
	}
	pricer.Sustain(load(p, runs, pricer), mesh.Ranks())
	step.Seconds = pricer.GPU.StepLatency
	plays = make([]*play, len(p.Blocks))
	for block, count := range runs {
		if count == 0 {
			continue
		}
		times, play := float64(count), newPlay(p, p.Blocks[block].Instrs, pricer)
		plays[block] = play
		step.Seconds += times * play.run()
		for i, l := range play.launches {
			n := l.instr.Node
			if l.instr.Kind == lir.Launch {
				if n.Phase != ir.Recompute {
					step.Flops += times * n.MeanFlops()
				}
				if pricer.Framework == nil {
					countFallback(&step, l.instr, pricer.GPU.Capability(), times*(l.end-l.start))
				}
				continue
			}
			countTraffic(&step, n, mesh, count)
			step.CommSeconds += times * (l.end - l.start)
			if l.exposed == 0 {
				continue
			}
			key := cause{n.Pos, groupName(n, mesh), play.whyExposed(i), n.Op, n.Phase}
			if _, known := exposures[key]; !known {
				exposures[key] = len(step.Exposures)
				step.Exposures = append(step.Exposures, perf.Exposure{Node: n, Group: key.group, Because: key.because})
			}
			e := &step.Exposures[exposures[key]]
			e.Count, e.Seconds = e.Count+count, e.Seconds+times*l.exposed
			if n.Why != "" && !slices.Contains(e.Reasons, n.Why) {
				e.Reasons = append(e.Reasons, n.Why)
			}
			step.ExposedSeconds += times * l.exposed
		}
	}
	slices.SortStableFunc(step.Exposures, func(a, b perf.Exposure) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return step, plays
}

// load is the work of a step, which sets the clock that the GPU can sustain.
func load(p *lir.Program, runs []int64, pricer *cost.Pricer) (l cost.Load) {
	for block, count := range runs {
		for i := 0; count > 0 && i < len(p.Blocks[block].Instrs); i++ {
			switch in := &p.Blocks[block].Instrs[i]; in.Kind {
			case lir.Launch:
				l.Add(&pricer.Target, in, float64(count))
			case lir.Communicate:
				l.Communicate(&pricer.GPU, float64(count)*pricer.Seconds(in.Node), in.Stream == lir.ComputeStream)
			}
		}
	}
	return l
}

func groupName(n *ir.Node, mesh ir.Mesh) string {
	if n.Transfers() {
		return peerGroup(n.Transfer().Peers()[0], mesh)
	}
	return mesh.GroupName(n.Collective().Group)
}

func peerGroup(p ir.Peer, mesh ir.Mesh) string {
	if p.Relative() {
		return mesh.PartName(p.Along)
	}
	return mesh.GroupName(ir.Group{Ranks: []int{p.Offset}})
}

func countTraffic(s *perf.Step, n *ir.Node, mesh ir.Mesh, times int64) {
	add := func(op *ir.Op, group string, bytes int64) {
		i := slices.IndexFunc(s.Traffic, func(t perf.Traffic) bool { return t.Op == op.Name && t.Group == group })
		if i < 0 {
			i, s.Traffic = len(s.Traffic), append(s.Traffic, perf.Traffic{Op: op.Name, Group: group})
		}
		s.Traffic[i].Count += times
		s.Traffic[i].Bytes += times * bytes
	}
	switch {
	case n.Op == ir.Barrier: // which NCCL runs as an all-reduce
		add(ir.AllReduce, groupName(n, mesh), 0)
	case !n.Transfers():
		add(n.Op, groupName(n, mesh), n.Volume())
	}
	for i, peer := range n.Transfer().To {
		add(ir.Send, peerGroup(peer, mesh), n.In[i].Bytes())
	}
	for i, peer := range n.Transfer().From {
		add(ir.Recv, peerGroup(peer, mesh), n.Out[i].Bytes())
	}
}
