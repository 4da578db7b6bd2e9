package main

import (
	"context"
	"fmt"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// saveMemoryLimit is --checkpoint-memory as Session.ReserveSaveMemory takes it.
func (t *training) saveMemoryLimit() (int64, error) {
	switch t.checkpointMemory {
	case "":
		return 0, nil
	case "0":
		return -1, nil
	}
	limit, err := units.ParseBytes(t.checkpointMemory)
	if err != nil {
		return 0, fmt.Errorf("--checkpoint-memory: %w", err)
	}
	return limit, nil
}

// reserveSaveMemory comes before the first step, so that a lack of memory does not end the run hours later.
func (l *loop) reserveSaveMemory(ctx context.Context) error {
	if l.checkpointEvery == 0 || l.first >= l.steps {
		return nil
	}
	reserving := l.task("Reserving host memory for checkpoints")
	limit, _ := l.saveMemoryLimit() // validateCheckpoint has checked it
	granted, needed, err := l.session.ReserveSaveMemory(ctx, limit)
	reserving.end()
	switch {
	case err != nil && needed == 0 || ctx.Err() != nil:
		return failed(err)
	case err != nil:
		l.say("warning: the training will wait while checkpoints are written; try a lower --checkpoint-memory: %v", err)
	case granted == needed:
		l.say("Checkpoints are written in the background, from a copy that takes %s of a machine's host memory", units.Bytes(needed))
	case limit >= 0:
		l.say("warning: a machine has room for %s of the %s that it saves, so the training will wait while the rest is written; see --checkpoint-memory",
			units.Bytes(granted), units.Bytes(needed))
	}
	return nil
}

func (l *loop) saveIfHealthy(ctx context.Context) error {
	if err := l.awaitSave(ctx); err != nil {
		l.stopFor(err)
		return nil
	}
	healthy, err := l.isHealthy(ctx)
	switch {
	case err != nil:
	case healthy:
		l.stopFor(l.beginSave(ctx))
	default:
		l.say("warning: step %d is not saved, since the model's loss or gradient is not finite", l.session.Steps())
	}
	return err
}

func (l *loop) beginSave(ctx context.Context) error {
	defer l.task("Copying the state for a checkpoint").end()
	l.lastSave = l.session.Steps()
	err := l.session.BeginSave(ctx, l.checkpoint, l.notes(l.feed.position))
	l.saving = err == nil
	return failed(err)
}

// awaitSave waits for the save that is in the background, if there is one.
func (l *loop) awaitSave(ctx context.Context) error {
	if !l.saving {
		return nil
	}
	defer l.task(fmt.Sprint("Waiting for the checkpoint of step ", l.lastSave)).end()
	l.saving = false
	return l.noteSave(l.session.WaitSave(ctx))
}

// save writes a checkpoint and waits for it, if one was asked for and this step's has not been loaded or tried already.
func (l *loop) save(ctx context.Context) error {
	if l.checkpoint == "" || l.lastSave == l.session.Steps() {
		return nil
	}
	defer l.task("Saving a checkpoint").end()
	l.lastSave = l.session.Steps()
	return l.noteSave(l.session.Save(ctx, l.checkpoint, l.notes(l.feed.position)))
}

func (l *loop) noteSave(outcome error) error {
	if outcome == nil {
		l.saved = l.lastSave
	}
	return failed(outcome)
}

func (t *training) notes(position int64) lockstep.Notes {
	return lockstep.Notes{Model: t.identity(), Numbers: map[string]int64{
		positionNote: position, seedNote: int64(t.seed), shuffleNote: t.shuffled(), cosineNote: t.rate.End,
		lengthNote: t.data.length(), dataNote: t.digests.data, originNote: t.origin,
		frozenNote: t.digests.frozen, adapterNote: t.adapterOrigin, keepNote: int64(t.checkpointKeep),
	}}
}
