package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// pretrained is a copy of a folder that transformers wrote.
func pretrained(t *testing.T) string {
	folder := t.TempDir()
	require.NoError(t, os.CopyFS(folder, os.DirFS(trainedModel)))
	return folder
}

// trainOneStep gives what a run says on standard error, and checks its exit status.
func trainOneStep(t *testing.T, status int, args ...string) string {
	t.Helper()
	o := invoke(t, "train --device cpu --batch 2 --seq 8 --steps 1 --data random", args...)
	require.Equal(t, status, o.status, o.stderr)
	return o.stderr
}

func TestAResumeComparesTheContentOfItsInputs(t *testing.T) {
	state, tuned := t.TempDir(), t.TempDir()
	said := func(model, text string) string {
		return trainOneStep(t, 0, "--checkpoint", state, "--model", model, "--data", fileHolding(t, "text.txt", text))
	}
	said(trainedModel, "0123456789")
	require.NotContains(t, said(pretrained(t), "0123456789"), "other", "copies under new names are the same")
	require.Contains(t, said(trainedModel, "0123456798"), "other --data")
	trainOneStep(t, 0, "--model", trainedModel, "--export", tuned)
	require.Contains(t, said(tuned, "0123456789"), "other weights")
}

func TestAnExportReplacesOnlyWhatTheRunLoadedOrWeWrote(t *testing.T) {
	folder, state := pretrained(t), t.TempDir()
	config, weights := filepath.Join(folder, configFile), filepath.Join(folder, "model.safetensors")
	before := contentOf(t, weights)
	trainOneStep(t, 0, "--model", config, "--checkpoint", state)
	for _, args := range [][]string{{"--model", config}, {"--model", trainedModel}, {"--model", folder, "--checkpoint", state}} {
		require.Contains(t, trainOneStep(t, exitBadInput, append(args, "--export", folder)...), "would replace "+weights)
	}
	require.True(t, before == contentOf(t, weights))

	inPlace := []string{"--model", folder, "--export", folder, "--checkpoint", t.TempDir()}
	trainOneStep(t, 0, inPlace...)
	require.False(t, before == contentOf(t, weights))
	require.NotContains(t, trainOneStep(t, 0, inPlace...), "other weights")

	require.NoError(t, os.Remove(config)) // as after a kill between the weights and the config
	trainOneStep(t, 0, "--model", trainedModel, "--export", folder)

	require.NoError(t, os.Rename(weights, filepath.Join(folder, "pytorch_model.bin")))
	require.Contains(t, trainOneStep(t, exitBadInput, "--model", config, "--export", folder), "would hide")
	require.Contains(t, trainOneStep(t, exitBadInput, "--model", folder), "pytorch_model.bin")
}

func TestANewStartWarnsOfTheExportThatItReplaces(t *testing.T) {
	for _, start := range [][]string{{"--model", filepath.Join(trainedModel, configFile)}, {"--model", trainedModel, "--lora", "2"}} {
		args := append(start, "--steps", "0", "--export", t.TempDir())
		require.NotContains(t, trainOneStep(t, 0, args...), "will replace")
		require.Contains(t, trainOneStep(t, 0, args...), "will replace")
	}
}

func TestAnEmptyPathGetsAWarning(t *testing.T) {
	require.Regexp(t, "(?s)--checkpoint is empty.*--export is empty", trainOneStep(t, 0, "--model", trainedModel, "--checkpoint", "", "--export", ""))
}

func TestTrainWarnsOfARepeatedFlagAndALongSequence(t *testing.T) {
	config := fileHolding(t, configFile, `{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
		"num_attention_heads": 2, "vocab_size": 16, "max_position_embeddings": 4}`)
	require.Regexp(t, "(?s)--data is given 2 times.*--seq 8 is past", trainOneStep(t, 0, "--model", config, "--data", "random"))
}

func TestNoStepsValidatesTheModelAsItIs(t *testing.T) {
	text := fileHolding(t, "text.txt", prose)
	lines := jsonLines(t, trainOnCPU+" --steps 0 --data random --val-steps 1", "--val-data", text)
	require.Len(t, lines, 1)
	require.InEpsilon(t, jsonLines(t, trainOnCPU+" --steps 1", "--data", text)[0]["loss"], lines[0]["val_loss"], 1e-5)
}

func TestALogAmongTheCheckpointsIsRefusedBeforeTheTraining(t *testing.T) {
	const line = trainOnCPU + " --data random --steps 1 --json --checkpoint"
	run := t.TempDir()
	for _, log := range []string{run, filepath.Join(run, "logs")} {
		o := invoke(t, line, run, "--log-dir", log)
		require.Equal(t, 2, o.status)
		require.Empty(t, o.stdout)
		require.Contains(t, o.stderr, "--log-dir must not be in")
		advised := invoke(t, line, filepath.Join(run, "state"), "--log-dir", log)
		require.Zero(t, advised.status, advised.stderr)
	}
}
