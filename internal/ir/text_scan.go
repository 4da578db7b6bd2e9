package ir

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// nanPrefix precedes the hexadecimal bits of a NaN other than the usual one.
const nanPrefix = "nan_"

// A byteClass is a set of the kinds of token in which a byte may stand.
type byteClass uint8

const (
	digitByte  byteClass = 1 << iota
	wordByte             // keywords, ops, attributes and axes
	nameByte             // values and passes
	partByte             // parts of axes
	numberByte           // integers and floats
)

var classes = func() (table [256]byteClass) {
	const digits = "0123456789"
	const word = digits + "_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	for class, members := range map[byteClass]string{
		digitByte: digits, wordByte: word, nameByte: word + ".-", partByte: word + "/%", numberByte: word + ".+-",
	} {
		for _, c := range []byte(members) {
			table[c] |= class
		}
	}
	return table
}()

// A scanner reads the tokens of one line at a time. Like a Builder, it fails by panicking with an
// *Error; ParseJob then places the error at the mark.
type scanner struct {
	rest   string // the lines after this one
	line   string
	number int // of the line, from 1
	at     int // offset of the next byte in the line
	mark   int // offset of the token that an error would be about
}

// nextLine moves to the next line that is neither blank nor a comment. At the end of the text it
// stays on the last line and reports false.
func (s *scanner) nextLine() bool {
	for s.rest != "" {
		end := strings.IndexAny(s.rest, "\r\n")
		if end < 0 {
			end = len(s.rest)
		}
		s.line, s.at = s.rest[:end], 0
		s.rest = strings.TrimPrefix(strings.TrimPrefix(s.rest[end:], "\r"), "\n")
		s.number++
		s.requireUTF8()
		if !s.atEnd() {
			return true
		}
	}
	s.at, s.mark = len(s.line), len(s.line)
	return false
}

func (s *scanner) requireUTF8() {
	if utf8.ValidString(s.line) {
		return
	}
	for i, r := range s.line {
		if r == utf8.RuneError && !strings.HasPrefix(s.line[i:], string(utf8.RuneError)) {
			s.mark = i
			s.fail("the text is not UTF-8")
		}
	}
}

// position is the line and column of the mark, in characters from 1.
func (s *scanner) position() string {
	return fmt.Sprintf("%d:%d", max(s.number, 1), utf8.RuneCountInString(s.line[:s.mark])+1)
}

func (s *scanner) fail(format string, args ...any) {
	panic(&Error{Message: fmt.Sprintf(format, args...)})
}

// expected fails with what should stand at the mark, and what does.
func (s *scanner) expected(what string) {
	if s.at = s.mark; s.atEnd() {
		s.fail("expected %s, found the end of the line", what)
	}
	found := s.token(nameByte)
	if found == "" {
		r, _ := utf8.DecodeRuneInString(s.line[s.mark:])
		found = string(r)
	}
	s.fail("expected %s, found %.40q", what, found)
}

func (s *scanner) limit(count, most int, what string) {
	if count > most {
		s.fail("the text is past the limit of %d %s", most, what)
	}
}

// peek marks the next token and returns its first byte, or a newline where there is none.
func (s *scanner) peek() byte {
	for s.at < len(s.line) && (s.line[s.at] == ' ' || s.line[s.at] == '\t') {
		s.at++
	}
	if s.mark = s.at; s.at == len(s.line) || s.line[s.at] == '#' {
		return '\n'
	}
	return s.line[s.at]
}

func (s *scanner) atEnd() bool { return s.peek() == '\n' }

func (s *scanner) endLine() {
	if !s.atEnd() {
		s.expected("the end of the line")
	}
}

func (s *scanner) accept(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.at++
	return true
}

func (s *scanner) expect(c byte) {
	if !s.accept(c) {
		s.expected(strconv.Quote(string(c)))
	}
}

// token reads the longest run of a class, which may be empty.
func (s *scanner) token(class byteClass) string {
	s.peek()
	return s.run(class)
}

// run is token without the skipping of spaces, and leaves the mark where it is.
func (s *scanner) run(class byteClass) string {
	start := s.at
	for s.at < len(s.line) && classes[s.line[s.at]]&class != 0 {
		s.at++
	}
	return s.line[start:s.at]
}

// upTo returns, without reading it, the text before the next c or else the rest of the line.
func (s *scanner) upTo(c byte) string {
	text, _, _ := strings.Cut(s.line[s.at:], string(c))
	return text
}

func (s *scanner) acceptWord(word string) bool {
	if s.token(wordByte) == word {
		return true
	}
	s.at = s.mark
	return false
}

// choice reads one of the names and returns its index.
func (s *scanner) choice(what string, names []string) int {
	i := slices.Index(names, s.token(wordByte))
	if i < 0 {
		s.expected(what + " (" + strings.Join(names, ", ") + ")")
	}
	return i
}

func (s *scanner) integer(what string, least, most int64) int64 {
	if c := s.peek(); c == '-' || c == '+' {
		s.at++
	}
	if s.run(digitByte) == "" {
		s.expected(what)
	}
	text := s.line[s.mark:s.at]
	x, err := strconv.ParseInt(text, 10, 64)
	if err != nil || x < least || x > most {
		s.fail("%s must be from %d to %d, not %.40s", what, least, most, text)
	}
	return x
}

func (s *scanner) smallInteger() int { return int(s.integer("a number", math.MinInt32, math.MaxInt32)) }

func (s *scanner) unsigned() uint64 {
	x, err := strconv.ParseUint(s.token(numberByte), 10, 64)
	if err != nil {
		s.expected("a whole number below 2^64")
	}
	return x
}

func (s *scanner) float() float64 {
	text := s.token(numberByte)
	if hex, ok := strings.CutPrefix(text, nanPrefix); ok {
		if bits, err := strconv.ParseUint(hex, 16, 64); err == nil && math.IsNaN(math.Float64frombits(bits)) {
			return math.Float64frombits(bits)
		}
	}
	x, err := strconv.ParseFloat(text, 64)
	if err != nil {
		s.expected("a number that fits f64")
	}
	return x
}

func (s *scanner) quoted() string {
	if s.peek() != '"' {
		s.expected("text in double quotes")
	}
	literal, err := strconv.QuotedPrefix(s.line[s.at:])
	if err != nil {
		s.fail("the quoted text has no end, or a bad escape")
	}
	s.at += len(literal)
	text, _ := strconv.Unquote(literal)
	return text
}

// ranges reads "0-3,8": distinct numbers below a bound, which it returns ascending. It stops before a
// comma that no number follows.
func (s *scanner) ranges(noun string, bound int) []int {
	var all []int
	s.peek()
	start, what := s.mark, "a "+noun
	for more := true; more && len(all) <= bound; {
		first := s.integer(what, 0, int64(bound-1))
		last := first
		if s.accept('-') {
			last = s.integer("the end of the range", first, int64(bound-1))
		}
		for x := first; x <= last; x++ {
			all = append(all, int(x))
		}
		end := s.at
		if more = s.accept(',') && classes[s.peek()]&digitByte != 0; !more {
			s.at = end
		}
	}
	s.mark = start
	slices.Sort(all)
	for i := 1; i < len(all); i++ {
		if all[i] == all[i-1] {
			s.fail("%s %d is listed twice", noun, all[i])
		}
	}
	return all
}
