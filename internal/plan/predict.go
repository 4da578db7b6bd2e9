package plan

import (
	"math"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/passes"
)

// These are rough, and only decide what is compiled.
const (
	// interference is the share of hidden communication that still shows, as slower kernels.
	interference = 0.1
	// deferredShare is the operands of a layer's weight gradients, over the activations that it keeps.
	deferredShare = 1.25
	// stallShare is how far interleaved chunks of unlike sizes go toward all taking as long as the largest.
	stallShare = 0.3
	// prefetchRoom is the share of memory left for the gathers and reductions in flight.
	prefetchRoom = 0.02
	// hoistedShare is the most of a pass's gathers and reductions that the hoist pass takes out of it.
	hoistedShare = 0.25
	// masterBytes is the width of master weights and of summed gradients.
	masterBytes = 4
)

// guesser returns what guesses a layout's sample in each mode of recomputation.
func (s *search) guesser(l Layout, o outline) func(passes.Mode) sample {
	first, ofEnds := s.one[s.ladder[0]], outlineOfEnds(l.Mesh)
	layer, ends := s.share(l, first.layer, o), s.share(l, first.ends, ofEnds)
	return func(mode passes.Mode) sample {
		one := s.one[mode]
		return sample{s.scale(l, one.layer, o, layer, s.expertShare()), s.scale(l, one.ends, ofEnds, ends, 0), layer}
	}
}

// share guesses what it costs a layout to share the weights of a piece of the model.
func (s *search) share(l Layout, one load, o outline) sharing {
	m := l.Mesh
	elements := one.weights * o.share / masterBytes
	gradients, inner := elements*s.GradientBytes, m[ep]*m[cp]*m[tp]
	gather := s.collective(cost.AllGather, elements*s.WeightBytes, m[fsdp], inner)
	scatter := s.collective(cost.ReduceScatter, gradients, m[fsdp], inner)
	replicas := s.collective(cost.AllReduce, gradients/float64(m[fsdp]), m[dp], inner*m[fsdp]) + o.reduction/float64(m[fsdp])
	switch l.ZeRO {
	case 1:
		return sharing{once: replicas + gather + scatter}
	case 2:
		return sharing{each: scatter, once: replicas + gather}
	}
	return sharing{each: 2*gather + scatter, once: replicas}
}

// scale guesses a layout's load from that of one sequence on one rank. It takes all communication to overlap
// as well as it can, so it seldom guesses too high.
func (s *search) scale(l Layout, one load, o outline, comm sharing, expertShare float64) load {
	m, trips := l.Mesh, float64(s.microBatches(l))
	tokens, shards := float64(l.MicroBatch)/float64(m[tp]*m[cp]), float64(m[fsdp])
	model := load{}.plus(o.share, one)
	static := model.state / shards
	switch { // The sums of the gradients.
	case trips > 1 && l.ZeRO == 1:
		static += model.weights
	case trips > 1:
		static += model.weights / shards
	}
	if l.ZeRO < 3 || m[fsdp] == 1 {
		static += model.weights / masterBytes * s.WeightBytes
	}
	// An expert gets few rows, so each micro-batch waits for its weights and their gradient, however few its tokens.
	perByte := expertShare * one.weights / masterBytes / s.Target.GPU.MemoryBandwidth
	traffic := 3 * s.WeightBytes
	work := max(one.seconds-one.update-traffic*perByte, 0) * tokens
	if trips > 1 {
		traffic += s.WeightBytes + 2*masterBytes
	}
	work += traffic * perByte / float64(m[tp]*m[ep])
	pass := overlapped(work, o.exchange*float64(l.MicroBatch))
	seconds := (trips-1)*overlapped(pass, comm.each) + overlapped(pass, comm.each+comm.once) + model.update/shards
	return load{seconds: seconds, static: static, kept: one.kept * tokens}
}

func overlapped(work, comm float64) float64 { return max(work, comm) + interference*min(work, comm) }

// collective prices one among so many ranks, so far apart.
func (s *search) collective(kind cost.Collective, bytes float64, ranks, stride int) float64 {
	if ranks == 1 || bytes < 1 {
		return 0
	}
	key := [2]int{ranks, stride}
	if _, known := s.placements[key]; !known {
		members := make([]int, ranks)
		for i := range members {
			members[i] = i * stride
		}
		s.placements[key] = s.Target.Place(members)
	}
	return s.Target.CollectiveSeconds(kind, int64(bytes), s.placements[key])
}

// A prediction is a layout's step, which is infinite if it does not fit.
type prediction struct {
	Layout
	seconds float64
	// It rests on these rungs of the ladder of recomputation, and those between.
	lowest, highest int
}

// predict extrapolates a candidate's samples, one for each rung, to the whole model in a share of the memory.
func (s *search) predict(l Layout, rungs []sample, share float64) prediction {
	p := prediction{Layout: l, seconds: math.Inf(1), lowest: len(rungs)}
	stages, chunks, trips := l.Mesh[pp], float64(l.Interleave), float64(s.microBatches(l))
	var slowest, sum float64
	assigned := s.assign(stages, l.Interleave)
	for stage, layers := range assigned.layers {
		var ends float64 // this stage's share of their memory
		if stage == 0 {
			ends += 0.5
		}
		if stage == stages-1 {
			ends += 0.5
		}
		flying, deferred := inFlight(l, stage, trips)
		excess := func(r sample) float64 {
			bytes := layers*(r.layer.static+flying*r.layer.kept+deferred*rungs[0].layer.kept) + ends*(r.ends.static+r.ends.kept)
			return bytes - share*float64(s.MemoryLimit)
		}
		rung := 0
		for rung < len(rungs)-1 && excess(rungs[rung]) > -prefetchRoom*float64(s.MemoryLimit) {
			rung++
		}
		if excess(rungs[rung]) > 0 {
			return p
		}
		// Layers change over one at a time, so the time lies between two rungs.
		below, seconds := max(rung-1, 0), rungs[rung].layer.seconds
		if spare := -excess(rungs[rung]) - prefetchRoom*float64(s.MemoryLimit); rung > 0 && spare > 0 {
			seconds += (rungs[below].layer.seconds - seconds) * spare / (excess(rungs[below]) - excess(rungs[rung]))
		}
		stall := stallShare * (chunks - 1) / chunks * (chunks*assigned.largest - layers) * seconds
		seconds *= layers
		if stage == stages-1 {
			seconds += rungs[rung].ends.seconds
		} else {
			seconds += stall
		}
		if stages > 1 {
			seconds += rungs[rung].atEdges(layers, chunks, trips, rung == 0)
		}
		slowest, sum, p.lowest, p.highest = max(slowest, seconds), sum+seconds, min(p.lowest, below), max(p.highest, rung)
	}
	p.seconds = slowest
	if stages == 1 {
		return p
	}
	bubble := (sum - slowest) / trips / chunks
	if l.Schedule == pipeline.ZeroBubble {
		bubble /= 3
	}
	boundary := s.one[passes.Full].layer.kept * float64(l.MicroBatch) / float64(l.Mesh[tp]*l.Mesh[cp])
	transfer := s.collective(cost.SendRecv, boundary, 2, s.ranks/stages)
	// Most transfers are hidden, but each cut between passes costs about as much again: no overlap reaches across it.
	p.seconds = max(slowest+bubble, sum/trips) + 2*transfer*(trips*chunks+float64(stages-1))
	return p
}

// atEdges is how long a stage waits for gathers and reductions that none of its passes can hide. Of those made once
// a step, that is one chunk's. Of the others it is a layer's in every pass, less what spare memory lets it hoist.
func (s sharing) atEdges(layers, chunks, trips float64, roomy bool) float64 {
	left := 1.0
	if roomy {
		left = max(1-hoistedShare*layers/chunks, 0)
	}
	return trips*chunks*left*s.each + layers/chunks*s.once
}

// inFlight is how many micro-batches' activations a stage keeps, and how many more their deferred weight gradients amount to.
func inFlight(l Layout, stage int, trips float64) (flying, deferred float64) {
	stages, chunks := l.Mesh[pp], l.Interleave
	switch {
	case stages == 1:
		return 1, 0
	case l.Schedule == pipeline.GPipe:
		return trips, 0
	case chunks == 1:
		flying = float64(stages - stage)
	default:
		flying = float64(2*(stages-stage-1)+(chunks-1)*stages+1) / float64(chunks)
	}
	if l.Schedule == pipeline.ZeroBubble && (stage > 0 || chunks > 1) {
		deferred = deferredShare * min(float64(stage+1), trips)
	}
	return min(flying, trips), deferred
}

// An assignment is how many layers each stage gets, and the most in one chunk. The last stage has the ends too.
type assignment struct {
	layers  []float64
	largest float64
}

func (s *search) assign(stages, interleave int) assignment {
	if stages == 1 {
		interleave = 1
	}
	key := [2]int{stages, interleave}
	if s.assignments[key].layers == nil {
		one, costs := s.one[s.ladder[0]], make([]float64, s.parts())
		for i := range s.Layers {
			costs[1+i] = one.layer.seconds - one.layer.update
		}
		costs[1+s.Layers] = max(one.ends.seconds-one.ends.update, 0)
		d, cuts := assignment{layers: make([]float64, stages)}, pipeline.Balance(costs, stages*interleave)
		for chunk := range stages * interleave {
			layers := float64(min(cuts[chunk+1], 1+s.Layers) - max(cuts[chunk], 1))
			d.layers[chunk%stages], d.largest = d.layers[chunk%stages]+layers, max(d.largest, layers)
		}
		s.assignments[key] = d
	}
	return s.assignments[key]
}
