package lockstep_test

import (
	"context"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// holding opens a program on two ranks that has only the input x and its copy, y.
func holding(t *testing.T, backend lockstep.Backend, d graph.DType, shape ...int) *lockstep.Session {
	job, err := graph.Trace(graph.Mesh{{Name: "r", Size: 2}}, func(b *graph.Builder) {
		b.Output("y", b.Input("x", d, shape, graph.Sharded([]string{"r"}[:min(len(shape), 1)]...)))
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: backend})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, session.Close()) })
	return session
}

func roundTrip(t *testing.T, x tensor.Tensor, d graph.DType, shape ...int) any {
	s := holding(t, lockstep.Host, d, shape...)
	require.NoError(t, s.Set("x", x))
	require.NoError(t, s.Step(t.Context()))
	y, err := s.Get("y")
	require.NoError(t, err)
	data, err := y.Data()
	require.NoError(t, err)
	require.Equal(t, shape, append([]int(nil), data.Shape()...))
	return data.Data()
}

func counting(shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(tensor.Range(tensor.Float32, 0, tensor.Shape(shape).TotalSize())))
}

func TestSetReadsAnyViewInLogicalOrder(t *testing.T) {
	sliced := func(x tensor.Tensor, slices ...tensor.Slice) tensor.Tensor {
		view, err := x.Slice(slices...)
		require.NoError(t, err)
		return view
	}
	transposed := func(x tensor.Tensor, order ...int) tensor.Tensor {
		require.NoError(t, x.T(order...))
		return x
	}
	columnMajor := func() tensor.Tensor {
		return tensor.New(tensor.WithShape(2, 3), tensor.AsFortran([]float32{0, 1, 2, 3, 4, 5}))
	}
	for name, c := range map[string]struct {
		x    tensor.Tensor
		want []float32
	}{
		"dense":                   {counting(3, 2), []float32{0, 1, 2, 3, 4, 5}},
		"rows":                    {sliced(counting(4, 2), tensor.S(1, 3)), []float32{2, 3, 4, 5}},
		"columns":                 {sliced(counting(2, 4), nil, tensor.S(1, 3)), []float32{1, 2, 5, 6}},
		"one column":              {sliced(counting(3, 2), nil, tensor.S(1)), []float32{1, 3, 5}},
		"every other":             {sliced(counting(6), tensor.S(0, 6, 2)), []float32{0, 2, 4}},
		"transposed":              {transposed(counting(2, 3)), []float32{0, 3, 1, 4, 2, 5}},
		"permuted":                {transposed(counting(2, 2, 2), 2, 0, 1), []float32{0, 2, 4, 6, 1, 3, 5, 7}},
		"rows of a transpose":     {sliced(transposed(counting(2, 3)), tensor.S(0, 2)), []float32{0, 3, 1, 4}},
		"all of a transpose":      {sliced(transposed(counting(2, 3)), tensor.S(0, 3)), []float32{0, 3, 1, 4, 2, 5}},
		"clone of a transpose":    {transposed(counting(2, 3)).Clone().(tensor.Tensor), []float32{0, 3, 1, 4, 2, 5}},
		"column-major":            {columnMajor(), []float32{0, 1, 2, 3, 4, 5}},
		"column-major transposed": {transposed(columnMajor()), []float32{0, 3, 1, 4, 2, 5}},
	} {
		t.Run(name, func(t *testing.T) { require.Equal(t, c.want, roundTrip(t, c.x, graph.F32, c.x.Shape()...)) })
	}
}

func TestSetConvertsNumbers(t *testing.T) {
	of := func(backing any) tensor.Tensor { return tensor.New(tensor.WithBacking(backing)) }
	require.Equal(t, float32(2.5), roundTrip(t, tensor.New(tensor.FromScalar(2.5)), graph.F32))
	require.Equal(t, int64(7), roundTrip(t, of([]int{7}), graph.I64))
	require.Equal(t, true, roundTrip(t, tensor.New(tensor.FromScalar(true)), graph.Bool))
	require.Equal(t, []float32{1, 3.140625}, roundTrip(t, of([]float64{1, math.Pi}), graph.BF16, 2))
	require.Equal(t, []float64{1, 2, 3}, roundTrip(t, of([]uint8{1, 2, 3}), graph.F64, 3))
	require.Equal(t, []int32{-1, 2}, roundTrip(t, of([]int{-1, 2}), graph.I32, 2))
	require.Equal(t, []int32{1, 2}, roundTrip(t, of([]uint32{1, 2}), graph.I32, 2))
	require.Equal(t, []int64{math.MaxInt64, 1}, roundTrip(t, of([]int64{math.MaxInt64, 1}), graph.I64, 2))
	require.Equal(t, []bool{false, true, true}, roundTrip(t, of([]int{0, 256, 1}), graph.Bool, 3))
}

func TestTheSessionOfAFailedOpenCanBeClosed(t *testing.T) {
	s, err := programOf(t, "tp=2", drifting).Open(t.Context(), lockstep.RunOptions{Backend: lockstep.CUDA})
	require.Error(t, err)
	require.NoError(t, s.Close())
}

func TestHostAndFakeRefuseTheSameMistakes(t *testing.T) {
	for _, backend := range []lockstep.Backend{lockstep.Host, lockstep.Fake} {
		s, good := holding(t, backend, graph.I32, 2, 3), tensor.New(tensor.WithShape(2, 3), tensor.Of(tensor.Int32))
		require.ErrorContains(t, s.Step(t.Context()), `input "x" has not been set`)
		require.ErrorContains(t, s.Set("x", counting(3, 2)), "shape [3 2], not [2 3]")
		require.ErrorContains(t, s.Set("x", counting(2, 3)), "floats")
		require.ErrorContains(t, s.Set("x", nil), "nil")
		require.ErrorContains(t, s.Set("x", (*tensor.Dense)(nil)), "nil")
		require.ErrorContains(t, s.Set("x", tensor.New(tensor.WithShape(2, 3), tensor.Of(tensor.String))), "string")
		require.ErrorContains(t, s.Set("x", tensor.New(tensor.WithShape(2, 3), tensor.WithBacking([]int{0, 1 << 40, 0, 0, 0, 0}))), "i32")
		require.ErrorContains(t, s.Set("z", good), `"z"`)
		require.ErrorContains(t, s.Set("y", good), "output")
		require.ErrorContains(t, s.SetOn(0, "x", good), "not [1 3]")
		require.ErrorContains(t, s.SetOn(2, "x", good), "rank 2")
		_, err := s.Get("y")
		require.ErrorContains(t, err, "before the first step")

		require.NoError(t, s.Set("x", good))
		require.NoError(t, s.Step(t.Context()))
		require.NoError(t, s.Close())
		require.ErrorContains(t, s.Step(t.Context()), "closed")
		_, err = s.Get("y")
		require.ErrorContains(t, err, "closed")
	}
}

func TestQueuedStepsEachSeeTheirOwnInput(t *testing.T) {
	job, err := graph.Trace(graph.Mesh{{Name: "r", Size: 2}}, func(b *graph.Builder) {
		x := b.Input("x", graph.F64, nil, graph.Layout{})
		digits := b.State("digits", graph.F64, nil, graph.Layout{}, graph.Init{})
		b.Update(digits, digits.Scale(10).Add(x.AllReduce(graph.Over("r"), graph.Max)))
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	s, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
	require.NoError(t, err)
	defer s.Close()
	for x := range 9 {
		require.NoError(t, s.SetFloat("x", float64(x+1)))
		require.NoError(t, s.Enqueue(t.Context()))
	}
	digits, err := s.Get("digits")
	require.NoError(t, err)
	number, err := digits.Float()
	require.NoError(t, err)
	require.Equal(t, 123456789.0, number)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, s.Step(ctx), context.Canceled)
}
