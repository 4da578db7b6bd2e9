package cost

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

const (
	// matMulTile is the edge of the output tile that one multiprocessor works on.
	matMulTile = 128
	// matMulGrain is what a tensor-core kernel rounds a short edge of its output up to. From longEdge on,
	// it takes whole tiles.
	matMulGrain, longEdge = 32, 1024
	// splitInner is the length into which libraries cut a long inner dimension when tiles are few.
	splitInner = 2048
)

// CopySeconds is the duration of a kernel that only moves so many bytes, reads and writes together.
func (g GPU) CopySeconds(bytes float64) float64 {
	return g.KernelLatency + bytes/(g.MemoryBandwidth*g.StreamEfficiency)
}

// Capability is what kernels are selected for. A profile that gives none gets kernels that run on any GPU
// with bf16.
func (g *GPU) Capability() kernels.Capability {
	return cmp.Or(kernels.Capability(g.ComputeCapability), kernels.Ampere)
}

// kernelSeconds is the duration of a node's kernel on an otherwise idle GPU, whose arithmetic takes
// slowClock times as long as at the full clock.
func (g *GPU) kernelSeconds(n *ir.Node, price kernels.Price, slowClock float64) float64 {
	flops, traffic := n.Flops(), n.Bytes()/g.MemoryBandwidth
	switch {
	case price.Class == kernels.Stream:
		return g.KernelLatency + traffic/g.StreamEfficiency
	case flops == 0:
		return g.ReductionLatency + traffic/g.ReductionEfficiency
	}
	latency := g.MatmulLatency
	if price.Class == kernels.Attention || price.Class == kernels.AttentionGrad {
		latency = g.AttentionLatency
	}
	rate := g.rate(n, price.Class, flops) * cmp.Or(price.Efficiency, 1)
	spare := n.SpareBytes() / g.MemoryBandwidth
	arithmetic, memory := slowClock*flops/rate, (traffic-spare)/g.StreamEfficiency
	if price.Class == kernels.MatMul && isThin(n) {
		memory = (traffic - spare) / g.ReductionEfficiency
	}
	return latency + spare/g.ReductionEfficiency + max(arithmetic, memory) + g.MemoryExposure*min(arithmetic, memory)
}

// isThin reports whether some edge of a product is under half a tile. Its kernel then measures as a reduction does.
func isThin(n *ir.Node) bool {
	left, out := n.In[0].Local, n.Out[0].Local
	return min(left[len(left)-1], out[len(out)-2], out[len(out)-1]) < matMulTile/2
}

func usesTensorCores(n *ir.Node, class kernels.Class) bool {
	return class != kernels.Scalar && len(n.In) > 0 && ir.Wide(n.In[0].Type.DType) != n.In[0].Type.DType
}

// rate is the flops a second that a class of kernels reaches on the node, at the full clock.
func (g *GPU) rate(n *ir.Node, class kernels.Class, flops float64) float64 {
	rate := g.F32Flops * g.F32Efficiency
	switch {
	case len(n.In) > 0 && n.In[0].Type.DType == ir.F64:
		rate = g.F64Flops * g.F32Efficiency
	case !usesTensorCores(n, class):
	case class == kernels.Attention || class == kernels.AttentionGrad:
		return g.attentionRate(n, flops)
	case class == kernels.GroupedMatMul:
		rate = g.BF16Flops * g.MatmulEfficiency * g.GroupedEfficiency
	case class == kernels.HopperMatMul:
		rate = g.BF16Flops * g.MatmulEfficiency * g.fusedYield(n)
	case class == kernels.HopperGroupedMatMul:
		rate = g.BF16Flops * g.MatmulEfficiency * g.groupedYield(n)
	default:
		rate = g.BF16Flops * g.MatmulEfficiency
	}
	if class == kernels.MatMul {
		rate *= g.matMulYield(n)
	}
	if usesTensorCores(n, class) {
		rate *= g.formatSpeedup(n)
	}
	return rate
}

// matMulYield is the share of a matmul's time that its inner loop spends on wanted elements.
func (g *GPU) matMulYield(n *ir.Node) float64 {
	shape, inner := n.Out[0].Local, float64(n.In[0].Local[len(n.In[0].Local)-1])
	rows, columns := shape[len(shape)-2], shape[len(shape)-1]
	padded := paddedEdge(rows) * paddedEdge(columns)
	tiles := float64(ir.Product(shape[:len(shape)-2])) * padded / (matMulTile * matMulTile) * max(1, inner/splitInner)
	if g.Capability() == kernels.Hopper && len(shape) == 2 && inner >= splitInner && n.In[0].Type.DType.Size() == 2 {
		padded = max(padded, g.coveredByWaves(rows, columns))
	}
	return float64(rows*columns) / padded * inner / (inner + g.MatmulRamp) * tiles / (tiles + g.MatmulTail*float64(g.Multiprocessors))
}

// coveredByWaves is the elements of the fewest whole waves of cuBLASLt's large tiles on Hopper that cover a result. Long
// products measure as if they worked on all of those. The library evens out a few waves, or a poor fit, by other means.
func (g *GPU) coveredByWaves(rows, columns int64) float64 {
	const leastWaves, worstFit = 2, 1.08
	wanted, atOnce := float64(rows*columns), int64(g.Multiprocessors)
	if wanted < float64(leastWaves*atOnce*kernels.LoopTileRows*kernels.LoopTileColumns) {
		return wanted
	}
	covered := wanted * worstFit
	for _, tile := range [...][2]int64{{128, 256}, {256, 128}, {192, 192}, {320, 128}, {128, 320}} {
		waves := ir.CeilDiv(ir.CeilDiv(rows, tile[0])*ir.CeilDiv(columns, tile[1]), atOnce)
		covered = min(covered, float64(waves*atOnce*tile[0]*tile[1]))
	}
	return covered
}

func paddedEdge(size int64) float64 {
	grain := int64(matMulGrain)
	if size >= longEdge {
		grain = matMulTile
	}
	return float64(ir.CeilDiv(size, grain) * grain)
}

// fusedYield is matMulYield for our own kernel on Hopper, whose clusters work through waves of large tiles.
func (g *GPU) fusedYield(n *ir.Node) float64 {
	const (
		tileRows = kernels.DenseCluster * kernels.LoopTileRows
		// Nothing hides the first loads and the last epilogue, which take as long as this much of the inner dimension.
		exposedRamp = 600
	)
	rows, columns := n.In[0].Local[0], n.In[1].Local[1]
	var inner, worked int64
	for pair := range slices.Chunk(n.Factors(), 2) {
		k := pair[0].Local[1]
		inner, worked = inner+k, ir.CeilDiv(worked, kernels.LoopStep)*kernels.LoopStep+ir.CeilDiv(k, kernels.LoopSlice)*kernels.LoopSlice
	}
	clusters := int64(max(g.Multiprocessors/kernels.DenseCluster, 1))
	waves := ir.CeilDiv(ir.CeilDiv(rows, tileRows)*ir.CeilDiv(columns, kernels.LoopTileColumns), clusters)
	depth := float64(waves)*(float64(worked)+g.MatmulRamp/2) + exposedRamp
	return float64(rows*columns) * float64(inner) / (float64(clusters*tileRows*kernels.LoopTileColumns) * depth)
}

// groupedYield is matMulYield for the experts' products on Hopper, whose tiles are 256 columns wide.
func (g *GPU) groupedYield(n *ir.Node) float64 {
	const (
		tileColumns = 256
		// A run of rows is rounded up to a multiple of 64, which adds half of that on average.
		spareRows = 32
		// Sums in f32 are staged in two rounds, and the tensor cores wait for the first. It measures as this much more of the inner dimension.
		wideRamp = 220
		// Runs of unequal length end an outer product unevenly. With a new router that measures as this much more.
		unevenRamp = 80
	)
	form, shape := n.GroupedForm(), n.Out[0].Local
	run, columns := float64(form.Rows)/float64(n.In[2].Elements()), shape[len(shape)-1]*int64(form.Parts)
	inner, ramp := float64(n.In[0].Local[1]), g.MatmulRamp
	if form.Outer {
		inner, ramp = run+spareRows, ramp+unevenRamp
	}
	if form.Sum == ir.F32 {
		ramp += wideRamp
	}
	return run / (run + spareRows) * float64(columns) / float64(ir.CeilDiv(columns, tileColumns)*tileColumns) * inner / (inner + ramp)
}

// A Load sums kernels at the full clock.
type Load struct {
	// energy is in seconds of the tensor cores at their peak.
	energy, seconds float64
	// host is the CPU's time to launch a Framework's kernels.
	host float64
}

// Add counts a launch so many times.
func (l *Load) Add(t *Target, in *lir.Instr, times float64) {
	g, n, price := &t.GPU, in.Node, kernels.Of(in).Price
	seconds, bytes := g.kernelSeconds(n, price, 1), n.Bytes()
	if t.Framework != nil {
		work := t.Framework.Work(n)
		seconds, bytes = work.Arithmetic+work.Other, work.Bytes
		l.host += times * work.Host
	}
	l.seconds += times * seconds
	l.energy += times * g.MemoryPower * bytes / g.MemoryBandwidth
	if usesTensorCores(n, price.Class) {
		l.energy += times * n.Flops() / g.BF16Flops / g.formatSpeedup(n)
	}
}

// Communicate counts the rest that collectives give the tensor cores: all of them if compute waits,
// and otherwise those of the multiprocessors that NCCL holds.
func (l *Load) Communicate(g *GPU, seconds float64, blocks bool) {
	if !blocks {
		seconds *= 1 - 1/g.Slowdown(1)
	}
	l.seconds += seconds
}

// SlowClock is how many times longer arithmetic takes when a step asks for a share of the tensor cores' peak power.
func (g *GPU) SlowClock(load float64) float64 {
	return 1 + g.Throttle*max(load-g.ThrottleLoad, 0)/(1-g.ThrottleLoad)
}

// Slowdown is how many times longer a kernel takes beside so many running collectives, each of which
// holds some multiprocessors.
func (g GPU) Slowdown(collectives int) float64 {
	held := min(collectives*g.CommMultiprocessors, g.Multiprocessors/2)
	return 1 + g.Contention*float64(held)/float64(g.Multiprocessors-held)
}
