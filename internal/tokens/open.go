package tokens

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// MaxScanBytes is the size of the largest file whose ids [Open] checks.
const MaxScanBytes = 256 << 20

// Open opens training data for a model with vocab tokens.
//
// A name that ends in .bin, in any case, is a file of ids, read on demand: headerless little-endian
// uint16, or llm.c's headed uint16 or uint32. Any other file is text, up to [MaxTextBytes], with a
// token for each byte of its UTF-8 form once CRLF has become LF.
//
// Ids are checked against vocab here for files up to [MaxScanBytes], and always by [Data.Window].
func Open(path string, vocab int64) (*Data, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, fmt.Errorf("%s: is a directory; name a text file or a .bin file of tokens", path)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s: is a pipe or a device; every rank reads the data, so save it to a file first", path)
	}
	head, err := readHead(path)
	if err != nil {
		return nil, err
	}
	if err := refuseForeign(head); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}

	data := &Data{name: path, vocab: vocab}
	if strings.EqualFold(filepath.Ext(path), ".bin") {
		err = data.openIDs(head, info.Size())
	} else {
		err = data.loadText()
	}
	if err != nil {
		return nil, err
	}
	if err := data.validate(info.Size()); err != nil {
		_ = data.Close()
		return nil, err
	}
	return data, nil
}

func (d *Data) validate(fileSize int64) error {
	switch {
	case d.length == 0:
		return fmt.Errorf("%s: is empty: it holds no tokens", d.name)
	case d.length == 1:
		return fmt.Errorf("%s: holds a single token; training needs at least two", d.name)
	case fileSize > MaxScanBytes, d.IsText() && d.vocab >= byteValues:
		return nil
	}
	return d.scan()
}

func readHead(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	head := make([]byte, headerBytes)
	n, err := file.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return head[:n], nil
}
