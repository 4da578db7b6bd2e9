package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/nn"
)

// A loop takes a training's steps, and then keeps their result.
//
// Trouble comes in two kinds. An error that the methods return has spoiled the session or the job, so
// nothing can be saved. Trouble that leaves the state intact, such as bad data, is recorded as the cause:
// every rank then leaves the loop after the same step, and finish saves before it reports the cause.
type loop struct {
	*training
	session  *lockstep.Session
	feed     *feed
	progress *progress

	first    int64  // the step that this run began with
	next     *batch // read one step ahead, while there is still time to stop the other ranks
	lastGood *batch // the latest whose loss and gradient were finite
	skipped  int64  // the steps skipped since then
	saving   bool   // the checkpoint of lastSave was begun, and its outcome is not known yet

	cause     error // every rank stops after this step
	outputErr error // every rank stops soon
}

func newLoop(t *training, f *feed) *loop {
	return &loop{training: t, session: f.session, feed: f, progress: newProgress(t), first: f.session.Steps()}
}

func (l *loop) run(ctx context.Context) error {
	if err := l.reserveSaveMemory(ctx); err != nil {
		return err
	}
	err := l.runSteps(ctx)
	stopped := errors.Is(err, lockstep.ErrStopped)
	if err != nil && !stopped {
		return err
	}
	return l.finish(ctx, stopped)
}

func (l *loop) runSteps(ctx context.Context) (err error) {
	if l.steps == 0 && l.validation.source != "" {
		return l.validateAlone(ctx)
	}
	if l.first < l.steps {
		l.next, err = l.feed.batchAt(l.feed.position)
	}
	for step := l.first; step < l.steps && err == nil && l.cause == nil; step++ {
		err = l.runStep(ctx)
		// finish makes the last save, so that a failure of that one is not tried twice.
		if err == nil && l.checkpointEvery > 0 && (step+1)%l.checkpointEvery == 0 && step+1 < l.steps {
			err = l.saveIfHealthy(ctx)
		}
	}
	return err
}

// runStep reports a step that has ended even if its validation does not.
func (l *loop) runStep(ctx context.Context) error {
	start, r := time.Now(), stepResult{Step: l.session.Steps()}
	r.Rate = l.rate.At(r.Step)
	if err := l.update(ctx, &r); err != nil {
		return err
	}
	r.Seconds = time.Since(start).Seconds()
	var err error
	if l.validation.isDue(r.Step+1, l.steps) {
		r.ValLoss, err = l.measureValidation(ctx)
	}
	l.show(func() error { return l.progress.report(r) })
	if l.maxSkipped > 0 && l.skipped >= l.maxSkipped {
		l.stopFor(failed(fmt.Errorf("%s in a row had a loss or gradient that was not finite, which is the limit of --max-skipped; "+
			"%s, or look at the data from step %d", counted(int(l.skipped), "step"), l.remedy(), r.Step+1-l.skipped)))
	}
	return err
}

// update runs the step itself, and fills in its result.
func (l *loop) update(ctx context.Context, r *stepResult) error {
	if r.Step == l.first {
		defer l.task("Running the first step").end()
	}
	current, step := l.next, l.session.Step
	rate, targets := r.Rate, int(current.Counted)
	if targets == 0 {
		rate = math.NaN() // This leaves out the update, whose momentum and decay would move the weights.
	}
	if l.data.examples != nil {
		r.Tokens = &targets
	}
	if err := errors.Join(l.session.SetFloat(nn.LearningRate, rate), l.feed.set(current)); err != nil {
		return failed(err)
	}
	if r.Step+1 < l.steps {
		var err error
		if l.next, err = l.feed.batchAt(current.Next); err != nil {
			l.stopFor(err)
			step = l.session.LastStep
		}
	}
	if err := step(ctx); err != nil {
		return failed(err)
	}
	l.feed.position = current.Next
	if err := r.read(l.feed); err != nil {
		return err
	}
	if r.Skipped {
		l.skipped++
	} else if targets > 0 {
		l.lastGood, l.skipped = current, 0
	}
	return nil
}

// stopFor records the first cause of an early end.
func (l *loop) stopFor(cause error) {
	if l.cause == nil {
		l.cause = cause
	}
}

// agreeOnCause gives every rank the same error, or none. To a rank that had none of its own, it is the job's.
func (l *loop) agreeOnCause(ctx context.Context, own error) error {
	cause := l.session.FirstError(ctx, own)
	if own == nil {
		return failed(cause)
	}
	return cause
}

// show has rank 0 print a result. If it cannot, the ranks agree on a step to stop before.
func (l *loop) show(write func() error) {
	if !l.speaks() || l.outputErr != nil {
		return
	}
	if err := write(); err != nil {
		l.outputErr = failed(fmt.Errorf("the job's output cannot be written: %w", err))
		l.session.Stop()
	}
}

// isHealthy finds out whether the state is worth keeping. A finite loss shows only that the state was sound
// before its update, so this runs the last good batch again. A learning rate of NaN leaves out the update.
func (l *loop) isHealthy(ctx context.Context) (bool, error) {
	if l.lastGood == nil {
		return l.skipped == 0, nil
	}
	defer l.task("Checking the weights").end()
	if err := errors.Join(l.session.SetFloat(nn.LearningRate, math.NaN()), l.feed.set(l.lastGood)); err != nil {
		return false, failed(err)
	}
	if err := l.session.Probe(ctx); err != nil {
		return false, failed(err)
	}
	var r stepResult
	if err := r.read(l.feed); err != nil {
		return false, err
	}
	return !r.Skipped, failed(l.session.SetFloat(nn.LearningRate, l.rate.Peak))
}
