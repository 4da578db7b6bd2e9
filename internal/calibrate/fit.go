// Package calibrate fits the figures of a hardware profile to timings: those of small traced programs,
// and those in nccl-tests logs.
package calibrate

import (
	"maps"
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/gonum/mat"

	"github.com/lockstep-ml/lockstep/cost"
)

const (
	// Errors above outlier, as a log ratio, weigh in proportion and not by their square.
	outlier = 0.05
	// anchor holds a figure near where it started when the timings say little about it.
	anchor = 0.015
	// nudge is the relative change by which a figure's effect is found.
	nudge         = 1e-3
	maxIterations = 200
	// maxStride bounds the change of a figure's logarithm in one iteration.
	maxStride = 0.5
)

// A Sample is something that was timed, and how the model prices it.
type Sample struct {
	Name    string
	Seconds float64
	Price   func(cost.Target) float64
	// Bytes and Nodes are those of a collective.
	Bytes int64
	Nodes int
}

// Free picks the figures of a GPU that a fit may change.
type Free func(g *cost.GPU) []*float64

// KernelFigures are those that KernelProbes measure.
func KernelFigures(g *cost.GPU) []*float64 {
	return []*float64{
		&g.StepLatency, &g.KernelLatency, &g.ReductionLatency, &g.MatmulLatency, &g.AttentionLatency,
		&g.StreamEfficiency, &g.ReductionEfficiency, &g.MemoryExposure,
		&g.MatmulEfficiency, &g.MatmulRamp, &g.MatmulTail, &g.F32Efficiency, &g.FP8Speedup,
		&g.AttentionEfficiency, &g.AttentionSoftmax, &g.AttentionRamp,
		&g.AttentionGradEfficiency, &g.AttentionGradSoftmax, &g.AttentionGradRamp,
		&g.MemoryPower, &g.ThrottleLoad, &g.Throttle, &g.Contention,
	}
}

// Fit returns the profile whose free figures price the samples best on a cluster. Those that it
// changes get the given source; those that no sample depends on, or that are 0, stay as they were.
func Fit(start cost.Profile, cluster cost.Target, free Free, samples []Sample, source string) cost.Profile {
	f := &fit{target: cluster, samples: samples}
	f.target.GPU = start.GPU
	for _, figure := range f.target.GPU.Figures() {
		if figure.Value > 0 && slices.Contains(free(&f.target.GPU), figure.At) {
			f.figures = append(f.figures, figure)
		}
	}
	fitted := start
	if fitted.Sources = maps.Clone(start.Sources); f.figures == nil {
		return fitted
	}
	x := f.solve()
	slopes := f.slopes(x)
	f.set(x)
	for i, figure := range f.figures {
		if mat.Norm(slopes.Slice(0, len(samples), i, i+1), 1) == 0 && math.Abs(x[i]) < nudge {
			*figure.At = figure.Value
			continue
		}
		*figure.At = rounded(*figure.At)
		fitted.Sources[figure.Key] = source
	}
	fitted.GPU = f.target.GPU
	return fitted
}

// rounded keeps three significant digits.
func rounded(x float64) float64 {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 3, 64), 64)
	return x
}

// A fit's unknowns are the logarithms of its figures, relative to their first values.
type fit struct {
	target  cost.Target
	figures []cost.Figure // they point into target
	samples []Sample
}

func (f *fit) set(x []float64) {
	for i, figure := range f.figures {
		*figure.At = figure.Value * math.Exp(x[i])
	}
}

func (f *fit) residuals(x []float64) *mat.VecDense {
	f.set(x)
	var r []float64
	for _, s := range f.samples {
		e := math.Log(s.Price(f.target) / s.Seconds)
		r = append(r, e*math.Sqrt(2/(1+math.Hypot(1, e/outlier))))
	}
	for _, moved := range x {
		r = append(r, anchor*moved)
	}
	return mat.NewVecDense(len(r), r)
}

func (f *fit) slopes(x []float64) *mat.Dense {
	here := f.residuals(x)
	slopes := mat.NewDense(here.Len(), len(x), nil)
	for i := range x {
		near := slices.Clone(x)
		near[i] -= nudge
		for j, r := range f.residuals(near).RawVector().Data {
			slopes.Set(j, i, (here.AtVec(j)-r)/nudge)
		}
	}
	return slopes
}

// solve is the Levenberg-Marquardt method, with each figure kept within its limit.
func (f *fit) solve() []float64 {
	x, damping := make([]float64, len(f.figures)), 1e-2
	r := f.residuals(x)
	for range maxIterations {
		next := f.step(x, r, damping)
		if after := f.residuals(next); mat.Dot(after, after) < mat.Dot(r, r)*(1-1e-6) {
			x, r, damping = next, after, damping/3
		} else if damping *= 8; damping > 1e4 {
			break
		}
	}
	return x
}

func (f *fit) step(x []float64, r *mat.VecDense, damping float64) []float64 {
	slopes := f.slopes(x)
	var normal mat.Dense
	var gradient, back mat.VecDense
	normal.Mul(slopes.T(), slopes)
	gradient.MulVec(slopes.T(), r)
	ceiling := func(i int) float64 { return math.Log(f.figures[i].Most / f.figures[i].Value) }
	for i := range x {
		normal.Set(i, i, normal.At(i, i)+damping)
		if x[i] >= ceiling(i) && gradient.AtVec(i) < 0 { // it presses on its limit, so the others must do without it
			normal.Set(i, i, 1e6)
		}
	}
	next := slices.Clone(x)
	if back.SolveVec(&normal, &gradient) != nil {
		return next
	}
	scale := min(1, maxStride/mat.Norm(&back, math.Inf(1)))
	for i := range next {
		next[i] = min(x[i]-scale*back.AtVec(i), ceiling(i))
	}
	return next
}
