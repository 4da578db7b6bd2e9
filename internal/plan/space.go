// Package plan searches for the fastest way to lay a model out on a cluster.
//
// There are far more layouts than there is time to compile, so it looks at three levels. Arithmetic on a
// one-rank sample of the model scores them all. The most promising are compiled a few layers deep, and
// extrapolated. The best of those are compiled whole, and only such results are reported.
//
// For Llama 3.1 70B on 256 GPUs, for example, the first level scores a few thousand layouts, the second samples
// about thirty, and the third compiles four.
package plan

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/passes"
)

// The mesh axes, outermost first.
const (
	pp = iota
	dp
	fsdp
	ep
	cp
	tp
)

// Axes names the entries of a Mesh.
var Axes = [...]string{pp: "pp", dp: "dp", fsdp: "fsdp", ep: "ep", cp: "cp", tp: "tp"}

// A Mesh is the size of each of Axes.
type Mesh [len(Axes)]int

func (m Mesh) dataRanks() int { return m[dp] * m[fsdp] * m[ep] }

func (m Mesh) axes() int {
	return len(slices.DeleteFunc(m[:], func(size int) bool { return size == 1 }))
}

// A Layout is one way to run a model.
type Layout struct {
	Mesh                         Mesh
	MicroBatch, ZeRO, Interleave int
	Schedule                     pipeline.Schedule
	// Recompute applies to every layer, unless Auto asks for the least that fits.
	Recompute passes.Mode
	Auto      bool
	// ExpertChunks is the parts in which tokens travel over ep. 0 stands for 1, and leaves the search free to try more.
	ExpertChunks int
}

// A split is the part of a mesh that divides the work inside a layer: the sizes of ep, cp and tp.
type split [3]int

func (l Layout) split() split { return split{l.Mesh[ep], l.Mesh[cp], l.Mesh[tp]} }

func (s split) divides(t split) bool { return t[0]%s[0] == 0 && t[1]%s[1] == 0 && t[2]%s[2] == 0 }

func divisors(n int) (all []int) {
	for d := 1; d*d <= n; d++ {
		if n%d == 0 {
			all = append(all, d, n/d)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// among is the choices, or the one that is held if it is among them.
func among(choices []int, held int) []int {
	return slices.DeleteFunc(choices, func(c int) bool { return held != 0 && c != held })
}

// parts is the most chunks that a pipeline can have: one for each layer, one for the embedding and one for the head.
func (p *Problem) parts() int { return p.Layers + 2 }

// meshes lists the ways to spread so many ranks that the batch, the sequence and the layers allow.
func (p *Problem) meshes(ranks int) (all []Mesh) {
	var fill func(m Mesh, axis, left int)
	fill = func(m Mesh, axis, left int) {
		if axis == len(m) {
			if left == 1 {
				all = append(all, m)
			}
			return
		}
		for _, size := range among(divisors(left), p.Held.Mesh[axis]) {
			m[axis] = size
			if (m[pp] == 1 || m[pp] <= p.parts()/max(p.Held.Interleave, 1)) && p.Batch%m.dataRanks() == 0 && m[cp] <= p.Seq {
				fill(m, axis+1, left/size)
			}
		}
	}
	fill(Mesh{1, 1, 1, 1, 1, 1}, pp, ranks)
	return all
}

// unscheduled lists the layouts on a mesh, but for their pipeline schedules.
func (p *Problem) unscheduled(m Mesh) (all []Layout) {
	zeros := among([]int{3, 2, 1}, p.Held.ZeRO)
	if m[fsdp] == 1 {
		zeros = zeros[:1]
	}
	for _, micro := range among(divisors(p.Batch/m.dataRanks()), p.Held.MicroBatch) {
		for _, zero := range zeros {
			l := p.Held
			l.Mesh, l.MicroBatch, l.ZeRO, l.Interleave = m, micro, zero, cmp.Or(l.Interleave, 1)
			if p.Allow == nil || len(p.schedules(l)) > 0 {
				all = append(all, l)
			}
		}
	}
	return all
}

// schedules completes a layout in each way that its pipeline can be run.
func (p *Problem) schedules(l Layout) (all []Layout) {
	if l.Mesh[pp] == 1 {
		return p.allowed([]Layout{l})
	}
	for _, l.Schedule = range []pipeline.Schedule{pipeline.OneForwardOneBackward, pipeline.ZeroBubble, pipeline.GPipe} {
		for l.Interleave = 1; l.Interleave*l.Mesh[pp] <= p.parts(); l.Interleave++ {
			if (!p.HoldSchedule || l.Schedule == p.Held.Schedule) && cmp.Or(p.Held.Interleave, l.Interleave) == l.Interleave &&
				l.Interleave*l.Mesh[pp]*p.microBatches(l) <= pipeline.MaxForwards {
				all = append(all, l)
			}
		}
	}
	return p.allowed(all)
}

func (p *Problem) allowed(layouts []Layout) []Layout {
	return slices.DeleteFunc(layouts, func(l Layout) bool { return p.Allow != nil && !p.Allow(l) })
}

func (p *Problem) microBatches(l Layout) int { return p.Batch / l.Mesh.dataRanks() / l.MicroBatch }
