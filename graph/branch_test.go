package graph_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// Each rank multiplies its own data by its own one of two weights.
func TestAWeightThatOneRankUsesGetsThatRanksGradient(t *testing.T) {
	for _, layout := range []graph.Layout{whole, graph.Sharded("dp")} {
		job, err := graph.Trace(meshOf(t, "dp=2"), func(b *graph.Builder) {
			var states, weights []graph.Value
			for i := range 2 {
				w := b.State(fmt.Sprint("w", i), graph.F64, []int{2}, layout, graph.Init{})
				states, weights = append(states, w), append(weights, w.Reshard(whole))
			}
			x := byRank(b, graph.F64, "dp", []float64{1, 2}, []float64{30, 40})
			for i, gradient := range b.Grad(x.Mul(weights[b.Coordinate("dp")]).Sum(), states...) {
				b.Update(states[i], states[i].Sub(gradient))
			}
		})
		require.NoError(t, err)
		var text bytes.Buffer
		require.NoError(t, job.WriteText(&text))
		saved, err := graph.Parse("saved", text.Bytes())
		require.NoError(t, err)
		for _, job := range []*graph.Job{job, saved} {
			program, err := lockstep.Compile(job, lockstep.Options{})
			require.NoError(t, err)
			s := stepped(t, program, lockstep.Host)
			require.Equal(t, []float64{-1, -2}, get(t, s, "w0"))
			require.Equal(t, []float64{-30, -40}, get(t, s, "w1"))
		}
	}
}

func TestLoggingOnOneRankCannotSwapReductions(t *testing.T) {
	for want, terms := range map[string]func(b *graph.Builder, x graph.Value) []graph.Value{
		"of the fold at": func(_ *graph.Builder, x graph.Value) []graph.Value {
			return []graph.Value{x.Sum(), x.Scale(100).Sum()}
		},
		`of the gradient of "q"`: func(b *graph.Builder, x graph.Value) []graph.Value {
			p, q := b.State("p", graph.F64, nil, whole, graph.Init{}), b.State("q", graph.F64, nil, whole, graph.Init{})
			return b.Grad(x.Mul(p).Add(x.Scale(100).Mul(q)).Sum(), p, q)
		},
	} {
		step := func(reshardFirst bool) func(*graph.Builder) {
			return func(b *graph.Builder) {
				sums := terms(b, vector(b, 1, 2).Reshard(graph.Sharded("dp")))
				for i := 0; reshardFirst && i < len(sums); i++ {
					sums[i] = sums[i].Reshard(whole)
				}
				if b.Coordinate("dp") == 0 {
					b.Output("logged", sums[1].Sqrt())
				}
				b.Output("first", sums[0])
				b.Output("second", sums[1])
			}
		}
		job, err := graph.Trace(meshOf(t, "dp=2"), step(false))
		require.NoError(t, err)
		_, err = lockstep.Compile(job, lockstep.Options{})
		require.ErrorAs(t, err, new(*lockstep.CheckError))
		require.ErrorContains(t, err, want)

		s := run(t, "dp=2", step(true))
		require.Equal(t, [][]float64{{3}, {3}}, onEachRank(t, s, 2, "first"))
		require.Equal(t, [][]float64{{300}, {300}}, onEachRank(t, s, 2, "second"))
	}
}

func TestRanksMayComputeTheirSharesDifferently(t *testing.T) {
	s := run(t, "dp=2", func(b *graph.Builder) {
		x := vector(b, 1, 2).Reshard(graph.Sharded("dp"))
		if b.Coordinate("dp") == 0 {
			x = x.Scale(10)
		}
		b.Output("gathered", x.Reshard(whole))
	})
	require.Equal(t, []float64{10, 2}, get(t, s, "gathered"))
}
