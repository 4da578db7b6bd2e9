package graph_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// A formula is a function of random f64 operands, to be tried under several layouts of them.
type formula struct {
	shapes  [][]int
	trace   func(x []value) value
	layouts [][]graph.Layout
}

func (f formula) step(layouts []graph.Layout) func(*graph.Builder) {
	return func(b *graph.Builder) {
		operands := make([]value, len(f.shapes))
		for i, shape := range f.shapes {
			operands[i] = b.State(fmt.Sprint("x", i), graph.F64, shape, layouts[i%len(layouts)], graph.Normal(0, 1))
		}
		y := f.trace(operands)
		loss := y.Mul(b.State("weights", graph.F64, y.Shape(), whole, graph.Normal(0, 1))).Sum()
		b.Output("y", y)
		b.Output("loss", loss)
		for i, g := range b.Grad(loss, operands...) {
			b.Output(fmt.Sprint("dx", i), g)
		}
	}
}

func attention(heads, keyHeads int, o graph.AttentionOptions) formula {
	byHead := graph.Sharded("dp", "", "tp")
	return formula{
		[][]int{{2, 3, heads, 2}, {2, 3, keyHeads, 2}, {2, 3, keyHeads, 2}},
		func(x []value) value { return x[0].Attention(x[1], x[2], o) },
		[][]graph.Layout{{byHead}, {byHead, whole, whole}, {graph.Sharded("", "dp", "", "tp")}},
	}
}

func formulas() map[string]formula {
	grid := [][]graph.Layout{{graph.Sharded("dp", "tp")}, {graph.Sharded("", "dp,tp")}, {graph.Sharded("tp,dp")}}
	matMul := func(left, right []int) formula {
		return formula{[][]int{left, right}, func(x []value) value { return x[0].MatMul(x[1]) },
			append([][]graph.Layout{{graph.Sharded("dp"), graph.Sharded("", "tp")}}, grid...)}
	}
	return map[string]formula{
		"softmax of rows":    {[][]int{{3, 5}}, func(x []value) value { return x[0].Softmax(1) }, grid},
		"softmax of columns": {[][]int{{3, 5}}, func(x []value) value { return x[0].Softmax(0) }, grid},
		"cross-entropy": {[][]int{{5, 5}}, func(x []value) value {
			return x[0].CrossEntropy(indices(x[0], 4, 1, 0, 1, 3), 1)
		}, grid},
		"dropout":                     {[][]int{{5, 7}}, func(x []value) value { return x[0].Dropout(0.4) }, grid},
		"attention":                   attention(4, 4, graph.AttentionOptions{Scale: 0.3}),
		"grouped attention":           attention(4, 2, graph.AttentionOptions{Causal: true}),
		"one key head":                attention(4, 1, graph.AttentionOptions{Causal: true}),
		"three key heads":             attention(6, 3, graph.AttentionOptions{Causal: true}),
		"three key heads, unfused":    attention(6, 3, graph.AttentionOptions{Causal: true, Unfused: true}),
		"three heads":                 attention(3, 1, graph.AttentionOptions{Causal: true}),
		"attention dropout":           attention(4, 2, graph.AttentionOptions{Dropout: 0.3}),
		"dropout of three key heads":  attention(6, 3, graph.AttentionOptions{Dropout: 0.3}),
		"batch by matrix":             matMul([]int{2, 3, 4}, []int{4, 5}),
		"uneven batch by matrix":      matMul([]int{3, 3, 4}, []int{4, 5}),
		"matrix by batch":             matMul([]int{3, 4}, []int{2, 4, 5}),
		"batches that both broadcast": matMul([]int{2, 1, 3, 4}, []int{3, 4, 2}),
	}
}

func TestShardedEqualsOneRank(t *testing.T) {
	for name, f := range formulas() {
		t.Run(name, func(t *testing.T) {
			one := run(t, "", f.step([]graph.Layout{whole}))
			for _, layouts := range f.layouts {
				sharded := run(t, "dp=2,tp=2", f.step(layouts))
				requireClose(t, get(t, one, "y"), get(t, sharded, "y"), layouts)
				for i := range f.shapes {
					requireClose(t, get(t, one, fmt.Sprint("dx", i)), get(t, sharded, fmt.Sprint("dx", i)), layouts)
				}
			}
		})
	}
}

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	const h = 1e-5
	for name, f := range formulas() {
		t.Run(name, func(t *testing.T) {
			program := compiled(t, "", f.step([]graph.Layout{whole}))
			base := stepped(t, program, lockstep.Host)
			for i, shape := range f.shapes {
				name, gradient := fmt.Sprint("x", i), get(t, base, fmt.Sprint("dx", i))
				// Each probe is a first step, and so has the same dropout mask.
				lossWith := func(at int, change float64) float64 {
					x := slices.Clone(get(t, base, name))
					x[at] += change
					probe := opened(t, program, lockstep.Host)
					require.NoError(t, probe.Set(name, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(x))))
					require.NoError(t, probe.Step(t.Context()))
					return get(t, probe, "loss")[0]
				}
				for at := 0; at < len(gradient); at += 7 {
					require.InDelta(t, (lossWith(at, h)-lossWith(at, -h))/(2*h), gradient[at], 1e-6, "%s[%d]", name, at)
				}
			}
		})
	}
}

func TestUnfusedAttentionEqualsFused(t *testing.T) {
	for _, causal := range []bool{false, true} {
		fused := run(t, "", attention(6, 2, graph.AttentionOptions{Causal: causal}).step([]graph.Layout{whole}))
		unfused := run(t, "", attention(6, 2, graph.AttentionOptions{Causal: causal, Unfused: true}).step([]graph.Layout{whole}))
		for _, name := range []string{"y", "dx0", "dx1", "dx2"} {
			requireClose(t, get(t, fused, name), get(t, unfused, name), name)
		}
	}
}

func TestMatMulBroadcastsLikeNumPy(t *testing.T) {
	s := run(t, "", func(b *graph.Builder) {
		b.Output("y", vector(b, 1, 2, 3, 4).Reshape(2, 1, 1, 2).MatMul(vector(b, 1, 0, 0, 1, 1, 1).Reshape(3, 2, 1)))
	})
	require.Equal(t, []float64{1, 2, 3, 3, 4, 7}, get(t, s, "y"))
}

func TestDropoutKeepsTheMeanAndDrawsAnew(t *testing.T) {
	const size = 4000
	s := run(t, "", func(b *graph.Builder) {
		ones := b.Scalar(graph.F64, 1).Expand(size)
		b.Output("first", ones.Dropout(0.25))
		b.Output("second", ones.Dropout(0.25))
		b.Output("trips", b.Accumulate(6, func(value) []value { return []value{ones.Dropout(0.5)} })[0])
	})
	first := get(t, s, "first")
	kept := slices.DeleteFunc(slices.Clone(first), func(x float64) bool { return x == 0 })
	require.InDelta(t, 0.75, float64(len(kept))/size, 0.03)
	requireClose(t, slices.Repeat([]float64{4.0 / 3}, len(kept)), kept)
	require.NotEqual(t, first, get(t, s, "second"))
	require.Equal(t, []float64{0, 2, 4, 6, 8, 10, 12}, slices.Compact(slices.Sorted(slices.Values(get(t, s, "trips")))))
	require.NoError(t, s.Step(t.Context()))
	require.NotEqual(t, first, get(t, s, "first"))
}
