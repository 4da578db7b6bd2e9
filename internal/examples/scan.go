package examples

import (
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// A part is the examples of a stretch of one file, which one goroutine scans. Its exported fields are what the
// processes of a machine share.
type part struct {
	File int
	// Offsets and Bytes place each example's record: its line in a JSONL file, or its copy in the store.
	Offsets []int64
	Bytes   []int32
	// Lengths and Targets count what fits in a row of each example. The Set takes the lengths over.
	Lengths, Targets []int32
	Cut              int64
	// Digest is a polynomial in digestFactor over the examples' own, so that it does not matter where parts end.
	Digest     uint64
	UnusedMask string
	Padded     bool
	Prepacked  bool

	first int // the number of its first example in the Set

	scan func(*part) error
	rows int64 // the lines or rows that were scanned without an error
}

// add checks an example, and notes where its record is. One without tokens is left out.
func (s *Set) add(p *part, e *example, offset int64, bytes int) error {
	if err := e.check(s.vocab); err != nil || len(e.ids) == 0 {
		return err
	}
	if len(e.ids) > s.seq {
		p.Cut++
	}
	tokens, targets := e.size(s.seq)
	p.Offsets, p.Bytes = append(p.Offsets, offset), append(p.Bytes, int32(bytes))
	p.Lengths, p.Targets = append(p.Lengths, tokens), append(p.Targets, targets)
	p.Digest = p.Digest*digestFactor + e.digest()
	return nil
}

// trim drops the room that the slices have grown in advance.
func (p *part) trim() {
	p.Offsets, p.Bytes, p.Targets = slices.Clone(p.Offsets), slices.Clone(p.Bytes), slices.Clone(p.Targets)
}

// A badRow is an error in the line or row that follows those which its part has scanned.
type badRow struct{ error }

// scan reads all files on every core. Of several errors it returns the first in the order of the data.
func (s *Set) scan() (parts []*part, err error) {
	for number, f := range s.files {
		split := s.splitJSONL
		if f.isParquet() {
			split = s.splitParquet
		}
		scans, err := split(f)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", f.Name(), err)
		}
		for _, scan := range scans {
			parts = append(parts, &part{File: number, scan: scan})
		}
	}
	errs := inParallel(len(parts), func(i int) error {
		defer s.store.showProgress()
		defer parts[i].trim()
		return parts[i].scan(parts[i])
	})
	rows := make([]int64, len(s.files))
	for i, p := range parts {
		f := s.files[p.File]
		rows[p.File], p.scan = rows[p.File]+p.rows, nil
		if bad, ok := errs[i].(badRow); ok { //nolint:errorlint // A scan returns it unwrapped.
			return nil, fmt.Errorf("%s: %s %d: %w", f.Name(), f.rowName(), rows[p.File]+1, bad.error)
		} else if errs[i] != nil {
			return nil, fmt.Errorf("%s: %w", f.Name(), errs[i])
		}
	}
	return parts, nil
}

func (f *file) rowName() string {
	if f.isParquet() {
		return "row"
	}
	return "line"
}

// inParallel begins the tasks in order, and begins none after an error. So all before the first error have ended well.
func inParallel(count int, task func(i int) error) []error {
	errs := make([]error, count)
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), count) {
		workers.Go(func() {
			for i := int(next.Add(1) - 1); i < count; i = int(next.Add(1) - 1) {
				errs[i] = task(i)
				if errs[i] != nil {
					next.Store(int64(count))
				}
			}
		})
	}
	workers.Wait()
	return errs
}
