package runtime

import (
	"cmp"
	"context"
	"io"

	"github.com/lockstep-ml/lockstep/runtime/internal/checkpoint"
)

// Notes are what the caller keeps in a checkpoint, beside the session's state and step.
type Notes struct {
	// Model tells apart models whose states have the same names and shapes. It may be empty.
	Model string
	// Numbers are such things as the position in the data. In a Cluster, rank 0's are kept.
	Numbers map[string]int64
}

// Save waits for the steps begun, and writes all state and the count of Steps to a folder. Checkpoints
// beyond Options.KeepCheckpoints are removed only once the new one is whole. It refuses a folder that
// holds other files, another model's state or a later step. In a Cluster every process calls it, and they
// must share the folder. If one cannot write, all get its error, and the session can still be used. On
// Fake and Rehearsal it does nothing. See BeginSave, and docs/checkpoints.md.
func (s *Session) Save(ctx context.Context, folder string, notes Notes) error {
	if err := cmp.Or(s.Wait(ctx), s.saves.settle(ctx)); err != nil || s.pretends {
		return err
	}
	return public(s.checkpointed().Save(ctx, folder, checkpoint.Notes(notes)))
}

// Restore loads what Save wrote, on this mesh or any other, and returns its notes. It returns nil if the
// folder is empty or absent. With the same Options.Seed, the steps that follow draw the random numbers
// that they would have drawn. A damaged checkpoint is an error, after which the session may only be
// closed. In a Cluster every process calls it, and it refuses an empty folder that they do not share. On Fake
// and Rehearsal it finds nothing.
func (s *Session) Restore(ctx context.Context, folder, model string) (*Notes, error) {
	if err := cmp.Or(s.Wait(ctx), s.saves.settle(ctx)); err != nil || s.pretends {
		return nil, err
	}
	notes, err := s.checkpointed().Restore(ctx, folder, model)
	return (*Notes)(notes), public(err)
}

func (s *Session) checkpointed() checkpoint.Job {
	job := checkpoint.Job{Session: s.inner, Member: s.member, Unsaved: map[string]bool{}, Keep: s.options.KeepCheckpoints, Buffer: s.saves.buffer}
	if s.member != nil {
		job.Lane = s.member.MainLane()
	}
	for _, name := range s.options.Unsaved {
		job.Unsaved[name] = true
	}
	return job
}

// ErrNoLocks is matched by LockFolder's error on a file system that has no locks.
var ErrNoLocks = checkpoint.ErrNoLocks

// LockFolder creates a checkpoint folder if need be, and keeps other jobs out of it. The claim ends with
// Close or with the process, however that ends. In a Cluster only one process calls it.
func LockFolder(folder string) (io.Closer, error) { return checkpoint.Lock(folder) }
