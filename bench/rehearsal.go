package main

import (
	"context"
	"encoding/json"
	"fmt"
)

type rehearsal struct {
	StepSeconds      float64 `json:"step_seconds"`
	SimulatedSeconds float64 `json:"simulated_step_seconds"`
	BubbleSeconds    float64 `json:"simulated_bubble_seconds"`
	PeakBytes        float64 `json:"peak_memory_bytes"`
}

func rehearsalSection() section {
	return section{
		title: "Rank 0 of a large job, rehearsed. Communication is modelled, so this says nothing about the network.\n" +
			"The ratio is the step time over that with the overlap pass.",
		header: row{"Overlap", "Step", "Ratio", "Peak memory", "Simulated step"},
		workloads: []workload{
			overlapGain("rehearse-8b", "--model llama-3.1-8b --mesh fsdp=64 --batch 64 --seq 8192 --recompute none"),
			overlapGain("rehearse-70b", "--model llama-3.1-70b --mesh fsdp=32,tp=8 --batch 64 --seq 8192 --recompute full"),
			overlapGain("rehearse-stage", "--model llama-3.1-70b --mesh pp=4,fsdp=8,tp=8 --zero 1 --batch 96 --seq 8192 --interleave 5"),
		},
	}
}

func overlapGain(name, job string) workload {
	return workload{name, func(ctx context.Context, b bench) ([]row, error) {
		with, err := b.rehearse(ctx, job)
		if err != nil {
			return nil, err
		}
		rows := []row{with.row("on", with)}
		without, err := b.rehearse(ctx, job+" --disable-pass overlap")
		if err != nil {
			return rows, err
		}
		return append(rows, without.row("off", with)), nil
	}}
}

func (b bench) rehearse(ctx context.Context, job string) (r rehearsal, _ error) {
	done, err := b.runLockstep(ctx, "rehearse --json --rank 0 "+job)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(done.text, &r); err != nil {
		return r, fmt.Errorf("cannot read what rehearse printed: %w", err)
	}
	return r, nil
}

func (r rehearsal) row(overlap string, with rehearsal) row {
	return row{
		overlap, inMilliseconds(r.StepSeconds), ratio(r.StepSeconds, with.StepSeconds),
		memory(r.PeakBytes), inMilliseconds(r.SimulatedSeconds - r.BubbleSeconds),
	}
}
