package cost

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A Pricer prices the nodes of one rank's program, for the compiler. From another program, call Target.OpSeconds
// and Target.CollectiveSeconds.
type Pricer struct {
	Target
	rank      int
	slowClock float64 // how many times longer arithmetic takes than at the full clock
	// hostStretch is how many times longer a Framework's kernels take because the host launches them too slowly.
	hostStretch float64
	groups      []ir.Group
	placements  []Placement
}

// usualLoad is the power that training asks for, as a share of what the tensor cores draw at their peak.
const usualLoad = 0.75

// Pricer returns a pricer for the given rank, at the clock of a usual training step and on a busy network.
func (t Target) Pricer(rank int) *Pricer {
	t.Network *= t.GPU.FabricEfficiency
	return &Pricer{Target: t, rank: rank, slowClock: t.GPU.SlowClock(usualLoad), hostStretch: 1}
}

// Sustain sets the clock to what the slowest of so many GPUs holds under the load.
func (p *Pricer) Sustain(l Load, gpus int) {
	if l.seconds > 0 {
		deviations := math.Sqrt(2 * math.Log(float64(gpus))) // of the largest of so many normal draws
		paced := max(l.seconds, l.host)
		p.slowClock, p.hostStretch = p.GPU.SlowClock(l.energy/paced)*(1+p.GPU.ClockSpread*deviations), paced/l.seconds
	}
}

var collectiveKinds = map[*ir.Op]Collective{
	ir.AllReduce: AllReduce, ir.AllGather: AllGather, ir.ReduceScatter: ReduceScatter, ir.AllToAll: AllToAll,
	ir.Broadcast: Broadcast, ir.Reduce: Reduce, ir.Barrier: AllReduce,
}

// Seconds is the duration of a node when nothing else runs, and once its peers have arrived.
func (p *Pricer) Seconds(n *ir.Node) float64 {
	switch {
	case !n.Launches():
		return 0
	case n.Op.Class == ir.Collective:
		return p.Resized(n, n.Volume(), max(len(n.In), len(n.Out), 1))
	case p.Framework != nil:
		return p.frameworkSeconds(n)
	}
	return p.GPU.kernelSeconds(n, kernels.Select(n, p.GPU.Capability()).Price, p.slowClock)
}

// InstrSeconds is Seconds for a launch or a collective of a Program, whose kernel is selected already.
func (p *Pricer) InstrSeconds(in *lir.Instr) float64 {
	if in.Kind == lir.Launch && p.Framework == nil {
		return p.GPU.kernelSeconds(in.Node, kernels.Of(in).Price, p.slowClock)
	}
	return p.Seconds(in.Node)
}

// Resized is the duration of a collective like n, had it the given volume and number of operands.
func (p *Pricer) Resized(n *ir.Node, bytes int64, operands int) float64 {
	kind, placement := p.locate(n)
	return p.groupedSeconds(kind, bytes, operands, placement)
}

// Shares is the part of a collective's seconds for which it keeps the link and the card busy.
func (p *Pricer) Shares(n *ir.Node, seconds float64) perf.Use {
	if seconds == 0 {
		return perf.Use{}
	}
	kind, placement := p.locate(n)
	u := p.use(kind, n.Volume(), placement)
	return perf.Use{Link: min(u.Link/seconds, 1), Card: min(u.Card/seconds, 1)}
}

func (p *Pricer) locate(n *ir.Node) (Collective, Placement) {
	if !n.Transfers() {
		return collectiveKinds[n.Op], p.placement(n.Collective().Group)
	}
	farthest := Placement{Ranks: 2, Nodes: 1}
	for _, peer := range n.Transfer().Peers() {
		if other := peer.Of(p.rank); other != p.rank {
			farthest.Nodes = max(farthest.Nodes, p.Place([]int{p.rank, other}).Nodes)
		}
	}
	return SendRecv, farthest
}

func (p *Pricer) placement(group ir.Group) Placement {
	i := slices.IndexFunc(p.groups, group.Equal)
	if i < 0 {
		i = len(p.groups)
		p.groups, p.placements = append(p.groups, group), append(p.placements, p.Place(group.Members(p.rank)))
	}
	return p.placements[i]
}
