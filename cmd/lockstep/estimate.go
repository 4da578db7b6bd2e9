package main

import (
	"bytes"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// shownExposures is how many of the most exposed collectives people are shown.
const shownExposures = 5

// An estimateResult has no parameters and no tokens for a graph file, which does not say what they are.
type estimateResult struct {
	Fingerprint     string  `json:"fingerprint"`
	Ranks           int     `json:"ranks"`
	Parameters      int64   `json:"parameters"`
	TokensPerSecond float64 `json:"tokens_per_second"`
	lockstep.Estimate
}

func estimateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "estimate [FILE]",
		Short:   "Simulate a job's step time, memory and communication, with no GPU",
		Example: "  lockstep estimate --model llama-3.1-8b --mesh fsdp=8,tp=8 --batch 8 --seq 8192",
		Args:    cobra.MaximumNArgs(1),
	}
	flags := addJobFlags(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		traced, err := flags.trace(args, "bf16")
		if err != nil {
			return err
		}
		program, overflow, err := flags.compile(traced.graph, lockstep.Hardware{})
		if err != nil {
			return err
		}
		r := estimateResult{Fingerprint: program.Fingerprint(), Ranks: program.Mesh().Ranks(), Estimate: program.Estimate()}
		if traced.model != nil {
			if r.Parameters, err = traced.model.Parameters(); err != nil {
				return err
			}
			r.TokensPerSecond = float64(traced.step.Batch) * float64(traced.step.Seq) / r.StepSeconds
		}
		if overflow != nil {
			defer cmd.PrintErrln("\nIt does not fit:", overflow)
		}
		if *asJSON {
			return printJSON(cmd, r)
		}
		var text bytes.Buffer
		r.print(&text)
		_, err = text.WriteTo(cmd.OutOrStdout())
		return failed(err)
	}
	return cmd
}

func (r estimateResult) print(w io.Writer) {
	fmt.Fprintf(w, "Simulated on %d × %s, fingerprint %s\n\n", r.Ranks, r.GPU, r.Fingerprint)
	fits := map[bool]string{true: "fits", false: "does not fit"}[r.Fits]
	rows := [][]string{
		{"Step", fmt.Sprintf("%s (MFU %s)", units.Seconds(r.StepSeconds), percent(r.MFU, 1))},
		{"Peak memory", fmt.Sprintf("%s a rank: %s", units.Bytes(r.PeakMemoryBytes), fits)},
		{"Recomputation", r.Recompute},
	}
	if r.BubbleSeconds > 0 {
		rows = append(rows, []string{"Bubble", fmt.Sprintf("%s (%s of the step) on the busiest stage",
			units.Seconds(r.BubbleSeconds), percent(r.BubbleSeconds, r.StepSeconds))})
	}
	if r.Parameters > 0 {
		rows = append(rows, []string{"Parameters", units.Count(float64(r.Parameters))},
			[]string{"Throughput", units.Count(r.TokensPerSecond) + " tokens/s"})
	}
	for _, assumption := range r.Assumes {
		rows = append(rows, []string{"Assumes", assumption})
	}
	if len(r.Collectives) == 0 {
		printTable(w, "", rows...)
		return
	}
	printTable(w, "", append(rows, []string{"Communication", fmt.Sprintf("%s, of which compute waits for %s (%s)",
		units.Seconds(r.CommSeconds), units.Seconds(r.ExposedCommSeconds), percent(r.ExposedCommSeconds, r.CommSeconds))})...)

	fmt.Fprintln(w, "\nCollectives of rank 0 in a step")
	rows = nil
	for _, c := range r.Collectives {
		rows = append(rows, []string{c.Op, c.Axis, strconv.FormatInt(c.Count, 10) + " ×", units.Bytes(c.Bytes)})
	}
	printTable(w, "  ", rows...)

	if len(r.Exposed) > 0 {
		fmt.Fprintln(w, "\nMost exposed")
	}
	for _, x := range r.Exposed[:min(len(r.Exposed), shownExposures)] {
		fmt.Fprintf(w, "  %s in %d × %s on %s, %s, at %s\n    exists because %s\n    shows because %s\n",
			units.Seconds(x.Seconds), x.Count, x.Op, x.Axis, x.Stage, x.Source, x.Why, x.WhyExposed)
	}
}
