package gorgon_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

var pair = graph.Axis{Name: "dp", Size: 2}

// collectives give each op, and what it leaves on two ranks that hold a and b, in Gorgonia's own ops.
var collectives = map[string]struct {
	op   func(x *G.Node, over graph.Axis) (*G.Node, error)
	want func(s *sketch, a, b *G.Node, rank int) *G.Node
}{
	"all-reduce": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.AllReduce(x, over, graph.Sum) },
		func(_ *sketch, a, b *G.Node, _ int) *G.Node { return must(G.Add(a, b)) }},
	"all-reduce to the mean": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.AllReduce(x, over, graph.Mean) },
		func(s *sketch, a, b *G.Node, _ int) *G.Node { return must(G.Mul(must(G.Add(a, b)), s.constant(0.5))) }},
	"all-reduce to the greatest": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.AllReduce(x, over, graph.Max) },
		func(_ *sketch, a, b *G.Node, _ int) *G.Node { return must(G.MaxBetween(a, b)) }},
	"all-gather": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.AllGather(x, over, -1) },
		func(_ *sketch, a, b *G.Node, _ int) *G.Node { return must(G.Concat(1, a, b)) }},
	"reduce-scatter": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.ReduceScatter(x, over, graph.Sum, 0) },
		func(_ *sketch, a, b *G.Node, rank int) *G.Node { return half(must(G.Add(a, b)), rank) }},
	"all-to-all": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.AllToAll(x, over, 0) },
		func(_ *sketch, a, b *G.Node, rank int) *G.Node {
			return must(G.Concat(0, half(a, rank), half(b, rank)))
		}},
	"broadcast": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) { return gorgon.Broadcast(x, over, over.Size-1) },
		func(s *sketch, a, b *G.Node, _ int) *G.Node { return must(G.Add(must(G.Mul(a, s.constant(0))), b)) }},
	"reduce": {
		func(x *G.Node, over graph.Axis) (*G.Node, error) {
			return gorgon.Reduce(x, over, graph.Sum, over.Size-1)
		},
		func(s *sketch, a, b *G.Node, rank int) *G.Node {
			return must(G.Mul(must(G.Add(a, b)), s.constant(float64(rank))))
		}},
}

func half(x *G.Node, i int) *G.Node { return must(G.Slice(x, G.S(2*i, 2*i+2))) }

func weighed(y, weights *G.Node) *G.Node { return must(G.Sum(must(G.HadamardProd(y, weights)))) }

func TestCollectivesAndTheirGradients(t *testing.T) {
	for name, c := range collectives {
		t.Run(name, func(t *testing.T) {
			for _, d := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
				local := newSketch(d)
				x := local.weight(4, 3)
				y := must(c.op(x, pair))
				weights := local.variable(local.draw(0, 0, y.Shape()...))
				loss := weighed(y, weights)
				dx, err := G.Grad(loss, x)
				require.NoError(t, err)
				session := openTrace(t, onHost(dp(2)), func(b *graph.Builder, im *gorgon.Importer) {
					im.Input(x, graph.PerRank("dp"))
					im.Input(weights, graph.PerRank("dp"))
					b.Output("y", im.Value(y))
					b.Output("theirs", im.Value(dx[0]))
					b.Output("ours", b.Grad(im.Value(loss), im.Value(x))[0])
				})
				defer session.Close()

				both := newSketch(d)
				xs := G.Nodes{both.weight(4, 3), both.weight(4, 3)}
				var ys, losses G.Nodes
				for rank := range 2 {
					w := both.variable(both.draw(-1, 1, y.Shape()...))
					ys = append(ys, c.want(both, xs[0], xs[1], rank))
					losses = append(losses, weighed(ys[rank], w))
					require.NoError(t, session.SetOn(rank, gorgon.Name(x), xs[rank].Value().(tensor.Tensor)))
					require.NoError(t, session.SetOn(rank, gorgon.Name(weights), w.Value().(tensor.Tensor)))
				}
				dxs, err := G.Grad(must(G.ReduceAdd(losses)), xs...)
				require.NoError(t, err)
				want := onTape(t, slices.Concat(ys, dxs)...)

				require.NoError(t, session.Step(t.Context()))
				for rank := range 2 {
					requireClose(t, d, want[rank], read(t, session, rank, "y"), "the value")
					requireClose(t, d, want[2+rank], read(t, session, rank, "theirs"), "gorgonia.Grad")
					requireClose(t, d, want[2+rank], read(t, session, rank, "ours"), "Builder.Grad")
				}
			}
		})
	}
}

func TestCollectivesOfOneRankRunOnTheTapeMachine(t *testing.T) {
	for name, c := range collectives {
		t.Run(name, func(t *testing.T) {
			requireAgreement(t, tensor.Float64, onHost(dp(1)), func(s *sketch) *G.Node {
				return must(c.op(s.weight(4, 3), graph.Axis{Name: "alone", Size: 1}))
			})
		})
	}
}

func TestBadCollectivesAreRefused(t *testing.T) {
	s := newSketch(tensor.Float64)
	x := s.batch(4, 3)
	failure := func(_ any, err error) error { return err }
	trace := func(m gorgon.Model, mesh graph.Mesh) error { return failure(m.Trace(mesh)) }
	sum := G.Nodes{must(gorgon.AllReduce(x, pair, graph.Sum))}
	machine := G.NewTapeMachine(s.g)
	defer machine.Close()
	require.ErrorContains(t, machine.RunAll(), "AllReduce{dp=2} needs other ranks")

	for want, err := range map[string]error{
		"a node is nil":                    failure(gorgon.AllGather(nil, pair, 0)),
		"needs a name and a positive size": failure(gorgon.AllGather(x, graph.Axis{Name: "dp"}, 0)),
		"has no dimension -3":              failure(gorgon.AllGather(x, pair, -3)),
		"does not divide among 2 ranks":    failure(gorgon.AllToAll(x, pair, 1)),
		"no root 2":                        failure(gorgon.Broadcast(x, pair, 2)),
		"no reduction 9":                   failure(gorgon.AllReduce(x, pair, 9)),
		"has no gradient":                  failure(G.Grad(must(G.Sum(must(gorgon.AllReduce(x, pair, graph.Product)))), x)),
		`the mesh is "dp=4"`:               trace(gorgon.Model{Outputs: sum}, dp(4)),
		"is one tensor spread over dp":     trace(gorgon.Model{Outputs: sum, Batch: s.Batch}, dp(2)),
	} {
		require.ErrorContains(t, err, want)
	}
}
