package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/fake"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// warmUpSteps bring the GPU to the clock that it can sustain.
const warmUpSteps = 2

type rehearsal struct {
	Fingerprint      string  `json:"fingerprint"`
	Rank             int     `json:"rank"`
	StepSeconds      float64 `json:"step_seconds"`
	SimulatedSeconds float64 `json:"simulated_step_seconds"`
	// BubbleSeconds is the part of the simulated step in which the rank waits for other stages. A rehearsal has none.
	BubbleSeconds   float64 `json:"simulated_bubble_seconds,omitempty"`
	PeakMemoryBytes int64   `json:"peak_memory_bytes"`
	Communication   string  `json:"communication"`
}

func rehearseCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rehearse",
		Short:   "Run one rank of a large job on one GPU, with timed stand-ins for its collectives",
		Example: "  lockstep rehearse --model llama-3.1-70b --mesh fsdp=32,tp=8 --batch 64 --seq 8192",
		Args:    cobra.NoArgs,
	}
	flags := addJobFlags(cmd)
	rank := cmd.Flags().Int("rank", 0, "the rank to run")
	steps := cmd.Flags().Int("steps", 3, "steps to time, after two to warm up; the median is reported")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		traced, err := flags.traceAloud(cmd, nil)
		switch {
		case err != nil:
			return err
		case *rank < 0 || *rank >= traced.step.Mesh.Ranks():
			return fmt.Errorf("there is no rank %d among %d", *rank, traced.step.Mesh.Ranks())
		case *steps < 1:
			return errors.New("--steps must be positive")
		}
		local, _, err := lockstep.LocalHardware()
		if err != nil {
			return failed(fmt.Errorf("a rehearsal needs a GPU: %w", err))
		}
		program, overflow, err := flags.compile(traced.graph, local)
		if err != nil || overflow != nil {
			return errors.Join(err, overflow)
		}
		simulated, err := simulateRank(flags, local, program, *rank)
		if err != nil {
			return err
		}
		r := rehearsal{
			Fingerprint: program.Fingerprint(), Rank: *rank, SimulatedSeconds: simulated.Seconds, BubbleSeconds: simulated.Bubble,
			PeakMemoryBytes: program.PeakMemory(), Communication: "modelled",
		}
		if r.StepSeconds, err = rehearse(cmd, traced, program, *rank, *steps); err != nil {
			return failed(err)
		}
		if *asJSON {
			return printJSON(cmd, r)
		}
		fmt.Fprintf(cmd.OutOrStdout(), "Rehearsed rank %d of %d, fingerprint %s\n"+
			"Kernels, memory and streams were real. Communication was modelled: this says nothing about the network.\n\n",
			r.Rank, program.Mesh().Ranks(), r.Fingerprint)
		expected := units.Seconds(r.SimulatedSeconds - r.BubbleSeconds)
		if r.BubbleSeconds > 0 {
			expected += ", and " + units.Seconds(r.BubbleSeconds) + " more of waiting for other stages"
		}
		printTable(cmd.OutOrStdout(), "",
			[]string{"Step", fmt.Sprintf("%s (simulated: %s)", units.Seconds(r.StepSeconds), expected)},
			[]string{"Peak memory", units.Bytes(r.PeakMemoryBytes)})
		return nil
	}
	return cmd
}

// simulateRank is the step as one rank sees it. An estimate reports on the busiest rank instead.
func simulateRank(flags *jobFlags, local lockstep.Hardware, program *lockstep.Program, rank int) (fake.Step, error) {
	options, err := flags.options(local)
	if err != nil {
		return fake.Step{}, err
	}
	_, target, err := compile.Hardware(options.Hardware).Resolve()
	if err != nil {
		return fake.Step{}, err
	}
	steps, err := fake.Simulate(program.Lowered(), target)
	if err != nil {
		return fake.Step{}, err
	}
	return steps[slices.IndexFunc(steps, func(s fake.Step) bool { return slices.Contains(s.Ranks, rank) })], nil
}

// rehearse returns the median seconds of a step on random tokens.
func rehearse(cmd *cobra.Command, traced job, program *lockstep.Program, rank, steps int) (median float64, err error) {
	session, err := program.Open(cmd.Context(), lockstep.RunOptions{Backend: lockstep.Rehearsal, Rank: rank})
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()
	for _, warning := range session.Warnings() {
		cmd.PrintErrln("warning:", warning)
	}
	// Gradients mean nothing here, so the weights are kept as drawn: what they hold sets the GPU's power draw.
	feed, err := newFeed(session, dataset{tokens: tokens.Random(int64(traced.model.Vocabulary()), 0), endOfText: noToken},
		traced, rank, 0, defaultDecay, defaultClip)
	var seconds []float64
	for step := 0; err == nil && step < warmUpSteps+steps; step++ {
		start := time.Now()
		err = feed.run(cmd.Context())
		seconds = append(seconds, time.Since(start).Seconds())
	}
	if err != nil {
		return 0, err
	}
	return slices.Sorted(slices.Values(seconds[warmUpSteps:]))[steps/2], nil
}
