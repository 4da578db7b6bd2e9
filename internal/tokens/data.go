// Package tokens reads training data: text, files of token ids, or random tokens.
package tokens

import (
	"fmt"
	"math"
	"os"
)

// Data is an endless sequence of token ids. It is safe for concurrent use.
type Data struct {
	name   string
	vocab  int64
	length int64
	source source
	file   *os.File // nil unless source reads from it
}

type source interface {
	// read fills dst with the ids from position start. The range lies within the data.
	read(start int64, dst []int32) error
}

// Len returns the number of tokens before the data wraps: [math.MaxInt64] for random data.
func (d *Data) Len() int64 { return d.length }

// IsText reports whether the tokens are the bytes of a text file.
func (d *Data) IsText() bool {
	_, ok := d.source.(textSource)
	return ok
}

// Close releases the file, if there is one.
func (d *Data) Close() error {
	if d.file == nil {
		return nil
	}
	return d.file.Close()
}

// Window fills dst with the tokens from position start, wrapping at the end of the data as often
// as it takes. An id outside the vocabulary is an error.
func (d *Data) Window(start int64, dst []int32) error {
	if start < 0 {
		return fmt.Errorf("%s: the position %d is negative", d.name, start)
	}
	for start %= d.length; len(dst) > 0; start = 0 {
		part := dst[:min(int64(len(dst)), d.length-start)]
		if err := d.source.read(start, part); err != nil {
			return fmt.Errorf("%s: %w", d.name, err)
		}
		if err := d.checkIDs(start, part); err != nil {
			return err
		}
		dst = dst[len(part):]
	}
	return nil
}

func (d *Data) checkIDs(start int64, ids []int32) error {
	// Ids are unsigned in a file, and one past the int32 range is never valid.
	limit := uint32(min(max(d.vocab, 0), math.MaxInt32))
	for i, id := range ids {
		if uint32(id) < limit {
			continue
		}
		advice := "was the data tokenized for another model?"
		if d.IsText() {
			advice = "text takes a token per byte, so it can need a vocabulary of 256"
		}
		return fmt.Errorf("%s: token id %d at position %d is outside the model's vocabulary of %d; %s",
			d.name, uint32(id), start+int64(i), d.vocab, advice)
	}
	return nil
}

// scan reads every token once, so that a bad id stops a job before it starts.
func (d *Data) scan() error {
	chunk := make([]int32, min(d.length, chunkTokens))
	for start := int64(0); start < d.length; start += chunkTokens {
		if err := d.Window(start, chunk[:min(chunkTokens, d.length-start)]); err != nil {
			return err
		}
	}
	return nil
}
