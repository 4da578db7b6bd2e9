package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheMeshTrainsLikeOneRank(t *testing.T) {
	want, err := train(t.Context(), 1, 1)
	require.NoError(t, err)
	got, err := train(t.Context(), 2, 4)
	require.NoError(t, err)
	require.InEpsilonSlice(t, want, got, 1e-4)
	require.Less(t, got[steps-1], got[0]/4)
}
