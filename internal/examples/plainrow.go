package examples

import (
	"bytes"
	"slices"

	"github.com/valyala/fastjson"
)

// decodePlain reads a line as programs usually write it, several times as fast as a general parser, which makes a
// value of every id. It reports false for anything else, and the general parser then has the last word.
func (d *jsonDecoder) decodePlain(line []byte, e *example) bool {
	var hasIDs bool
	var mask string
	e.hasLabels = false
	rest, ok := after(line, '{')
	for more := ok; more; rest, more = after(rest, ',') {
		var key []byte
		if key, rest, ok = plainKey(rest); !ok {
			return false
		}
		switch {
		case string(key) == idsColumn && !hasIDs:
			e.ids, rest, hasIDs = plainIntegers(e.ids[:0], rest)
			ok = hasIDs
		case string(key) == labelsColumn && !e.hasLabels:
			e.labels, rest, e.hasLabels = plainIntegers(e.labels[:0], rest)
			ok = e.hasLabels
		case string(key) == attentionColumn:
			d.skipped, rest, ok = plainIntegers(d.skipped[:0], rest)
			d.padded = d.padded || slices.Contains(d.skipped, 0)
		default:
			if i := slices.IndexFunc(maskColumns, func(name string) bool { return name == string(key) }); i >= 0 {
				mask = maskColumns[i]
			}
			d.prepacked = d.prepacked || string(key) == packingColumn
			rest, ok = d.skipValue(rest)
		}
		if !ok {
			return false
		}
	}
	if rest, ok = after(rest, '}'); !ok || !hasIDs || len(skipSpace(rest)) > 0 {
		return false
	}
	if !e.hasLabels && mask != "" {
		d.unusedMask = mask
	}
	return true
}

func skipSpace(text []byte) []byte {
	for len(text) > 0 && text[0] == ' ' {
		text = text[1:]
	}
	return text
}

// after gives what follows a mark, if that comes next, and otherwise the text as it was.
func after(text []byte, mark byte) ([]byte, bool) {
	if rest := skipSpace(text); len(rest) > 0 && rest[0] == mark {
		return skipSpace(rest[1:]), true
	}
	return text, false
}

// plainKey reads a name without escapes, and the colon after it.
func plainKey(text []byte) (key, rest []byte, ok bool) {
	if len(text) == 0 || text[0] != '"' {
		return nil, nil, false
	}
	key, rest, _ = bytes.Cut(text[1:], []byte{'"'})
	rest, ok = after(rest, ':')
	return key, rest, ok && bytes.IndexByte(key, '\\') < 0
}

// maxPlainDigits cannot overflow.
const maxPlainDigits = 18

// plainIntegers appends a list of one or more integers.
func plainIntegers(numbers []int64, text []byte) (_ []int64, rest []byte, ok bool) {
	if text, ok = after(text, '['); !ok {
		return numbers, nil, false
	}
	for i := 0; i < len(text); {
		sign := int64(1)
		if text[i] == '-' {
			sign, i = -1, i+1
		}
		start, number := i, int64(0)
		for ; i < len(text) && text[i]-'0' <= 9; i++ {
			number = number*10 + int64(text[i]-'0')
		}
		if i == start || i-start > maxPlainDigits || i+1 >= len(text) {
			break
		}
		numbers = append(numbers, sign*number)
		if text[i] != ',' {
			return numbers, text[i+1:], text[i] == ']'
		}
		i++
		if text[i] == ' ' {
			i++
		}
	}
	return numbers, nil, false
}

// maxPlainDepth is well within the general parser's limit.
const maxPlainDepth = 32

// skipValue passes over another column's value, which must be valid.
func (d *jsonDecoder) skipValue(text []byte) (rest []byte, ok bool) {
	if d.skipped, rest, ok = plainIntegers(d.skipped[:0], text); ok {
		return rest, true
	}
	depth := 0
	for i := 0; i < len(text) && depth <= maxPlainDepth; i++ {
		switch c := text[i]; {
		case c == '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		case depth == 0 && (c == ',' || c == '}'):
			return text[i:], fastjson.ValidateBytes(text[:i]) == nil
		case c == '[' || c == '{':
			depth++
		case c == ']' || c == '}':
			depth--
		}
	}
	return nil, false
}
