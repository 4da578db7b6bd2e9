package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/tensorboard"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// reportEvery is how often people are shown a step.
const reportEvery = time.Second

// comparedSteps is how many steps are timed, at most, before their median is set beside the estimate.
const comparedSteps = 20

// A number is null in JSON when it is not finite.
type number float64

func (x number) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(x)) || math.IsInf(float64(x), 0) {
		return []byte("null"), nil
	}
	return json.Marshal(float64(x))
}

type stepResult struct {
	Step            int64   `json:"step"`
	Loss            number  `json:"loss"`
	GradNorm        number  `json:"grad_norm"`
	Tokens          *int    `json:"tokens,omitempty"`
	ValLoss         *number `json:"val_loss,omitempty"`
	Rate            float64 `json:"lr"`
	Seconds         float64 `json:"seconds"`
	PeakMemoryBytes int64   `json:"peak_memory_bytes"`
	Skipped         bool    `json:"skipped,omitempty"`
	Imbalance       float64 `json:"imbalance,omitempty"`
	Redone          int     `json:"redone,omitempty"`
	Fingerprint     string  `json:"fingerprint"`

	room float64 // of the program that completed the step
}

func (r *stepResult) read(f *feed) error {
	loss, lossErr := f.read(nn.Loss)
	norm, normErr := f.read(nn.GradNorm)
	r.Loss, r.GradNorm, r.Skipped = number(loss), number(norm), math.IsNaN(loss*0+norm*0)
	routing := f.session.Routing()
	r.Imbalance, r.Redone, r.room = routing.Imbalance, routing.Redone, routing.Room
	return errors.Join(lossErr, normErr)
}

// progress reports a training's steps.
type progress struct {
	*training
	shown  time.Time
	pace   float64 // a running mean of the seconds in a step
	seen   int
	memory int64
	log    *tensorboard.Writer // nil without --log-dir
	early  []float64           // the seconds of the first steps
	room   float64             // that of the last step, or 0
}

func newProgress(t *training) *progress { return &progress{training: t, memory: t.peakMemory()} }

func (p *progress) report(r stepResult) error {
	step, loss, norm := r.Step, r.Loss, r.GradNorm
	r.PeakMemoryBytes, r.Fingerprint = p.memory, p.program.Fingerprint()
	if r.Skipped {
		p.say("warning: step %d has loss %v and gradient norm %v, so all ranks skipped its update", step, loss, norm)
	}
	if r.ValLoss != nil && math.IsNaN(float64(*r.ValLoss)*0) {
		p.say("warning: the validation loss after step %d is %v", step, *r.ValLoss)
	}
	p.sayOfRoom(r)
	p.compare(r)
	p.logStep(r)
	if p.asJSON {
		return printJSON(p.cmd, r)
	}
	// The first step warms up, so the second starts the mean afresh.
	p.pace += (r.Seconds - p.pace) / float64(min(max(p.seen, 1), 20))
	if p.seen++; time.Since(p.shown) < reportEvery && step+1 < p.steps && r.ValLoss == nil {
		return nil
	}
	p.shown = time.Now()
	more := ""
	if r.Imbalance > 0 {
		more = fmt.Sprintf("  imbalance %.2f", r.Imbalance)
	}
	if r.ValLoss != nil {
		more += fmt.Sprintf("  validation loss %.4f", *r.ValLoss)
	}
	_, err := fmt.Fprintf(p.cmd.OutOrStdout(), "step %*d/%d  loss %.4f  grad norm %6.3f  %7s tokens/s  %s left%s\n",
		len(fmt.Sprint(p.steps)), step+1, p.steps, loss, norm, units.Count(float64(p.step.Batch*p.step.Seq)/p.pace),
		(time.Duration(p.pace*float64(p.steps-step-1)) * time.Second).String(), more)
	return failed(err)
}

// sayOfRoom tells when the routing moves the training to another program than the step before had.
func (p *progress) sayOfRoom(r stepResult) {
	before := cmp.Or(p.room, p.step.Imbalance)
	p.room = r.room
	if r.room == 0 || r.room == before {
		return
	}
	program := fmt.Sprintf("the program with room for %.4g", r.room)
	if math.IsInf(r.room, 1) {
		program = "the slowest program, which has room for any"
	}
	if r.Redone > 0 {
		p.say("Step %d has a routing imbalance of %.2f, so it was redone; from here on the steps run in %s", r.Step, r.Imbalance, program)
	} else {
		p.say("Step %d has a routing imbalance of %.2f, and runs in %s", r.Step, r.Imbalance, program)
	}
}

// reportValidation reports a validation that follows no step.
func (p *progress) reportValidation(loss number) error {
	if p.asJSON {
		return printJSON(p.cmd, struct {
			ValLoss number `json:"val_loss"`
		}{loss})
	}
	_, err := fmt.Fprintf(p.cmd.OutOrStdout(), "validation loss %.4f\n", loss)
	return failed(err)
}

// compare says once, on a GPU, how the steps so far stand to the estimate.
func (p *progress) compare(r stepResult) {
	if p.backend != lockstep.CUDA || len(p.early) == comparedSteps {
		return
	}
	if p.early = append(p.early, r.Seconds); len(p.early) <= warmUpSteps || len(p.early) < comparedSteps && r.Step+1 < p.steps {
		return
	}
	warm := slices.Sorted(slices.Values(p.early[warmUpSteps:]))
	measured, e := warm[len(warm)/2], p.program.Estimate()
	target := e.GPU
	if r.room > 0 {
		target += fmt.Sprintf(" and --imbalance %.4g", p.step.Imbalance)
	}
	p.say("A step takes %s; predicted for %s: %s (%+.1f%%)",
		units.Seconds(measured), target, units.Seconds(e.StepSeconds), 100*(e.StepSeconds/measured-1))
}
