package safetensors

import (
	"fmt"
	"io"
	"slices"
	"unicode/utf8"
)

// A Raw describes a tensor that is stored as its bytes, in any of the format's dtypes.
type Raw struct {
	Name, DType string
	Shape       []int64
	Bytes       int64
}

// WriteFile writes one file through to the disk. It calls data once for each tensor, in order, and keeps
// nothing that data returns.
func WriteFile(path string, tensors []Raw, data func(index int) ([]byte, error)) error {
	infos := map[string]tensorInfo{}
	var offset int64
	for _, t := range tensors {
		if _, taken := infos[t.Name]; taken || t.Name == metadataKey || !utf8.ValidString(t.Name) {
			return fmt.Errorf("the tensor name %q is repeated, reserved or not UTF-8", t.Name)
		}
		infos[t.Name] = tensorInfo{t.DType, t.Shape, []int64{offset, offset + t.Bytes}}
		offset += t.Bytes
	}
	header, err := encodeHeader(infos, nil)
	if err != nil {
		return err
	}
	return CreateSynced(path, func(w io.Writer) error {
		if _, err := w.Write(header); err != nil {
			return err
		}
		for i, t := range tensors {
			bytes, err := data(i)
			if err != nil {
				return err
			}
			if int64(len(bytes)) != t.Bytes {
				return fmt.Errorf("tensor %q: got %d bytes, not %d", t.Name, len(bytes), t.Bytes)
			}
			if _, err := w.Write(bytes); err != nil {
				return err
			}
		}
		return nil
	})
}

// Bytes reads a tensor, which must be as described.
func (s *Set) Bytes(want Raw) ([]byte, error) {
	t, ok := s.tensors[want.Name]
	if !ok || t.DType != want.DType || !slices.Equal(t.Shape, want.Shape) || t.Offsets[1]-t.Offsets[0] != want.Bytes {
		return nil, fmt.Errorf("%s: has no tensor %q of %s and shape %v", s.path, want.Name, want.DType, want.Shape)
	}
	data := make([]byte, want.Bytes)
	if _, err := t.file.ReadAt(data, t.dataStart+t.Offsets[0]); err != nil {
		return nil, fmt.Errorf("%s: tensor %q: %w", s.path, want.Name, err)
	}
	return data, nil
}
