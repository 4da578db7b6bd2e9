package main

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/frameworks"
	"github.com/lockstep-ml/lockstep/nn"
)

// An emitter fits a plan to another framework. A nil one stands for Lockstep itself, and does nothing.
type emitter struct {
	framework *frameworks.Framework
	model     nn.Sizes
	search    *lockstep.Search
	// refusals has the reasons for which layouts were ruled out, and allowed is set once one was not.
	refusals map[string]bool
	allowed  bool
	caveats  []string
}

// emitFor narrows a search to what the named framework can run.
func emitFor(name, model string, search *lockstep.Search) (*emitter, error) {
	if name == "" {
		return nil, nil
	}
	framework, err := choose("emit", name, frameworks.ByName)
	if err != nil {
		return nil, err
	}
	held := search.Options.Recompute
	if held != lockstep.RecomputeAuto && !slices.Contains(framework.Recomputes, held) {
		return nil, fmt.Errorf("%s has nothing like --recompute %s", framework.Name, wordFor(held, recomputes))
	}
	if search.Step.Recipe.ExpertChunks > 1 {
		return nil, fmt.Errorf("%s has nothing like --expert-chunks", framework.Name)
	}
	search.Step.Recipe.ExpertChunks = 1
	opened, err := nn.OpenShapes(model)
	if err != nil {
		return nil, err
	}
	e := &emitter{framework: framework, model: opened.Sizes(), search: search, refusals: map[string]bool{}}
	search.Allow = e.allow
	search.Recomputes = slices.DeleteFunc(slices.Clone(framework.Recomputes), func(mode lockstep.Recompute) bool {
		// Fused attention keeps nothing that is worth recomputing.
		return mode == lockstep.RecomputeAttention && !search.Step.Recipe.UnfusedAttention
	})
	return e, nil
}

func (e *emitter) allow(step nn.Step) bool {
	reason := e.framework.Refuses(frameworks.NewLayout(e.model, step))
	if reason != "" {
		e.refusals[reason] = true
		return false
	}
	e.allowed = true
	return true
}

// explain replaces the error of a search in which the framework refused every layout.
func (e *emitter) explain(err error) error {
	if e == nil || err == nil || e.allowed || len(e.refusals) == 0 {
		return err
	}
	return fmt.Errorf("%s can run no layout of this job: %s", e.framework.Name, strings.Join(slices.Sorted(maps.Keys(e.refusals)), "; "))
}

func (e *emitter) arguments(c lockstep.Choice) ([]string, error) {
	if e == nil {
		return nil, nil
	}
	layout := frameworks.NewLayout(e.model, c.Step)
	var cut []int
	if c.Step.Mesh.Size("pp") > 1 {
		job, err := e.search.Trace(c.Step, e.search.Layers)
		if err != nil {
			return nil, err
		}
		if cut, err = frameworks.Cut(job, layout); err != nil {
			return nil, err
		}
	}
	e.caveats = append(e.caveats, e.framework.Caveats(layout)...)
	return e.framework.Arguments(layout, c.Recompute, cut), nil
}

func (e *emitter) print(w io.Writer, layouts []plannedLayout) {
	if e == nil {
		return
	}
	fmt.Fprintf(w, "\nThe same layouts for %s, to add to your arguments for the model, data and optimizer:\n", e.framework.Name)
	for i, l := range layouts {
		words := slices.Clone(l.Arguments)
		for k, word := range words {
			if strings.ContainsAny(word, "|*") {
				words[k] = "'" + word + "'"
			}
		}
		fmt.Fprintf(w, "\n%d. %s\n", i+1, strings.Join(words, " "))
	}
	fmt.Fprintln(w, "\nThe figures are for Lockstep's schedule of each layout, so use them to rank the layouts, and leave memory to spare.")
	slices.Sort(e.caveats)
	for _, caveat := range slices.Compact(e.caveats) {
		fmt.Fprintln(w, caveat)
	}
}
