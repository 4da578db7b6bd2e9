package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

func TestTheBestLayoutCompilesToItsEstimate(t *testing.T) {
	var text strings.Builder
	choices, err := advise(t.Context(), &text)
	require.NoError(t, err)
	require.Equal(t, len(choices), strings.Count(text.String(), " days, $"))

	job, err := trace(choices[0].Step, depth)
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{Recompute: choices[0].Recompute})
	require.NoError(t, err)
	require.Equal(t, choices[0].Estimate, program.Estimate())
	require.Greater(t, choices[0].Estimate.MFU, 0.4)
}
