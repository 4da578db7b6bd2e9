package tokens

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// chunkTokens bounds the buffer of one read.
const chunkTokens = 64 << 10

type binSource struct {
	file io.ReaderAt
	layout
}

func (d *Data) openIDs(head []byte, size int64) error {
	layout, err := parseLayout(head, size)
	if err != nil {
		return fmt.Errorf("%s: %w", d.name, err)
	}
	if d.file, err = os.Open(d.name); err != nil {
		return err
	}
	d.source, d.length = binSource{d.file, layout}, layout.count
	return nil
}

func (b binSource) read(start int64, dst []int32) error {
	buffer := make([]byte, int64(min(len(dst), chunkTokens))*b.width)
	for len(dst) > 0 {
		ids := dst[:min(len(dst), chunkTokens)]
		raw := buffer[:int64(len(ids))*b.width]
		if _, err := b.file.ReadAt(raw, b.offset+start*b.width); errors.Is(err, io.EOF) {
			return errors.New("the file was truncated after it was opened")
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
