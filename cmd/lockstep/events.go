package main

import (
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/tensorboard"
)

// openLog has rank 0 start an event file for a run that begins at the given step.
func (p *progress) openLog(step int64) (err error) {
	if p.logDir == "" || !p.speaks() {
		return nil
	}
	if p.log, err = tensorboard.Create(p.logDir, step); err != nil {
		return fmt.Errorf("--log-dir: %w", err)
	}
	return nil
}

// logStep gives up on a log that cannot be written, since the training is worth more.
func (p *progress) logStep(r stepResult) {
	if p.log == nil {
		return
	}
	scalars := map[string]float64{
		"train/loss": float64(r.Loss), "train/grad_norm": float64(r.GradNorm), "train/lr": r.Rate, "train/seconds": r.Seconds,
	}
	if r.Tokens != nil {
		scalars["train/tokens"] = float64(*r.Tokens)
	}
	if r.Imbalance > 0 {
		scalars["train/imbalance"] = r.Imbalance
	}
	if r.ValLoss != nil {
		scalars["validation/loss"] = float64(*r.ValLoss)
	}
	if err := p.log.Write(r.Step, scalars); err != nil {
		p.say("warning: --log-dir gets no more steps: %v", err)
		p.closeLog()
	}
}

func (p *progress) closeLog() {
	if p.log != nil {
		_ = p.log.Close() // Nothing is buffered.
		p.log = nil
	}
}
