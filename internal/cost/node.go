package cost

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	// kernelGap is the least that a launch inside a CUDA graph takes, in seconds.
	kernelGap = 2.5e-6
	// streamingEfficiency is the share of the memory's peak bandwidth that a kernel sustains.
	streamingEfficiency = 0.85
	// plainEfficiency is the share of their peak that f32 and f64 arithmetic sustain.
	plainEfficiency = 0.7
	// groupedEfficiency is what our grouped matmul sustains, as a share of what the library's plain one does.
	groupedEfficiency = 0.46
	// matMulTile is the edge of the output tile that one multiprocessor works on.
	matMulTile = 128
)

// CopySeconds is the duration of a kernel that only moves so many bytes, reads and writes together.
func (g GPU) CopySeconds(bytes float64) float64 {
	return kernelGap + bytes/(g.MemoryBandwidth*streamingEfficiency)
}

// KernelSeconds is the duration of a node's kernel on an otherwise idle GPU: that of its
// arithmetic or of its memory traffic, whichever is longer.
func (g GPU) KernelSeconds(n *ir.Node) float64 {
	seconds := g.CopySeconds(n.Bytes())
	if flops := n.Flops(); flops > 0 {
		seconds = max(seconds, kernelGap+flops/g.sustainedFlops(n))
	}
	return seconds
}

func (g GPU) sustainedFlops(n *ir.Node) float64 {
	rate := g.BF16Flops * g.MatmulEfficiency
	switch dtype := n.In[0].Type.DType; {
	case dtype == ir.F64:
		rate = g.F64Flops * plainEfficiency
	case ir.Wide(dtype) == dtype:
		rate = g.F32Flops * plainEfficiency
	case n.Op == ir.Attention || n.Op == ir.AttentionGrad:
		rate = g.BF16Flops * g.AttentionEfficiency
	case n.Op == ir.GroupedMatMul || n.Op == ir.GroupedOuter:
		rate *= groupedEfficiency
	}
	if n.Op == ir.MatMul {
		// On average the last wave of tiles is half empty. Libraries split a long inner dimension to
		// make more tiles.
		shape, inner := n.Out[0].Local, n.In[0].Local[len(n.In[0].Local)-1]
		r := len(shape) - 2
		tiles := float64(ir.Product(shape[:r])*ir.CeilDiv(shape[r], matMulTile)*ir.CeilDiv(shape[r+1], matMulTile)) *
			max(1, float64(inner)/2048)
		rate *= tiles / (tiles + float64(g.Multiprocessors)/2)
	}
	return rate
}

// A Pricer prices the nodes of one rank's program.
type Pricer struct {
	Target
	rank       int
	groups     []ir.Group
	placements []Placement
}

// Pricer returns a pricer for the given rank.
func (t Target) Pricer(rank int) *Pricer { return &Pricer{Target: t, rank: rank} }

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
	}
	return p.GPU.KernelSeconds(n)
}

// Resized is the duration of a collective like n, had it the given volume and number of operands.
func (p *Pricer) Resized(n *ir.Node, bytes int64, operands int) float64 {
	if !n.Transfers() {
		return p.GroupedSeconds(collectiveKinds[n.Op], bytes, operands, p.placement(n.Attrs.Group))
	}
	farthest := Placement{Ranks: 2, Nodes: 1}
	for _, peer := range slices.Concat(n.Attrs.To, n.Attrs.From) {
		if other := peer.Of(p.rank); other != p.rank {
			farthest.Nodes = max(farthest.Nodes, p.Place([]int{p.rank, other}).Nodes)
		}
	}
	return p.GroupedSeconds(SendRecv, bytes, operands, farthest)
}

func (p *Pricer) placement(group ir.Group) Placement {
	i := slices.IndexFunc(p.groups, group.Equal)
	if i < 0 {
		i = len(p.groups)
		p.groups, p.placements = append(p.groups, group), append(p.placements, p.Place(group.Members(p.rank)))
	}
	return p.placements[i]
}

// Slowdown is how many times longer a kernel takes beside so many running collectives, each of which
// holds some multiprocessors.
func (g GPU) Slowdown(collectives int) float64 {
	return float64(g.Multiprocessors) / float64(max(g.Multiprocessors-collectives*g.CommMultiprocessors, g.Multiprocessors/2, 1))
}

// Reserve is the device memory outside the arena: the CUDA context with the libraries' code, and
// NCCL's buffers for so many communicators.
func Reserve(communicators int) int64 { return 1<<30 + int64(communicators)*(512<<20) }
