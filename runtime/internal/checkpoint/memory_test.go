package checkpoint

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAMachinesProcessesShareTheLeastOfTheirLimits(t *testing.T) {
	require.Equal(t, map[string]Room{"a": {30, 25}, "b": {10, 10}, "c": {10, 0}},
		roomsOf([]claim{{"a", 10, 40}, {"b", 10, 25}, {"a", 20, 25}, {"c", 10, -1}}))
}
