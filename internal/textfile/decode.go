package textfile

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

// ErrBinary is matched by the error for content that is plainly not text.
var ErrBinary = errors.New("holds binary data, not text")

// sampleSize is how much of a file's start decides its encoding when it has no mark.
const sampleSize = 4096

const utf8Mark = "\xef\xbb\xbf"

type wideEncoding struct {
	name     string
	mark     string
	unitSize int
	codec    encoding.Encoding
}

var (
	utf16LE = wideEncoding{"UTF-16", "\xff\xfe", 2, unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)}
	utf16BE = wideEncoding{"UTF-16", "\xfe\xff", 2, unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)}

	// UTF-32 comes first because its little-endian mark starts with UTF-16's.
	wideEncodings = []wideEncoding{
		{"UTF-32", "\xff\xfe\x00\x00", 4, utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)},
		{"UTF-32", "\x00\x00\xfe\xff", 4, utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)},
		utf16LE,
		utf16BE,
	}
)

// Decode returns data as UTF-8 without a byte-order mark. It converts UTF-16 of either byte order,
// with or without a mark, and UTF-32 with one. Other text passes through as it is, line ends and
// bytes of legacy encodings included, so the result may share memory with data.
func Decode(data []byte) ([]byte, error) {
	if wide, ok := detectWide(data); ok {
		if len(data)%wide.unitSize != 0 {
			return nil, fmt.Errorf("the %s text is cut off in the middle of a character", wide.name)
		}
		var err error
		if data, err = wide.codec.NewDecoder().Bytes(data); err != nil {
			return nil, fmt.Errorf("decoding %s: %w", wide.name, err)
		}
	}
	// Tools that add a mark without looking for one leave several.
	for bytes.HasPrefix(data, []byte(utf8Mark)) {
		data = data[len(utf8Mark):]
	}
	if looksBinary(sample(data)) {
		return nil, ErrBinary
	}
	return data, nil
}

func sample(data []byte) []byte {
	return data[:min(len(data), sampleSize)]
}

func detectWide(data []byte) (wideEncoding, bool) {
	for _, wide := range wideEncodings {
		if bytes.HasPrefix(data, []byte(wide.mark)) {
			return wide, true
		}
	}
	// Even in other scripts, spaces and line ends give UTF-16 zero bytes, nearly all on one side.
	head := sample(data)
	var zeros [2]int
	for i, b := range head {
		if b == 0 {
			zeros[i%2]++
		}
	}
	guess, many, few := utf16LE, zeros[1], zeros[0]
	if few > many {
		guess, many, few = utf16BE, few, many
	}
	return guess, many > max(1, 2*few) && 200*many > len(head)
}

// looksBinary allows the stray control characters of a real corpus, but not a steady share of them.
func looksBinary(head []byte) bool {
	const escape = 0x1b
	controls := 0
	for _, b := range head {
		if b < '\a' || (b > '\r' && b < ' ' && b != escape) {
			controls++
		}
	}
	return controls > 1 && 50*controls > len(head)
}
