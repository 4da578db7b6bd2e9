package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// shownHolders is how many of the lines that hold the peak people are shown.
const shownHolders = 8

// captureFlags are the only ones that apply to a captured job, which no pass touches.
var captureFlags = []string{"gpu", "gpus-per-node", "network", "memory-limit", "json", "timeline", "report"}

func namesCapture(args []string) bool { return len(args) > 0 && lockstep.IsCapture(args[0]) }

func loadCapture(cmd *cobra.Command, flags *jobFlags, path string) (*lockstep.Capture, lockstep.Options, error) {
	o, err := flags.options(lockstep.Hardware{})
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if !slices.Contains(captureFlags, f.Name) {
			err = fmt.Errorf("--%s does not apply to a captured job, which is taken as written", f.Name)
		}
	})
	if err := cmp.Or(err, o.Hardware.Validate()); err != nil {
		return nil, o, err
	}
	c, err := lockstep.LoadCapture(path)
	return c, o, err
}

type captureCheckResult struct {
	checkResult
	Captured []int `json:"captured_ranks"`
	Steps    int   `json:"steps"`
	lockstep.Proof
}

func checkCapture(cmd *cobra.Command, flags *jobFlags, path string, asJSON bool) error {
	defer startTask(cmd.ErrOrStderr(), "Checking").end()
	c, o, err := loadCapture(cmd, flags, path)
	if err != nil {
		return err
	}
	proof, err := c.Check()
	if err == nil && o.MemoryLimit > 0 {
		err = checkCaptureFits(c, o)
	}
	if asJSON {
		result := captureCheckResult{
			checkResult{OK: err == nil, Ranks: c.World(), Programs: len(c.Ranks()), Fingerprint: c.Fingerprint()}, c.Ranks(), c.Steps(), proof,
		}
		if refusal, refused := errors.AsType[*lockstep.CheckError](err); refused {
			result.AtFault, result.Report = refusal.Ranks, refusal.Report
		}
		return errors.Join(failed(err), printJSON(cmd, result))
	}
	if err != nil && len(c.Ranks()) < c.World() {
		err = fmt.Errorf("%w\n  it saw %s", err, ranksSeen(c))
	}
	if err != nil {
		return failed(err)
	}
	for _, warning := range proof.Warnings {
		cmd.PrintErrln("warning:", warning)
	}
	text := fmt.Sprintf("ok: %s, %s, %s: no disagreement, deadlock or race\n", ranksSeen(c), counted(c.Steps(), "step"), counted(proof.Calls, "call"))
	if len(proof.NotProved) > 0 {
		text += "Not proved:\n  " + strings.Join(proof.NotProved, "\n  ") + "\n"
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "%sfingerprint %s\n", text, c.Fingerprint())
	return failed(err)
}

func checkCaptureFits(c *lockstep.Capture, o lockstep.Options) error {
	e, err := c.Estimate(o.Hardware, o.MemoryLimit)
	if err == nil && e.PeakMemoryBytes > o.MemoryLimit {
		return fmt.Errorf("a rank needs %s at %s, which is over the limit of %s", units.Bytes(e.PeakMemoryBytes), e.PeakAt, units.Bytes(o.MemoryLimit))
	}
	return err
}

// A captureEstimateResult has no tokens, since a capture does not say what they are.
type captureEstimateResult struct {
	Fingerprint     string  `json:"fingerprint"`
	Parameters      int64   `json:"parameters"`
	TokensPerSecond float64 `json:"tokens_per_second"`
	Captured        []int   `json:"captured_ranks"`
	*lockstep.CaptureEstimate
}

func estimateCapture(cmd *cobra.Command, flags *jobFlags, path, timeline, report string, asJSON bool) error {
	defer startTask(cmd.ErrOrStderr(), "Simulating").end()
	c, o, err := loadCapture(cmd, flags, path)
	if err != nil {
		return err
	}
	e, err := c.Estimate(o.Hardware, o.MemoryLimit)
	if err != nil {
		return failed(err)
	}
	page := func(w io.Writer) error { return e.WriteReport(w, strings.Join(c.Command(), " ")) }
	if err := cmp.Or(writeTo(timeline, e.WriteTimeline), writeTo(report, page)); err != nil {
		return err
	}
	r := captureEstimateResult{Fingerprint: c.Fingerprint(), Parameters: e.TrainedParameters, Captured: c.Ranks(), CaptureEstimate: e}
	return printResult(cmd, r, asJSON)
}

func (r captureEstimateResult) print(w io.Writer) {
	fmt.Fprintf(w, "Simulated on %d × %s, fingerprint %s\n\n", r.Ranks, r.GPU, r.Fingerprint)
	var kernels []string
	for _, k := range r.Kernels {
		kernels = append(kernels, k.Name+" "+units.Seconds(k.Seconds))
	}
	rows := [][]string{
		{"Step", fmt.Sprintf("%s (MFU %s)", units.Seconds(r.StepSeconds), percent(r.MFU, 1))},
		{"", fmt.Sprintf("compute %s, exposed communication %s, bubble %s, waiting for the host %s", units.Seconds(r.ComputeSeconds),
			units.Seconds(r.ExposedCommSeconds), units.Seconds(r.BubbleSeconds), units.Seconds(r.HostSeconds))},
		{"Kernels", cmp.Or(strings.Join(kernels, ", "), "none")},
	}
	printEstimateRows(w, r.Estimate, append(rows, memoryRows(r.Estimate)...))
	if len(r.Holders) > 0 {
		fmt.Fprintln(w, "\nMemory is fullest at "+r.PeakAt+", and was allocated at")
	}
	rows = nil
	for _, h := range r.Holders[:min(len(r.Holders), shownHolders)] {
		rows = append(rows, []string{units.Bytes(h.Bytes), h.Role, h.Source})
	}
	printTable(w, "  ", rows...)
	if len(r.Guessed) > 0 {
		fmt.Fprintln(w, "\nOps whose price is a guess: one pass over their tensors")
	}
	rows = nil
	for _, op := range r.Guessed {
		rows = append(rows, []string{op.Name, fmt.Sprintf("%d ×", op.Count), units.Seconds(op.Seconds)})
	}
	printTable(w, "  ", rows...)
}
