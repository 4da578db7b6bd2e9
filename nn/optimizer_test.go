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

// The loss is w² at w = 2, so a plain step at rate 0.25 gives 1.
func TestOddSettingsDoNoHarm(t *testing.T) {
	job, err := graph.Trace(nil, func(b *graph.Builder) {
		n := nn.NewNet(b, nn.Recipe{Optimizer: nn.SGD{}})
		w := n.Param("w", []int{1, 1}, graph.Constant(2))
		n.Train(1, func(graph.Value) graph.Value { return w.Value().SumSquares() })
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	for _, c := range []struct{ rate, decay, clip, want float64 }{
		{0.25, 0, 0, 1}, {0.25, 0, -1, 1}, {0.25, 0, math.Inf(1), 1}, {0.25, 0, 1, 1.75},
		{math.NaN(), 0, 1, 2}, {0.25, math.Inf(1), 1, 2},
	} {
		s, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
		require.NoError(t, err)
		defer s.Close()
		require.EqualError(t, s.Step(t.Context()), `input "clip" has not been set on rank 0, nor "learning_rate", nor "weight_decay"`)
		for name, x := range map[string]float64{nn.LearningRate: c.rate, nn.WeightDecay: c.decay, nn.Clip: c.clip} {
			require.NoError(t, s.SetFloat(name, x))
		}
		require.NoError(t, s.Step(t.Context()))
		w, err := (&trainer{Session: s}).weight("w")
		require.NoError(t, err)
		require.InDelta(t, c.want, w.GetF32(0), 1e-5, "%+v", c)
	}
}

func TestMistakesInTrainingAreReportedAtTheCallersLine(t *testing.T) {
	type loss = func(graph.Value) graph.Value
	for want, mistake := range map[string]func(n *nn.Net, l loss){
		"the loss must be":     func(n *nn.Net, l loss) { n.Train(1, func(i graph.Value) graph.Value { return l(i).Expand(2) }) },
		"the count 0":          func(n *nn.Net, l loss) { n.Train(0, l) },
		"evaluated once":       func(n *nn.Net, l loss) { n.Train(1, l); n.Evaluate(1, l) },
		"trained once":         func(n *nn.Net, l loss) { n.Train(1, l); n.Train(1, l) },
		"used before training": func(n *nn.Net, l loss) { l(graph.Value{}); n.Train(1, l) },
	} {
		_, err := graph.Trace(nil, func(b *graph.Builder) {
			n := nn.NewNet(b, nn.Recipe{})
			w := n.Param("w", []int{2}, graph.Init{})
			mistake(n, func(graph.Value) graph.Value { return w.Value().SumSquares() })
		})
		require.ErrorContains(t, err, want)
		require.Regexp(t, `^nn/optimizer_test.go:`, err.Error())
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
		{Peak: 4, Warmup: 4, End: 2}:         {1, 2, 0, 0},
		{Peak: 2, Warmup: 2, End: 2}:         {1, 2, 0},
	} {
		for step, x := range want {
			require.InDelta(t, x, rate.At(int64(step)), 1e-12, "%+v at %d", rate, step)
		}
	}
}
