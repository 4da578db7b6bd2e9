package nvrtc

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

const kernel = `extern "C" __global__ void twice(float *x) { if constexpr (true) x[threadIdx.x] *= 2; }`

// freshCache skips the test without NVRTC, and returns a function that lists
// the files of an empty cache.
func freshCache(t *testing.T) func() []string {
	if _, _, err := Version(); err != nil {
		t.Skip(err)
	}
	root := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", root)
	return func() []string {
		files, err := filepath.Glob(filepath.Join(root, "lockstep", "kernels", "*"))
		require.NoError(t, err)
		return files
	}
}

func mustCompile(t *testing.T, source string, smMajor int) []byte {
	cubin, err := Compile(source, smMajor, 0)
	require.NoError(t, err)
	return cubin
}

func TestCompileKeysOnSourceAndArchitecture(t *testing.T) {
	files := freshCache(t)
	cubin := mustCompile(t, kernel, 9)
	require.Equal(t, "\x7fELF", string(cubin[:4]))
	require.NotEqual(t, cubin, mustCompile(t, kernel, 8))
	mustCompile(t, kernel+"\n", 9)
	require.Len(t, files(), 3)
}

func TestErrorCarriesTheLog(t *testing.T) {
	files := freshCache(t)
	_, err := Compile("__global__ void f() { misspelt(); }", 9, 0)
	require.ErrorContains(t, err, "nvrtcCompileProgram")
	require.ErrorContains(t, err, `"misspelt" is undefined`)
	require.Empty(t, files())
}

func TestCacheIsUsedUnlessCorrupt(t *testing.T) {
	files := freshCache(t)
	cubin := mustCompile(t, kernel, 9)
	path := files()[0]
	require.NoError(t, cacheEntry(path).store([]byte("cached")))
	require.Equal(t, "cached", string(mustCompile(t, kernel, 9)))

	for _, damaged := range [][]byte{nil, make([]byte, 100)} {
		require.NoError(t, os.WriteFile(path, damaged, 0o600))
		require.Equal(t, cubin, mustCompile(t, kernel, 9))
		_, repaired := cacheEntry(path).load()
		require.True(t, repaired)
	}
}

func TestUnusableCacheIsNoError(t *testing.T) {
	freshCache(t)
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	t.Setenv("HOME", "")
	for _, root := range []string{file, ""} {
		t.Setenv("XDG_CACHE_HOME", root)
		require.NotEmpty(t, mustCompile(t, kernel, 9))
	}
}

func TestRacingCompilesLeaveOneEntry(t *testing.T) {
	files := freshCache(t)
	var group errgroup.Group
	for range 8 {
		group.Go(func() error {
			_, err := Compile(kernel, 9, 0)
			return err
		})
	}
	require.NoError(t, group.Wait())
	require.Len(t, files(), 1)
}
