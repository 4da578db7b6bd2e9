package tokens

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
)

const (
	unpack     = "unpack it first"
	exportText = "give a name or a glob that ends in .parquet if it holds tokenized examples, or export its text column to a text file"
	toParquet  = "write it with to_parquet if it holds tokenized examples, or export its text column to a text file"
	saveIDs    = "save the ids as a .npy file"
)

const arrowExtension = ".arrow"

var foreignFormats = []struct{ magic, name, advice string }{
	{"\x1f\x8b\x08", "a gzip archive", unpack},
	{"\x28\xb5\x2f\xfd", "a zstd archive", unpack},
	{"\xfd7zXZ\x00", "an xz archive", unpack},
	{"PK\x03\x04", "a zip archive (as .npz and PyTorch files are)", "extract the text or the tokens first"},
	{"PAR1", "a Parquet table", exportText},
	{"BZh91AY&SY", "a bzip2 archive", unpack},
	{"\x89HDF\r\n", "an HDF5 file", saveIDs},
	{"\x80\x02\x8a\x0a\x6c\xfc", "an old PyTorch file", saveIDs},
	{"\x80\x04\x95", "a Python pickle", saveIDs},
	{"\x80\x05\x95", "a Python pickle", saveIDs},
	{indexMagic, "a Megatron index", "give its .bin file"},
	{"ARROW1", "an Arrow table", toParquet},
}

// refuseForeign names the formats that are often mistaken for training data.
func refuseForeign(head []byte) error {
	if bytes.HasPrefix(head, []byte("version https://git-lfs.github.com/spec/")) {
		return errors.New("is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
	}
	for _, format := range foreignFormats {
		// A text may happen to start with the letters of a magic number.
		if bytes.HasPrefix(head, []byte(format.magic)) && !isPlainASCII(head[:min(len(head), 16)]) {
			return fmt.Errorf("is %s, not text or tokens; %s", format.name, format.advice)
		}
	}
	return nil
}

// jsonExamples matches JSON objects, in lines or in an array, that have a list of input_ids.
var jsonExamples = regexp.MustCompile(`(?s)^\s*\[?\s*\{.*?"input_ids"\s*:\s*\[`)

// holdsExamples looks far enough to get past the other columns of a first row.
func holdsExamples(text []byte) bool { return jsonExamples.Match(text[:min(len(text), 1<<20)]) }

func isControl(b byte) bool { return b < ' ' && b != '\t' && b != '\n' && b != '\r' }

func isPlainASCII(data []byte) bool {
	return !slices.ContainsFunc(data, func(b byte) bool { return isControl(b) || b > '~' })
}
