// Package checkpoint saves and restores a session's state, in the format of docs/checkpoints.md. Each
// rank writes its own windows of the tensors, and reads those that overlap what it needs, so the mesh may
// change in between. A rank needs memory only for its share of one tensor. Given more, it copies its state
// there, and can write that while the steps go on.
package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/runtime/internal/session"
)

const (
	manifestName     = "manifest.json"
	formatVersion    = 1
	maxManifestBytes = 1 << 30
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// Notes are the caller's part of a checkpoint.
type Notes struct {
	Model   string           `json:"model"`
	Numbers map[string]int64 `json:"numbers"`
}

// An envelope is the manifest's file. Its checksum is of the very bytes of the manifest.
type envelope struct {
	Version  int             `json:"lockstep_checkpoint"`
	Checksum uint32          `json:"crc32c"`
	Manifest json.RawMessage `json:"manifest"`
}

type manifest struct {
	Step int64 `json:"step"`
	Notes
	Mesh    string            `json:"mesh"`
	Tensors map[string]*entry `json:"tensors"`
	Sizing  session.Sizing    `json:"sizing,omitzero"`
}

type entry struct {
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"`
	// PerRank state is no one tensor: each rank's piece is its own.
	PerRank bool    `json:"per_rank,omitempty"`
	Pieces  []piece `json:"pieces"`
}

// A piece is a window of a tensor, stored under the tensor's name in a rank's file.
type piece struct {
	Rank int `json:"rank"`
	box
	Checksum uint32 `json:"crc32c"`
}

func stored(name string, d ir.DType, b box) safetensors.Raw {
	return safetensors.Raw{Name: name, DType: d.StoredName(), Shape: b.Shape, Bytes: b.elements() * d.Size()}
}

func (m *manifest) write(folder string) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if len(body) > maxManifestBytes {
		return fmt.Errorf("the manifest is past the limit of %s", units.Bytes(maxManifestBytes))
	}
	return safetensors.CreateSynced(filepath.Join(folder, manifestName), func(w io.Writer) error {
		return json.NewEncoder(w).Encode(envelope{formatVersion, checksum(body), body})
	})
}

func readManifest(folder string) (*manifest, error) {
	path := filepath.Join(folder, manifestName)
	info, err := os.Stat(path)
	if err != nil {
		return nil, damaged(folder, err)
	}
	if !info.Mode().IsRegular() || info.Size() > maxManifestBytes {
		return nil, damaged(folder, fmt.Errorf("%s is not a file of at most %s", manifestName, units.Bytes(maxManifestBytes)))
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	m, err := parseManifest(data)
	if err != nil {
		return nil, damaged(folder, fmt.Errorf("%s: %w", manifestName, err))
	}
	return m, nil
}

func parseManifest(data []byte) (*manifest, error) {
	var e envelope
	if err := json.Unmarshal(data, &e); err != nil {
		return nil, err
	}
	if e.Version != formatVersion {
		return nil, fmt.Errorf("its format has version %d, and this program reads version %d", e.Version, formatVersion)
	}
	if checksum(e.Manifest) != e.Checksum {
		return nil, errors.New("its checksum is wrong")
	}
	var m manifest
	if err := json.Unmarshal(e.Manifest, &m); err != nil {
		return nil, err
	}
	if m.Step < 0 {
		return nil, errors.New("its step is negative")
	}
	for name, t := range m.Tensors {
		if t == nil || !t.PerRank && slices.ContainsFunc(t.Pieces, func(p piece) bool { return !p.inside(t.Shape) }) {
			return nil, fmt.Errorf("%q has pieces outside its shape", name)
		}
	}
	return &m, nil
}

func damaged(folder string, err error) error {
	return fmt.Errorf("the checkpoint %s is damaged or unreadable, and was not loaded: %w", folder, err)
}

// matches reports the first way in which a saved state is not that of the wanted one.
func (m *manifest) matches(want *manifest) error {
	for _, name := range slices.Sorted(maps.Keys(want.Tensors)) {
		switch saved, t := m.Tensors[name], want.Tensors[name]; {
		case saved == nil:
			return fmt.Errorf("it has no %q", name)
		case (saved.PerRank || t.PerRank) && m.Mesh != want.Mesh:
			return fmt.Errorf("%q is each rank's own, so it loads only on the mesh that saved it, %s", name, m.Mesh)
		case saved.DType != t.DType || !slices.Equal(saved.Shape, t.Shape) || saved.PerRank != t.PerRank:
			return fmt.Errorf("it has %q as %s%v, not %s%v", name, saved.DType, saved.Shape, t.DType, t.Shape)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.Tensors)) {
		if want.Tensors[name] == nil {
			return fmt.Errorf("it has %q, which this one has not", name)
		}
	}
	if m.Model != want.Model {
		return fmt.Errorf("it is of %q, not %q", m.Model, want.Model)
	}
	return nil
}
