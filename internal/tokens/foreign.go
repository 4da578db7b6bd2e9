package tokens

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// minEvidence is how many bytes must fit a pattern before real tokens cannot do so by chance.
const minEvidence = 256

const (
	unpack     = "unpack it first"
	exportText = "export its text column to a text file, or tokenize it into a .bin file"
)

var foreignFormats = []struct{ magic, name, advice string }{
	{"\x93NUMPY", "a NumPy .npy array", `convert it with numpy.load(path).astype("<u2").tofile("tokens.bin")`},
	{"\x1f\x8b\x08", "a gzip archive", unpack},
	{"\x28\xb5\x2f\xfd", "a zstd archive", unpack},
	{"\xfd7zXZ\x00", "an xz archive", unpack},
	{"PK\x03\x04", "a zip archive (as .npz and PyTorch files are)", "extract the text or the tokens first"},
	{"PAR1", "a Parquet table", exportText},
	{"ARROW1", "an Arrow table", exportText},
}

// refuseForeign names the formats that are often mistaken for training data.
func refuseForeign(head []byte) error {
	if bytes.HasPrefix(head, []byte("version https://git-lfs.github.com/spec/")) {
		return errors.New("is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
	}
	for _, format := range foreignFormats {
		// A text may happen to start with the letters of a magic number.
		if bytes.HasPrefix(head, []byte(format.magic)) && !isPlainASCII(head[:min(len(head), 16)]) {
			return fmt.Errorf("is %s, not text or tokens; %s", format.name, format.advice)
		}
	}
	return nil
}

func isPlainASCII(head []byte) bool {
	for _, b := range head {
		if (b < ' ' || b > '~') && b != '\t' && b != '\n' && b != '\r' {
			return false
		}
	}
	return true
}

// looksWiderThanUint16 spots wide ids, which as uint16 would read as a near-zero every second token.
func looksWiderThanUint16(head []byte) bool {
	const largestVocab = 1 << 18
	distinct := map[uint32]bool{}
	for ; len(head) >= 4; head = head[4:] {
		id := binary.LittleEndian.Uint32(head)
		if id >= largestVocab {
			return false
		}
		distinct[id] = true
	}
	// Hand-made data that repeats a few small ids is not evidence.
	return len(distinct) > 16
}
