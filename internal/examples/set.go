// Package examples reads tokenized examples from JSONL and Parquet, and packs them into rows.
//
// Opening reads everything once, so that a bad row stops a job before it starts. That takes all of a machine's cores,
// and its processes share the result. After that, only the place and size of each example stay in memory. A batch
// depends only on how many examples came before it, so ranks need not talk to agree on it, and a resumed run needs
// only that number.
package examples

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strings"
)

// maxFiles keeps a Set, which holds each file open, within the usual limit of a process.
const maxFiles = 512

// A Set is the examples of one or more files. It is not safe for concurrent use.
type Set struct {
	// Cut counts the examples that are longer than a row, and Tokens all tokens that are left.
	Cut, Tokens int64
	// UnusedMask names a column that masks tokens for other trainers, if an example has one and no labels.
	UnusedMask string
	// Padded is set if an attention mask is known to have a 0.
	Padded bool
	// Prepacked is set if a row has the column with which TRL marks the examples that it has packed.
	Prepacked bool

	vocab   int64
	seq     int
	files   []*file
	store   *store // nil if nothing needs one
	parts   []*part
	lengths []int32 // the tokens that are used of each example
	digest  uint64

	epochSteps map[Order][]int64 // of the epochs that have been counted
	decoder    jsonDecoder
	buffer     []byte
}

type file struct {
	*os.File
	info os.FileInfo
}

func (f *file) isParquet() bool { return hasExtension(f.Name(), ".parquet") }

// Matches reports whether a path or a glob names files of examples.
func Matches(name string) bool { return hasExtension(name, ".jsonl") || hasExtension(name, ".parquet") }

func hasExtension(name, extension string) bool {
	return strings.EqualFold(filepath.Ext(name), extension)
}

// Open reads and checks a file, or those of a glob in the order of their names, for rows of seq tokens.
func Open(name string, vocab int64, seq int) (*Set, error) {
	s := &Set{vocab: vocab, seq: seq, epochSteps: map[Order][]int64{}}
	if err := s.addAll(name); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Set) addAll(name string) error {
	paths := []string{name}
	if _, err := os.Stat(name); err != nil {
		if matches, _ := filepath.Glob(name); len(matches) > 0 {
			paths = matches
		}
	}
	if len(paths) > maxFiles {
		return fmt.Errorf("%s: its %d files are past the limit of %d; join some of them", name, len(paths), maxFiles)
	}
	for _, path := range paths {
		if err := s.addFile(path); err != nil {
			return err
		}
	}
	parts, err := s.index()
	if err != nil {
		return err
	}
	s.join(parts)
	hasTargets := func(p *part) bool { return slices.Max(p.Targets) > 0 }
	switch {
	case len(s.parts) == 0:
		return fmt.Errorf("%s: holds no example with %s", name, idsColumn)
	case !slices.ContainsFunc(s.parts, hasTargets):
		return fmt.Errorf("%s: has no target: within each example's first %d tokens, the labels after the first are all %d", name, s.seq, Ignored)
	}
	return nil
}

func (s *Set) addFile(path string) error {
	// Opening a named pipe would wait for a writer, so the check comes first.
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s: is a directory, a pipe or a device, not a file of examples", path)
	}
	opened, err := os.Open(path)
	if err == nil {
		s.files = append(s.files, &file{opened, info})
	}
	return err
}

// join numbers the parts' examples, and sums them up.
func (s *Set) join(parts []*part) {
	var count int
	for _, p := range parts {
		count += len(p.Lengths)
	}
	s.lengths = make([]int32, 0, count)
	for _, p := range parts {
		s.UnusedMask, s.Padded = cmp.Or(s.UnusedMask, p.UnusedMask), s.Padded || p.Padded
		s.Prepacked = s.Prepacked || p.Prepacked
		if len(p.Lengths) == 0 {
			continue
		}
		for _, length := range p.Lengths {
			s.Tokens += int64(length)
			s.digest *= digestFactor
		}
		s.Cut, s.digest = s.Cut+p.Cut, s.digest+p.Digest
		p.first = len(s.lengths)
		s.parts, s.lengths, p.Lengths = append(s.parts, p), append(s.lengths, p.Lengths...), nil
	}
}

// find gives an example's part, and its number there.
func (s *Set) find(number int) (*part, int) {
	p := s.parts[sort.Search(len(s.parts), func(i int) bool { return s.parts[i].first > number })-1]
	return p, number - p.first
}

// read reads an example again.
func (s *Set) read(number int, e *example) error {
	p, i := s.find(number)
	f := s.files[p.File]
	records, decode := f.File, s.decoder.decode
	if f.isParquet() {
		records, decode = s.store.File, decodeRecord
	}
	s.buffer = slices.Grow(s.buffer[:0], int(p.Bytes[i]))[:p.Bytes[i]]
	if _, err := records.ReadAt(s.buffer, p.Offsets[i]); err != nil {
		return fmt.Errorf("%s: reading an example again: %w", f.Name(), err)
	}
	if decode(s.buffer, e) == nil && e.check(s.vocab) == nil {
		if tokens, targets := e.size(s.seq); tokens == s.lengths[number] && targets == p.Targets[i] {
			return nil
		}
	}
	return fmt.Errorf("%s: has changed since the training began", f.Name())
}

// Len is the number of examples.
func (s *Set) Len() int64 { return int64(len(s.lengths)) }

// Digest sums up the ids and labels, whatever the form of their files.
func (s *Set) Digest() uint64 { return s.digest }

// CommonFile names a file that is in both, or is empty if there is none.
func (s *Set) CommonFile(other *Set) string {
	for _, f := range s.files {
		if slices.ContainsFunc(other.files, func(g *file) bool { return os.SameFile(f.info, g.info) }) {
			return f.Name()
		}
	}
	return ""
}

// Close releases the files.
func (s *Set) Close() (err error) {
	for _, f := range s.files {
		err = errors.Join(err, f.Close())
	}
	if s.store != nil {
		err = errors.Join(err, s.store.close())
	}
	return err
}
