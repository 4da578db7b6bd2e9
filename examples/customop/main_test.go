package main

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func requireSigmoid(t *testing.T, backend lockstep.Backend, ranks int) {
	points := []float32{-30, -1, 0, 0.5, 3}
	got, err := slopes(t.Context(), backend, graph.Mesh{{Name: "dp", Size: ranks}}, points)
	require.NoError(t, err)
	for i, x := range points {
		require.InEpsilon(t, 1/(1+math.Exp(-float64(x))), got.Float32s()[i], 1e-5)
	}
}

func TestTheSlopeIsTheSigmoid(t *testing.T) { requireSigmoid(t, lockstep.Host, 2) }

func TestGPUSlopeIsTheSigmoid(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU: ", err)
	}
	requireSigmoid(t, lockstep.CUDA, 1)
}
