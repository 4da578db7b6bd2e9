package graph_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/graph"
)

// zigzagOrder is the position at each place of a sequence of 12 that two ranks share.
var zigzagOrder = []float64{0, 1, 2, 9, 10, 11, 3, 4, 5, 6, 7, 8}

// featured is attention with narrow values and sinks. Two examples are packed into the first sequence, and three into the second.
func featured(o graph.AttentionOptions, segmented bool) formula {
	return formula{shapes: [][]int{{2, 12, 4, 4}, {2, 12, 2, 4}, {2, 12, 2, 2}, {4}}, trace: func(x []value) value {
		b, o := x[0].Builder(), o
		o.Causal, o.Sinks = true, x[3]
		reorder := func(v value, order []float64) value {
			if !o.Zigzag {
				return v
			}
			swap := []int{1, 0, 2, 3}[:len(v.Shape())]
			return v.Transpose(swap...).Gather(b.Const(graph.I32, []int{12}, order)).Transpose(swap...).Reshard(graph.Sharded("", "cp"))
		}
		if segmented {
			ids := []float64{0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2}
			o.Segments = reorder(b.Const(graph.I32, []int{2, 12}, ids), zigzagOrder)
		}
		q := reorder(x[0], zigzagOrder)
		if o.Zigzag {
			q = q.Reshard(graph.Sharded("", "cp", "tp"))
		}
		y := q.Attention(reorder(x[1], zigzagOrder), reorder(x[2], zigzagOrder), o)
		return reorder(y, []float64{0, 1, 2, 6, 7, 8, 9, 10, 11, 3, 4, 5})
	}}
}

func TestAttentionFeaturesAgreeInEveryForm(t *testing.T) {
	for _, o := range []graph.AttentionOptions{{}, {Chunk: 4, SoftCap: 0.8}, {Chunk: 5, Window: 3}} {
		for _, segmented := range []bool{false, true} {
			unfused, zigzag := o, o
			unfused.Unfused, zigzag.Zigzag = true, true
			want := run(t, "", featured(unfused, segmented).step([]graph.Layout{whole}))
			fused := run(t, "", featured(o, segmented).step([]graph.Layout{whole}))
			sharded := run(t, "cp=2,tp=2", featured(zigzag, segmented).step([]graph.Layout{whole}))
			for _, name := range []string{"y", "dx0", "dx1", "dx2", "dx3"} {
				what := fmt.Sprint(name, o.Chunk, segmented)
				requireClose(t, get(t, want, name), get(t, fused, name), what)
				requireClose(t, get(t, want, name), get(t, sharded, name), what)
			}
		}
	}
}

func TestPackedExamplesAttendOnlyToThemselves(t *testing.T) {
	s := run(t, "", func(b *graph.Builder) {
		x := b.State("x", graph.F64, []int{1, 7, 2, 4}, whole, graph.Normal(0, 1))
		alone := func(v value) value { return v.Attention(v, v, graph.AttentionOptions{Causal: true}) }
		segments := b.Const(graph.I32, []int{1, 7}, []float64{0, 0, 0, 1, 1, 1, 1})
		b.Output("packed", x.Attention(x, x, graph.AttentionOptions{Causal: true, Segments: segments}))
		b.Output("apart", alone(x.Slice(1, 0, 3)).Concat(1, alone(x.Slice(1, 3, 7))))
	})
	requireClose(t, get(t, s, "apart"), get(t, s, "packed"))
}

func TestPaddingGivesZeros(t *testing.T) {
	s := run(t, "", func(b *graph.Builder) {
		x := b.State("x", graph.F64, []int{2, 3, 1, 1}, whole, graph.Constant(2))
		o := graph.AttentionOptions{Causal: true, Segments: b.Const(graph.I32, []int{2, 3}, []float64{0, -1, -1, -1, -1, -1})}
		b.Output("fused", x.Attention(x, x, o))
		o.Unfused = true
		b.Output("unfused", x.Attention(x, x, o))
	})
	for _, name := range []string{"fused", "unfused"} {
		requireClose(t, []float64{2, 0, 0, 0, 0, 0}, get(t, s, name), name)
	}
}

// biased is attention from 6 queries of 4 heads, with a bias of the given shape and a mask that blinds one query of the first
// sequence. If spelled is set, it is made of matmuls and exponentials, with every mask written out.
func biased(o graph.AttentionOptions, keyHeads int, biasShape []int, spelled bool) formula {
	const batch, seq, heads = 2, 6, 4
	ids, mask, seen := []float64{0, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, -1}, make([]float64, batch*seq*seq), make([]float64, batch*seq*seq)
	for i := range mask {
		row, query, key := i/(seq*seq), i/seq%seq, i%seq
		if i%5 != 1 && i/seq != 2 {
			mask[i] = 1
		}
		packedTogether := ids[row*seq+query] == ids[row*seq+key] && ids[row*seq+key] >= 0
		if (!o.Causal || key <= query) && (o.Window == 0 || query-key < o.Window && packedTogether) {
			seen[i] = mask[i]
		}
	}
	shapes := [][]int{{batch, seq, heads, 2}, {batch, seq, keyHeads, 2}, {batch, seq, keyHeads, 2}, biasShape}
	return formula{shapes: shapes, trace: func(x []value) value {
		b, o := x[0].Builder(), o
		if o.Window > 0 {
			o.Segments = b.Const(graph.I32, []int{batch, seq}, ids)
		}
		if !spelled {
			o.Bias, o.Mask = x[3], b.Const(graph.F64, []int{batch, 1, seq, seq}, mask).Cast(graph.Bool)
			return x[0].Attention(x[1], x[2], o)
		}
		byHead := func(v value) value {
			own := v.Shape()[2]
			return v.Reshape(batch, seq, own, 1, 2).Expand(batch, seq, own, heads/own, 2).Reshape(batch, seq, heads, 2).Transpose(0, 2, 1, 3)
		}
		scores := byHead(x[0]).MatMul(byHead(x[1]).Transpose()).Scale(math.Sqrt(0.5))
		if o.SoftCap > 0 {
			scores = scores.Scale(1 / o.SoftCap).Tanh().Scale(o.SoftCap)
		}
		weights := scores.Add(x[3]).Exp().Mul(b.Const(graph.F64, []int{batch, 1, seq, seq}, seen))
		return weights.Div(weights.Sum(3).Reshape(batch, heads, seq, 1).Shift(1e-100)).MatMul(byHead(x[2])).Transpose(0, 2, 1, 3)
	}}
}

func TestBiasAndMaskOnAnyMesh(t *testing.T) {
	sharded := graph.Sharded("dp", "cp", "tp")
	for _, c := range []struct {
		graph.AttentionOptions
		keyHeads  int
		biasShape []int
	}{
		{graph.AttentionOptions{Causal: true}, 2, []int{4, 6, 6}},
		{graph.AttentionOptions{}, 1, []int{2, 4, 1, 6}},
		{graph.AttentionOptions{Causal: true, Window: 3, SoftCap: 0.7}, 4, []int{6, 6}},
		{graph.AttentionOptions{Causal: true, Unfused: true}, 2, []int{2, 1, 6, 6}},
	} {
		want := run(t, "", biased(c.AttentionOptions, c.keyHeads, c.biasShape, true).step([]graph.Layout{whole}))
		for _, mesh := range []string{"dp=1,cp=1,tp=1", "dp=2,cp=2,tp=2", "dp=1,cp=4,tp=3", "dp=1,cp=1,tp=4"} {
			got := run(t, mesh, biased(c.AttentionOptions, c.keyHeads, c.biasShape, false).step([]graph.Layout{sharded, whole, whole, whole}))
			for _, name := range []string{"y", "dx0", "dx1", "dx2", "dx3"} {
				requireClose(t, get(t, want, name), get(t, got, name), fmt.Sprint(name, " on ", mesh, " with a bias of ", c.biasShape))
			}
		}
	}
}

func TestABiasOfMinusInfinityHidesItsKey(t *testing.T) {
	s := run(t, "", func(b *graph.Builder) {
		x, hidden := b.Const(graph.F32, []int{1, 2, 1, 1}, []float64{3, 5}), math.Inf(-1)
		b.Output("y", x.Attention(x, x, graph.AttentionOptions{Bias: b.Const(graph.F32, []int{2, 2}, []float64{0, hidden, hidden, hidden})}))
	})
	requireClose(t, []float64{3, 0}, get(t, s, "y"))
}

func TestABadBiasOrMaskIsRefused(t *testing.T) {
	for cause, options := range map[string]func(x value) graph.AttentionOptions{
		"the bias must": func(x value) graph.AttentionOptions { return graph.AttentionOptions{Bias: x} },
		"the mask must": func(x value) graph.AttentionOptions { return graph.AttentionOptions{Mask: x.Sum()} },
		"a zigzag takes": func(x value) graph.AttentionOptions {
			return graph.AttentionOptions{Causal: true, Zigzag: true, Bias: x.Sum()}
		},
	} {
		_, err := graph.Trace(nil, func(b *graph.Builder) {
			x := b.Input("x", graph.F32, []int{1, 4, 2, 8}, whole)
			x.Attention(x, x, options(x))
		})
		require.ErrorContains(t, err, cause)
	}
}
