package examples

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/encoding"
)

// recordBufferBytes are copied to the store at a time.
const recordBufferBytes = 1 << 20

// reportDamage is deferred wherever the library reads, since it panics on some damaged files.
func reportDamage(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("is damaged: %v", cause)
	}
}

// splitParquet makes a part of each row group.
func (s *Set) splitParquet(f *file) (scans []func(*part) error, err error) {
	defer reportDamage(&err)
	table, err := parquet.OpenFile(f, f.info.Size(), parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true), parquet.ReadBufferSize(64<<10))
	if err != nil {
		return nil, fmt.Errorf("is not a whole Parquet file: %w", err)
	}
	root := table.Root()
	ids, idsErr := findLists(root, idsColumn)
	labels, labelsErr := findLists(root, labelsColumn)
	if err := cmp.Or(idsErr, labelsErr); err != nil {
		return nil, err
	} else if ids == nil {
		return nil, errNoIDs
	}
	var unusedMask string
	for _, mask := range maskColumns {
		if labels == nil && root.Column(mask) != nil {
			unusedMask = mask
		}
	}
	attention, _ := findLists(root, attentionColumn) // It only gives a warning, so any other form is ignored.
	for _, group := range table.RowGroups() {
		scans = append(scans, func(p *part) (err error) {
			defer reportDamage(&err)
			p.UnusedMask, p.Padded, p.Prepacked = unusedMask, attention.hasZero(group), root.Column(packingColumn) != nil
			ids, labels := ids.open(group), labels.open(group)
			defer ids.close()
			defer labels.close()
			return s.scanRows(p, group.NumRows(), ids, labels)
		})
	}
	return scans, nil
}

// scanRows copies a row group's examples to the store.
func (s *Set) scanRows(p *part, rows int64, ids, labels *lists) error {
	var e example
	var records []byte
	for stored := 0; p.rows < rows; {
		start, err := len(records), readRow(ids, labels, &e)
		if err == nil {
			err = s.add(p, &e, int64(start), 0)
		}
		if err != nil {
			return badRow{err}
		}
		if len(e.ids) > 0 {
			records = appendRecord(records, &e)
			p.Bytes[len(p.Bytes)-1] = int32(len(records) - start)
		}
		p.rows++
		if len(records) < recordBufferBytes && p.rows < rows {
			continue
		}
		offset, err := s.store.append(records)
		if err != nil {
			return fmt.Errorf("copying its tokens to TMPDIR: %w", err)
		}
		for records = records[:0]; stored < len(p.Offsets); stored++ {
			p.Offsets[stored] += offset
		}
	}
	return nil
}

func readRow(ids, labels *lists, e *example) (err error) {
	var present bool
	if e.ids, present, err = ids.next(e.ids[:0]); err != nil {
		return err
	} else if !present {
		return errors.New(idsColumn + " is null")
	}
	if labels != nil {
		e.labels, e.hasLabels, err = labels.next(e.labels[:0])
	}
	return err
}

// A listColumn has a list of integers in each row.
type listColumn struct {
	name string
	leaf *parquet.Column
	// emptyLevel is the definition level of an empty list. A null list has a lower one, and a null element a higher.
	emptyLevel byte
}

// findLists gives nil if there is no such column.
func findLists(root *parquet.Column, name string) (*listColumn, error) {
	c := &listColumn{name: name, leaf: root.Column(name)}
	if c.leaf == nil {
		return nil, nil
	}
	if c.leaf.Optional() {
		c.emptyLevel = 1
	}
	for len(c.leaf.Columns()) == 1 {
		c.leaf = c.leaf.Columns()[0]
	}
	if !c.leaf.Leaf() || c.leaf.MaxRepetitionLevel() != 1 || c.leaf.Type().Kind() != parquet.Int32 && c.leaf.Type().Kind() != parquet.Int64 {
		return nil, fmt.Errorf("%s is not a list of integers", name)
	}
	return c, nil
}

// hasZero goes by the row group's statistics, and reports false if it has none.
func (c *listColumn) hasZero(group parquet.RowGroup) bool {
	if c == nil {
		return false
	}
	least, _, known := group.ColumnChunks()[c.leaf.Index()].(*parquet.FileColumnChunk).Bounds()
	return known && least.Int64() == 0
}

// lists reads a listColumn in one row group. It takes whole pages, since making a value of every id is slow.
type lists struct {
	*listColumn
	pages parquet.Pages
	page  parquet.Page
	// What is left of the page: two levels for each element or list without any, and the elements that are not null.
	repetitions, definitions []byte
	values                   []int64
	decoded, dictionary      []int64
}

func (c *listColumn) open(group parquet.RowGroup) *lists {
	if c == nil {
		return nil
	}
	return &lists{listColumn: c, pages: group.ColumnChunks()[c.leaf.Index()].Pages()}
}

func widen(numbers []int64, values encoding.Values) []int64 {
	if values.Kind() == encoding.Int64 {
		return append(numbers, values.Int64()...)
	}
	for _, value := range values.Int32() {
		numbers = append(numbers, int64(value))
	}
	return numbers
}

// fill reads pages until one has something left, or returns io.EOF.
func (l *lists) fill() (err error) {
	for len(l.repetitions) == 0 {
		parquet.Release(l.page)
		if l.page, err = l.pages.ReadPage(); err != nil {
			return err
		}
		l.decoded = widen(l.decoded[:0], l.page.Data())
		if dictionary := l.page.Dictionary(); dictionary != nil {
			if l.dictionary == nil {
				l.dictionary = widen(nil, dictionary.Page().Data())
			}
			for i, index := range l.decoded {
				l.decoded[i] = l.dictionary[index]
			}
		}
		l.repetitions, l.definitions, l.values = l.page.RepetitionLevels(), l.page.DefinitionLevels(), slices.Clip(l.decoded)
	}
	return nil
}

// next appends the next row's list, which may go on over several pages, and reports whether it has one.
func (l *lists) next(list []int64) (_ []int64, present bool, err error) {
	for first := true; ; first = false {
		err := l.fill()
		if !first && (errors.Is(err, io.EOF) || err == nil && l.repetitions[0] == 0) {
			return list, present, nil
		} else if err != nil {
			return nil, false, fmt.Errorf("reading %s: %w", l.name, err)
		}
		// A repetition level of 0 starts a row.
		count := 1 + bytes.IndexByte(l.repetitions[1:], 0)
		if count == 0 {
			count = len(l.repetitions)
		}
		levels := l.definitions[:count]
		l.repetitions, l.definitions, present = l.repetitions[count:], l.definitions[count:], levels[0] >= l.emptyLevel
		if count == 1 && levels[0] <= l.emptyLevel {
			continue
		}
		if bytes.Count(levels, []byte{byte(l.leaf.MaxDefinitionLevel())}) < count {
			return nil, false, fmt.Errorf("%s has a null, which is not an integer", l.name)
		}
		list, l.values = append(list, l.values[:count]...), l.values[count:]
	}
}

func (l *lists) close() {
	if l != nil {
		parquet.Release(l.page)
		_ = l.pages.Close() // nothing was written
	}
}
