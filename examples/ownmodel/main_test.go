package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheLossFalls(t *testing.T) {
	out, err := os.Create(filepath.Join(t.TempDir(), "out"))
	require.NoError(t, err)
	defer out.Close()
	out, os.Stdout = os.Stdout, out
	main()
	out, os.Stdout = os.Stdout, out
	printed, err := os.ReadFile(out.Name())
	require.NoError(t, err)

	var losses []float64
	for _, match := range regexp.MustCompile(`loss (\S+)`).FindAllStringSubmatch(string(printed), -1) {
		loss, err := strconv.ParseFloat(match[1], 64)
		require.NoError(t, err)
		losses = append(losses, loss)
	}
	require.Len(t, losses, 6)
	require.Less(t, losses[5], losses[0]/5)
}
