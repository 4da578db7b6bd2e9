package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

func TestEstimateReportsTheBubble(t *testing.T) {
	const job = "estimate --model tiny --batch 8 --seq 16"
	require.Zero(t, jsonLines(t, job)[0]["bubble_seconds"])
	require.NotContains(t, invoke(t, job).stdout, "Bubble")
	require.Contains(t, invoke(t, job+" --mesh pp=2").stdout, "Bubble")

	e := jsonLines(t, job+" --mesh pp=2 --schedule GPipe --interleave 2")[0]
	require.Positive(t, e["bubble_seconds"])
	counts := map[any]any{}
	for _, c := range e["collectives"].([]any) {
		c := c.(map[string]any)
		require.Equal(t, "pp", c["axis"])
		counts[c["op"]] = c["count"]
	}
	// Rank 0 is at one end of three cuts, which each of 8 micro-batches crosses both ways.
	require.Equal(t, map[any]any{"send": 24.0, "recv": 24.0, "all_reduce": 1.0}, counts)
}

func TestStagesInProcessesLoadExportAndResume(t *testing.T) {
	config := strings.Replace(smallConfig, `"num_hidden_layers": 1`, `"num_hidden_layers": 2, "tie_word_embeddings": true`, 1)
	start, end, saved := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "saved")
	alone := func(flags string) []stepLine { return spawn(t, smallTraining(t, flags)).finished() }
	want := alone("--steps 3 --model " + fileHolding(t, "config.json", config))
	alone("--steps 0 --export " + start + " --model " + fileHolding(t, "config.json", config))

	model := " --checkpoint " + saved + " --checkpoint-every 1 --model " + start
	ranks, _ := spawnRanks(t, alike(2, smallTraining(t, "--steps 2 --mesh pp=2 --export "+end+model)))
	ranks[1].exits(0)
	requireSameLosses(t, want, append(ranks[0].finished(), alone("--steps 3"+model)...), 1e-4)
	require.FileExists(t, filepath.Join(end, "model.safetensors"))
}

// wovenStagesTrainAsOneRank runs stages whose gathers and reductions cross their calls.
func wovenStagesTrainAsOneRank(t *testing.T, device string) {
	config := strings.Replace(smallConfig, `"num_hidden_layers": 1`, `"num_hidden_layers": 4`, 1)
	job := "--steps 3 --batch 8 --dtype f32 --model " + fileHolding(t, "config.json", config)
	want := spawn(t, smallTraining(t, job)).finished()
	for _, flags := range []string{"--zero 1 --interleave 2", "--zero 3 --schedule zero-bubble --force-pass hoist"} {
		got := spawn(t, smallTraining(t, job+" --mesh pp=2,fsdp=2 "+flags+" "+device)).finished()
		requireSameLosses(t, want, got, 1e-4)
	}
}

func TestWovenStagesTrainAsOneRank(t *testing.T) {
	t.Parallel()
	wovenStagesTrainAsOneRank(t, "--device cpu")
}

func TestGPUWovenStagesTrainAsOneRank(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU:", err)
	}
	wovenStagesTrainAsOneRank(t, "--device cuda --share-gpu")
}
