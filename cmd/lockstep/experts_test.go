package main

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

const expertsJob = " --model testdata/experts.json --batch 8 --seq 32"

type routedStep struct {
	Loss, Imbalance float64
	GradNorm        float64 `json:"grad_norm"`
	ValLoss         float64 `json:"val_loss"`
	Redone          int
}

// skewedTraining is a command line whose text is varied for one step. After that it is one letter, so that all tokens
// pick the same experts. It validates on that letter too.
func skewedTraining(t *testing.T, flags string) []string {
	var text []byte
	for i := range 8 * 32 {
		text = append(text, byte(' '+i%95))
	}
	same := strings.Repeat("a", 1000)
	return append(smallTraining(t, expertsJob+" --lr 0.001 --steps 4 --val-every 2 --val-steps 1 "+flags),
		"--data", fileHolding(t, "text.txt", string(text)+same), "--val-data", fileHolding(t, "held.txt", same))
}

func routedSteps(t *testing.T, c *child) (steps []routedStep) {
	c.exits(0)
	for line := range strings.Lines(c.stdout()) {
		var step routedStep
		require.NoError(t, json.Unmarshal([]byte(line), &step))
		steps = append(steps, step)
	}
	return steps
}

// followsOneRank trains with the flags alone, and with the mesh's flags too.
func followsOneRank(t *testing.T, flags, mesh string, tolerance float64) (got []routedStep, said string) {
	alone, spread := spawn(t, skewedTraining(t, flags)), spawn(t, skewedTraining(t, flags+" --mesh "+mesh))
	want, got := routedSteps(t, alone), routedSteps(t, spread)
	t.Logf("%+v\n%+v", want, got)
	require.Len(t, got, 4)
	require.Positive(t, got[3].ValLoss)
	for i, step := range got {
		require.InDelta(t, want[i].Loss, step.Loss, tolerance, "step %d", i)
		require.InDelta(t, want[i].ValLoss, step.ValLoss, tolerance, "step %d", i)
		require.InEpsilon(t, want[i].GradNorm, step.GradNorm, 5*tolerance, "step %d", i)
	}
	return got, spread.stderr()
}

// overflowGivesOneRanksResult trains on a mesh whose first program holds the first step, and not the second.
func overflowGivesOneRanksResult(t *testing.T, flags, mesh string, tolerance float64) {
	got, said := followsOneRank(t, flags, mesh+" --imbalance 1.9", tolerance)
	require.Zero(t, got[0].Redone)
	require.Positive(t, got[1].Redone)
	require.Contains(t, said, "so it was redone")
	for i := 2; i < len(got); i++ {
		if got[i].Imbalance <= got[i-1].Imbalance {
			require.Zero(t, got[i].Redone, "step %d has no more skew than the one before", i)
		}
	}
}

// allTokensGoToOneRank gives each token one expert, which only the last resort has room for.
func allTokensGoToOneRank(t *testing.T, flags string, tolerance float64) {
	config, err := os.ReadFile("testdata/experts.json")
	require.NoError(t, err)
	model := fileHolding(t, "config.json", strings.Replace(string(config), `"num_experts_per_tok": 2`, `"num_experts_per_tok": 1`, 1))
	got, said := followsOneRank(t, flags+" --model "+model, "ep=4 --imbalance 1.1 --micro-batch 1", tolerance)
	require.Equal(t, 4.0, got[3].Imbalance)
	require.Zero(t, got[3].Redone)
	require.Contains(t, said, "which has room for any")
}

func TestAllTokensGoToOneRank(t *testing.T) {
	t.Parallel()
	allTokensGoToOneRank(t, "", 1e-4)
}

func TestOverflowGivesOneRanksResult(t *testing.T) {
	for name, c := range map[string]struct {
		flags, mesh string
		tolerance   float64
	}{
		"pipeline": {"", "pp=2,ep=4 --micro-batch 2", 1e-4},
		"LoRA":     {"--lora 4", "ep=4 --expert-chunks 2 --recompute full", 1e-4},
		"fp8":      {"--dtype fp8", "ep=4", 2e-2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			overflowGivesOneRanksResult(t, c.flags, c.mesh, c.tolerance)
		})
	}
}

func TestGPUOverflowGivesOneRanksResult(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU:", err)
	}
	const shared = "--device cuda --share-gpu "
	t.Run("f32", func(t *testing.T) { overflowGivesOneRanksResult(t, shared, "ep=4", 1e-4) })
	t.Run("bf16", func(t *testing.T) {
		overflowGivesOneRanksResult(t, shared+"--dtype bf16", "ep=4 --expert-chunks 2", 2e-2)
	})
	t.Run("last resort", func(t *testing.T) { allTokensGoToOneRank(t, shared, 1e-4) })
	t.Run("fp8", func(t *testing.T) { overflowGivesOneRanksResult(t, shared+"--dtype fp8", "ep=4", 2e-2) })
}

func TestARunResumesInTheRoomThatItHadReached(t *testing.T) {
	t.Parallel()
	const mesh = "--mesh ep=4 --imbalance 1.9"
	saving := mesh + " --checkpoint " + t.TempDir()
	want := routedSteps(t, spawn(t, skewedTraining(t, mesh)))
	got := routedSteps(t, spawn(t, skewedTraining(t, saving+" --steps 2")))
	require.Equal(t, want, append(got, routedSteps(t, spawn(t, skewedTraining(t, saving)))...))
}

func TestEstimateNamesAndPricesItsImbalance(t *testing.T) {
	estimate := func(flags string) (assumes string, sent float64) {
		e := jsonLines(t, "estimate --mesh ep=4"+expertsJob+" --seq 64 "+flags)[0]
		for _, line := range e["assumes"].([]any) {
			assumes += line.(string)
		}
		for _, c := range e["collectives"].([]any) {
			if c := c.(map[string]any); c["op"] == "all_to_all" {
				sent += c["bytes"].(float64)
			}
		}
		return assumes, sent
	}
	assumes, sent := estimate("")
	require.Contains(t, assumes, "imbalance is 1.25")
	assumes, more := estimate("--imbalance 2")
	require.Contains(t, assumes, "imbalance is 2:")
	require.InEpsilon(t, 2/1.25, more/sent, 0.02)

	require.Contains(t, invoke(t, "estimate --mesh ep=4 --imbalance 2 --capacity-factor 1"+expertsJob).stderr, "no effect")
	refused := invoke(t, "estimate --mesh ep=4 --imbalance 0.5"+expertsJob)
	require.Equal(t, exitBadInput, refused.status)
	require.Contains(t, refused.stderr, "at least 1")
}

func TestPlanSendsTokensInChunksWhereThatHidesThem(t *testing.T) {
	job := " --model " + fileHolding(t, "config.json", `{"model_type": "mixtral", "vocab_size": 256, "hidden_size": 2048,
		"intermediate_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 16,
		"num_local_experts": 2, "num_experts_per_tok": 1}`) + " --batch 8 --seq 4096 --gpus-per-node 1 "
	best := func(held string) plannedLayout {
		var layouts []plannedLayout
		o := invoke(t, "plan --json --gpus 2 --mesh ep=2 --micro-batch 4"+job+held)
		require.NoError(t, json.Unmarshal([]byte(o.stdout), &layouts), o.stderr)
		return layouts[0]
	}
	chunked, whole := best(""), best("--expert-chunks 1")
	require.Contains(t, chunked.Flags, "--expert-chunks")
	require.NotContains(t, whole.Flags, "--expert-chunks")
	require.Equal(t, chunked.StepSeconds, jsonLines(t, "estimate"+job, chunked.Flags...)[0]["step_seconds"])
}

// Frozen weights are rounded to 8 bits once, and each program keeps them in its own part of the arena.
func TestARoomierProgramRoundsTheFrozenWeightsAgain(t *testing.T) {
	t.Parallel()
	const job = "train --device cpu --data random --steps 1 --dtype fp8 --lora 4 --lora-targets q_proj" + expertsJob + " --batch 32"
	want, got := jsonLines(t, job)[0], jsonLines(t, job+" --mesh fsdp=2,ep=4 --micro-batch 2")[0]
	require.Positive(t, got["redone"])
	require.InEpsilon(t, want["loss"], got["loss"], 1e-3)
	require.InEpsilon(t, want["grad_norm"], got["grad_norm"], 0.1)
}
