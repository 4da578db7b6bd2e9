package tokens

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// MaxScanBytes is the size of the largest data set whose ids [Open] checks.
const MaxScanBytes = 256 << 20

// Open opens training data for a model with vocab tokens: a file, the .bin files of a folder, or the files
// that a glob matches. They follow one another in the order of their names.
//
// A name that ends in .bin, in any case, is a file of ids, read on demand: headerless little-endian
// uint16, or llm.c's headed uint16 or uint32. Any other file is text, up to [MaxTextBytes] in all, with a
// token for each byte of its UTF-8 form once CRLF has become LF.
//
// Ids are checked against vocab here for data up to [MaxScanBytes], and always by [Data.Window].
func Open(name string, vocab int64) (*Data, error) {
	paths, err := find(name)
	if err != nil {
		return nil, err
	}
	data := &Data{name: name, vocab: vocab}
	if err := data.open(paths); err != nil {
		return nil, errors.Join(err, data.Close())
	}
	return data, nil
}

func (d *Data) open(paths []string) error {
	var bytes int64
	for _, path := range paths {
		s, err := openShard(path)
		if err != nil {
			return err
		}
		s.start, d.shards = d.length, append(d.shards, s)
		d.length, bytes = d.length+s.length, bytes+s.info.Size()
		if d.IsText() && d.length > MaxTextBytes {
			return fmt.Errorf("%s: its texts are together past the limit of %d bytes; tokenize them into .bin files", d.name, MaxTextBytes)
		}
	}
	switch {
	case d.length == 1:
		return fmt.Errorf("%s: holds a single token; training needs at least two", d.name)
	case bytes > MaxScanBytes, d.IsText() && d.vocab >= byteValues:
		return nil
	}
	return d.scan()
}

func openShard(path string) (*shard, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, fmt.Errorf("%s: is a directory; a glob must match only files", path)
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
	s := &shard{name: path, info: info}
	if holdsIDs(path) {
		err = s.openIDs(head)
	} else {
		err = s.loadText()
	}
	if err == nil && s.length == 0 {
		err = fmt.Errorf("%s: is empty: it holds no tokens", path)
	}
	return s, err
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
