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
	lastGood *batch // the latest whose loss and gradient were finite
	skipped  int64  // the steps skipped since then
	saving   bool   // the checkpoint of lastSave was begun, and its outcome is not known yet

	// Batches are read two steps ahead, while a step runs. An error then leaves a step in which to stop the other ranks.
	next, later *batch
	laterErr    error
	loaded      bool // the session has the next step's inputs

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
		if l.next, err = l.feed.batchAt(l.feed.position); err == nil {
			l.readAfter(l.first)
		}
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
	current, targets := l.next, int(l.next.Counted)
	if l.data.examples != nil {
		r.Tokens = &targets
	}
	if err := l.takeStep(ctx, r.Step); err != nil {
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

// takeStep readies the following steps while this one runs, so that the device waits little between them.
// A job whose experts can overflow gains nothing by that, since Enqueue then waits for the step.
func (l *loop) takeStep(ctx context.Context, step int64) error {
	if !l.loaded {
		if err := l.load(step); err != nil {
			return err
		}
	}
	if l.laterErr != nil {
		l.stopFor(l.laterErr)
		return l.session.LastStep(ctx)
	}
	if err := l.session.Enqueue(ctx); err != nil {
		return err
	}
	if step+1 < l.steps {
		l.next = l.later
		if err := l.load(step + 1); err != nil {
			return err
		}
		l.readAfter(step + 1)
	}
	return l.session.Wait(ctx)
}

// load gives the session the inputs of the step that takes the next batch.
func (l *loop) load(step int64) error {
	rate := l.rate.At(step)
	if l.next.Counted == 0 {
		rate = math.NaN() // This leaves out the update, whose momentum and decay would move the weights.
	}
	l.loaded = true
	return errors.Join(l.session.SetFloat(nn.LearningRate, rate), l.feed.set(l.next))
}

// readAfter reads the batch of the step after the one that takes the next batch, if there is such a step.
func (l *loop) readAfter(step int64) {
	if step+1 < l.steps {
		l.later, l.laterErr = l.feed.batchAt(l.next.Next)
	}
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
	l.loaded = false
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
