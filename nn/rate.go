package nn

import "math"

// A Rate is a schedule for LearningRate: a straight rise to Peak, and then half a cosine down to Min. It is
// a function of the step alone, so a resumed run needs nothing saved.
type Rate struct {
	Peak, Min float64
	// Warmup is the steps of the rise, the last of which is at Peak.
	Warmup int64
	// End is the step from which the rate is Min. With 0 it stays at Peak.
	End int64
}

// At is the rate of a step, counted from 0.
func (r Rate) At(step int64) float64 {
	switch {
	case r.End != 0 && step >= r.End:
		return r.Min
	case step < r.Warmup:
		return r.Peak * float64(step+1) / float64(r.Warmup)
	case r.End == 0:
		return r.Peak
	}
	done := float64(step-r.Warmup) / float64(r.End-r.Warmup)
	return r.Min + (r.Peak-r.Min)*(1+math.Cos(math.Pi*done))/2
}
