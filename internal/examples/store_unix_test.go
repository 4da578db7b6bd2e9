//go:build unix

package examples

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// sharing has all data shared through a new TMPDIR, and returns the folder of the stores.
func sharing(t *testing.T) string {
	with(t, &leastSharedBytes, 0)
	t.Setenv("TMPDIR", t.TempDir())
	folder, err := privateFolder()
	require.NoError(t, err)
	return folder
}

func storesIn(t *testing.T, folder string) int {
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	return len(entries)
}

func TestProcessesShareOneStoreAndTheLastRemovesIt(t *testing.T) {
	alone := open(t, "testdata/datasets.parquet", 32)
	want, _ := batchAt(t, alone, Order{Rows: 64}, 0)
	folder := sharing(t)
	require.NoError(t, os.WriteFile(filepath.Join(folder, "of a killed job"), []byte("x"), 0o600))
	var sets [4]*Set
	var processes sync.WaitGroup
	for i := range sets {
		processes.Go(func() {
			var err error
			sets[i], err = Open("testdata/datasets.parquet", 1000, 32)
			assert.NoError(t, err)
		})
	}
	processes.Wait()
	for _, s := range sets {
		require.Equal(t, 1, storesIn(t, folder))
		got, _ := batchAt(t, s, Order{Rows: 64}, 0)
		require.Equal(t, []any{true, want, alone.Digest(), alone.Tokens}, []any{s.store.shared, got, s.Digest(), s.Tokens})
		require.NoError(t, s.Close())
	}
	require.Zero(t, storesIn(t, folder))
}

func TestAScanIsSharedOnlyForTheSameDataAndSizes(t *testing.T) {
	sharing(t)
	path := fileHolding(t, "a.jsonl", `{"input_ids": [1, 2, 3]}`)
	require.EqualValues(t, 3, open(t, path, 4).Tokens)
	require.EqualValues(t, 2, open(t, path, 2).Tokens)
	_, err := Open(path, 3, 4)
	require.ErrorContains(t, err, "line 1: input_ids has 3")
	require.NoError(t, os.WriteFile(path, []byte(`{"input_ids": [1, 2]}`), 0o600))
	require.EqualValues(t, 2, open(t, path, 4).Tokens)
}

func TestJSONLNeedsNoTMPDIR(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(sharing(t), "absent"))
	require.Positive(t, open(t, "testdata/data.jsonl", 32).Len())
}
