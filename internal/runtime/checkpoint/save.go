package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/runtime/cluster"
	"github.com/lockstep-ml/lockstep/internal/runtime/session"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// A Job is a session and, if its other ranks are in other processes, the way to those. All of them make
// the same calls, on a folder that they share. An error in one fails them all.
type Job struct {
	Session *session.Session
	Member  *cluster.Member
}

// agree is a round of the job's processes, of which there may be only this one.
func agree[In, Out any](ctx context.Context, j Job, name string, mine In, decide func([]In) (Out, error)) (Out, error) {
	if j.Member == nil {
		return decide([]In{mine})
	}
	return cluster.Agree(ctx, j.Member, name, mine, decide)
}

func (j Job) work(task string) {
	if j.Member != nil {
		j.Member.Work(task)
	}
}

func (j Job) fail(err error) error {
	if j.Member == nil {
		return err
	}
	return j.Member.Fail(err)
}

// describe is the manifest of the session's state, without pieces.
func (j Job) describe(notes Notes) (*manifest, []*state) {
	plan := j.Session.Plan()
	m := &manifest{Step: j.Session.Steps(), Notes: notes, Mesh: plan.Job.Mesh.String(), Tensors: map[string]*entry{}}
	states := statesOf(plan)
	for _, s := range states {
		m.Tensors[s.name] = &entry{DType: s.DType.String(), Shape: append([]int64{}, s.Shape...), PerRank: s.perRank}
	}
	return m, states
}

// written gives a process's pieces by the names of their tensors.
type written map[string][]piece

// Save writes a checkpoint, which replaces the folder's earlier one only once it is whole.
func (j Job) Save(ctx context.Context, dir string, notes Notes) error {
	const task = "saving a checkpoint"
	j.work(task)
	defer j.work("")
	m, states := j.describe(notes)
	var f *folder // known to the process that decides
	name, err := agree(ctx, j, "save a checkpoint", true, func([]bool) (_ string, err error) {
		if f, err = listFolder(dir); err != nil {
			return "", err
		}
		return f.stage(m)
	})
	if err != nil {
		return err
	}
	staging := filepath.Join(dir, name)
	if f != nil {
		defer discard(staging) // after a commit there is none
	}
	mine := written{}
	for _, rank := range j.Session.Ranks() {
		if err := j.writeRank(ctx, staging, rank, states, mine, func() { j.work(task) }); err != nil {
			if errors.Is(err, fs.ErrNotExist) && f == nil {
				err = fmt.Errorf("%w; all machines must share the checkpoint folder", err)
			}
			return j.fail(fmt.Errorf("saving step %d: %w", m.Step, err))
		}
	}
	_, err = agree(ctx, j, "complete a checkpoint", mine, func(all []written) (bool, error) {
		for _, pieces := range all {
			for name, own := range pieces {
				m.Tensors[name].Pieces = append(m.Tensors[name].Pieces, own...)
			}
		}
		if err := f.commit(staging, m); err != nil {
			return false, fmt.Errorf("saving step %d: %w", m.Step, err)
		}
		return true, nil
	})
	return err
}

func (j Job) writeRank(ctx context.Context, staging string, rank int, states []*state, pieces written, moved func()) error {
	held := statesOn(j.Session.Plan(), rank)
	var tensors []safetensors.Raw
	for turn, s := range states {
		if t, ok := held[s.name]; ok && s.writes(rank, turn) && windowOf(t, rank).elements() > 0 {
			tensors = append(tensors, stored(s.name, t.DType, windowOf(t, rank)))
		}
	}
	if len(tensors) == 0 {
		return nil
	}
	err := safetensors.WriteFile(fileOf(staging, rank), tensors, func(i int) ([]byte, error) {
		moved()
		name := tensors[i].Name
		share, err := j.Session.GetOn(rank, name)
		if err != nil {
			return nil, err
		}
		window := unpadded(share, held[name], rank)
		pieces[name] = append(pieces[name], piece{rank, window.box, checksum(window.data)})
		return window.data, context.Cause(ctx)
	})
	if err != nil {
		_ = os.Remove(fileOf(staging, rank)) // the disk may be full, and rank 0 gone
	}
	return err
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
