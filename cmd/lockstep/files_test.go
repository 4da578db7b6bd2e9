package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func contentOf(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func TestAnOutputNeverReplacesAnInput(t *testing.T) {
	config := fileHolding(t, configFile, contentOf(t, "testdata/one-layer.json"))
	saved := fileHolding(t, "job.graph", invoke(t, "trace"+trainingJob).stdout)
	for line, args := range map[string][]string{
		"trace --batch 2 --seq 8":    {"--model", config, "-o", config},
		"estimate --batch 2 --seq 8": {"--model", filepath.Dir(config), "--report", config},
		"trace --after fuse":         {saved, "-o", saved},
		"estimate":                   {saved, "--timeline", saved},
	} {
		path := args[len(args)-1]
		before, o := contentOf(t, path), invoke(t, line, args...)
		require.Equal(t, exitBadInput, o.status, line)
		require.Contains(t, o.stderr, "would replace")
		require.Equal(t, before, contentOf(t, path))
	}
}

func TestAnExportReplacesOnlyTheSameModel(t *testing.T) {
	const line = trainOnCPU + " --steps 0 --data random"
	for name, content := range map[string]string{
		configFile: `{"port": 80}`, "model.safetensors": "weights", "model-00001-of-00002.safetensors": "weights",
	} {
		path := fileHolding(t, name, content)
		o := invoke(t, line, "--export", filepath.Dir(path))
		require.Equal(t, exitBadInput, o.status, name)
		require.Contains(t, o.stderr, "would replace "+path)
		require.Equal(t, content, contentOf(t, path))
	}

	notes := fileHolding(t, "notes.txt", "mine")
	for _, model := range []string{"tiny", "tiny", filepath.Dir(notes)} {
		o := invoke(t, line, "--model", model, "--export", filepath.Dir(notes))
		require.Zero(t, o.status, o.stderr)
	}
	require.Equal(t, exitBadInput, invoke(t, line, "--export", filepath.Dir(notes)).status)
	require.Equal(t, "mine", contentOf(t, notes))
}
