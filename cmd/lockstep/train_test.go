package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	trainingJob  = " --model testdata/one-layer.json --batch 2 --seq 8"
	trainOnCPU   = "train --device cpu" + trainingJob
	trainedModel = "../../nn/testdata/gpt2"
)

func TestTrainLearnsAndRepeatsItself(t *testing.T) {
	const line = trainOnCPU + " --mesh fsdp=2,tp=2 --steps 4 --lr 3e-3"
	text := fileHolding(t, "my text.txt", strings.Repeat("abcd", 5))
	train := func(more string) []map[string]any { return jsonLines(t, line+more, "--data", text) }
	steps, again := train(""), train("")
	estimate := jsonLines(t, "estimate --dtype f32 --mesh fsdp=2,tp=2"+trainingJob)[0]
	require.Len(t, steps, 4)
	for i, step := range steps {
		require.EqualValues(t, i, step["step"])
		require.Positive(t, step["seconds"])
		for _, key := range []string{"peak_memory_bytes", "fingerprint"} {
			require.Equal(t, estimate[key], step[key], key)
		}
		for _, key := range []string{"loss", "grad_norm"} {
			require.Positive(t, step[key], key)
			require.Equal(t, step[key], again[i][key], key)
		}
	}
	require.Less(t, steps[3]["loss"], steps[0]["loss"])
	require.NotEqual(t, steps[0]["loss"], train(" --seed 1 --steps 1")[0]["loss"])
}

func TestTrainShowsProgressAndWarnsOfBytes(t *testing.T) {
	o := invoke(t, trainOnCPU+" --steps 2 --model "+trainedModel, "--data", fileHolding(t, "text.txt", "some words to learn from"))
	require.Zero(t, o.status, o.stderr)
	require.Regexp(t, `step 2/2 .*loss \d.*tokens/s.*left`, o.stdout)
	require.Regexp(t, "warning.*tokenizer", o.stderr)
}

func TestAnExportedModelGoesOnFromItsWeights(t *testing.T) {
	folder, text := filepath.Join(t.TempDir(), "new", "model"), fileHolding(t, "text.txt", "sixteen letters!")
	want := jsonLines(t, trainOnCPU+" --steps 2", "--data", text)[1]["loss"]
	jsonLines(t, trainOnCPU+" --steps 1 --mesh tp=2", "--data", text, "--export", folder)
	require.InEpsilon(t, want, jsonLines(t, trainOnCPU+" --steps 1", "--data", text, "--model", folder)[0]["loss"], 1e-4)
}

func TestTrainRefusesBadInput(t *testing.T) {
	for want, args := range map[string][]string{
		"--data":     {"--data", ""},
		"--steps":    {"--steps", "-1"},
		"--lr":       {"--lr", "nan"},
		"finite f32": {"--lr", "1e300"},
		"--device":   {"--device", "tpu"},
		"absent.txt": {"--data", "absent.txt"},
		"empty":      {"--data", fileHolding(t, "nothing.txt", "")},
		"vocabulary": {"--data", fileHolding(t, "large.bin", strings.Repeat("\x01\x00\xf0\xff", 20))},
		"--export":   {"--export", fileHolding(t, "file", "")},
	} {
		o := invoke(t, trainOnCPU+" --steps 1 --data random", args...)
		require.Equal(t, exitBadInput, o.status, "%v: %s", args, o.stderr)
		require.Contains(t, o.stderr, want)
	}
}

func TestTrainFailsWhereItDoesNotFit(t *testing.T) {
	for flags, want := range map[string]string{" --memory-limit 1KiB": "Live at the peak", " --mesh dp=2048 --batch 2048": "limit"} {
		o := invoke(t, trainOnCPU+" --steps 1 --data random"+flags)
		require.Equal(t, exitFailed, o.status, o.stderr)
		require.Contains(t, o.stderr, want)
	}
}

func TestTrainSaysWhatItStartsFrom(t *testing.T) {
	said := func(args ...string) string {
		o := invoke(t, trainOnCPU+" --steps 1 --data random", args...)
		require.Zero(t, o.status, o.stderr)
		return o.stderr
	}
	require.Contains(t, said("--model", trainedModel), "from the weights in")
	require.Contains(t, said("--model", trainedModel+"/config.json"), "random weights; to load")

	folder := t.TempDir()
	said("--checkpoint", folder)
	again := said("--checkpoint", folder)
	require.Contains(t, again, "No step is left")
	require.NotContains(t, again, "warning")
	require.Contains(t, said("--checkpoint", folder, "--data", fileHolding(t, "text.txt", "some other words")), "other --data")
}
