package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// shownExposures is how many of the most exposed collectives people are shown.
const shownExposures = 5

// An estimateResult has no parameters and no tokens for a graph file, which does not say what they are.
type estimateResult struct {
	Fingerprint       string  `json:"fingerprint"`
	Parameters        int64   `json:"parameters"`
	TrainedParameters int64   `json:"trained_parameters"`
	TokensPerSecond   float64 `json:"tokens_per_second"`
	lockstep.Estimate
	lockstep.Bill
}

func estimateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "estimate [FILE]",
		Short:   "Simulate a job's step time, memory and communication, with no GPU",
		Example: "  lockstep estimate --model llama-3.1-8b --mesh fsdp=8,tp=8 --batch 8 --seq 8192",
		Args:    cobra.MaximumNArgs(1),
	}
	flags, budget := addJobFlags(cmd), addBudgetFlags(cmd)
	flags.addKernelsFlags(cmd)
	timeline := cmd.Flags().String("timeline", "", "write the step to this file, as a Chrome trace that Perfetto opens")
	report := cmd.Flags().String("report", "", "write the estimate to this file, as one HTML page")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := budget.parse(); err != nil {
			return err
		} else if budget.tokens > 0 && len(args) > 0 {
			return errors.New("--tokens does not apply to a graph file, which does not say how many a step takes")
		}
		if *report != "" && *report == *timeline {
			return errors.New("--report and --timeline name the same file")
		}
		inputs := flags.files(args)
		if err := cmp.Or(checkOutput("timeline", *timeline, inputs), checkOutput("report", *report, inputs)); err != nil {
			return err
		}
		if namesCapture(args) {
			return estimateCapture(cmd, flags, args[0], *timeline, *report, *asJSON)
		}
		traced, err := flags.traceAloud(cmd, args)
		if err != nil {
			return err
		}
		program, overflow, err := flags.compileAloud(cmd, traced.graph)
		if err != nil {
			return err
		}
		simulating := startTask(cmd.ErrOrStderr(), "Simulating")
		var r estimateResult
		var beside errgroup.Group
		beside.Go(func() (err error) {
			r.Fingerprint = program.Fingerprint()
			if traced.model != nil {
				r.Parameters, err = traced.model.Parameters()
			}
			return err
		})
		r.Estimate = program.Estimate()
		simulating.end()
		if err := beside.Wait(); err != nil {
			return err
		}
		if traced.model != nil {
			if r.TrainedParameters, err = traced.model.TrainedParameters(); err != nil {
				return err
			}
			r.TokensPerSecond = float64(traced.step.Batch) * float64(traced.step.Seq) / r.StepSeconds
		}
		r.Bill = r.Estimate.Bill(budget.of(traced.step))
		page := func(w io.Writer) error {
			return program.WriteReport(w, flags.title(args, program), budget.of(traced.step))
		}
		writing := startTask(cmd.ErrOrStderr(), "Writing")
		err = cmp.Or(writeTo(*timeline, program.WriteTimeline), writeTo(*report, page))
		writing.end()
		if err != nil {
			return err
		}
		for _, warning := range slowKernelWarnings(r.Estimate) {
			cmd.PrintErrln("warning:", warning)
		}
		if overflow != nil {
			defer cmd.PrintErrln("\nIt does not fit:", overflow)
		}
		return printResult(cmd, r, *asJSON)
	}
	return cmd
}

func (j *jobFlags) title(args []string, p *lockstep.Program) string {
	mesh := cmp.Or(meshFlag(p.Mesh()), "one rank")
	if len(args) > 0 {
		return args[0] + " on " + mesh
	}
	return fmt.Sprintf("%s on %s, %d × %d tokens a step", j.model, mesh, j.batch, j.seq)
}

func (r estimateResult) print(w io.Writer) {
	fmt.Fprintf(w, "Simulated on %d × %s, fingerprint %s\n\n", r.Ranks, r.GPU, r.Fingerprint)
	rows := [][]string{
		{"Step", fmt.Sprintf("%s (MFU %s)", units.Seconds(r.StepSeconds), percent(r.MFU, 1))},
		{"", fmt.Sprintf("compute %s, exposed communication %s, bubble %s",
			units.Seconds(r.ComputeSeconds), units.Seconds(r.ExposedCommSeconds), units.Seconds(r.BubbleSeconds))},
	}
	rows = append(append(rows, memoryRows(r.Estimate)...), []string{"Recomputation", r.Recompute})
	if r.BubbleSeconds > 0 {
		rows = append(rows, []string{"Bubble", fmt.Sprintf("%s (%s of the step) on the busiest stage",
			units.Seconds(r.BubbleSeconds), percent(r.BubbleSeconds, r.StepSeconds))})
	}
	if r.Parameters > 0 {
		rows = append(rows, []string{"Parameters", parameterCount(r.TrainedParameters, r.Parameters)},
			[]string{"Throughput", units.Count(r.TokensPerSecond) + " tokens/s"})
	}
	if r.Days > 0 {
		rows = append(rows, []string{"Whole run",
			fmt.Sprintf("%s days, %s GPU-hours", units.Amount(r.Days), units.Amount(r.GPUHours))})
	}
	if r.Cost > 0 {
		rows = append(rows, []string{"Cost", units.Amount(r.Cost)})
	}
	printEstimateRows(w, r.Estimate, rows)
}

func memoryRows(r lockstep.Estimate) [][]string {
	fits := map[bool]string{true: "fits", false: "does not fit"}[r.Fits]
	return [][]string{
		{"Peak memory", fmt.Sprintf("%s a rank: %s", units.Bytes(r.PeakMemoryBytes), fits)},
		{"", fmt.Sprintf("parameters %s, gradients %s, optimizer %s, activations %s, buffers %s",
			units.Bytes(r.Memory.Parameters), units.Bytes(r.Memory.Gradients), units.Bytes(r.Memory.Optimizer),
			units.Bytes(r.Memory.Activations), units.Bytes(r.Memory.Buffers))},
	}
}

// printEstimateRows prints the rows, and then what an estimate assumes and how the job communicates.
func printEstimateRows(w io.Writer, r lockstep.Estimate, rows [][]string) {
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
