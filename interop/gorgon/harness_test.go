package gorgon_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

var must = G.Must

func dp(size int) graph.Mesh { return graph.Mesh{{Name: "dp", Size: size}} }

// A place is where a test's graph runs.
type place struct {
	backend lockstep.Backend
	mesh    graph.Mesh
}

func onHost(mesh graph.Mesh) place { return place{lockstep.Host, mesh} }

func onGPU(t *testing.T) place {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU:", err)
	}
	return place{lockstep.CUDA, dp(1)}
}

// A sketch is a Gorgonia graph under construction, with seeded values. Gorgonia's machines overwrite values,
// so each side of a comparison builds its own.
type sketch struct {
	g      *G.ExprGraph
	dtype  tensor.Dtype
	random *rand.Rand
	gorgon.Model
}

func newSketch(d tensor.Dtype) *sketch {
	return &sketch{g: G.NewGraph(), dtype: d, random: rand.New(rand.NewPCG(1, 2))}
}

func (s *sketch) number(x float64) any {
	if s.dtype == tensor.Float32 {
		return float32(x)
	}
	return x
}

func (s *sketch) constant(x float64) *G.Node { return G.NewConstant(s.number(x)) }

func (s *sketch) draw(low, high float64, shape ...int) any {
	next := func() any { return s.number(low + (high-low)*s.random.Float64()) }
	if len(shape) == 0 {
		return next()
	}
	t := tensor.New(tensor.Of(s.dtype), tensor.WithShape(shape...))
	for i := range t.Size() {
		t.Set(i, next())
	}
	return t
}

func (s *sketch) variable(value any) *G.Node {
	return G.NodeFromAny(s.g, value, G.WithName(fmt.Sprint("v", len(s.g.AllNodes()))))
}

func (s *sketch) learn(value any) *G.Node {
	n := s.variable(value)
	s.Learnables = append(s.Learnables, n)
	return n
}

func (s *sketch) weight(shape ...int) *G.Node { return s.learn(s.draw(-1, 1, shape...)) }

func (s *sketch) positive(shape ...int) *G.Node { return s.learn(s.draw(0.5, 2, shape...)) }

func (s *sketch) batch(shape ...int) *G.Node {
	n := s.variable(s.draw(0, 1, shape...))
	s.Batch = append(s.Batch, n)
	return n
}

func dense[T any](values []T, shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
}

// floats copies the elements of a dense value.
func floats(v interface{ Data() any }) []float64 {
	data := reflect.ValueOf(v.Data())
	if data.Kind() != reflect.Slice {
		data = reflect.ValueOf([]any{v.Data()})
	}
	values := make([]float64, data.Len())
	for i := range values {
		if e := reflect.ValueOf(data.Index(i).Interface()); e.Kind() != reflect.Bool {
			values[i] = e.Convert(reflect.TypeFor[float64]()).Float()
		} else if e.Bool() {
			values[i] = 1
		}
	}
	return values
}

func requireClose(t require.TestingT, d tensor.Dtype, want, got []float64, what string) {
	tolerance := 1e-9
	if d == tensor.Float32 {
		tolerance = 1e-4
	}
	near := func(a, b float64) bool { return a == b || math.Abs(a-b) <= tolerance*(1+math.Abs(a)) }
	require.True(t, slices.EqualFunc(want, got, near), "%s:\nwant %v\n got %v", what, want, got)
}

func compile(t require.TestingT, job *graph.Job, err error) *lockstep.Program {
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	return program
}

func openModel(t require.TestingT, m gorgon.Model, at place) *lockstep.Session {
	job, err := m.Trace(at.mesh)
	session, err := m.Open(context.Background(), compile(t, job, err), lockstep.RunOptions{Backend: at.backend})
	require.NoError(t, err)
	return session
}

func openTrace(t require.TestingT, at place, step func(*graph.Builder, *gorgon.Importer)) *lockstep.Session {
	job, err := graph.Trace(at.mesh, func(b *graph.Builder) { step(b, gorgon.NewImporter(b)) })
	session, err := compile(t, job, err).Open(context.Background(), lockstep.RunOptions{Backend: at.backend})
	require.NoError(t, err)
	return session
}

func read(t require.TestingT, s *lockstep.Session, rank int, name string) []float64 {
	got, err := s.Get(name)
	if rank >= 0 {
		got, err = s.GetOn(rank, name)
	}
	require.NoError(t, err)
	data, err := got.Data()
	require.NoError(t, err)
	return floats(data)
}

// whole is the rank that makes read gather a tensor.
const whole = -1

// An expression builds a node from the sketch's variables.
type expression func(s *sketch) *G.Node

// differentiated builds the expression and, if it has learnables, a loss that weighs each of its elements.
func differentiated(t require.TestingT, d tensor.Dtype, e expression) (s *sketch, y *G.Node, gradients G.Nodes) {
	s = newSketch(d)
	if y = e(s); len(s.Learnables) == 0 {
		return s, y, nil
	}
	s.Loss = must(G.Sum(must(G.HadamardProd(y, s.variable(s.draw(-1, 1, y.Shape()...))))))
	gradients, err := G.Grad(s.Loss, s.Learnables...)
	require.NoError(t, err)
	return s, y, gradients
}

// onTape runs a graph on Gorgonia's machine, and gives the nodes' values.
func onTape(t require.TestingT, nodes ...*G.Node) (values [][]float64) {
	results := make([]G.Value, len(nodes))
	for i, n := range nodes {
		G.Read(n, &results[i])
	}
	machine := G.NewTapeMachine(nodes[0].Graph())
	defer machine.Close()
	require.NoError(t, machine.RunAll())
	for _, v := range results {
		values = append(values, floats(v))
	}
	return values
}

// requireAgreement compares an expression's value with the tape machine's, and so too its gradients: both
// Lockstep's own and the imported nodes of gorgonia.Grad. On several ranks, all first dimensions are sharded.
func requireAgreement(t require.TestingT, d tensor.Dtype, at place, e expression) {
	_, y, gradients := differentiated(t, d, e)
	want := onTape(t, append(G.Nodes{y}, gradients...)...)
	s, y, gradients := differentiated(t, d, e)
	session := openTrace(t, at, func(b *graph.Builder, im *gorgon.Importer) {
		for _, n := range s.g.Inputs() {
			if n.IsScalar() {
				im.Input(n, graph.Layout{})
			} else {
				im.Input(n, graph.Sharded("dp"))
			}
		}
		b.Output("y", im.Value(y))
		for i, n := range s.Learnables {
			b.Output(fmt.Sprint("ours", i), b.Grad(im.Value(s.Loss), im.Value(n))[0])
			b.Output(fmt.Sprint("theirs", i), im.Value(gradients[i]))
		}
	})
	defer session.Close()
	require.NoError(t, gorgon.Load(session, s.g.Inputs()...))
	require.NoError(t, session.Step(context.Background()))
	requireClose(t, d, want[0], read(t, session, whole, "y"), "the value")
	for i := range gradients {
		for _, name := range []string{fmt.Sprint("ours", i), fmt.Sprint("theirs", i)} {
			requireClose(t, d, want[1+i], read(t, session, whole, name), name)
		}
	}
}
