package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBothAxesGetTheirCollectives(t *testing.T) {
	var out strings.Builder
	require.NoError(t, describe(&out))
	for _, want := range []string{"matmul", "ms a step", "all_gather over fsdp", "reduce_scatter over fsdp", "all_reduce over tp"} {
		require.Contains(t, out.String(), want)
	}
}
