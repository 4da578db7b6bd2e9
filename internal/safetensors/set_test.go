package safetensors

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPartsAndComparisonsReachPastAChunk(t *testing.T) {
	dir, shape := t.TempDir(), []int64{chunkElements + 2}
	entries := []Entry{{"a", shape}, {"copy", shape}, {"other", shape}, {"column", []int64{shape[0], 1}}}
	require.NoError(t, Write(dir, entries, func(e Entry) ([]float32, error) {
		values := make([]float32, shape[0])
		if e.Name == "other" {
			values[chunkElements+1] = 7
		}
		return values, nil
	}))
	set, err := Open(dir)
	require.NoError(t, err)
	defer set.Close()

	for name, want := range map[string]bool{"copy": true, "other": false, "column": false} {
		same, err := set.Equal("a", name)
		require.NoError(t, err)
		require.Equal(t, want, same, name)
	}
	end, err := set.Part("other", chunkElements, 2)
	require.NoError(t, err)
	require.Equal(t, []float32{0, 7}, end)
	_, err = set.Part("a", chunkElements, 3)
	require.ErrorContains(t, err, "no 3 elements")
}
