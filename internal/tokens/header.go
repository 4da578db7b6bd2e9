package tokens

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// llm.c's header is 256 little-endian int32: magic, version, token count, then zeros.
const (
	headerBytes = 256 * 4

	magicUint16     = 20240520
	magicUint32     = 20240801
	magicEvaluation = 20240522
)

// layout says where the ids of a .bin file lie, and how many bytes each takes.
type layout struct{ offset, width, count int64 }

// parseLayout reads the layout of a file of size bytes from its first headerBytes.
func parseLayout(head []byte, size int64) (layout, error) {
	if len(head) >= 4 {
		switch binary.LittleEndian.Uint32(head) {
		case magicUint16:
			return headedLayout(head, size, 1, 2)
		case magicUint32:
			return headedLayout(head, size, 7, 4)
		case magicEvaluation:
			return layout{}, errors.New("holds llm.c evaluation examples, not training tokens")
		}
	}
	switch {
	case len(head) >= minEvidence && isPlainASCII(head):
		return layout{}, errors.New("holds text, not token ids; to train on its bytes, give it a name that does not end in .bin")
	case size%2 != 0:
		return layout{}, fmt.Errorf("has an odd number of bytes (%d), so it is truncated or does not hold uint16 tokens", size)
	case looksWiderThanUint16(head):
		return layout{}, errors.New("seems to hold 32- or 64-bit ids without a header; save them as uint16, or in llm.c's headed uint32 form")
	}
	return layout{width: 2, count: size / 2}, nil
}

func headedLayout(head []byte, size int64, version uint32, width int64) (layout, error) {
	if len(head) < headerBytes {
		return layout{}, fmt.Errorf("is truncated: an llm.c header takes %d bytes, but the file has %d", headerBytes, size)
	}
	if got := binary.LittleEndian.Uint32(head[4:]); got != version {
		return layout{}, fmt.Errorf("has version %d in its llm.c header; uint%d tokens have version %d", got, 8*width, version)
	}
	count := int64(binary.LittleEndian.Uint32(head[8:]))
	switch want := headerBytes + count*width; {
	case size < want:
		return layout{}, fmt.Errorf("is truncated: its llm.c header counts %d tokens, but %d follow", count, (size-headerBytes)/width)
	case size > want:
		return layout{}, fmt.Errorf("has %d bytes after the %d uint%d tokens that its llm.c header counts", size-want, count, 8*width)
	}
	return layout{offset: headerBytes, width: width, count: count}, nil
}
