package graph_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// chain is a model whose parts pass on rows, a running penalty and integer labels. Every second part uses
// the first weight as well as its own, and the loss depends on the micro-batch's number and on dropout.
func chain(b *graph.Builder, count int) (parts []graph.Part, weights []graph.Value) {
	for i := range count {
		weights = append(weights, b.State(fmt.Sprint("w", i), graph.F64, []int{3, 3}, whole, graph.Normal(0, 0.7)))
		parts = append(parts, func(index graph.Value, in []graph.Value) []graph.Value {
			if i == 0 {
				rows := b.Iota(graph.F64, []int{4, 3}, graph.Sharded("dp"), 0).Add(index.Cast(graph.F64)).Sin()
				in = []graph.Value{rows, b.Scalar(graph.F64, 0), index.Shift(1)}
			}
			x := in[0]
			b.Layer(fmt.Sprint("layer", i), func() {
				if x = x.MatMul(weights[i]).Tanh().Dropout(0.25).Add(x); i%2 == 1 {
					x = x.MatMul(weights[0]).Sin()
				}
			})
			penalty := in[1].Add(x.SumSquares())
			if i == count-1 {
				return []graph.Value{penalty.Mul(in[2].Cast(graph.F64))}
			}
			return []graph.Value{x, penalty, in[2]}
		})
	}
	return parts, weights
}

func TestAPipelineGivesThePlainLoopsGradients(outer *testing.T) {
	rapid.Check(outer, func(t *rapid.T) {
		stages := rapid.IntRange(2, 3).Draw(t, "stages")
		o := graph.PipelineOptions{
			Axis: "pp", MicroBatches: rapid.IntRange(1, 14).Draw(t, "micro-batches"), Interleave: rapid.IntRange(1, 2).Draw(t, "interleave"),
			Schedule: rapid.SampledFrom([]graph.Schedule{graph.GPipe, graph.OneForwardOneBackward, graph.ZeroBubble}).Draw(t, "schedule"),
		}
		count := stages*o.Interleave + rapid.IntRange(0, 2).Draw(t, "more parts")
		want := run(outer, "dp=1", func(b *graph.Builder) {
			parts, weights := chain(b, count)
			for i, sum := range b.Accumulate(o.MicroBatches, func(index graph.Value) (values []graph.Value) {
				for _, part := range parts {
					values = part(index, values)
				}
				return append(b.Grad(values[0], weights...), values[0])
			}) {
				b.Output(fmt.Sprint("sum", i), sum)
			}
		})
		job, err := graph.Trace(graph.Mesh{{Name: "pp", Size: stages}, {Name: "dp", Size: 2}}, func(b *graph.Builder) {
			parts, weights := chain(b, count)
			pipe := b.Pipeline(o, parts...)
			sums, loss := pipe.Accumulate(func(grad func(...graph.Value) []graph.Value) []graph.Value { return grad(weights...) })
			for i, w := range weights {
				for chunk := 1; chunk < o.Interleave; chunk++ {
					sums[i] = sums[i].Add(sums[chunk*count+i])
				}
				for _, stage := range pipe.Holders(w) {
					if stage == b.Coordinate("pp") {
						b.Output(fmt.Sprint("sum", i), pipe.SumShared(w, sums[i]))
					}
				}
			}
			if b.Coordinate("pp") == stages-1 {
				b.Output(fmt.Sprint("sum", count), loss)
			}
		})
		require.NoError(t, err)
		program, err := lockstep.Compile(job, lockstep.Options{
			Recompute:     rapid.SampledFrom([]lockstep.Recompute{lockstep.RecomputeNone, lockstep.RecomputeFull}).Draw(t, "recompute"),
			DisablePasses: rapid.SliceOfN(rapid.SampledFrom([]string{"cse", "dce", "fuse", "order", "overlap"}), 0, 2).Draw(t, "disabled"),
		})
		require.NoError(t, err)
		got := stepped(outer, program, lockstep.Host)
		for i := range count + 1 {
			name := fmt.Sprint("sum", i)
			require.InDeltaSlice(t, get(outer, want, name), get(outer, got, name), 1e-6, name)
		}
	})
}

func TestPartsMayCommunicateAndStandInALayer(t *testing.T) {
	model := func(b *graph.Builder) (graph.Part, graph.Value) {
		w := b.State("w", graph.F64, []int{3}, graph.PerRank("ring"), graph.Normal(1, 0.5))
		return func(index graph.Value, in []graph.Value) []graph.Value {
			x := w.Mul(index.Shift(1).Cast(graph.F64))
			if len(in) > 0 {
				x = x.Mul(in[0])
			}
			next, before := graph.Neighbour("ring", 1), graph.Neighbour("ring", -1)
			passed := b.Exchange([]graph.Send{{To: next, Value: x}}, []graph.Recv{{From: before, DType: graph.F64, Shape: []int{3}}})
			return []graph.Value{passed[0].Sin().Mul(x).Sum()}
		}, w
	}
	want := onEachRank(t, run(t, "ring=3", func(b *graph.Builder) {
		part, w := model(b)
		b.Output("grad", b.Accumulate(5, func(index graph.Value) []graph.Value {
			return b.Grad(part(index, part(index, nil))[0], w)
		})[0])
	}), 3, "grad")
	for _, schedule := range []graph.Schedule{graph.GPipe, graph.OneForwardOneBackward, graph.ZeroBubble} {
		job, err := graph.Trace(meshOf(t, "pp=2,ring=3"), func(b *graph.Builder) {
			part, w := model(b)
			b.Layer("all", func() {
				pipe := b.Pipeline(graph.PipelineOptions{Axis: "pp", MicroBatches: 5, Schedule: schedule}, part, part)
				sums, _ := pipe.Accumulate(func(grad func(...graph.Value) []graph.Value) []graph.Value { return grad(w) })
				b.Output("grad", pipe.SumShared(w, sums[0]))
			})
		})
		require.NoError(t, err)
		program, err := lockstep.Compile(job, lockstep.Options{Recompute: lockstep.RecomputeFull})
		require.NoError(t, err)
		for rank, got := range onEachRank(t, stepped(t, program, lockstep.Host), 3, "grad") {
			requireClose(t, want[rank], got)
		}
	}
}

// stack is a pipeline of equal layers, whose transfers are as nothing beside their matmuls.
func stack(t *testing.T, stages, layers int, o graph.PipelineOptions) *graph.Job {
	o.Axis = "pp"
	job, err := graph.Trace(graph.Mesh{{Name: "pp", Size: stages}}, func(b *graph.Builder) {
		const size = 1 << 15
		x, w := b.Input("x", graph.F32, []int{size, size}, whole), b.State("w", graph.F32, []int{size, size}, whole, graph.Init{})
		bias := b.State("bias", graph.F32, []int{size}, whole, graph.Init{})
		parts := make([]graph.Part, layers)
		for i := range parts {
			parts[i] = func(_ graph.Value, in []graph.Value) []graph.Value {
				if i == 0 {
					in = []graph.Value{x.Add(bias)}
				}
				y := in[0].MatMul(w)
				if i == layers-1 {
					y = y.SumSquares()
				}
				return []graph.Value{y}
			}
		}
		sums, _ := b.Pipeline(o, parts...).Accumulate(func(grad func(...graph.Value) []graph.Value) []graph.Value { return grad(w, bias) })
		for i, sum := range sums {
			b.Output(fmt.Sprint("sum", i), sum.SumSquares())
		}
	})
	require.NoError(t, err)
	return job
}

func estimated(t *testing.T, job *graph.Job, disabled ...string) lockstep.Estimate {
	program, err := lockstep.Compile(job, lockstep.Options{MemoryLimit: 1 << 50, DisablePasses: disabled})
	require.NoError(t, err)
	return program.Estimate()
}

func TestTheBubbleIsTheTextbooks(t *testing.T) {
	const stages, microBatches = 4, 16
	for o, share := range map[graph.PipelineOptions]float64{
		{Schedule: graph.GPipe}: 1, {Schedule: graph.OneForwardOneBackward}: 1, {Interleave: 2}: 1.0 / 2, {Interleave: 4}: 1.0 / 4,
		{Schedule: graph.ZeroBubble}: 1.0 / 3,
	} {
		o.MicroBatches = microBatches
		e := estimated(t, stack(t, stages, 16, o))
		require.InEpsilon(t, share*(stages-1)/microBatches, e.BubbleSeconds/(e.StepSeconds-e.BubbleSeconds), 0.05, "%+v", o)
		require.Less(t, e.ExposedCommSeconds, e.BubbleSeconds/10)
	}
}

func TestOnlyGPipeKeepsEveryMicroBatch(t *testing.T) {
	const stages, layers, activation = 4, 16, 4 << 30
	peak := func(s graph.Schedule, microBatches int) float64 {
		return float64(estimated(t, stack(t, stages, layers, graph.PipelineOptions{Schedule: s, MicroBatches: microBatches})).PeakMemoryBytes)
	}
	slot := float64(layers / stages * activation)
	few, many := peak(graph.OneForwardOneBackward, 8), peak(graph.OneForwardOneBackward, 64)
	require.InDelta(t, few, many, slot/2)
	require.InDelta(t, 56*slot, peak(graph.GPipe, 64)-peak(graph.GPipe, 8), 56*activation)
	require.GreaterOrEqual(t, peak(graph.GPipe, 8)-few, (8-stages)*slot)
}

func TestTransfersOverlapWithCompute(t *testing.T) {
	for o, exposed := range map[graph.PipelineOptions]float64{
		{Schedule: graph.GPipe}: 0.1, {Schedule: graph.ZeroBubble}: 0.3, {Interleave: 2}: 0.2, {}: 0.6,
	} {
		o.MicroBatches = 16
		job := stack(t, 4, 8, o)
		on, off := estimated(t, job), estimated(t, job, "overlap")
		require.InEpsilon(t, off.CommSeconds, off.ExposedCommSeconds, 1e-6)
		require.Less(t, on.ExposedCommSeconds, exposed*on.CommSeconds, "%+v", o)
		require.Less(t, on.StepSeconds, off.StepSeconds, "%+v", o)
	}
}

func TestMoreMicroBatchesAddOnlyCalls(t *testing.T) {
	nodes := func(microBatches int) int {
		var text strings.Builder
		require.NoError(t, stack(t, 3, 6, graph.PipelineOptions{MicroBatches: microBatches, Interleave: 2}).WriteText(&text))
		return strings.Count(text.String(), " at \"")
	}
	require.Equal(t, nodes(1), nodes(512))
}

func TestMistakenPipelinesAreRefused(t *testing.T) {
	type values = []graph.Value
	gradOfNothing := func(grad func(...graph.Value) values) values { return grad() }
	o := graph.PipelineOptions{Axis: "pp", MicroBatches: 2}
	for want, step := range map[string]func(b *graph.Builder, one graph.Part){
		"1 parts are too few": func(b *graph.Builder, one graph.Part) { b.Pipeline(o, one) },
		"part 1 is nil":       func(b *graph.Builder, one graph.Part) { b.Pipeline(o, one, nil) },
		`no axis ""`:          func(b *graph.Builder, one graph.Part) { b.Pipeline(graph.PipelineOptions{}, one, one) },
		"only a state":        func(b *graph.Builder, one graph.Part) { b.Pipeline(o, one, one).Holders(vector(b, 1)) },
		"outside any loop": func(b *graph.Builder, one graph.Part) {
			b.Accumulate(2, func(graph.Value) values { b.Pipeline(o, one, one); return nil })
		},
		"pass it on as a result": func(b *graph.Builder, _ graph.Part) {
			var smuggled graph.Value
			b.Pipeline(o, func(index graph.Value, _ values) values { smuggled = index.Cast(graph.F32); return nil },
				func(graph.Value, values) values { return values{smuggled.Exp()} })
		},
		"floating-point scalar": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(o, one, func(index graph.Value, _ values) values { return values{index} }).Accumulate(gradOfNothing)
		},
		"must stand outside": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(o, one, func(graph.Value, values) values { return values{b.Input("x", graph.F32, nil, whole)} })
		},
		"grad must be called": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(o, one, one).Accumulate(func(func(...graph.Value) values) values { return nil })
		},
		"grad is called twice": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(o, one, one).Accumulate(func(grad func(...graph.Value) values) values { return append(grad(), grad()...) })
		},
		"at most one": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(o, one, one).Accumulate(gradOfNothing)
			b.Pipeline(o, one, one).Accumulate(gradOfNothing)
		},
		"same options and parts": func(b *graph.Builder, one graph.Part) {
			b.Pipeline(graph.PipelineOptions{Axis: "pp", MicroBatches: 1 + b.Coordinate("pp")}, one, one)
		},
	} {
		_, err := graph.Trace(meshOf(t, "pp=2"), func(b *graph.Builder) {
			step(b, func(graph.Value, values) values { return values{b.Scalar(graph.F32, 1)} })
		})
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "graph/pipeline_test.go:", want)
	}
}
