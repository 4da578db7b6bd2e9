package graph_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// Fusion and recomputation change how 16-bit numbers are rounded, which must not change who wins a comparison.
func TestGradientsOfExtremesHoldInSixteenBits(t *testing.T) {
	for name, f := range map[string]func(x, w value) value{
		"max":     func(x, _ value) value { return x.SiLU().Max() },
		"min":     func(x, w value) value { return x.Mul(w).GELU().Tanh().Min(1) },
		"pool":    func(x, w value) value { return x.MatMul(w.Transpose()).Add(w.Sum(1)).SiLU().Max(0) },
		"ranks":   func(x, w value) value { return x.Mul(w).SiLU().AllReduce(graph.Over("r"), graph.Max) },
		"maximum": func(x, w value) value { return x.Mul(w).Maximum(w.Scale(0)).MatMul(w.Transpose()) },
		"minimum": func(x, w value) value { return x.Mul(w).GELU().Minimum(w.Abs()).MatMul(w.Transpose()) },
	} {
		gradient := func(d graph.DType, o lockstep.Options) []float64 {
			job, err := graph.Trace(meshOf(t, "r=2"), func(b *graph.Builder) {
				x := b.Const(d, []int{2, 3}, []float64{0.5, 1.1, 2.3, 1.7, -0.3, 0.7})
				w := b.Const(d, []int{2, 3}, []float64{0.9, 0.3, 0.7, -0.6, 1.3, 0.2})
				var y value
				b.Layer("layer", func() { y = f(x, w) })
				b.Output("gradient", b.Grad(y.Cast(graph.F32).SumSquares(), x, w)[0].Cast(graph.F64))
			})
			require.NoError(t, err)
			program, err := lockstep.Compile(job, o)
			require.NoError(t, err)
			return get(t, stepped(t, program, lockstep.Host), "gradient")
		}
		want := gradient(graph.F64, lockstep.Options{DisablePasses: []string{"fuse", "recompute"}})
		for _, d := range []graph.DType{graph.BF16, graph.F16} {
			for _, mode := range []lockstep.Recompute{lockstep.RecomputeNone, lockstep.RecomputeSelective, lockstep.RecomputeFull} {
				require.InDeltaSlice(t, want, gradient(d, lockstep.Options{Recompute: mode}), 0.15, "%s in %v, mode %v", name, d, mode)
			}
		}
	}
}

func TestEdgesOfTheNumberRange(t *testing.T) {
	half := func(b *graph.Builder, x ...float64) value { return b.Const(graph.F16, []int{len(x)}, x) }
	slope := func(f func(x value) value, x value) value { return x.Builder().Grad(f(x), x)[0] }
	spoilt := func(b *graph.Builder) value { return vector(b, math.NaN(), math.Inf(1), 1, 1, 1, 1).Reshape(2, 3) }
	for name, c := range map[string]struct {
		of   func(b *graph.Builder) value
		want string
	}{
		"an overflow is not finite": {func(b *graph.Builder) value { return half(b, 6e4, 1).Scale(2).IsFinite() }, "[0 1]"},
		"a product overflows":       {func(b *graph.Builder) value { return slope(func(x value) value { return x.Prod() }, half(b, 300, 300)) }, "[300 300]"},
		"zero to the zeroth": {func(b *graph.Builder) value {
			return slope(func(x value) value { return x.Pow(vector(b, 0, 2)).Sum() }, vector(b, 0, 3))
		}, "[0 6]"},
		"zero times NaN": {func(b *graph.Builder) value { return vector(b, 0, 1).Reshape(1, 2).MatMul(spoilt(b)) }, "[NaN NaN 1]"},
		"zero times NaN, transposed": {func(b *graph.Builder) value {
			return vector(b, 0, 1, 0, 1, 1, 1).Reshape(3, 2).Transpose().MatMul(spoilt(b).Transpose())
		}, "[NaN 1 NaN 3]"},
	} {
		s := run(t, "", func(b *graph.Builder) { b.Output("y", c.of(b).Cast(graph.F64)) })
		require.Equal(t, c.want, fmt.Sprint(get(t, s, "y")), name)
	}
}
