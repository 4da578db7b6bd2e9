package graph_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var whole graph.Layout

func meshOf(t *testing.T, text string) graph.Mesh {
	mesh, err := graph.ParseMesh(text)
	require.NoError(t, err)
	return mesh
}

func compiled(t *testing.T, mesh string, step func(*graph.Builder)) *lockstep.Program {
	t.Helper()
	job, err := graph.Trace(meshOf(t, mesh), step)
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	return program
}

func opened(t *testing.T, program *lockstep.Program, backend lockstep.Backend) *lockstep.Session {
	t.Helper()
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: backend, Seed: 3})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, session.Close()) })
	return session
}

func stepped(t *testing.T, program *lockstep.Program, backend lockstep.Backend) *lockstep.Session {
	t.Helper()
	session := opened(t, program, backend)
	require.NoError(t, session.Step(t.Context()))
	return session
}

func run(t *testing.T, mesh string, step func(*graph.Builder)) *lockstep.Session {
	t.Helper()
	return stepped(t, compiled(t, mesh, step), lockstep.Host)
}

func get(t *testing.T, s *lockstep.Session, name string) []float64 {
	t.Helper()
	x, err := s.Get(name)
	require.NoError(t, err)
	return numbers(t, x)
}

// onEachRank is what each of the first ranks holds of a tensor.
func onEachRank(t *testing.T, s *lockstep.Session, ranks int, name string) (all [][]float64) {
	t.Helper()
	for rank := range ranks {
		x, err := s.GetOn(rank, name)
		require.NoError(t, err)
		all = append(all, numbers(t, x))
	}
	return all
}

func numbers(t *testing.T, x *lockstep.Tensor) []float64 {
	t.Helper()
	data, err := x.Data()
	require.NoError(t, err)
	if data.IsScalar() {
		number, err := x.Float()
		require.NoError(t, err)
		return []float64{number}
	}
	if data.Dtype() == tensor.Float64 {
		return data.Float64s()
	}
	var wide []float64
	for _, number := range data.Float32s() {
		wide = append(wide, float64(number))
	}
	return wide
}

func requireClose(t *testing.T, want, got []float64, about ...any) {
	t.Helper()
	require.Len(t, got, len(want), about...)
	require.False(t, slices.ContainsFunc(got, math.IsNaN), about...)
	require.InDeltaSlice(t, want, got, 1e-6, about...)
}

func vector(b *graph.Builder, values ...float64) graph.Value {
	return b.Const(graph.F64, []int{len(values)}, values)
}

// byRank gives each rank of the axis its own row.
func byRank(b *graph.Builder, d graph.DType, axis string, rows ...[]float64) graph.Value {
	return b.Const(d, []int{len(rows), len(rows[0])}, slices.Concat(rows...)).Gather(b.RunTimeCoordinate(axis))
}
