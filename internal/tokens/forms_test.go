package tokens

import (
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func npyHeader(descr, fortranOrder, shape string) string {
	header := fmt.Sprintf("{'descr': %s, 'fortran_order': %s, 'shape': %s, }\n", descr, fortranOrder, shape)
	return npyMagic + "\x01\x00" + encode(uint16(len(header))) + header
}

// megatronIndex describes documents of one sequence each.
func megatronIndex(typeCode byte, width uint64, lengths ...uint32) string {
	var offsets []uint64
	borders, offset := []uint64{0}, uint64(0)
	for i, length := range lengths {
		offsets, borders = append(offsets, offset), append(borders, uint64(i+1))
		offset += uint64(length) * width
	}
	return indexMagic + encode[uint64](1) + string(typeCode) + encode(uint64(len(lengths)), uint64(len(borders))) +
		encode(lengths...) + encode(offsets...) + encode(borders...)
}

func litChunk(typeCode byte, count uint64) string {
	return litMagic + encode[uint64](1) + string(typeCode) + encode(count)
}

// paddedIDs start with padding, which hides how wide they are.
func paddedIDs[T uint16 | uint32 | uint64](padding, count int, vocab uint64) []T {
	random, ids := rand.New(rand.NewPCG(1, 2)), make([]T, padding+count)
	for i := range count {
		ids[padding+i] = T(random.Uint64N(vocab))
	}
	return ids
}

func TestArraysThatNumPyWrote(t *testing.T) {
	data := open(t, "testdata", 12)
	require.EqualValues(t, 5*12, data.Len())
	require.Equal(t, slices.Repeat([]int32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, 5), window(t, data, 0, 5*12))
}

func TestWideIDsAreReadWhereTheirWidthIsStated(t *testing.T) {
	const vocab = 128256
	ids := paddedIDs[uint32](300, 340, vocab)
	folder := folderOf(t, map[string]string{
		"a.NPY":   npyHeader("'<i4'", "True", "(640L, 1L)") + encode(ids...),
		"npy.bin": npyHeader(`"<u8"`, "False", "(2, 320)") + encode(paddedIDs[uint64](300, 340, vocab)...),
		"lit.bin": litChunk(4, 640) + encode(ids...),
		"m.1.bin": encode(ids...),
		"m.1.idx": megatronIndex(4, 4, 600, 40),
	})
	for _, name := range []string{"a.NPY", "npy.bin", "lit.bin", "m.1.bin", "m.1.idx", "m.1", "m*"} {
		data := open(t, filepath.Join(folder, name), vocab)
		require.EqualValues(t, len(ids), data.Len(), name)
		for i, id := range window(t, data, 0, len(ids)) {
			require.EqualValues(t, ids[i], id, name)
		}
	}
	require.EqualValues(t, 4*len(ids), open(t, folder, vocab).Len())
}

func TestAHeaderlessFileIsJudgedByAllOfIt(t *testing.T) {
	narrow, wide := encode(paddedIDs[uint16](0, 5000, 50257)...), encode(paddedIDs[uint32](0, 5000, 128256)...)
	prose := strings.Repeat("Grüße aus Köln, 東京 und anderswo.  ", 32)
	for _, start := range []string{wide[:headBytes], prose[:headBytes], strings.Repeat(" ", 50_000), strings.Repeat("\x00", 50_000)} {
		require.EqualValues(t, len(start+narrow)/2, open(t, save(t, "a.bin", start+narrow), 1<<16).Len())
	}
	for content, want := range map[string]string{
		encode(paddedIDs[uint32](100_000, 300, 128256)...): "32- or 64-bit",
		encode(paddedIDs[uint64](300, 300, 50257)...):      "32- or 64-bit",
		narrow[:headBytes] + wide:                          "32- or 64-bit",
		prose:                                              "holds text",
	} {
		_, err := Open(save(t, "a.bin", content), 1<<20)
		require.ErrorContains(t, err, want)
	}
}

func TestBadArraysAreRefused(t *testing.T) {
	ids := encode[uint32](1, 2, 3, 4)
	for content, want := range map[string]string{
		npyHeader("'<f4'", "False", "(4,)") + ids:                                 `type "<f4"`,
		npyHeader("'|O'", "False", "(4,)") + ids:                                  `type "|O"`,
		npyHeader("[('id', '<i4')]", "False", "(4,)") + ids:                       "not a plain NumPy array",
		npyHeader("'<i4'", "True", "(2, 2)") + ids:                                "column by column",
		npyHeader("'<i4'", "False", "(5,)") + ids:                                 "counts 5 tokens, but 4 follow",
		npyHeader("'<i4'", "False", "(3,)") + ids:                                 "4 bytes after the 3 int32 tokens",
		npyHeader("'<i4'", "False", "(0,)"):                                       "empty",
		npyHeader("'<i4'", "False", "(4294967296, 4294967296)"):                   "impossible shape",
		npyHeader("'<i4'", "False", "(4,)")[:30]:                                  "truncated",
		npyHeader("'<i2'", "False", "(2,)") + encode[uint16](1, 1<<16-100):        "id -100 at position 1",
		npyHeader("'<i8'", "False", "(2,)") + encode[uint64](1, math.MaxUint32+2): "id 4294967297 at position 1",
		npyMagic + "\x04\x00" + ids:                                               "version 4.0",
		npyMagic + "\x02\x00\xff\xff\xff\xff":                                     "past the limit",
		ids:                                                                       "no NumPy header",
	} {
		_, err := Open(save(t, "a.npy", content), 100)
		require.ErrorContains(t, err, want)
	}
}

func TestDataThatItsNeighboursContradictIsRefused(t *testing.T) {
	for index, want := range map[string]string{
		megatronIndex(4, 4, 3, 2):                  "counts 5 tokens, but 4 follow",
		megatronIndex(8, 2, 3, 2):                  "6 bytes after the 5 uint16 tokens",
		megatronIndex(7, 4, 2, 2):                  "type code 7",
		megatronIndex(4, 4, 2, 2)[:50]:             "it is truncated",
		megatronIndex(4, 4, 2, 2) + "\x00\x01":     "multimodal",
		legacyIndexMagic + strings.Repeat("1", 50): "lazy or cached",
		strings.Repeat("1", 50):                    "not a Megatron index",
		"":                                         "too short",
	} {
		_, err := Open(folderOf(t, map[string]string{"a.bin": encode[uint32](1, 2, 3, 4), "a.idx": index}), 100)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "a.idx")
	}
	_, err := Open(folderOf(t, map[string]string{"chunk-0-0.bin": encode[uint32](1, 12, 16, 7), "index.json": "{}"}), 100)
	require.ErrorContains(t, err, "LitData")
}

func TestZerosFromACutFileAreNotData(t *testing.T) {
	page := int64(os.Getpagesize())
	content := encode(slices.Repeat([]uint16{257}, int(page))...) + encode[uint16](257, 257, 0, 0)
	for _, size := range []int64{0, 100, page, page + 100, 2 * page, 2*page + 3} {
		path := save(t, "a.bin", content)
		data := open(t, path, 1000)
		require.NoError(t, os.Truncate(path, size))
		require.ErrorContains(t, data.Window(size/2, make([]int32, 1)), "truncated", "cut to %d bytes", size)
	}
}

func TestAFileThatIsReplacedOrGrowsKeepsItsTokens(t *testing.T) {
	path := save(t, "a.bin", encode[uint16](1, 2, 3))
	data := open(t, path, 10)
	require.NoError(t, os.Truncate(path, 100))
	require.NoError(t, os.Rename(save(t, "b.bin", encode[uint16](7)), path))
	require.Equal(t, []int32{1, 2, 3, 1}, window(t, data, 0, 4))
}

func section(content string) *io.SectionReader {
	return io.NewSectionReader(strings.NewReader(content), 0, int64(len(content)))
}

func FuzzFindLayout(f *testing.F) {
	ids := encode[uint32](1, 2)
	for _, header := range []string{"", llmcHeader(magicUint16, 1, 4), llmcHeader(magicUint32, 7, 2), litChunk(4, 2), npyHeader("'<i4'", "False", "(1, 2)")} {
		f.Add(header + ids)
	}
	f.Fuzz(func(t *testing.T, content string) {
		if got, err := findLayout("absent.bin", section(content), []byte(content[:min(len(content), headBytes)])); err == nil {
			require.GreaterOrEqual(t, got.count, int64(0))
			require.EqualValues(t, len(content), got.offset+got.count*got.width)
		}
	})
}

func FuzzParseIndex(f *testing.F) {
	f.Add(megatronIndex(4, 4, 3, 2), uint32(20))
	f.Fuzz(func(t *testing.T, index string, size uint32) {
		if got, err := parseIndex(section(index)); err == nil && got.fills(int64(size), "index") == nil {
			require.EqualValues(t, size, got.count*got.width)
		}
	})
}

func TestExamplesUnderAnotherNameAreNotReadAsText(t *testing.T) {
	const row = `{"text": "a", "input_ids": [1, 2]}`
	for _, c := range []struct{ file, content, given, advice string }{
		{"a.json", row + "\n" + row, "a.json", "ends in .jsonl"},
		{"a.json", "[\n  " + row + "\n]", "a.json", "one on each line"},
		{"a.jsonl", row, "*", "ends in .jsonl"},
		{"a.jsonl", row, "", "*.jsonl"},
		{"a.parquet", "PAR1\x15\x04", "*", "a glob that ends in .parquet"},
		{"a.parquet", "PAR1\x15\x04", "", "*.parquet"},
		{"a.arrow", "\xff\xff\xff\xff\xe8\x01\x00\x00\x10\x00\x00\x00", "a.arrow", "to_parquet"},
		{"a.arrow", "", "", "to_parquet"},
	} {
		_, err := Open(filepath.Join(folderOf(t, map[string]string{c.file: c.content}), c.given), 256)
		require.ErrorContains(t, err, c.advice, "%+v", c)
	}
	for _, text := range []string{"A row is " + row, `{"text": "\"input_ids\": [1]"}`} {
		data, err := Open(filepath.Join(folderOf(t, map[string]string{"a.json": text}), "a.json"), 256)
		require.NoError(t, err)
		require.NoError(t, data.Close())
	}
}
