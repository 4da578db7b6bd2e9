package nn_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// halfCentred is centred with a running mean that starts at 1 and moves half of the way in each step.
func halfCentred(n *nn.Net, name string, width int) nn.Layer {
	running, means := n.Buffer(name, []int{width}, graph.Constant(1)), n.Tally(graph.F32, width)
	n.UpdateBuffer(running, func() graph.Value { return running.Add(means.Mean()).Scale(0.5) })
	return nn.LayerFunc(func(x graph.Value) graph.Value {
		if !n.Training() {
			return x.Sub(running)
		}
		means.Add(x.Mean(0))
		return x.Sub(x.Mean(0))
	})
}

// The model has four parts. Row r of micro-batch m starts as r + 4m + offset, and each part scales it by a weight that
// starts at 2, and then centres it.
func talliedModel(recipe nn.Recipe, microBatches int, trace func(*nn.Net, int, ...graph.Part)) func(*graph.Builder) {
	return func(b *graph.Builder) {
		n := nn.NewNet(b, recipe)
		offset := b.Input("offset", graph.F32, nil, graph.Layout{})
		parts, partNumber := make([]graph.Part, 4), n.Metric("part_number")
		firstRows, rows := n.Metric("first_rows", 4, 2), n.Tally(graph.I64)
		for i := range parts {
			weight, centre := n.Param(fmt.Sprint("weight", i), []int{2}, graph.Constant(2)), halfCentred(n, fmt.Sprint("mean", i), 2)
			parts[i] = func(index graph.Value, in []graph.Value) []graph.Value {
				if i == 0 {
					in = []graph.Value{b.Iota(graph.F32, []int{4, 2}, n.Batch(), 0).Add(index.Cast(graph.F32).Scale(4)).Add(offset)}
					firstRows.Add(in[0])
				}
				var x graph.Value
				b.Layer(fmt.Sprint("part", i), func() {
					x = centre.Apply(in[0].Mul(weight.Value())).Shift(1)
					partNumber.Add(b.Scalar(graph.F32, float64(i)))
					rows.Add(x.IsFinite().Cast(graph.I32).Sum())
				})
				if i == len(parts)-1 {
					x = x.Mul(x).Mean()
				}
				return []graph.Value{x}
			}
		}
		trace(n, microBatches, parts...)
		b.Output("elements", rows.Sum().Cast(graph.F32))
	}
}

func TestMetricsAndBuffersAreTheSameOnAnyMesh(t *testing.T) {
	full := lockstep.Options{Recompute: lockstep.RecomputeFull}
	for _, c := range []setup{
		{microBatch: 1}, {microBatch: 3}, {mesh: "fsdp=2,tp=2", microBatch: 5, options: full}, {mesh: "dp=3", microBatch: 4},
		{mesh: "pp=2,dp=2", microBatch: 5, options: full}, {mesh: "pp=4", microBatch: 1},
		{mesh: "pp=2", microBatch: 4, recipe: nn.Recipe{Schedule: graph.ZeroBubble, Interleave: 2}},
	} {
		t.Run(fmt.Sprint(c.mesh, " ", c.microBatch), func(t *testing.T) {
			inputs := map[string]float64{nn.LearningRate: 0, nn.WeightDecay: 0, nn.Clip: 0, "offset": 0}
			training := run(t, c.mesh, c.options, nil, inputs, talliedModel(c.recipe, c.microBatch, (*nn.Net).TrainParts))
			evaluation := run(t, c.mesh, c.options, training, map[string]float64{"offset": 0}, talliedModel(c.recipe, c.microBatch, (*nn.Net).EvaluateParts))
			mesh, err := graph.ParseMesh(c.mesh)
			require.NoError(t, err)
			shift := 2 * float32(c.microBatch-1) // the mean of 4m
			requireMetrics := func(s *lockstep.Session) {
				for rank := range mesh.Ranks() {
					require.InDelta(t, 1.5, dataOn(t, s, rank, "part_number").Data(), 1e-6)
					require.InDelta(t, 32*c.microBatch, dataOn(t, s, rank, "elements").Data(), 0)
					require.InDeltaSlice(t, []float32{shift, shift, shift + 1, shift + 1, shift + 2, shift + 2, shift + 3, shift + 3},
						dataOn(t, s, rank, "first_rows").Data(), 1e-5)
				}
			}
			first := (1 + 2*(1.5+shift)) / 2
			requireBuffers := func() {
				for rank := range mesh.Ranks() {
					require.InDeltaSlice(t, []float32{first, first}, dataOn(t, training, rank, "mean0").Data(), 1e-5)
					require.InDeltaSlice(t, []float32{1.5, 1.5}, dataOn(t, training, rank, "mean3").Data(), 1e-5)
				}
			}
			require.NoError(t, training.Step(t.Context()))
			requireMetrics(training)
			requireBuffers()

			require.NoError(t, evaluation.Step(t.Context()))
			requireMetrics(evaluation)
			requireBuffers()
			var want float32
			for row := range 4 * c.microBatch {
				x := 2*float32(row) - first + 1
				for range 3 {
					x = 2*x - 1.5 + 1
				}
				want += x * x / float32(4*c.microBatch)
			}
			require.InEpsilon(t, want, dataOn(t, evaluation, 0, nn.Loss).Data(), 1e-5)

			require.NoError(t, training.SetFloat("offset", math.NaN()))
			require.NoError(t, training.Step(t.Context()))
			requireBuffers()
		})
	}
}

func TestMistakesWithTalliesAreExplained(t *testing.T) {
	type train = func(inside func(x graph.Value))
	nothing := func(graph.Value) {}
	for want, mistake := range map[string]func(b *graph.Builder, n *nn.Net, train train){
		"not in bf16":                   func(_ *graph.Builder, n *nn.Net, _ train) { n.Tally(graph.BF16) },
		"a metric needs a name":         func(_ *graph.Builder, n *nn.Net, _ train) { n.Metric("") },
		"the name is taken":             func(_ *graph.Builder, n *nn.Net, train train) { n.Metric(nn.Loss); train(nothing) },
		"shape [2] is added to a tally": func(_ *graph.Builder, n *nn.Net, train train) { train(n.Metric("m").Add) },
		"declared with the layers":      func(_ *graph.Builder, n *nn.Net, train train) { train(func(graph.Value) { n.Metric("m") }) },
		"reduce it first": func(_ *graph.Builder, n *nn.Net, train train) {
			m := n.Metric("m", 1)
			train(func(x graph.Value) { m.Add(x.Reshard(graph.Sharded("dp")).Local("dp")) })
		},
		"add to it inside the loss": func(b *graph.Builder, n *nn.Net, train train) {
			n.Metric("m").Add(b.Scalar(graph.F32, 1))
			train(nothing)
		},
		"read before the step has summed it": func(_ *graph.Builder, n *nn.Net, train train) {
			m := n.Metric("m")
			train(func(graph.Value) { m.Sum() })
		},
		"adds nothing to it": func(_ *graph.Builder, n *nn.Net, train train) { halfCentred(n, "unused", 2); train(nothing) },
		"Buffer returned":    func(b *graph.Builder, n *nn.Net, _ train) { n.UpdateBuffer(b.Scalar(graph.F32, 1), nil) },
		"already has an update": func(_ *graph.Builder, n *nn.Net, _ train) {
			buffer := n.Buffer("b", []int{1}, graph.Init{})
			n.UpdateBuffer(buffer, buffer.Neg)
			n.UpdateBuffer(buffer, buffer.Abs)
		},
	} {
		for _, stages := range []int{1, 2} {
			_, err := graph.Trace(graph.Mesh{{Name: "pp", Size: stages}, {Name: "dp", Size: 2}}, func(b *graph.Builder) {
				n := nn.NewNet(b, nn.Recipe{})
				w := n.Param("w", []int{2}, graph.Init{})
				mistake(b, n, func(inside func(graph.Value)) {
					n.TrainParts(2,
						func(graph.Value, []graph.Value) []graph.Value { return []graph.Value{w.Value()} },
						func(_ graph.Value, in []graph.Value) []graph.Value { inside(in[0]); return []graph.Value{in[0].Sum()} })
				})
			})
			require.ErrorContains(t, err, want)
			require.Contains(t, err.Error(), "nn/tally_test.go:")
		}
	}
}
