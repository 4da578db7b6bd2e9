package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/nn"
)

// finish saves and exports a healthy state, however the steps ended, and only then reports what went wrong.
func (l *loop) finish(ctx context.Context, stopped bool) error {
	unsaved := l.awaitSave(ctx)
	cause := l.firstOf(l.agreeOnCause(ctx, cmp.Or(l.cause, l.lostOutput())), unsaved)
	signalled := stopped && cause == nil // the same on all ranks, which stopped alone is not
	keeps, healthy := l.checkpoint != "" || l.export != "", true
	// A scheduler allows little time after its signal, so then a finite last step is evidence enough.
	if l.skipped > 0 || keeps && !signalled {
		var err error
		if healthy, err = l.isHealthy(ctx); err != nil {
			return l.firstOf(cause, err)
		}
	}
	if !healthy {
		return l.diverged(cause)
	}
	early := signalled || cause != nil
	cause = l.firstOf(cause, l.save(ctx))
	// A run that was ended before its first step must not replace the export of one that finished.
	exports := l.export != "" && (!early || l.session.Steps() > 0)
	if exports {
		if err := l.exportWeights(ctx, l.session); err != nil {
			l.sayWhatIsKept(false)
			return l.firstOf(cause, failed(err))
		}
	}
	if cause == nil && !signalled {
		return l.profileStep(ctx)
	}
	if signalled {
		l.say("Stopped by a signal before step %d", l.session.Steps())
	}
	l.sayWhatIsKept(exports)
	if signalled && l.checkpoint == "" {
		return failed(errors.New("stopped by a signal, with no --checkpoint to resume from"))
	}
	return cause
}

// profileStep comes last, so that its step is in neither the checkpoint nor the export.
func (l *loop) profileStep(ctx context.Context) error {
	if l.profile == "" {
		return nil
	}
	b, err := l.feed.batchAt(0)
	if err != nil {
		return err
	}
	if err := errors.Join(l.session.SetFloat(nn.LearningRate, l.rate.Peak), l.feed.set(b)); err != nil {
		return failed(err)
	}
	if err := l.writeProfile(ctx, l.session); !errors.Is(err, lockstep.ErrStopped) {
		return failed(err)
	}
	l.say("Stopped by a signal before the step of --profile")
	return nil
}

// lostOutput excuses a failed write after a signal, since Ctrl-C and a hang-up end the output's reader too.
func (l *loop) lostOutput() error {
	select {
	case <-l.interrupted:
		return nil
	default:
		return l.outputErr
	}
}

// firstOf returns the earlier error, and mentions a later one that says something new.
func (l *loop) firstOf(earlier, later error) error {
	if earlier != nil && later != nil && earlier.Error() != later.Error() {
		l.say("error: %v", later)
	}
	return cmp.Or(earlier, later)
}

func (l *loop) diverged(cause error) error {
	if l.checkpoint != "" || l.export != "" {
		l.say("The model of step %d is neither saved nor exported, since its loss or gradient is not finite", l.session.Steps())
	}
	l.sayWhatIsKept(false)
	if cause != nil {
		return cause
	}
	return failed(fmt.Errorf("the model's loss or gradient is not finite after %s; %s", counted(int(l.session.Steps()), "step"), l.remedy()))
}

// remedy says what to do about a loss that is not finite. The rate cannot be at fault before the first update.
func (l *loop) remedy() string {
	if l.first > 0 || l.lastGood != nil {
		return "try a lower --lr"
	}
	defer l.task("Checking the stored weights").end()
	for _, stored := range []*nn.Weights{l.adapter, l.weights} {
		if stored == nil {
			continue
		}
		if err := stored.Load(checkFinite); err != nil {
			return fmt.Sprintf("mend the weights in %s, where %v", filepath.Dir(stored.Files()[0]), err)
		}
	}
	return "no weight was updated, so look at the model's weights and config"
}

func checkFinite(name string, weight tensor.Tensor) error {
	for _, x := range weight.(*tensor.Dense).Float32s() {
		if math.IsNaN(float64(x)) || math.IsInf(float64(x), 0) {
			return fmt.Errorf("%s holds %v", name, x)
		}
	}
	return nil
}

func (l *loop) sayWhatIsKept(exported bool) {
	if l.saved >= 0 {
		l.say("The checkpoint in %s is of step %d", l.checkpoint, l.saved)
	}
	if exported {
		l.say("The export in %s is of step %d", l.export, l.session.Steps())
	}
}
