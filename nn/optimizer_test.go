package nn_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// A scalarRule is an optimizer written out for one number. It returns the number after step t, from 1.
type scalarRule func(w, grad, rate, decay, t float64) float64

func scalarSGD(momentum float64) func() scalarRule {
	return func() scalarRule {
		var velocity float64
		return func(w, grad, rate, decay, _ float64) float64 {
			velocity = momentum*velocity + grad + decay*w
			return w - rate*velocity
		}
	}
}

func scalarAdamW(beta1, beta2, eps float64) func() scalarRule {
	return func() scalarRule {
		var m, v float64
		return func(w, grad, rate, decay, t float64) float64 {
			m, v = beta1*m+(1-beta1)*grad, beta2*v+(1-beta2)*grad*grad
			return w*(1-rate*decay) - rate*m/(1-math.Pow(beta1, t))/(math.Sqrt(v/(1-math.Pow(beta2, t)))+eps)
		}
	}
}

// The loss is the sum of the squares of a matrix of 4 equal elements and a vector of 2.
func TestOptimizersFollowTheirFormulas(t *testing.T) {
	const decay, clip = 0.3, 5
	schedule := nn.Rate{Peak: 0.1, Min: 0.01, Warmup: 2, End: 6}
	for optimizer, rule := range map[nn.Optimizer]func() scalarRule{
		nn.SGD{}: scalarSGD(0), nn.SGD{Momentum: 0.8}: scalarSGD(0.8),
		nil: scalarAdamW(0.9, 0.95, 1e-8), nn.AdamW{Beta2: 0.5, Eps: 0.1}: scalarAdamW(0, 0.5, 0.1),
	} {
		job, err := graph.Trace(graph.Mesh{{Name: "fsdp", Size: 2}}, func(b *graph.Builder) {
			n := nn.NewNet(b, nn.Recipe{Optimizer: optimizer})
			matrix, vector := n.Param("matrix", []int{2, 2}, graph.Constant(2)), n.Param("vector", []int{2}, graph.Constant(-1))
			n.Train(1, func(graph.Value) graph.Value {
				m, v := matrix.Value(), vector.Value()
				return m.Mul(m).Sum().Add(v.Mul(v).Sum())
			})
		})
		require.NoError(t, err)
		program, err := lockstep.Compile(job, lockstep.Options{})
		require.NoError(t, err)
		s, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
		require.NoError(t, err)
		defer s.Close()

		m, v, matrixRule, vectorRule := 2.0, -1.0, rule(), rule()
		for step := range int64(8) {
			rate := schedule.At(step)
			for name, x := range map[string]float64{nn.LearningRate: rate, nn.WeightDecay: decay, nn.Clip: clip} {
				require.NoError(t, s.SetFloat(name, x))
			}
			require.NoError(t, s.Step(t.Context()))
			scale := 2 * min(1, clip/(2*math.Sqrt(4*m*m+2*v*v)))
			m, v = matrixRule(m, scale*m, rate, decay, float64(step+1)), vectorRule(v, scale*v, rate, 0, float64(step+1))
			for name, want := range map[string]float64{"matrix": m, "vector": v} {
				got, err := (&trainer{Session: s}).weight(name)
				require.NoError(t, err)
				require.InDelta(t, want, got.Float32s()[1], 1e-5, "%#v, step %d, %s", optimizer, step, name)
			}
		}
	}
}

func TestBadOptimizersAreRefused(t *testing.T) {
	for optimizer, want := range map[nn.Optimizer]string{
		nn.SGD{Momentum: 1}: "momentum", nn.AdamW{Beta2: 0.999}: "eps", nn.AdamW{Beta1: -1, Eps: 1}: "betas",
	} {
		_, err := open(t, "tiny").Trace(nn.Step{Batch: 1, Seq: 1, Recipe: nn.Recipe{Optimizer: optimizer}})
		require.ErrorContains(t, err, want)
	}
}

func TestRates(t *testing.T) {
	for rate, want := range map[nn.Rate][]float64{
		{Peak: 3}:                            {3, 3},
		{Peak: 3, Warmup: 3}:                 {1, 2, 3, 3},
		{Peak: 6, Min: 2, Warmup: 2, End: 5}: {3, 6, 6, 5, 3, 2, 2},
		{Peak: 2, Warmup: 2, End: 2}:         {1, 2, 0},
	} {
		for step, x := range want {
			require.InDelta(t, x, rate.At(int64(step)), 1e-12, "%+v at %d", rate, step)
		}
	}
}
