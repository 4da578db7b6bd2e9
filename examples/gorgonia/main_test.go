package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheModelIsPricedAndLearns(t *testing.T) {
	out, err := os.Create(filepath.Join(t.TempDir(), "out"))
	require.NoError(t, err)
	defer out.Close()
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = out
	main()

	printed, err := os.ReadFile(out.Name())
	require.NoError(t, err)
	require.Regexp(t, `would take [1-9]\d* µs\nstep 0: loss 0\.25\n.*\nstep 200: loss 0\.0[0-5]\n$`, string(printed))
}
