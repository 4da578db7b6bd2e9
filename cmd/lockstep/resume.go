package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
	"github.com/lockstep-ml/lockstep/runtime"
)

// The numbers that train keeps in a checkpoint.
const (
	positionNote = "data_position" // in tokens or examples
	seedNote     = "seed"
	shuffleNote  = "shuffle" // the length of the sequences that are shuffled, or 0
	cosineNote   = "lr_end"
	lengthNote   = "data_length" // likewise
	dataNote     = "data_digest"
	originNote   = "weights_digest" // of the weights that the training began from
	frozenNote   = "frozen_digest"  // of the weights that the checkpoint leaves out
	keepNote     = "checkpoint_keep"
	adapterNote  = "adapter_digest" // of the adapter that the training began from
)

func (t *training) validateCheckpoint() error {
	if _, err := t.saveMemoryLimit(); err != nil {
		return err
	}
	switch {
	case t.checkpointMemory != "" && t.checkpointEvery == 0:
		return errors.New("--checkpoint-memory needs --checkpoint-every")
	case t.checkpointEvery < 0:
		return errors.New("--checkpoint-every must not be negative")
	case t.checkpointKeep < 1:
		return errors.New("--checkpoint-keep must be positive")
	case t.checkpoint == "" && t.checkpointEvery > 0:
		return errors.New("--checkpoint-every needs --checkpoint")
	case t.checkpoint == "" && t.checkpointKeep > 1:
		return errors.New("--checkpoint-keep needs --checkpoint")
	}
	if inside, ok := pathWithin(t.checkpoint, t.export); ok && inside != "." {
		return errors.New("--export must not be a folder inside that of --checkpoint")
	}
	// The log begins before the first save, which would then find its folder in other use.
	if _, ok := pathWithin(t.checkpoint, t.logDir); ok {
		return fmt.Errorf("--log-dir must not be in the folder of --checkpoint; give each its own, such as --checkpoint %s",
			filepath.Join(t.checkpoint, "state"))
	}
	return nil
}

// pathWithin gives a path from a folder on, if both are named and the path does not lead out of it.
func pathWithin(folder, path string) (inside string, ok bool) {
	if folder == "" || path == "" {
		return "", false
	}
	folder, _ = filepath.Abs(folder) // without a working directory both fail later
	path, _ = filepath.Abs(path)
	inside, err := filepath.Rel(folder, path)
	return inside, err == nil && filepath.IsLocal(inside)
}

// lockCheckpoint has rank 0 keep other jobs out of the checkpoint folder, until unlock is called.
func (t *training) lockCheckpoint() (unlock func(), err error) {
	if t.checkpoint == "" || !t.speaks() {
		return func() {}, nil
	}
	lock, err := runtime.LockFolder(t.checkpoint)
	switch {
	case errors.Is(err, runtime.ErrNoLocks):
		if err := checkWritable("checkpoint", t.checkpoint); err != nil {
			return nil, err
		}
		t.say("warning: nothing stops another job from using the same --checkpoint: %v", err)
		return func() {}, nil
	case err != nil:
		return nil, fmt.Errorf("--checkpoint: %w", err)
	}
	if err := checkWritable("checkpoint", t.checkpoint); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return func() { _ = lock.Close() }, nil // the end of the process releases it too
}

// resume loads the checkpoint or, failing that, the model's weights. It returns the position in the data.
func (t *training) resume(ctx context.Context, session *lockstep.Session) (position int64, err error) {
	var notes *lockstep.Notes
	if t.checkpoint != "" {
		loading := t.task("Loading the checkpoint")
		notes, err = session.Restore(ctx, t.checkpoint, t.identity())
		loading.end()
	}
	t.origin, t.adapterOrigin = t.digests.weights, t.digests.adapter
	switch {
	case err != nil && ctx.Err() != nil:
		return 0, failed(err)
	case err != nil:
		return 0, err
	case notes == nil:
		return 0, t.loadStart(session)
	case notes.Numbers[frozenNote] != t.digests.frozen:
		return 0, fmt.Errorf("the checkpoint in %s holds only what trains, and its frozen weights are not those of %s; "+
			"give the --model that it began from, or the same --seed if that had no weights", t.checkpoint, t.flags.model)
	case notes.Numbers[positionNote] < 0:
		return 0, fmt.Errorf("the checkpoint in %s has a negative %s", t.checkpoint, positionNote)
	}
	t.saved, t.lastSave, t.origin = session.Steps(), session.Steps(), notes.Numbers[originNote]
	t.adapterOrigin = notes.Numbers[adapterNote]
	if err := t.loadFrozen(session); err != nil {
		return 0, err
	}
	t.say("Resuming at step %d from %s", t.saved, t.checkpoint)
	if err := t.settleEpochs(t.saved, notes.Numbers[positionNote]); err != nil {
		return 0, err
	}
	if t.saved >= t.steps && t.epochs > 0 {
		t.say("No step is left of --epochs %d", t.epochs)
	} else if t.saved >= t.steps {
		t.say("No step is left before --steps %d", t.steps)
	}
	t.warnOfChanges(notes)
	// Only now is it known whether the model's own weights are the ones that the training began from.
	return notes.Numbers[positionNote], t.checkExport()
}

// loadStart loads the weights of a run that has no checkpoint.
func (t *training) loadStart(session *lockstep.Session) error {
	t.warnOfLostExport()
	defer t.task("Loading the weights").end()
	if t.weights == nil {
		t.say("Starting from random weights%s", whyNoWeights(t.flags.model))
	} else {
		t.say("Starting from the weights in %s", t.flags.model)
		if err := t.weights.Load(session.Set); err != nil {
			return err
		}
	}
	if t.adapter == nil {
		if _, err := os.Stat(filepath.Join(t.flags.model, "adapter_config.json")); err == nil {
			t.say("warning: %s also holds an adapter, which this run ignores; to start from it, give --adapter %[1]s", t.flags.model)
		}
		return nil
	}
	t.say("Starting from the adapter in %s", t.flags.tuning.adapter)
	return t.adapter.Load(session.Set)
}

// loadFrozen loads the weights that checkpoints leave out. Without files, the seed has drawn them already.
func (t *training) loadFrozen(session *lockstep.Session) error {
	frozen := t.model.Frozen()
	if t.weights == nil || len(frozen) == 0 {
		return nil
	}
	defer t.task("Loading the frozen weights").end()
	return t.weights.Load(func(name string, x tensor.Tensor) error {
		if _, found := slices.BinarySearch(frozen, name); !found {
			return nil
		}
		return session.Set(name, x)
	})
}

// warnOfChanges names what differs from the run that wrote the checkpoint. Each may be meant, so none is an error.
func (t *training) warnOfChanges(notes *lockstep.Notes) {
	differs := func(note string, now int64) bool { return notes.Numbers[note] != 0 && notes.Numbers[note] != now }
	if kept := notes.Numbers[keepNote]; kept > int64(t.checkpointKeep) {
		t.say("warning: the run before kept %d checkpoints, but this one's first save will leave %d; give --checkpoint-keep %[1]d to keep them",
			kept, t.checkpointKeep)
	}
	if differs(lengthNote, t.data.length()) || differs(dataNote, t.digests.data) {
		t.say("warning: the checkpoint was made with other --data, so this run starts %d %s into its own", notes.Numbers[positionNote], t.data.unit())
	}
	exportsInPlace := sameFile(t.flags.model, t.export) && safetensors.IsExport(t.export)
	if t.weights != nil && differs(originNote, t.digests.weights) && !exportsInPlace {
		t.say("warning: the checkpoint began from other weights than those in %s, which this run ignores; "+
			"to start from them, name a new --checkpoint", t.flags.model)
	}
	adaptsInPlace := sameFile(t.flags.tuning.adapter, t.export)
	if t.adapter != nil && t.adapterOrigin != t.digests.adapter && !adaptsInPlace {
		t.say("warning: the checkpoint did not begin from the adapter in %s, which this run ignores; "+
			"to start from it, name a new --checkpoint", t.flags.tuning.adapter)
	}
	if seed := uint64(notes.Numbers[seedNote]); seed != t.seed {
		t.say("warning: the checkpoint was made with --seed %d, so random numbers will differ from that run's", seed)
	}
	if notes.Numbers[shuffleNote] != t.shuffled() {
		t.say("warning: the checkpoint was made with another --shuffle or --seq, so some data will be repeated and some left out")
	}
	if end := notes.Numbers[cosineNote]; end != 0 && t.rate.End != 0 && end != t.rate.End {
		t.say("warning: the checkpoint's --lr-schedule ends at step %d and this one at %d, so the rate jumps; see --lr-end", end, t.rate.End)
	}
}

// whyNoWeights is for someone who gave a path, and may have meant to fine-tune.
func whyNoWeights(model string) string {
	switch info, err := os.Stat(model); {
	case err != nil:
		return ""
	case info.IsDir():
		return fmt.Sprintf(", since %s holds no safetensors", model)
	}
	return "; to load a model's own, give --model its folder"
}

func (t *training) shuffled() int64 {
	if t.shuffle {
		return int64(t.step.Seq)
	}
	return 0
}
