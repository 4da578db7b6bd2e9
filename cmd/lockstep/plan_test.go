package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const plannedJob = " --model testdata/one-layer.json --batch 4 --seq 16 "

func TestEachPlannedLayoutGivesItsEstimate(t *testing.T) {
	for _, held := range []string{"--gpus 1", "--gpus 4 --mesh fsdp=2,cp=1,pp=1 --zero 2 --micro-batch 1 --recompute full"} {
		o := invoke(t, "plan --json --tokens 1B --price 2"+plannedJob+held)
		require.Zero(t, o.status, o.stderr)
		require.NotEmpty(t, o.stderr, "progress")
		var layouts []plannedLayout
		require.NoError(t, json.Unmarshal([]byte(o.stdout), &layouts))
		require.NotEmpty(t, layouts)
		for _, l := range layouts {
			e := jsonLines(t, "estimate --tokens 1e9 --price 2"+plannedJob, l.Flags...)[0]
			assert.Equal(t, []any{l.StepSeconds, float64(l.PeakMemoryBytes), l.Cost},
				[]any{e["step_seconds"], e["peak_memory_bytes"], e["cost"]})
			assert.InEpsilon(t, 1e9/l.TokensPerSecond/86400, l.Days, 1e-9)
			if held != "--gpus 1" {
				assert.Regexp(t, `^--mesh (dp=2,fsdp=2|fsdp=2,tp=2) --micro-batch 1 --zero 2 --recompute full$`,
					strings.Join(l.Flags, " "))
			}
		}
	}
}

func TestPlanSaysWhatWouldFit(t *testing.T) {
	o := invoke(t, "plan --model llama-3.2-1b --batch 2 --seq 128 --gpus 1 "+
		"--mesh dp=1,fsdp=1,cp=1 --memory-limit 15GiB --recompute none")
	assert.Equal(t, exitFailed, o.status)
	assert.Contains(t, o.stderr, "on 1 GPU, no layout fits; 2 GPUs would be enough")
}

func TestEstimateWritesItsFiles(t *testing.T) {
	timeline, page := filepath.Join(t.TempDir(), "step.json"), filepath.Join(t.TempDir(), "step.html")
	o := invoke(t, "estimate --tokens 15T --price 2"+tinyJob, "--timeline", timeline, "--report", page)
	require.Zero(t, o.status, o.stderr)
	assert.Regexp(t, `(?s)compute .*optimizer .* days, .*Cost`, o.stdout)
	for path, want := range map[string]string{timeline: `"name":"all_gather"`, page: "for 15.0 T tokens"} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Contains(t, string(content), want)
	}
}

func TestBadPlansAndBudgetsAreRefused(t *testing.T) {
	for line, want := range map[string]string{
		"plan":                                   "--gpus",
		"plan --gpus 1000000":                    "number of GPUs",
		"plan --gpus 4 --mesh tp=3":              "do not divide --gpus 4",
		"plan --gpus 4 --micro-batch 3":          "no layout of 4 GPUs",
		"plan --gpus 2 --disable-pass none":      "none",
		"estimate --tokens lots":                 "--tokens",
		"estimate --tokens NaN":                  "--tokens",
		"estimate --tokens -1T":                  "--tokens",
		"estimate --price 2":                     "--price needs --tokens",
		"estimate --tokens 1T --price -2":        "--price",
		"estimate --report testdata/no/out.html": "testdata/no/out.html",
	} {
		o := invoke(t, line+plannedJob)
		assert.Equal(t, exitBadInput, o.status, line)
		assert.Contains(t, o.stderr, want, line)
	}
}

func TestPlanRefusesBeforeSearchingWhatNoLayoutCanRun(t *testing.T) {
	for flags, want := range map[string]string{
		"--dtype fp8 --gpu a100-80gb":       "8.9 or later, and a100-80gb has 8.0",
		"--dtype fp8 --kernels torch-eager": "not priced in fp8",
		"--expert-chunks 17":                "--expert-chunks 17 is past the limit of 16",
	} {
		o := invoke(t, "plan --gpus 2"+plannedJob+flags)
		assert.Equal(t, exitBadInput, o.status, flags)
		assert.Contains(t, o.stderr, want, flags)
		assert.NotContains(t, o.stderr, "layout", flags)
	}
}

func TestPlanSplitsASequenceThatDoesNotDivide(t *testing.T) {
	o := invoke(t, "plan --model testdata/one-layer.json --batch 2 --seq 16 --gpus 7")
	require.Zero(t, o.status, o.stderr)
	assert.Contains(t, o.stdout, "--mesh cp=7")
}

// The layout waits for a slow network, and fits only if it recomputes everything.
func TestPlanListsAProgramOnce(t *testing.T) {
	model := fileHolding(t, "config.json", `{"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048,
		"intermediate_size": 5632, "num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 4}`)
	job := " --batch 16 --seq 8192 --mesh fsdp=4 --micro-batch 4 --zero 3 --gpus-per-node 1 --network 50Gb/s --model " + model
	o := invoke(t, "plan --json --gpus 4 --memory-limit 4GiB"+job)
	var layouts []plannedLayout
	require.NoError(t, json.Unmarshal([]byte(o.stdout), &layouts), o.stderr)
	require.Contains(t, o.stderr, "recomputation full", "it was tried")
	require.Len(t, layouts, 1)
}
