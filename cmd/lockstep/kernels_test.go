package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTraceAndEstimateNameTheKernelThatWillRun(t *testing.T) {
	const job = " --model tiny --batch 8 --seq 1024"
	require.Contains(t, invoke(t, "trace"+job).stdout, "# kernel cudnn_attention\n")
	require.Contains(t, invoke(t, "trace"+job+" --dtype f32 --after fuse").stdout, "# kernel plain_attention\n")

	require.NotContains(t, invoke(t, "estimate"+job).stderr, "slow kernel")
	require.Regexp(t, `attention_grad runs on the slow kernel plain_attention_grad, which takes \d+% of the step, because .* only bf16 and f16`,
		invoke(t, "estimate"+job+" --dtype f32").stderr)
}

// The figures are bench/peers/train_step.py's on an H100, with PyTorch 2.11 and cuDNN's attention.
func TestPyTorchsKernelsGiveItsMeasuredSteps(t *testing.T) {
	const job = "estimate --model gpt2 --batch 32 --seq 1024 --recompute none --torch-cudnn --kernels "
	eager, compiled := jsonLines(t, job+"torch-eager")[0], jsonLines(t, job+"torch-compile")[0]
	require.InEpsilon(t, 94.1e-3, eager["step_seconds"], 0.1)
	require.InEpsilon(t, 64.9e-3, compiled["step_seconds"], 0.1)
	// Eager code holds three float32 tensors of the logits' size, where compiled code holds one in bf16.
	const logits = 32 * 1024 * 50257
	require.InEpsilon(t, 10*logits, eager["peak_memory_bytes"].(float64)-compiled["peak_memory_bytes"].(float64), 0.15)
}

func TestPyTorchsKernelsAreStatedAndNeverRun(t *testing.T) {
	const job = " --model tiny --batch 8 --seq 1024 --kernels torch-eager"
	require.Regexp(t, `(?s)measured with PyTorch [\d.]+ on an h200, scaled to the h100-80gb.*FlashAttention-2`, invoke(t, "estimate"+job).stdout)
	for line, complaint := range map[string]string{
		"train --data random --steps 1" + job:                    "unknown flag: --kernels",
		"estimate" + job + " --force-pass split-matmul":          "pass split-matmul cannot be forced",
		"estimate --model tiny --batch 8 --seq 16 --kernels jax": "choose from lockstep, torch-eager, torch-compile",
		"estimate --model tiny --batch 8 --seq 16 --torch-cudnn": "only with PyTorch's kernels",
	} {
		require.Contains(t, invoke(t, line).stderr, complaint)
	}
}

func TestExpertsRunFusedOnEveryGeneration(t *testing.T) {
	for gpu, kernel := range map[string]string{"h200": "hopper_grouped_matmul", "a100-80gb": "tiled_grouped_matmul", "b200": "tiled_grouped_matmul"} {
		text := invoke(t, "trace --model ../../nn/testdata/qwen3-moe --batch 2 --seq 32 --after streams --gpu "+gpu).stdout
		require.Regexp(t, `grouped_matmul .* gathered body=.* parts=2 .*# kernel `+kernel, text)
		require.NotRegexp(t, `f32\S+ \S+ \S+ = grouped_outer`, text, "the optimizer widens the experts' gradients itself")
	}
}

func TestAnAwkwardSequenceKeepsTheFastAttention(t *testing.T) {
	require.Contains(t, invoke(t, "trace --model tiny --batch 2 --seq 1001 --after streams").stdout, "# kernel cudnn_attention_grad\n")
}
