package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFP8LearnsValidatesResumesAndExports(t *testing.T) {
	text, folder := fileHolding(t, "text.txt", strings.Repeat("abcd", 9)), t.TempDir()
	train := func(flags string, more ...string) []map[string]any {
		return jsonLines(t, trainOnCPU+" --dtype fp8 --lr 3e-3 "+flags, append(more, "--data", text, "--val-data", text)...)
	}
	whole := train("--mesh fsdp=2 --steps 4")
	require.Less(t, whole[3]["val_loss"], whole[0]["loss"])

	checkpoint, exported := filepath.Join(folder, "checkpoint"), filepath.Join(folder, "model")
	train("--mesh fsdp=2 --steps 2", "--checkpoint", checkpoint)
	resumed := train("--mesh fsdp=2 --steps 3", "--checkpoint", checkpoint, "--export", exported)
	require.Equal(t, whole[2]["loss"], resumed[0]["loss"])
	require.InEpsilon(t, resumed[0]["val_loss"], train("--steps 1 --lr 0", "--model", exported)[0]["val_loss"], 0.01)
}

func TestFP8IsEstimatedAsFasterOrRefusedByName(t *testing.T) {
	const job = "estimate --model llama-3.2-1b --batch 8 --seq 2048 --dtype "
	wide, narrow := jsonLines(t, job+"bf16")[0], jsonLines(t, job+"fp8")[0]
	for _, key := range []string{"step_seconds", "peak_memory_bytes"} {
		require.Less(t, narrow[key], wide[key], key)
	}
	require.Contains(t, invoke(t, job+"fp8 --gpu l40s").stdout, "times as fast in fp8")
	o := invoke(t, job+"fp8 --gpu a100")
	require.NotZero(t, o.status)
	require.Contains(t, o.stderr, "a100-80gb has 8.0")
}
