package checkpoint

import (
	"context"

	"github.com/lockstep-ml/lockstep/internal/cluster"
)

// A Background is a save that goes on while the session takes further steps.
type Background struct {
	lane *cluster.Lane
	done chan struct{}
	err  error // set before done is closed
}

// Begin is Save, but returns as soon as the rest of the work no longer needs the session. Its own error is only the
// refusal of the folder. The rest holds its rounds in the given lane, and calls failed if it fails.
func (j Job) Begin(ctx context.Context, dir string, notes Notes, lane *cluster.Lane, failed func()) (*Background, error) {
	w, err := j.stage(ctx, dir, notes)
	if err != nil {
		return nil, err
	}
	b, copied := &Background{lane: lane, done: make(chan struct{})}, make(chan struct{})
	w.copied = func() {
		w.work("")
		w.Lane = lane
		w.work(saving)
		close(copied)
	}
	go func() {
		defer close(b.done)
		if b.err = w.finish(ctx); b.err != nil {
			failed()
		}
	}()
	<-copied
	return b, nil
}

// Wait reports whether the save has ended before ctx, and then gives its outcome. Otherwise the error is ctx's.
func (b *Background) Wait(ctx context.Context) (ended bool, err error) {
	if b.lane != nil {
		defer b.lane.Attend()()
	}
	select {
	case <-b.done:
		return true, b.err
	case <-ctx.Done():
		return false, context.Cause(ctx)
	}
}
