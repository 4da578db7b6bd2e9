package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// As in the peers' script.
const (
	warmUpSteps = 5
	timedSteps  = 20
)

// A mode is one way for the peers' script to run a step.
type mode struct {
	name, argument string
	modules        []string
}

var (
	torchCompile = mode{"torch.compile", "default", []string{"torch"}}
	torchGraphs  = mode{"torch.compile, CUDA graphs", "reduce-overhead", []string{"torch"}}
	jax          = mode{"JAX", "jax", []string{"jax", "optax"}}
)

// A race trains one model on one GPU, beside the peer modes that are fastest at it.
type race struct {
	preset, peerModel string
	batch, seq        int
	modes             []mode
	// config, if set, is a config.json that both sides train in place of a preset.
	config string
	// flags go to Lockstep, and peerFlags to the peer's script, which needs a config for them.
	flags, peerFlags string
	// peerScript trains a config, if train_config.py does not know its family.
	peerScript string
}

// qwen3Experts has the sizes of Qwen3-30B-A3B, but as many layers as fit on one GPU.
const qwen3Experts = `{
	"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 151936, "tie_word_embeddings": false,
	"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960, "intermediate_size": 6144,
	"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true
}`

// llama1B has the sizes of Llama-3.2-1B.
const llama1B = `{
	"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "vocab_size": 128256, "tie_word_embeddings": true,
	"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "intermediate_size": 8192
}`

// llama8B has the sizes of Llama-3.1-8B, which has 32 layers.
func llama8B(layers int) string {
	return fmt.Sprintf(`{
	"model_type": "llama", "num_hidden_layers": %d, "hidden_size": 4096, "vocab_size": 128256, "tie_word_embeddings": false,
	"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "intermediate_size": 14336
}`, layers)
}

type pace struct{ stepSeconds, peakBytes, startSeconds float64 }

func cards(ctx context.Context) (string, error) {
	done, err := runCold(ctx, "nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
	if err != nil {
		return "", fmt.Errorf("-gpu needs an NVIDIA GPU: %w", err)
	}
	return strings.Join(slices.Compact(strings.Split(strings.TrimSpace(string(done.text)), "\n")), ", "), nil
}

func trainingSection() section {
	s := section{
		title: "Training on one GPU. The ratio is the step time over Lockstep's. A cold start runs to the end of the first\n" +
			"step: from the start of the process for Lockstep, and from the start of that step for a peer.",
		header: row{"Runner", "Step", "Ratio", "Peak memory", "Cold start"},
	}
	compiled := []mode{torchCompile}
	for _, r := range []race{
		{preset: "gpt2", peerModel: "gpt2", batch: 32, seq: 1024, modes: compiled},
		{preset: "llama-3.2-1b", peerModel: "llama-1b", batch: 8, seq: 2048, modes: []mode{torchCompile, jax}},
		{preset: "gpt2", peerModel: "gpt2", batch: 4, seq: 512, modes: []mode{torchGraphs}},
		{preset: "qwen3-experts", config: qwen3Experts, batch: 4, seq: 4096, modes: compiled},
		{preset: "llama-1b-fp8", config: llama1B, batch: 8, seq: 2048, modes: compiled, flags: "--dtype fp8", peerFlags: "--fp8"},
		{preset: "llama-8b-fp8", config: llama8B(8), batch: 2, seq: 8192, modes: compiled, flags: "--dtype fp8", peerFlags: "--fp8"},
		{preset: "llama-8b-lora", config: llama8B(32), batch: 2, seq: 2048, modes: compiled, flags: "--lora 16", peerFlags: "--lora 16"},
		layerRace("deepseek-v3", deepSeekLayer, 1), layerRace("gpt-oss-20b", gptOSSLayer, 2), layerRace("gemma-2-9b", gemmaLayer, 2),
	} {
		s.workloads = append(s.workloads, workload{fmt.Sprintf("%s-%dx%d", r.preset, r.batch, r.seq), r.measure})
	}
	return s
}

func (r race) measure(ctx context.Context, b bench) (rows []row, failures error) {
	if r.config != "" {
		folder, err := os.MkdirTemp("", "lockstep-bench")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(folder)
		r.preset = filepath.Join(folder, "config.json")
		if err := os.WriteFile(r.preset, []byte(r.config), 0o600); err != nil {
			return nil, err
		}
	}
	ours, err := r.ours(ctx, b)
	if err != nil {
		return nil, err
	}
	rows = append(rows, ours.row("lockstep", ours))
	for _, m := range r.modes {
		if skipped := b.skipped(ctx, m.name, m.modules...); skipped != nil {
			rows = append(rows, skipped)
		} else if theirs, err := r.theirs(ctx, b, m); err != nil {
			failures = errors.Join(failures, err)
		} else {
			rows = append(rows, theirs.row(m.name, ours))
		}
	}
	return rows, failures
}

func (r race) ours(ctx context.Context, b bench) (pace, error) {
	const steps = warmUpSteps + timedSteps
	job := fmt.Sprintf("train --json --device cuda --data random --lr 1e-4 --batch %d --seq %d --steps %d", r.batch, r.seq, steps)
	done, err := runCold(ctx, b.lockstep, append(strings.Fields(job+" "+r.flags), "--model", r.preset)...)
	if err != nil {
		return pace{}, err
	}
	if len(done.arrivals) != steps {
		return pace{}, fmt.Errorf("train printed %d lines for %d steps", len(done.arrivals), steps)
	}
	var last struct {
		PeakBytes float64 `json:"peak_memory_bytes"`
	}
	err = done.decodeLast(&last)
	return pace{stepSeconds: steadyStep(done.arrivals), peakBytes: last.PeakBytes, startSeconds: done.arrivals[0]}, err
}

// steadyStep is the median time between the ends of steps, after the warm-up.
func steadyStep(ends []float64) float64 {
	var steps []float64
	for i := warmUpSteps; i < len(ends); i++ {
		steps = append(steps, ends[i]-ends[i-1])
	}
	return median(steps)
}

func (r race) theirs(ctx context.Context, b bench, m mode) (pace, error) {
	var peer struct {
		StepMilliseconds float64 `json:"step_ms"`
		PeakGibibytes    float64 `json:"peak_gib"`
		FirstStepSeconds float64 `json:"first_step_s"`
	}
	script, args := "train_step.py", []string{r.peerModel, strconv.Itoa(r.batch), strconv.Itoa(r.seq), m.argument}
	if r.config != "" {
		script, args = cmp.Or(r.peerScript, "train_config.py"), append([]string{r.preset, args[1], args[2]}, strings.Fields(r.peerFlags)...)
	}
	err := b.runPeer(ctx, &peer, script, args...)
	return pace{peer.StepMilliseconds / 1e3, peer.PeakGibibytes * gibibyte, peer.FirstStepSeconds}, err
}

func (p pace) row(runner string, ours pace) row {
	return row{
		runner, inMilliseconds(p.stepSeconds), ratio(p.stepSeconds, ours.stepSeconds),
		memory(p.peakBytes), inSeconds(p.startSeconds),
	}
}
