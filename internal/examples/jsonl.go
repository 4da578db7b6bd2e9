package examples

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/valyala/fastjson"
)

// maxLineBytes holds an example of some millions of tokens.
const maxLineBytes = 64 << 20

const byteOrderMark = "\ufeff"

// partBytes makes enough parts to keep every core busy, and few enough that each costs little to begin.
var partBytes int64 = 4 << 20

func (s *Set) splitJSONL(f *file) (scans []func(*part) error, _ error) {
	for start := int64(0); start < f.info.Size(); start += partBytes {
		scans = append(scans, func(p *part) error { return s.scanLines(p, f, start, start+partBytes) })
	}
	return scans, nil
}

// scanLines takes the lines that start in a range of the file for the records.
func (s *Set) scanLines(p *part, f *file, from, to int64) error {
	// The line in which the byte before the range lies belongs to an earlier part.
	start := max(from-1, 0)
	end := start // of the latest line
	lines := bufio.NewScanner(io.NewSectionReader(f, start, f.info.Size()-start))
	lines.Buffer(make([]byte, 128<<10), maxLineBytes)
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		size, line, err := bufio.ScanLines(data, atEOF)
		start, end = end, end+int64(size)
		return size, line, err
	})
	var d jsonDecoder
	var e example
	for end < to && lines.Scan() {
		if start < from {
			continue
		}
		if line := lines.Bytes(); !isBlank(line) {
			err := d.decode(line, &e)
			if err == nil {
				err = s.add(p, &e, start, len(line))
			}
			if err != nil {
				return badRow{err}
			}
		}
		p.rows++
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return badRow{fmt.Errorf("it is past the limit of %d MiB", maxLineBytes>>20)}
	}
	p.UnusedMask, p.Padded, p.Prepacked = d.unusedMask, d.padded, d.prepacked
	return lines.Err()
}

func isBlank(line []byte) bool {
	return !bytes.HasPrefix(line, []byte("{")) && len(bytes.Trim(line, " \t\r"+byteOrderMark)) == 0
}

type jsonDecoder struct {
	parser     fastjson.Parser
	skipped    []int64 // room for the lists of other columns
	unusedMask string
	padded     bool
	prepacked  bool
}

var errNoIDs = errors.New("it has no " + idsColumn + "; text and messages must be tokenized first, as docs/fine-tuning.md shows")

func (d *jsonDecoder) decode(line []byte, e *example) error {
	if d.decodePlain(line, e) {
		return nil
	}
	return d.decodeAny(line, e)
}

func (d *jsonDecoder) decodeAny(line []byte, e *example) error {
	line = bytes.TrimPrefix(line, []byte(byteOrderMark))
	row, err := d.parser.ParseBytes(line)
	if err != nil {
		// encoding/json says more plainly what is wrong.
		return fmt.Errorf("it is not valid JSON: %.120w", cmp.Or(json.Unmarshal(line, new(json.RawMessage)), err))
	}
	if row.Type() != fastjson.TypeObject {
		return fmt.Errorf("it is a JSON %v, not an object with %s", row.Type(), idsColumn)
	}
	ids, labels := row.Get(idsColumn), row.Get(labelsColumn)
	if ids == nil {
		return errNoIDs
	}
	if e.ids, err = appendIntegers(e.ids[:0], idsColumn, ids); err != nil {
		return err
	}
	d.padded = d.padded || slices.ContainsFunc(row.GetArray(attentionColumn), func(v *fastjson.Value) bool { return v.String() == "0" })
	d.prepacked = d.prepacked || row.Exists(packingColumn)
	e.hasLabels = labels != nil && labels.Type() != fastjson.TypeNull
	if e.hasLabels {
		e.labels, err = appendIntegers(e.labels[:0], labelsColumn, labels)
		return err
	}
	for _, mask := range maskColumns {
		if row.Exists(mask) {
			d.unusedMask = mask
		}
	}
	return nil
}

func appendIntegers(numbers []int64, column string, list *fastjson.Value) ([]int64, error) {
	values, err := list.Array()
	if err != nil {
		return nil, fmt.Errorf("%s is a JSON %v, not a list of integers", column, list.Type())
	}
	for _, value := range values {
		number, err := value.Int64()
		if err != nil {
			return nil, fmt.Errorf("%s has %.40s, which is not an integer", column, value)
		}
		numbers = append(numbers, number)
	}
	return numbers, nil
}
