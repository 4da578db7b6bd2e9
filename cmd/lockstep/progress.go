package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// reportEvery is how often people are shown a step.
const reportEvery = time.Second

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
	Seconds         float64 `json:"seconds"`
	PeakMemoryBytes int64   `json:"peak_memory_bytes"`
	Skipped         bool    `json:"skipped,omitempty"`
	Fingerprint     string  `json:"fingerprint"`
}

// progress reports a training's steps.
type progress struct {
	*training
	shown time.Time
	pace  float64 // a running mean of the seconds in a step
	seen  int
}

func newProgress(t *training) *progress { return &progress{training: t} }

func (p *progress) report(f *feed, step int64, start time.Time) error {
	loss, lossErr := f.read(nn.Loss)
	norm, normErr := f.read(nn.GradNorm)
	if err := errors.Join(lossErr, normErr); err != nil {
		return err
	}
	r := stepResult{
		Step: step, Loss: number(loss), GradNorm: number(norm), Seconds: time.Since(start).Seconds(),
		PeakMemoryBytes: p.program.PeakMemory(), Skipped: math.IsNaN(loss*0 + norm*0), Fingerprint: p.program.Fingerprint(),
	}
	if r.Skipped {
		p.say("warning: step %d has loss %v and gradient norm %v, so all ranks skipped its update", step, loss, norm)
	}
	if p.asJSON {
		return printJSON(p.cmd, r)
	}
	// The first step warms up, so the second starts the mean afresh.
	p.pace += (r.Seconds - p.pace) / float64(min(max(p.seen, 1), 20))
	if p.seen++; time.Since(p.shown) < reportEvery && step+1 < p.steps {
		return nil
	}
	p.shown = time.Now()
	_, err := fmt.Fprintf(p.cmd.OutOrStdout(), "step %*d/%d  loss %.4f  grad norm %6.3f  %7s tokens/s  %s left\n",
		len(fmt.Sprint(p.steps)), step+1, p.steps, loss, norm, units.Count(float64(p.step.Batch*p.step.Seq)/p.pace),
		(time.Duration(p.pace*float64(p.steps-step-1)) * time.Second).String())
	return failed(err)
}
