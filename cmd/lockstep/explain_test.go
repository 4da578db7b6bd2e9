package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReportsNameTensorsAndNotTheirLayouts(t *testing.T) {
	traced := invoke(t, "trace"+tinyJob).stdout
	require.Contains(t, traced, `why "gathers model.layers.*.mlp.up_proj.weight over fsdp"`)
	require.Contains(t, traced, `why "sums the gradient of model.layers.*.mlp.up_proj.weight over fsdp"`)
	require.Contains(t, traced, `why "sums the output of model.layers.*.mlp.down_proj over tp"`)

	report := invoke(t, "estimate"+tinyJob).stdout
	require.Regexp(t, `exists because it (sums|gathers) .*model\.`, report)
	require.NotContains(t, report, "f32[")
}

func TestAGradientSummedOverChunksAndMicroBatchesKeepsItsName(t *testing.T) {
	for _, mesh := range []string{"fsdp=2,ep=2", "pp=2,fsdp=2,ep=2"} {
		traced := invoke(t, "trace"+expertsJob+" --batch 16 --micro-batch 1 --zero 1 --expert-chunks 2 --mesh "+mesh).stdout
		require.Regexp(t, `why "sums the gradient of \S*experts\S* over fsdp"`, traced, mesh)
	}
}
