//go:build cuda

package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGPUExampleReachesItsTarget(t *testing.T) {
	weights, err := train(t.Context())
	require.NoError(t, err)
	require.InDeltaSlice(t, []float32{3, 3, 3, 3}, weights, 1e-5)
}
