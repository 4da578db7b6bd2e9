package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// shownLayouts is how many layouts people are shown.
const shownLayouts = 10

type plannedLayout struct {
	Flags           []string `json:"flags"`
	StepSeconds     float64  `json:"step_seconds"`
	PeakMemoryBytes int64    `json:"peak_memory_bytes"`
	TokensPerSecond float64  `json:"tokens_per_second"`
	MFU             float64  `json:"mfu"`
	Recompute       string   `json:"recompute"`
	// Arguments is the layout in the words of the framework that --emit names.
	Arguments []string `json:"arguments,omitempty"`
	lockstep.Bill
}

func planCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "plan",
		Short: "Rank the layouts of a job that fit on so many GPUs",
		Long: "Rank the layouts of a job that fit on so many GPUs. It searches the mesh, --micro-batch, --zero, --schedule,\n" +
			"--interleave, --expert-chunks and --recompute. Those that you give, and the axes that --mesh names, are held fixed.",
		Example: "  lockstep plan --model llama-3.1-70b --batch 512 --seq 8192 --gpus 256",
		Args:    cobra.NoArgs,
	}
	gpus := cmd.Flags().Int("gpus", 0, "GPUs in the cluster")
	flags, budget := addJobFlags(cmd), addBudgetFlags(cmd)
	flags.addKernelsFlags(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	emit := cmd.Flags().String("emit", "", "search only what torchtitan or megatron can run, and print its arguments")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		search, err := flags.search(cmd, *gpus)
		if err = cmp.Or(err, budget.parse()); err != nil {
			return err
		}
		if t := flags.tuning; *emit != "" && (flags.packed || t.lora.Rank > 0 || t.adapter != "" || len(t.freeze) > 0) {
			return errors.New("--emit cannot pass on --lora, --adapter, --freeze or --packed")
		}
		target, err := emitFor(*emit, flags.model, &search)
		if err != nil {
			return err
		}
		choices, err := planAloud(cmd, search)
		err = target.explain(err)
		if _, ok := errors.AsType[*lockstep.NoFitError](err); ok {
			return failed(fmt.Errorf("on %s, %w", counted(*gpus, "GPU"), err))
		} else if err != nil {
			return flags.blameFlags(err)
		}
		layouts := make([]plannedLayout, len(choices))
		for i, c := range choices {
			e, rate := c.Estimate, float64(c.Step.Batch)*float64(c.Step.Seq)/c.Estimate.StepSeconds
			layouts[i] = plannedLayout{
				flagsOf(c), e.StepSeconds, e.PeakMemoryBytes, rate, e.MFU, e.Recompute, nil, e.Bill(budget.of(c.Step)),
			}
			if layouts[i].Arguments, err = target.arguments(c); err != nil {
				return failed(err)
			}
		}
		if *asJSON {
			return printJSON(cmd, layouts)
		}
		var text bytes.Buffer
		fmt.Fprintf(&text, "Simulated on %d × %s, the fastest first\n\n", *gpus, choices[0].Estimate.GPU)
		printLayouts(&text, layouts[:min(len(layouts), shownLayouts)])
		target.print(&text, layouts[:min(len(layouts), shownLayouts)])
		_, err = text.WriteTo(cmd.OutOrStdout())
		return failed(err)
	}
	return cmd
}

// planAloud prints each stage of the search, and shows progress within the slow ones.
func planAloud(cmd *cobra.Command, search lockstep.Search) ([]lockstep.Choice, error) {
	stderr := &lockedWriter{w: cmd.ErrOrStderr()}
	search.Progress = func(line string) { fmt.Fprintln(stderr, line) }
	defer startTask(stderr, "Searching").end()
	return lockstep.Plan(cmd.Context(), search)
}

// search holds the flags that were given, and leaves the others free.
func (j *jobFlags) search(cmd *cobra.Command, gpus int) (s lockstep.Search, err error) {
	given := cmd.Flags().Changed
	s = lockstep.Search{GPUs: gpus, HoldSchedule: given("schedule"), HoldRecompute: given("recompute")}
	if j.model == "" || gpus < 1 {
		return s, errors.New("--model and a positive --gpus are needed, with --batch and --seq")
	}
	model, err := j.openModel(nn.OpenShapes)
	if err != nil {
		return s, err
	}
	s.Layers, s.Trace = model.Layers(), model.TraceLayers
	if s.Step, err = j.step("bf16"); err != nil {
		return s, err
	}
	warnOfRepeats(sayOn(cmd), j.all)
	sayNotes(sayOn(cmd), model)
	j.warnOfContext(sayOn(cmd), job{model: model})
	// An axis of size 1, which step drops, here keeps the search from using that axis.
	if s.Step.Mesh, err = graph.ParseMesh(strings.ToLower(j.mesh)); err != nil {
		return s, err
	} else if ranks := s.Step.Mesh.Ranks(); gpus%ranks != 0 {
		return s, fmt.Errorf("--mesh has %d ranks, which do not divide --gpus %d", ranks, gpus)
	}
	if !given("zero") {
		s.Step.Recipe.ZeRO = 0
	}
	if !given("interleave") {
		s.Step.Recipe.Interleave = 0
	}
	if !given("expert-chunks") {
		s.Step.Recipe.ExpertChunks = 0
	}
	s.Options, err = j.options(lockstep.Hardware{})
	return s, err
}

func meshFlag(mesh graph.Mesh) string {
	var axes []string
	for _, a := range mesh {
		axes = append(axes, fmt.Sprint(a.Name, "=", a.Size))
	}
	return strings.Join(axes, ",")
}

// flagsOf leaves out what makes no difference on the mesh.
func flagsOf(c lockstep.Choice) []string {
	recipe := c.Step.Recipe
	flags := []string{"--mesh", cmp.Or(meshFlag(c.Step.Mesh), "dp=1"), "--micro-batch", strconv.Itoa(c.Step.MicroBatch)}
	if c.Step.Mesh.Size("fsdp") > 1 {
		flags = append(flags, "--zero", strconv.Itoa(recipe.ZeRO))
	}
	if c.Step.Mesh.Size("pp") > 1 {
		flags = append(flags, "--schedule", wordFor(recipe.Schedule, schedules), "--interleave", strconv.Itoa(recipe.Interleave))
	}
	if c.Step.Mesh.Size("ep") > 1 && recipe.ExpertChunks > 1 {
		flags = append(flags, "--expert-chunks", strconv.Itoa(recipe.ExpertChunks))
	}
	return append(flags, "--recompute", wordFor(c.Recompute, recomputes))
}

func wordFor[T comparable](choice T, choices map[string]T) string {
	for word, c := range choices {
		if c == choice {
			return word
		}
	}
	return fmt.Sprint(choice)
}

func printLayouts(w io.Writer, layouts []plannedLayout) {
	rows := [][]string{{"step", "MFU", "memory"}}
	if layouts[0].Days > 0 {
		rows[0] = append(rows[0], "days")
	}
	if layouts[0].Cost > 0 {
		rows[0] = append(rows[0], "cost")
	}
	rows[0] = append(rows[0], "flags")
	for _, l := range layouts {
		row := []string{units.Seconds(l.StepSeconds), percent(l.MFU, 1), units.Bytes(l.PeakMemoryBytes)}
		if l.Days > 0 {
			row = append(row, units.Amount(l.Days))
		}
		if l.Cost > 0 {
			row = append(row, units.Amount(l.Cost))
		}
		rows = append(rows, append(row, strings.Join(l.Flags, " ")))
	}
	printTable(w, "", rows...)
}
