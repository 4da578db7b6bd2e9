package kernels

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

func TestNoiseSpansItsRangeInEveryFloat(t *testing.T) {
	for _, d := range []ir.DType{ir.F64, ir.F32, ir.BF16, ir.F16, ir.E4M3, ir.E5M2} {
		fixed, random := noiseBits(d)
		for _, least := range element.Decode[float64](d, element.Bytes([]int64{fixed})) {
			require.InDelta(t, 0.125, least, 0, d)
		}
		for _, most := range element.Decode[float64](d, element.Bytes([]int64{fixed | random})) {
			require.True(t, math.Signbit(most) && most <= -1.75 && most > -2, "%v: %v", d, most)
		}
	}
}
