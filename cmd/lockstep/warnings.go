package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// This file warns of flags that are valid, but probably not what the user meant.

// A rememberedValue is a flag's value that keeps all that was typed for it. pflag keeps only the last.
type rememberedValue struct {
	pflag.Value
	typed []string
}

func (v *rememberedValue) Set(text string) error {
	v.typed = append(v.typed, text)
	return v.Value.Set(text)
}

// rememberRepeats lets warnOfRepeats see which of the flags declared so far are given more than once.
// Lists are left out, since they are meant to be repeated.
func rememberRepeats(flags *pflag.FlagSet) {
	flags.VisitAll(func(f *pflag.Flag) {
		switch f.Value.(type) {
		case pflag.SliceValue, *rememberedValue:
		default:
			f.Value = &rememberedValue{Value: f.Value}
		}
	})
}

func warnOfRepeats(say func(format string, args ...any), flags *pflag.FlagSet) {
	flags.Visit(func(f *pflag.Flag) {
		if v, ok := f.Value.(*rememberedValue); ok && len(v.typed) > 1 {
			say("warning: --%s is given %d times, and only the last counts: %q", f.Name, len(v.typed), v.typed[len(v.typed)-1])
		}
	})
}

// warn says all that is doubtful about a job's flags.
func (j *jobFlags) warn(say func(format string, args ...any), described job) {
	warnOfRepeats(say, j.all)
	j.warnOfIdle(say, described.step.Mesh)
	j.warnOfContext(say, described)
	if described.model != nil {
		sayNotes(say, described.model)
	}
}

func sayNotes(say func(format string, args ...any), model *nn.Model) {
	for _, note := range model.Notes() {
		say("note: %s", note)
	}
}

// warnOfIdle names the settings that the mesh gives no effect. They are no error, so that one script serves many meshes.
func (j *jobFlags) warnOfIdle(say func(format string, args ...any), mesh graph.Mesh) {
	for _, needs := range [][2]string{{"zero", "fsdp"}, {"sequence-parallel", "tp"}, {"schedule", "pp"}, {"interleave", "pp"},
		{"imbalance", "ep"}, {"expert-chunks", "ep"}} {
		if f := j.modelFlags.Lookup(needs[0]); !strings.EqualFold(f.Value.String(), f.DefValue) && mesh.Size(needs[1]) == 1 {
			say("warning: --%s has no effect on a mesh without %s", needs[0], needs[1])
		}
	}
	if j.capacityFactor != 0 && (j.imbalance != nn.DefaultImbalance || j.expertChunks > 1) {
		say("warning: --imbalance and --expert-chunks have no effect with --capacity-factor")
	}
}

// warnOfContext allows a sequence past the model's context, since that is how a context is extended.
func (j *jobFlags) warnOfContext(say func(format string, args ...any), described job) {
	if described.model != nil && j.seq > described.model.ContextLength() {
		say("warning: --seq %d is past the model's context of %d tokens (max_position_embeddings)", j.seq, described.model.ContextLength())
	}
}

// sayOn prints lines on a command's standard error.
func sayOn(cmd *cobra.Command) func(format string, args ...any) {
	return func(format string, args ...any) { cmd.PrintErrln(fmt.Sprintf(format, args...)) }
}
