package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/lockstep-ml/lockstep"
)

// The numbers that train keeps in a checkpoint.
const (
	positionNote = "data_position" // in tokens
	seedNote     = "seed"
	shuffleNote  = "shuffle" // the length of the sequences that are shuffled, or 0
	cosineNote   = "lr_end"
	lengthNote   = "data_length" // in tokens
)

func (t *training) validateCheckpoint() error {
	switch {
	case t.checkpointEvery < 0:
		return errors.New("--checkpoint-every must not be negative")
	case t.checkpoint == "" && t.checkpointEvery > 0:
		return errors.New("--checkpoint-every needs --checkpoint")
	case t.checkpoint == "" || t.export == "":
		return nil
	}
	folder, _ := filepath.Abs(t.checkpoint) // without a working directory both fail later
	export, _ := filepath.Abs(t.export)
	if inside, err := filepath.Rel(folder, export); err == nil && inside != "." && filepath.IsLocal(inside) {
		return errors.New("--export must not be a folder inside that of --checkpoint")
	}
	return nil
}

// resume loads the checkpoint or, failing that, the model's weights. It returns the position in the data.
func (t *training) resume(ctx context.Context, session *lockstep.Session) (position int64, err error) {
	var notes *lockstep.Notes
	if t.checkpoint != "" {
		if notes, err = session.Restore(ctx, t.checkpoint, t.model.Architecture()); err == nil && t.speaks() {
			err = checkWritable("checkpoint", t.checkpoint)
		}
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return 0, failed(err)
	case err != nil:
		return 0, err
	case notes == nil && t.weights == nil:
		t.say("Starting from random weights%s", whyNoWeights(t.flags.model))
		return 0, nil
	case notes == nil:
		t.say("Starting from the weights in %s", t.flags.model)
		return 0, t.weights.Load(session.Set)
	case notes.Numbers[positionNote] < 0:
		return 0, fmt.Errorf("the checkpoint in %s has a negative %s", t.checkpoint, positionNote)
	}
	t.saved = session.Steps()
	t.say("Resuming at step %d from %s", t.saved, t.checkpoint)
	if t.saved >= t.steps {
		t.say("No step is left before --steps %d", t.steps)
	}
	if length := notes.Numbers[lengthNote]; length != 0 && length != t.data.Len() {
		t.say("warning: the checkpoint was made with other --data, so this run starts %d tokens into its own", notes.Numbers[positionNote])
	}
	if seed := uint64(notes.Numbers[seedNote]); seed != t.seed {
		t.say("warning: the checkpoint was made with --seed %d, so random numbers will differ from that run's", seed)
	}
	if notes.Numbers[shuffleNote] != t.shuffled() {
		t.say("warning: the checkpoint was made with another --shuffle or --seq, so some data will be repeated and some left out")
	}
	if end := notes.Numbers[cosineNote]; end != 0 && t.rate.End != 0 && end != t.rate.End {
		t.say("warning: the checkpoint's cosine ends at step %d and this one at %d, so the rate jumps; see --lr-end", end, t.rate.End)
	}
	return notes.Numbers[positionNote], nil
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

// save writes a checkpoint, if one was asked for and the folder does not have this step's already.
func (t *training) save(ctx context.Context, f *feed) error {
	if t.checkpoint == "" || t.saved == f.session.Steps() {
		return nil
	}
	t.saved = f.session.Steps()
	return failed(f.session.Save(ctx, t.checkpoint, lockstep.Notes{
		Model: t.model.Architecture(), Numbers: map[string]int64{
			positionNote: f.position, seedNote: int64(t.seed), shuffleNote: t.shuffled(), cosineNote: t.rate.End,
			lengthNote: t.data.Len(),
		},
	}))
}
