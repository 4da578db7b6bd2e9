package gorgon

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

func TestFieldsAreReadOrRefused(t *testing.T) {
	x := gorgonia.NewMatrix(gorgonia.NewGraph(), tensor.Float32, gorgonia.WithShape(2, 3))
	sum, softmax := gorgonia.Must(gorgonia.Sum(x, 1)).Op(), gorgonia.Must(gorgonia.LogSoftMax(x)).Op()
	require.Equal(t, "gorgonia.sumOp", kindOf(sum))
	require.Equal(t, "gorgonia.softmaxOp", kindOf(softmax))

	along, err := field[[]int](sum, "along")
	require.NoError(t, err)
	require.Equal(t, []int{1}, along)
	isLog, err := field[bool](softmax, "isLog")
	require.NoError(t, err)
	require.True(t, isLog)

	_, err = field[int](sum, "missing")
	require.ErrorContains(t, err, "gorgonia.sumOp has no field missing")
	_, err = field[float64](softmax, "axis")
	require.ErrorContains(t, err, "no field axis of type float64")
}
