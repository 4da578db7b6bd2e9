package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

const saving = "saving a checkpoint"

// Save writes a checkpoint. Once it is whole, the earlier ones are removed until Keep are left. A failure
// to write leaves the job running, so that the state can still be put elsewhere.
func (j Job) Save(ctx context.Context, dir string, notes Notes) error {
	w, err := j.stage(ctx, dir, notes)
	if err != nil {
		return err
	}
	return w.finish(ctx)
}

// A share is what one rank holds of a state that it has to write.
type share struct {
	rank int
	name string
	ir.Type
	copy []byte // in the Buffer, with its padding
}

func (s share) bytes() int64 { return ir.Product(s.LocalShape()) * s.DType.Size() }

func bytesOf(shares []share) (bytes int64) {
	for _, s := range shares {
		bytes += s.bytes()
	}
	return bytes
}

// shares lists what this process writes, rank by rank.
func (j Job) shares(states []*state) (shares []share) {
	for _, rank := range j.Session.Ranks() {
		held := statesOn(j.Session.Plan(), rank)
		for turn, s := range states {
			if t, ok := held[s.name]; ok && s.writes(rank, turn) && windowOf(t, rank).elements() > 0 {
				shares = append(shares, share{rank: rank, name: s.name, Type: t})
			}
		}
	}
	return shares
}

// written gives a process's pieces by the names of their tensors.
type written map[string][]piece

// A writer is one process's part in a save that has been staged.
//
// The last shares, as many as fit, are copied to the Buffer together. Those before them go straight from the
// session to the disk, one at a time. So the session is needed for as short a time as the Buffer allows.
type writer struct {
	Job
	manifest *manifest
	folder   *folder // known only to the process that decides
	staging  string
	pending  []share // not yet written
	pieces   written
	// copied is called once, when the session is no longer needed. It is nil from then on.
	copied func()
}

// stage has the processes agree on the step, and on an empty folder to write to.
func (j Job) stage(ctx context.Context, dir string, notes Notes) (*writer, error) {
	j.work(saving)
	notes.Numbers = maps.Clone(notes.Numbers) // The caller may change its own during a background save.
	m, states := j.describe(notes)
	w := &writer{Job: j, manifest: m, pending: j.shares(states), pieces: written{}, copied: func() {}}
	var own error
	name, err := agree(ctx, j, "save a checkpoint", true, func([]bool) (name string, _ error) {
		if w.folder, own = listFolder(dir); own == nil {
			name, own = w.folder.stage(m)
		}
		if own != nil {
			return "", nil
		}
		return name, nil
	})
	if err == nil && name == "" {
		err = j.firstError(ctx, "hear why there is no checkpoint", own)
	}
	if err != nil {
		j.work("")
		return nil, err
	}
	w.staging = filepath.Join(dir, name)
	return w, nil
}

// finish writes this process's files, and commits the checkpoint once all processes have written theirs.
func (w *writer) finish(ctx context.Context) error {
	defer func() { w.work("") }() // The lane may have changed by then.
	if w.folder != nil {
		defer discard(w.staging) // after a commit there is none
	}
	m := w.manifest
	own := w.copyRestIfItFits()
	for own == nil && len(w.pending) > 0 {
		own = w.writeRank(ctx, w.pending[0].rank)
	}
	w.releaseSession()
	if errors.Is(own, fs.ErrNotExist) && w.folder == nil {
		own = fmt.Errorf("%w; all machines must share the checkpoint folder", own)
	}
	if err := w.firstError(ctx, "write a checkpoint", m.savingError(own)); err != nil {
		return err
	}
	_, err := agree(ctx, w.Job, "complete a checkpoint", w.pieces, func(all []written) (bool, error) {
		for _, pieces := range all {
			for name, ofTensor := range pieces {
				m.Tensors[name].Pieces = append(m.Tensors[name].Pieces, ofTensor...)
			}
		}
		own = w.folder.commit(w.staging, m, w.Keep)
		return true, nil
	})
	if err != nil {
		return err
	}
	return w.firstError(ctx, "confirm a checkpoint", m.savingError(own))
}

func (m *manifest) savingError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("saving step %d: %w", m.Step, err)
}

func (w *writer) releaseSession() {
	if copied := w.copied; copied != nil {
		w.copied = nil
		copied()
	}
}

func (w *writer) copyRestIfItFits() error {
	if w.copied == nil {
		return nil
	}
	free := w.Buffer
	if bytesOf(w.pending) > int64(len(free)) {
		return nil
	}
	for i := range w.pending {
		s := &w.pending[i]
		s.copy, free = free[:s.bytes()], free[s.bytes():]
		if err := w.Session.ReadOn(s.rank, s.name, s.copy); err != nil {
			return err
		}
		w.work(saving)
	}
	w.releaseSession()
	return nil
}

// writeRank writes the file of the rank whose shares are next.
func (w *writer) writeRank(ctx context.Context, rank int) error {
	var tensors []safetensors.Raw
	for _, s := range w.pending {
		if s.rank == rank {
			tensors = append(tensors, stored(s.name, s.DType, windowOf(s.Type, rank)))
		}
	}
	err := safetensors.WriteFile(fileOf(w.staging, rank), tensors, func(int) ([]byte, error) {
		w.work(saving)
		if err := w.interruption(ctx); err != nil {
			return nil, err
		}
		return w.nextPiece()
	})
	if err != nil {
		_ = os.Remove(fileOf(w.staging, rank)) // the disk may be full, and rank 0 gone
	}
	return err
}

// nextPiece takes a share off the list, notes its piece, and gives the bytes to write.
func (w *writer) nextPiece() (data []byte, err error) {
	s := w.pending[0]
	w.pending = w.pending[1:]
	if data = s.copy; data == nil {
		if data, err = w.Session.GetOn(s.rank, s.name); err != nil {
			return nil, err
		}
	}
	if err := w.copyRestIfItFits(); err != nil {
		return nil, err
	}
	window := unpadded(data, s.Type, s.rank)
	w.pieces[s.name] = append(w.pieces[s.name], piece{s.rank, window.box, checksum(window.data)})
	return window.data, nil
}

func unpadded(share []byte, t ir.Type, rank int) block {
	window := windowOf(t, rank)
	padded := block{box{window.Offset, t.LocalShape()}, share}
	if padded.equal(window) {
		return padded
	}
	exact := block{window, make([]byte, window.elements()*t.DType.Size())}
	copyBox(exact, padded, window, t.DType.Size())
	return exact
}
