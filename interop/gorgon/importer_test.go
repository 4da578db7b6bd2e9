package gorgon_test

import (
	"errors"
	"flag"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

func TestMain(m *testing.M) {
	// These are defaults: the command line overrides them.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func TestUnnamedAndDuplicateNames(t *testing.T) {
	g := G.NewGraph()
	var nodes, sums G.Nodes
	var names []string
	for i, name := range []string{"w", "w", "", "", gorgon.LearningRate, "θ \"x\"\n"} {
		nodes = append(nodes, G.NodeFromAny(g, tensor.Ones(tensor.Float64, i+2), G.WithName(name)))
		names = append(names, gorgon.Name(nodes[i]))
	}
	require.Equal(t, []string{"w", "w#1", "node#2", "node#3", "learning_rate#4", "θ \"x\"\n"}, names)
	for _, n := range nodes {
		sums = append(sums, must(G.Mean(n)))
	}
	loss := must(G.ReduceAdd(sums))
	session := openModel(t, gorgon.Model{Loss: loss, Learnables: nodes, Outputs: G.Nodes{loss, nodes[0]}}, onHost(dp(2)))
	defer session.Close()
	require.NoError(t, session.SetFloat(gorgon.LearningRate, 1))
	require.NoError(t, session.Step(t.Context()))
	require.NoError(t, gorgon.Store(session, nodes...))
	for i, n := range nodes {
		require.InDelta(t, 1-1/float64(i+2), floats(n.Value())[0], 1e-12)
	}
}

func TestValuesCrossInGorgoniasOwnTypes(t *testing.T) {
	for name, value := range map[string]any{
		"float32": float32(2), "int": 3, "bool": true, "one element": dense([]float64{4}, 1),
		"ints": dense([]int{1, -2, 3}, 3), "int32s": dense([]int32{1, -2}, 2, 1), "bools": dense([]bool{true, false}, 2),
	} {
		t.Run(name, func(t *testing.T) {
			g := G.NewGraph()
			for _, n := range []*G.Node{G.NodeFromAny(g, value), g.AddNode(G.NewConstant(value))} {
				same := must(G.ApplyOp(G.Iop{}, n))
				session := openModel(t, gorgon.Model{Outputs: G.Nodes{same}}, onHost(nil))
				defer session.Close()
				require.NoError(t, session.Step(t.Context()))
				require.NoError(t, gorgon.Store(session, same))
				require.IsType(t, n.Value(), same.Value())
				require.Equal(t, n.Value().Data(), same.Value().Data())
			}
		})
	}
}

func TestViewsAndColumnsAreValues(t *testing.T) {
	matrix := dense([]float64{1, 2, 3, 4, 5, 6}, 3, 2)
	view, err := matrix.Slice(nil, G.S(1))
	require.NoError(t, err)
	g := G.NewGraph()
	column := G.NewMatrix(g, tensor.Float64, G.WithShape(3, 1), G.WithName("column"))
	vector := G.NewVector(g, tensor.Float64, G.WithShape(3), G.WithName("vector"))
	require.NoError(t, G.Let(column, view))
	require.NoError(t, G.Let(vector, dense([]float64{10, 20, 30}, 3, 1)))
	y := must(G.Add(must(G.Add(vector, G.NewConstant(view))), column))
	require.Equal(t, [][]float64{{14, 28, 42}}, evaluate(t, 2, G.Nodes{column, vector}, y))
	require.Equal(t, tensor.Shape{3}, view.Shape())
}

func TestBindStandsForANodeThatCannotBeImported(t *testing.T) {
	s := newSketch(tensor.Float64)
	x := s.variable(s.listed(1, 2, 3))
	sparse := must(G.Sparsemax(x))
	y := must(G.Square(sparse))
	session := openTrace(t, onHost(nil), func(b *graph.Builder, im *gorgon.Importer) {
		im.Bind(sparse, im.Value(x).Scale(2).Reshape(3, 1))
		b.Output("y", im.Value(y))
	})
	defer session.Close()
	require.NoError(t, gorgon.Load(session, x))
	require.NoError(t, session.Step(t.Context()))
	require.Equal(t, []float64{4, 16, 36}, read(t, session, whole, "y"))
}

func TestBatchAxesAndTheFakeBackend(t *testing.T) {
	s := modelOf(tensor.Float32, mlp(8, 4, 3))
	s.BatchAxes = []string{"dp"}
	job, err := s.Trace(graph.Mesh{{Name: "dp", Size: 4}, {Name: "tp", Size: 2}})
	session, err := s.Open(t.Context(), compile(t, job, err), lockstep.RunOptions{Backend: lockstep.Fake})
	require.NoError(t, err)
	defer session.Close()
	batch, _ := job.TypeOn(0, gorgon.Name(s.Batch[0]))
	require.Equal(t, []string{"dp"}, batch.Layout.Dims[0].Axes)
	require.NoError(t, session.SetFloat(gorgon.LearningRate, rate))
	require.NoError(t, session.Step(t.Context()))
	require.ErrorIs(t, gorgon.Store(session, s.Loss), lockstep.ErrNoData)
}

func TestMistakesAreNamed(t *testing.T) {
	s := newSketch(tensor.Float64)
	x, scalar := s.weight(5, 3), s.weight()
	loss := must(G.Sum(x))
	output := func(n *G.Node) gorgon.Model { return gorgon.Model{Outputs: G.Nodes{n}} }
	convolved := must(G.Conv2d(s.weight(1, 1, 4, 4), s.weight(2, 1, 2, 2), []int{2, 2}, nil, []int{1, 1}, nil))
	twin := G.NodeFromAny(G.NewGraph(), 1.0, G.WithName(x.Name()))
	for want, model := range map[string]gorgon.Model{
		"neither a Loss nor Outputs":  {},
		"a node is nil":               {Loss: loss, Learnables: G.Nodes{nil}},
		"no Learnables":               {Loss: loss},
		`does not use learnable "v1"`: {Loss: loss, Learnables: G.Nodes{x, scalar}},
		"reduce it to a scalar":       {Loss: x},
		"cannot be in the Batch":      {Loss: loss, Batch: G.Nodes{scalar}},
		`"v0" is already imported`:    {Loss: loss, Batch: G.Nodes{x}, Learnables: G.Nodes{x}},
		`"tp"`:                        {Loss: loss, Batch: G.Nodes{x}, BatchAxes: []string{"tp"}},
		`two nodes go by the name`:    {Outputs: G.Nodes{x, twin}},
		"the op gorgonia.sparsemaxOp": output(must(G.Sparsemax(x))),
		"the op gorgonia.im2colOp":    output(convolved),
		"the op gorgonia.readOp":      output(G.Read(x, new(G.Value))),
		"has no shape":                output(G.NewVector(s.g, tensor.Float64, G.WithName("bare"))),
		"holds uint8":                 output(s.variable(dense([]uint8{1, 2}, 2))),
		"more than 65536 elements":    output(G.NewConstant(tensor.Ones(tensor.Float32, 300, 300))),
		"which is no float64":         output(G.NewConstant(int64(1<<53 + 1))),
		"the step does not divide":    output(must(G.Slice(x, G.S(0, 5, 2)))),
		"1 to 1024 trials":            output(G.BinomialRandomNode(s.g, tensor.Float64, 1e9, 0.5, 2)),
		"has no axis 2":               output(must(G.SoftMax(x, 2))),
	} {
		_, err := model.Trace(dp(2))
		require.ErrorContains(t, err, want)
		require.NotRegexp(t, `gorgon/(model|importer|ops\w*)\.go`, err.Error())
	}

	_, err := graph.Trace(nil, func(b *graph.Builder) { gorgon.NewImporter(b).Bind(x, b.Scalar(graph.F64, 1)) })
	require.ErrorContains(t, err, "cannot stand for it")
	require.ErrorContains(t, err, "importer_test.go")
}

func TestALearnableNeedsAValue(t *testing.T) {
	w := G.NewVector(G.NewGraph(), tensor.Float64, G.WithShape(2), G.WithName("w"))
	model := gorgon.Model{Loss: must(G.Sum(w)), Learnables: G.Nodes{w}}
	job, err := model.Trace(nil)
	_, err = model.Open(t.Context(), compile(t, job, err), lockstep.RunOptions{Backend: lockstep.Host})
	require.ErrorContains(t, err, `"w" has no value`)
}
