package tokens

import (
	"errors"
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/textfile"
)

// MaxTextBytes is the most text in one data set. Unlike ids, text is held in memory.
const MaxTextBytes = 1 << 30

const byteValues = 256

type textSource []byte

func (t textSource) read(start int64, dst []int32) error {
	for i, b := range t[start : start+int64(len(dst))] {
		dst[i] = int32(b)
	}
	return nil
}

func (s *shard) loadText() error {
	text, err := textfile.Read(s.name, MaxTextBytes)
	switch {
	case errors.Is(err, textfile.ErrTooLarge):
		return fmt.Errorf("%w for text; tokenize it into a .npy file, which may have any size", err)
	case errors.Is(err, textfile.ErrBinary) && hasExtension(s.name, arrowExtension): // as a stream, it has no magic number
		return fmt.Errorf("%s: is an Arrow table, not text or tokens; %s", s.name, toParquet)
	case errors.Is(err, textfile.ErrBinary):
		return fmt.Errorf("%w; a file of token ids needs a name that ends in .bin or .npy", err)
	case err != nil:
		return err
	case holdsExamples(text):
		return fmt.Errorf("%s: holds tokenized examples, not text; put one on each line, and give a name or a glob that ends in .jsonl", s.name)
	}
	text = crlfToLF(text)
	s.source, s.length = textSource(text), int64(len(text))
	return nil
}

// crlfToLF works in place, to spare a second copy of a large text.
func crlfToLF(text []byte) []byte {
	kept := text[:0]
	for i, b := range text {
		if b != '\r' || i+1 == len(text) || text[i+1] != '\n' {
			kept = append(kept, b)
		}
	}
	return kept
}
