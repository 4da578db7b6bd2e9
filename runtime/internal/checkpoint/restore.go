package checkpoint

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

const loading = "loading a checkpoint"

// Restore loads the folder's checkpoint, and returns its notes; or nil if there is none. Damage that is
// found on the way spoils the session, so that a state that is partly loaded can never be used.
func (j Job) Restore(ctx context.Context, dir, model string) (*Notes, error) {
	j.work(loading)
	want, _ := j.describe(Notes{Model: model})
	name, err := agree(ctx, j, "load a checkpoint", true, func([]bool) (string, error) {
		f, err := listFolder(dir)
		if err != nil {
			return "", err
		}
		return f.latest(want)
	})
	if err != nil {
		return nil, err
	}
	if name == "" {
		return nil, j.checkShared(ctx, dir)
	}
	m, err := j.load(ctx, filepath.Join(dir, name), want)
	if err = j.fail(err); err == nil {
		_, err = agree(ctx, j, "check a checkpoint", true, func([]bool) (bool, error) { return true, nil })
	}
	if err != nil {
		j.Session.Spoil(err)
		return nil, err
	}
	j.Session.Resume(m.Step)
	j.Session.Resize(m.Sizing)
	return &m.Notes, nil
}

func (j Job) load(ctx context.Context, path string, want *manifest) (*manifest, error) {
	m, err := readManifest(path)
	if err != nil {
		return nil, err
	}
	if err := m.matches(want); err != nil {
		return nil, fmt.Errorf("%s is not the checkpoint that rank 0 sees: %w", path, err)
	}
	r := reader{path: path, files: map[int]*safetensors.Set{}}
	defer r.close()
	for _, rank := range j.Session.Ranks() {
		held := statesOn(j.Session.Plan(), rank)
		maps.DeleteFunc(held, func(name string, _ ir.Type) bool { return j.Unsaved[name] })
		for _, name := range slices.Sorted(maps.Keys(held)) {
			if j.work(loading); ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			share, err := r.share(name, m.Tensors[name], held[name], rank)
			if err != nil {
				return nil, damaged(path, err)
			}
			if err := j.Session.SetOn(rank, name, share); err != nil {
				return nil, err
			}
		}
	}
	return m, nil
}

// maxOpenFiles keeps a rank that reads the files of thousands within the system's limit.
const maxOpenFiles = 256

type reader struct {
	path  string
	files map[int]*safetensors.Set
}

func (r *reader) close() {
	for _, file := range r.files {
		file.Close()
	}
	clear(r.files)
}

// share puts together the memory that a rank holds of a tensor, with zeros for padding.
func (r *reader) share(name string, saved *entry, t ir.Type, rank int) ([]byte, error) {
	window, size := windowOf(t, rank), t.DType.Size()
	share := block{box{window.Offset, t.LocalShape()}, make([]byte, ir.Product(t.LocalShape())*size)}
	var found int64
	for _, p := range saved.Pieces {
		if saved.PerRank && (p.Rank != rank || !p.equal(window)) {
			continue
		}
		if both := window.overlap(p.box); both.elements() > 0 {
			data, err := r.read(name, t.DType, p)
			if err != nil {
				return nil, err
			}
			copyBox(share, block{p.box, data}, both, size)
			found += both.elements()
		}
	}
	if found != window.elements() {
		return nil, fmt.Errorf("it has %d of the %d elements of %q that are needed here", found, window.elements(), name)
	}
	return share.data, nil
}

func (r *reader) read(name string, d ir.DType, p piece) ([]byte, error) {
	if r.files[p.Rank] == nil {
		if len(r.files) == maxOpenFiles {
			r.close()
		}
		file, err := safetensors.OpenFile(fileOf(r.path, p.Rank))
		if err != nil {
			return nil, err
		}
		r.files[p.Rank] = file
	}
	data, err := r.files[p.Rank].Bytes(stored(name, d, p.box))
	if err == nil && checksum(data) != p.Checksum {
		err = fmt.Errorf("the checksum of %q in %s is wrong", name, filepath.Base(fileOf(r.path, p.Rank)))
	}
	return data, err
}
