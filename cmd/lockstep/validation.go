package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/nn"
)

const (
	defaultValidationEvery = 100
	defaultValidationSteps = 20
)

// A validation measures the loss on data that is not trained on. Without a source it does nothing.
type validation struct {
	source       string
	every, steps int64

	job
	data    dataset
	program *lockstep.Program
	feed    *feed
}

func (v *validation) add(f *pflag.FlagSet) {
	f.StringVar(&v.source, "val-data", "", "data for a validation loss, in any form that --data takes")
	f.Int64Var(&v.every, "val-every", defaultValidationEvery, "validate after every so many steps, and after the last; 0 for the last alone")
	f.Int64Var(&v.steps, "val-steps", defaultValidationSteps, "the batches of a validation, from the start of --val-data")
}

func (v *validation) check(f *pflag.FlagSet) error {
	switch {
	case v.source == "" && (f.Changed("val-every") || f.Changed("val-steps")):
		return errors.New("--val-every and --val-steps need --val-data")
	case v.every < 0:
		return errors.New("--val-every must not be negative")
	case v.steps < 1:
		return errors.New("--val-steps must be positive")
	}
	return nil
}

// isDue says whether to validate when so many of a run's steps are done.
func (v *validation) isDue(done, steps int64) bool {
	return v.source != "" && (done == steps || v.every > 0 && done%v.every == 0)
}

func (t *training) validationStep() nn.Step {
	step := t.step
	step.Packed = t.packs(t.validation.source)
	return step
}

// compileValidation comes first, so that the training can leave it room.
func (t *training) compileValidation() error {
	if t.validation.source == "" || t.validation.program != nil {
		return nil
	}
	step := t.validationStep()
	traced, err := t.model.TraceEvaluation(step)
	if err != nil {
		return err
	}
	t.validation.job = job{model: t.model, step: step, graph: traced}
	// If this does not fit then neither does the training, whose report says more.
	t.validation.program, _, err = t.flags.compile(traced, t.local)
	t.flags.leaveRoomFor = t.validation.program
	return err
}

// peakMemory is the bytes that the fullest rank allocates.
func (t *training) peakMemory() int64 {
	if t.validation.program == nil {
		return t.program.PeakMemory()
	}
	return t.program.PeakMemory() + t.validation.program.WorkingMemory()
}

func (t *training) openValidation(ctx context.Context, trained *lockstep.Session) error {
	v := &t.validation
	if file := t.data.commonFile(v.data); file != "" {
		t.say("warning: %s is in both --data and --val-data, so the model is trained on what validates it", file)
	}
	defer t.task("Preparing the validation").end()
	session, err := v.program.Open(ctx, lockstep.RunOptions{ShareState: trained, Seed: t.seed})
	if err != nil {
		return err
	}
	if v.feed, err = feedTokens(session, v.data, v.job, t.fedRank()); err != nil {
		t.closeSession(session, &err)
	}
	return err
}

// scan reads what the validations will, so that a bad id in a large file is found before the training.
func (v *validation) scan(step nn.Step) error {
	if v.data.tokens == nil || isRandom(v.source) {
		return nil
	}
	window := make([]int32, step.Batch*step.Seq+1)
	for i, start := int64(0), int64(0); i < v.steps && start < v.data.length(); i++ {
		if err := v.data.tokens.Window(start, window); err != nil {
			return fmt.Errorf("--val-data: %w", err)
		}
		start += int64(len(window) - 1)
	}
	return nil
}

// measure is the mean loss over the targets of the same batches each time. It takes no example twice.
// A rank that cannot read a batch still runs its
// step, which the other ranks wait for and which changes nothing. The loss then means nothing.
func (v *validation) measure(ctx context.Context, shown *task) (loss float64, dataErr, err error) {
	var position int64
	var targets float64
	for i := range v.steps {
		if v.data.examples != nil && position == v.data.length() {
			break
		}
		shown.advance(int(i), int(v.steps))
		b, readErr := v.feed.batchAt(position)
		position = b.Next
		if readErr != nil && dataErr == nil {
			dataErr = fmt.Errorf("--val-data: %w", readErr)
		}
		if err := v.feed.step(ctx, b); err != nil {
			return 0, nil, err
		}
		ofBatch, err := v.feed.read(nn.Loss)
		if err != nil {
			return 0, nil, err
		}
		share := float64(b.Counted) / float64(v.step.Batch*v.step.Seq)
		loss, targets = loss+share*ofBatch, targets+share
	}
	return loss / targets, dataErr, nil
}

// measureValidation returns no loss if the validation fails, and then ends the loop.
func (l *loop) measureValidation(ctx context.Context) (*number, error) {
	validating := l.task("Validating")
	defer validating.end()
	loss, cause, err := l.validation.measure(ctx, validating)
	if err != nil {
		if l.cluster != nil || ctx.Err() != nil || errors.Is(err, lockstep.ErrStopped) {
			return nil, err
		}
		// A validation only reads the state, so the training can be saved once this session is out of the way.
		cause = errors.Join(err, l.validation.feed.session.Close())
	}
	if cause = l.agreeOnCause(ctx, cause); cause != nil {
		l.stopFor(cause)
		return nil, nil
	}
	return new(number(loss)), nil
}

// validateAlone serves --steps 0, which measures a model or a checkpoint as it is.
func (l *loop) validateAlone(ctx context.Context) error {
	loss, err := l.measureValidation(ctx)
	if loss != nil {
		l.show(func() error { return l.progress.reportValidation(*loss) })
	}
	return err
}
