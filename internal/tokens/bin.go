package tokens

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// chunkTokens bounds the buffer of one read.
const chunkTokens = 64 << 10

// contents are those of a file: mapped into memory where the system has mmap.
type contents interface {
	io.ReaderAt
	io.Closer
}

type binSource struct {
	contents
	layout
}

func (s *shard) openIDs(head []byte) error {
	layout, err := parseLayout(head, s.info.Size())
	if err != nil {
		return fmt.Errorf("%s: %w", s.name, err)
	} else if layout.count == 0 {
		return nil
	}
	file, err := openContents(s.name, s.info.Size())
	if err == nil {
		s.source, s.length = binSource{file, layout}, layout.count
	}
	return err
}

func (b binSource) read(start int64, dst []int32) error {
	buffer := make([]byte, int64(min(len(dst), chunkTokens))*b.width)
	for len(dst) > 0 {
		ids := dst[:min(len(dst), chunkTokens)]
		raw := buffer[:int64(len(ids))*b.width]
		if _, err := b.ReadAt(raw, b.offset+start*b.width); errors.Is(err, io.EOF) {
			return errors.New("the file was truncated, or could no longer be read, after it was opened")
		} else if err != nil {
			return err
		}
		if b.width == 2 {
			for i := range ids {
				ids[i] = int32(binary.LittleEndian.Uint16(raw[2*i:]))
			}
		} else {
			for i := range ids {
				ids[i] = int32(binary.LittleEndian.Uint32(raw[4*i:]))
			}
		}
		start, dst = start+int64(len(ids)), dst[len(ids):]
	}
	return nil
}
