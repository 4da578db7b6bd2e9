package main

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const prose = "The quick brown fox jumps over the lazy dog, and then it runs away into the woods."

func TestValidationIsTheLossOfTheExportedModel(t *testing.T) {
	held, export := fileHolding(t, "held.txt", strings.ToUpper(prose)), t.TempDir()
	const line = trainOnCPU + " --data random --steps 3 --lr 0.01 --mesh fsdp=2"
	steps := jsonLines(t, line+" --val-every 2 --val-steps 2", "--val-data", held, "--export", export)
	for i, alone := range jsonLines(t, line) {
		require.Equal(t, alone["loss"], steps[i]["loss"])
		require.Equal(t, alone["fingerprint"], steps[i]["fingerprint"])
		require.Less(t, alone["peak_memory_bytes"], steps[i]["peak_memory_bytes"])
		require.Equal(t, i > 0, steps[i]["val_loss"] != nil)
	}
	frozen := jsonLines(t, trainOnCPU+" --steps 2 --lr 0", "--data", held, "--model", export)
	require.InEpsilon(t, (frozen[0]["loss"].(float64)+frozen[1]["loss"].(float64))/2, steps[2]["val_loss"], 1e-5)

	o := invoke(t, trainOnCPU+" --steps 1 --val-steps 1", "--data", held, "--val-data", held)
	require.Regexp(t, `validation loss \d`, o.stdout)
	require.Contains(t, o.stderr, "in both")
}

func TestAShuffledAndScheduledRunResumesOnAnotherMesh(t *testing.T) {
	const line = trainOnCPU + " --shuffle --optimizer sgd --lr 0.6 --warmup 2 --lr-schedule cosine --min-lr 0.2 --steps 5"
	data := []string{"--data", filepath.Join(filepath.Dir(fileHolding(t, "a.txt", prose)), "*.txt")}
	want := jsonLines(t, line, data...)
	require.NotEqual(t, want[0]["loss"], jsonLines(t, line+" --shuffle=false --steps 1", data...)[0]["loss"])

	data = append(data, "--checkpoint", t.TempDir())
	got := append(jsonLines(t, line+" --steps 3 --lr-end 5 --mesh tp=2", data...), jsonLines(t, line+" --mesh fsdp=2", data...)...)
	for i, rate := range []float64{0.3, 0.6, 0.6, 0.5, 0.3} {
		require.InDelta(t, rate, got[i]["lr"], 1e-12)
		require.InEpsilon(t, want[i]["loss"], got[i]["loss"], 1e-4)
	}
	require.Regexp(t, "(?s)warning.*--shuffle.*warning.*--lr-end", invoke(t, line+" --steps 6 --shuffle=false", data...).stderr)
}

func TestProcessesOfAPipelineValidateAsOneDoes(t *testing.T) {
	argv := smallTraining(t, "--model tiny --steps 2 --val-data random --val-every 1 --val-steps 2")
	ranks, _ := spawnRanks(t, alike(2, append(argv, "--mesh", "pp=2")))
	want := jsonLines(t, "train", argv[2:]...)
	ranks[0].exits(0)
	ranks[1].exits(0)
	decoder := json.NewDecoder(strings.NewReader(ranks[0].stdout()))
	for _, step := range want {
		var got map[string]any
		require.NoError(t, decoder.Decode(&got))
		require.InEpsilon(t, step["val_loss"], got["val_loss"], 1e-4)
	}
}

func TestTrainRefusesBadSchedulesAndValidations(t *testing.T) {
	for flags, want := range map[string]string{
		"--optimizer lion": "adamw, sgd", "--momentum 0.5": "--momentum", "--optimizer sgd --eps 1": "--eps", "--beta2 1": "betas",
		"--warmup -1": "--warmup", "--lr-schedule step": "cosine", "--min-lr 1e-5": "cosine", "--min-lr 1": "--min-lr",
		"--val-every 5": "--val-data", "--val-data absent": "--val-data", "--val-data random --val-steps 0": "--val-steps",
		"--data a.bin b.bin": "quote",
	} {
		o := invoke(t, trainOnCPU+" --steps 1 --data random "+flags)
		require.Equal(t, exitBadInput, o.status, "%s: %s", flags, o.stderr)
		require.Contains(t, o.stderr, want)
	}
}
