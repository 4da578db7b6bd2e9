package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// RoPEOptions vary Sequences.RoPE.
type RoPEOptions struct {
	// Interleaved is as in RotaryOptions.
	Interleaved bool
	// Scaling, unless nil, stretches the positions over a longer context than the model was first trained on.
	Scaling RoPEScaling
}

// A RoPEScaling is YaRN or LongRoPE. For any other, give your own frequencies to Sequences.Rotary.
type RoPEScaling interface {
	stretch(r *hfconfig.Rope) error
}

// RoPE declares a Rotary with the usual frequencies: of the first size features of a head, pair i turns by
// theta^(-2i/size) radians for each position. A size below the head's is partial RoPE.
func (s *Sequences) RoPE(size int, theta float64, o RoPEOptions) *Rotary {
	s.b.Helper()
	if size < 2 || size%2 != 0 || size > hfconfig.MaxSize || !(theta > 1) || math.IsInf(theta, 1) {
		s.b.Fail("RoPE needs an even, positive size and a theta above 1, not %d and %v", size, theta)
	}
	r := hfconfig.Rope{Size: int64(size), Theta: theta}
	if o.Scaling != nil {
		if err := o.Scaling.stretch(&r); err != nil {
			s.b.Fail("%v", err)
		}
	}
	return s.Rotary(r.Frequencies(int64(s.length)), RotaryOptions{Interleaved: o.Interleaved, Magnitude: r.Magnitude})
}

// YaRN slows the pairs that turn slowly, and leaves the fast ones (Peng et al., 2023). It follows transformers.
type YaRN struct {
	// Factor is how many times longer than OriginalLength the context has become.
	Factor         float64
	OriginalLength int
	// A pair keeps its pace if it turns BetaFast times or more in the original context, and slows by Factor if it
	// turns BetaSlow times or fewer. 0 stands for 32 and for 1.
	BetaFast, BetaSlow float64
	// Untruncated does not round those two bounds to whole pairs, as in gpt-oss.
	Untruncated bool
	// Magnitude multiplies the features that turn; 0 stands for 1 + 0.1 ln Factor.
	Magnitude float64
}

func (y YaRN) stretch(r *hfconfig.Rope) error {
	r.Kind, r.Factor, r.OriginalPositions = hfconfig.RopeYaRN, y.Factor, int64(y.OriginalLength)
	r.FastTurns, r.SlowTurns, r.Truncated = cmp.Or(y.BetaFast, 32), cmp.Or(y.BetaSlow, 1), !y.Untruncated
	r.Magnitude = cmp.Or(y.Magnitude, r.YaRNMagnitude(1))
	if !allPositive(r.Factor, float64(y.OriginalLength), r.FastTurns, r.SlowTurns, r.Magnitude) {
		return fmt.Errorf("YaRN needs a positive Factor and OriginalLength, and no field may be negative; it is %+v", y)
	}
	return nil
}

// LongRoPE slows each pair by a factor of its own (Ding et al., 2024). It follows transformers.
type LongRoPE struct {
	// Factor is how many times longer than OriginalLength the context has become.
	Factor         float64
	OriginalLength int
	// Short and Long have a divisor for each pair. Long is used if the Sequences are longer than OriginalLength.
	Short, Long []float64
	// Magnitude multiplies the features that turn; 0 stands for √(1 + ln Factor / ln OriginalLength).
	Magnitude float64
}

func (l LongRoPE) stretch(r *hfconfig.Rope) error {
	r.Kind, r.Factor, r.OriginalPositions = hfconfig.RopeLong, l.Factor, int64(l.OriginalLength)
	r.ShortFactors, r.LongFactors = l.Short, l.Long
	r.Magnitude = cmp.Or(l.Magnitude, r.LongMagnitude())
	if pairs := int(r.Size / 2); len(l.Short) != pairs || len(l.Long) != pairs {
		return fmt.Errorf("LongRoPE needs a short and a long factor for each of %d pairs, and has %d and %d", pairs, len(l.Short), len(l.Long))
	}
	if !allPositive(slices.Concat(l.Short, l.Long, []float64{l.Factor, float64(l.OriginalLength), r.Magnitude})...) {
		return errors.New("LongRoPE's factors, OriginalLength and Magnitude must be positive")
	}
	return nil
}

func allPositive(numbers ...float64) bool {
	return !slices.ContainsFunc(numbers, func(x float64) bool { return !(x > 0 && x < math.Inf(1)) })
}
