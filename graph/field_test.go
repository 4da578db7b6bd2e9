package graph_test

// Each test here restates a failure that users of other systems have reported.

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// nextLine is the position of the line after the call, as reports write it.
func nextLine() string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprint("graph/field_test.go:", line+1)
}

func refusal(t *testing.T, mesh string, step func(*graph.Builder)) *lockstep.CheckError {
	job, err := graph.Trace(meshOf(t, mesh), step)
	require.NoError(t, err)
	_, err = lockstep.Compile(job, lockstep.Options{})
	var report *lockstep.CheckError
	require.ErrorAs(t, err, &report)
	return report
}

func TestUnequalSizesAreRefusedWithBothLines(t *testing.T) {
	var odd, rest string
	report := refusal(t, "r=8", func(b *graph.Builder) {
		if b.Rank() == 0 {
			odd = nextLine()
			b.Input("x", graph.F32, []int{409600}, graph.PerRank("r")).AllReduce(graph.Over("r"), graph.Sum)
		} else {
			rest = nextLine()
			b.Input("x", graph.F32, []int{409598}, graph.PerRank("r")).AllReduce(graph.Over("r"), graph.Sum)
		}
	})
	require.Equal(t, []int{0}, report.Ranks)
	require.Regexp(t, "rank 0.*409,?600.*"+odd, report.Report)
	require.Regexp(t, "409,?598.*"+rest, report.Report)
}

func TestSendingFirstOnBothSidesIsRefused(t *testing.T) {
	var line string
	report := refusal(t, "r=2", func(b *graph.Builder) {
		line = nextLine()
		vector(b, 1).Send(graph.Neighbour("r", 1))
		b.Recv(graph.Neighbour("r", 1), graph.F64, []int{1})
	})
	require.Contains(t, report.Report, "deadlock")
	require.Contains(t, report.Report, line)
}

func TestAGroupedSendAndReceiveSwap(t *testing.T) {
	s := run(t, "r=2", func(b *graph.Builder) {
		peer, x := graph.Rank(1-b.Rank()), vector(b, float64(10+b.Rank()))
		b.Output("y", b.Exchange([]graph.Send{{To: peer, Value: x}}, []graph.Recv{{From: peer, DType: graph.F64, Shape: []int{1}}})[0])
	})
	require.Equal(t, [][]float64{{11}, {10}}, onEachRank(t, s, 2, "y"))
}

func TestAlternatingTransfersKeepTheirOrder(t *testing.T) {
	job, err := graph.Trace(meshOf(t, "r=4"), func(b *graph.Builder) {
		x := b.RunTimeCoordinate("r").Cast(graph.F64).Expand(64, 64)
		x = x.MatMul(x).Max().Reshape(1) // slow to make, so a scheduler would rather receive first
		b.Barrier(graph.Over("r"))
		if b.Rank()%2 == 0 {
			x.Send(graph.Neighbour("r", 1))
		}
		b.Output("y", b.Recv(graph.Neighbour("r", -1), graph.F64, []int{1}))
		if b.Rank()%2 == 1 {
			x.Send(graph.Neighbour("r", 1))
		}
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{ForcePasses: lockstep.Passes()})
	require.NoError(t, err)
	require.Equal(t, [][]float64{{9 * 64}, {0}, {64}, {4 * 64}}, onEachRank(t, stepped(t, program, lockstep.Host), 4, "y"))
	var launched []string
	for _, c := range program.Estimate().Collectives {
		launched = append(launched, c.Op)
	}
	require.Equal(t, []string{"all_reduce", "send", "recv"}, launched)
}

func TestASlowSendOutlivesItsBuffersReuse(t *testing.T) {
	s := run(t, "r=2", func(b *graph.Builder) {
		if b.Rank() == 1 {
			b.Output("y", b.Recv(graph.Rank(0), graph.F64, []int{3}))
			return
		}
		x := vector(b, 1, 2, 3).Scale(2)
		b.OnStream("slow", func() {
			b.Output("delay", lateCopy(vector(b, 0)))
			x.Send(graph.Rank(1))
		})
		b.Output("not a number", x.Scale(math.NaN()).Sum())
	})
	requireClose(t, []float64{2, 4, 6}, get(t, s, "y"))
}

func TestABucketWaitsForBothItsWriters(t *testing.T) {
	s := run(t, "r=2", func(b *graph.Builder) {
		var first, second value
		one := b.State("one", graph.F64, []int{1}, graph.PerRank("r"), graph.Constant(1))
		b.OnStream("early", func() { first = one.Abs() })
		b.OnStream("late", func() { second = lateCopy(one).Scale(2) })
		b.Output("joined", first.Concat(0, second).AllReduce(graph.Over("r"), graph.Sum))
		b.Output("bucketed", first.AllReduce(graph.Over("r"), graph.Sum).Concat(0, second.AllReduce(graph.Over("r"), graph.Sum)))
	})
	require.Equal(t, [][]float64{{2, 4}, {2, 4}}, onEachRank(t, s, 2, "joined"))
	require.Equal(t, [][]float64{{2, 4}, {2, 4}}, onEachRank(t, s, 2, "bucketed"))
}

func TestPrefetchingStaysWithinTheLimit(t *testing.T) {
	const layers, width = 16, 4096
	const weight = 4 * width * width
	job, err := graph.Trace(meshOf(t, "fsdp=16"), func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{1024, width}, graph.Sharded("fsdp"))
		for i := range layers {
			x = x.MatMul(b.State(fmt.Sprint("w", i), graph.F32, []int{width, width}, graph.Sharded("fsdp"), graph.Init{}).Reshard(whole))
		}
		b.Output("y", x)
	})
	require.NoError(t, err)
	// The shards come to one weight, and a matmul's workspace to half of one.
	for _, limit := range []int64{weight * 11 / 4, weight * 15 / 4, 100 * weight} {
		program, err := lockstep.Compile(job, lockstep.Options{MemoryLimit: limit})
		require.NoError(t, err)
		require.LessOrEqual(t, program.PeakMemory(), min(limit, layers/2*weight))
	}
	_, err = lockstep.Compile(job, lockstep.Options{MemoryLimit: 2 * weight})
	var overflow *lockstep.MemoryError
	require.ErrorAs(t, err, &overflow)
	require.ErrorContains(t, err, "f32[4096, 4096] all_gather at graph/field_test.go:")
	require.False(t, overflow.Program.Estimate().Fits)
	_, err = overflow.Program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Fake})
	require.ErrorAs(t, err, &overflow)
}

func TestReplicatedWeightsGetTheWholeGradient(t *testing.T) {
	for name, c := range map[string]struct {
		loss           func(b *graph.Builder, w value) value
		want, gradient float64
	}{
		"a factor of 0 on one rank": {func(b *graph.Builder, w value) value {
			return w.Mul(w).Shift(1).Mul(b.RunTimeCoordinate("r").Cast(graph.F64)).AllReduce(graph.Over("r"), graph.Sum)
		}, 2, 2},
		"a factor chosen by branching": {func(b *graph.Builder, w value) value {
			return w.Mul(w).Shift(1).Scale(float64(b.Rank())).AllReduce(graph.Over("r"), graph.Sum)
		}, 2, 2},
		"sharded data": {func(b *graph.Builder, w value) value {
			return w.Mul(vector(b, 1, 2, 3, 4).Reshard(graph.Sharded("r"))).Sum()
		}, 10, 10},
		"per-rank data": {func(b *graph.Builder, w value) value {
			return w.Mul(byRank(b, graph.F64, "r", []float64{1, 2}, []float64{3, 4})).Sum().AllReduce(graph.Over("r"), graph.Sum)
		}, 10, 10},
	} {
		t.Run(name, func(t *testing.T) {
			s := run(t, "r=2", func(b *graph.Builder) {
				w := b.State("w", graph.F64, nil, whole, graph.Constant(1))
				loss := c.loss(b, w)
				b.Output("loss", loss)
				b.Output("gradient", b.Grad(loss, w)[0])
			})
			require.Equal(t, [][]float64{{c.want}, {c.want}}, onEachRank(t, s, 2, "loss"))
			require.Equal(t, [][]float64{{c.gradient}, {c.gradient}}, onEachRank(t, s, 2, "gradient"))
		})
	}
}

func TestAGlobalNormCountsReplicasOnce(t *testing.T) {
	s := run(t, "pp=2,tp=2", func(b *graph.Builder) {
		squares := vector(b, 3).SumSquares()
		if b.Coordinate("pp") == 1 {
			squares = vector(b, 4).Reshard(graph.Sharded("tp")).SumSquares().Add(vector(b, 12).SumSquares())
		}
		b.Output("norm", squares.Reshard(whole).AllReduce(graph.Over("pp"), graph.Sum).Sqrt())
	})
	require.Equal(t, [][]float64{{13}, {13}, {13}, {13}}, onEachRank(t, s, 4, "norm"))
}

func TestTheMeanLossWeighsTokensNotRanks(t *testing.T) {
	for _, c := range []struct {
		targets []float64
		want    float64
	}{{[]float64{0, 0, 0, 0, -1, -1}, 2}, {[]float64{0, 0, 0, -1, -1, -1}, 1}, {slices.Repeat([]float64{-1}, 6), 0}} {
		s := run(t, "dp=2", func(b *graph.Builder) {
			var rows []float64
			for _, loss := range []float64{1, 1, 1, 5, 7, 7} {
				rows = append(rows, 0, math.Log(math.Exp(loss)-1))
			}
			logits := b.Const(graph.F64, []int{6, 2}, rows).Reshard(graph.Sharded("dp"))
			loss := logits.CrossEntropy(indices(logits, c.targets...).Reshard(graph.Sharded("dp")), -1)
			b.Output("loss", loss)
			b.Output("ignored", b.Grad(loss, logits)[0].Slice(0, 4, 6))
		})
		requireClose(t, []float64{c.want}, get(t, s, "loss"))
		requireClose(t, make([]float64, 4), get(t, s, "ignored"))
	}
}

func TestPaddingIsNoPartOfTheVocabulary(t *testing.T) {
	s := run(t, "tp=4", func(b *graph.Builder) {
		logits := b.State("logits", graph.F64, []int{1, 5}, graph.Sharded("", "tp"), graph.Init{})
		loss := logits.CrossEntropy(indices(logits, 4), -1)
		b.Output("loss", loss)
		b.Output("gradient", b.Grad(loss, logits)[0])
	})
	requireClose(t, []float64{math.Log(5)}, get(t, s, "loss"))
	requireClose(t, []float64{0.2, 0.2, 0.2, 0.2, -0.8, 0, 0, 0}, slices.Concat(onEachRank(t, s, 4, "gradient")...))
}

func TestKeyHeadsOnTwoRanksSumTheirGradient(t *testing.T) {
	f, shared := attention(4, 2, graph.AttentionOptions{Causal: true}), graph.Sharded("", "", "tp/2")
	one, four := run(t, "", f.step([]graph.Layout{whole})), run(t, "tp=4", f.step([]graph.Layout{graph.Sharded("", "", "tp"), shared, shared}))
	for _, name := range []string{"y", "dx0", "dx1", "dx2"} {
		requireClose(t, get(t, one, name), get(t, four, name), name)
	}
	held := onEachRank(t, four, 4, "dx1")
	require.Equal(t, held[0], held[1])
	require.Equal(t, held[2], held[3])
}

func TestAParameterPastTwoToThe31(t *testing.T) {
	const size = 1<<31 + 8
	program := compiled(t, "r=2", func(b *graph.Builder) {
		w := b.State("w", graph.F32, []int{size}, whole, graph.Normal(0, 1))
		b.Update(w, w.Sub(b.Grad(w.Reshard(graph.Sharded("r")).SumSquares(), w)[0]))
		b.Output("last", w.Slice(0, size-1, size))
	})
	require.Greater(t, program.PeakMemory(), int64(4*size))
	require.Contains(t, program.Estimate().Collectives, lockstep.Traffic{Op: "all_gather", Axis: "r", Count: 1, Bytes: 4 * size})
	w, err := stepped(t, program, lockstep.Fake).Get("w")
	require.NoError(t, err)
	require.Equal(t, []int{size}, w.Shape)
}

func TestOneSeedGivesTheSameNumbersOnAnyMesh(t *testing.T) {
	step := func(b *graph.Builder) {
		w := b.State("w", graph.F32, []int{6, 5}, graph.Sharded("a", "b"), graph.Normal(1, 2))
		b.Output("dropped", w.Dropout(0.5))
		b.Output("uniform", b.Uniform([]int{7}, graph.Sharded("b,a")))
	}
	one := run(t, "a=1,b=1", step)
	for _, mesh := range []string{"a=2,b=1", "a=2,b=2", "a=1,b=4"} {
		several := run(t, mesh, step)
		for _, name := range []string{"w", "dropped", "uniform"} {
			require.Equal(t, get(t, one, name), get(t, several, name), "%s on %s", name, mesh)
		}
	}
}
