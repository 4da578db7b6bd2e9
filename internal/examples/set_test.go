package examples

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"
	"github.com/stretchr/testify/require"
)

func fileHolding(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func open(t *testing.T, name string, seq int) *Set {
	s, err := Open(name, 1000, seq)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// batchAt gives a batch's inputs, targets and positions.
func batchAt(t *testing.T, s *Set, o Order, position int64) (b [3][]int32, next int64) {
	var rows []int
	for row := range o.Rows {
		rows = append(rows, row)
	}
	whole, err := s.Batch(o, position, rows)
	require.NoError(t, err)
	return [3][]int32{whole.Inputs, whole.Targets, whole.Positions}, whole.Next
}

func TestExamplesArePackedWholeAndAnEpochEndsItsStep(t *testing.T) {
	s := open(t, fileHolding(t, "a.jsonl", byteOrderMark+`{"input_ids": [1, 2], "labels": null, "completion_mask": [0, 1]}`+"\r\n\r\n"+
		`{"input_ids": [3]}`+"\n"+`{"input_ids": []}`+"\n"+`{"labels": [4, -100, 9], "input_ids": [4, 5, 6]}`+"\n"+`{"input_ids": [1, 2, 3, 4, 5]}`), 4)
	require.Equal(t, []any{int64(1), int64(10), "completion_mask"}, []any{s.Cut, s.Tokens, s.UnusedMask})
	const x, o = Ignored, Padding
	first, next := batchAt(t, s, Order{Rows: 2}, 0)
	require.Equal(t, [3][]int32{{1, 2, 3, 0, 4, 5, 6, 0}, {2, x, x, x, x, 9, x, x}, {0, 1, 0, o, 0, 1, 2, o}}, first)
	last, next := batchAt(t, s, Order{Rows: 2}, next)
	require.Equal(t, [3][]int32{{1, 2, 3, 4, 0, 0, 0, 0}, {2, 3, 4, x, x, x, x, x}, {0, 1, 2, 3, o, o, o, o}}, last)
	again, _ := batchAt(t, s, Order{Rows: 2}, next)
	require.Equal(t, first, again)
	require.EqualValues(t, 6, s.Steps(Order{Rows: 2}, 3))
}

func TestEveryFormGivesTheSameBatches(t *testing.T) {
	want, order := open(t, "testdata/data.jsonl", 32), Order{Rows: 64, Shuffle: true}
	for _, name := range []string{"testdata/plain.parquet", "testdata/datasets.parquet"} {
		got := open(t, name, 32)
		require.Equal(t, want.Digest(), got.Digest())
		a, _ := batchAt(t, want, order, 0)
		b, _ := batchAt(t, got, order, 0)
		require.Equal(t, a, b)
	}
	both, _ := batchAt(t, open(t, "testdata/*.parquet", 32), Order{Rows: 8}, want.Len())
	alone, _ := batchAt(t, want, Order{Rows: 8}, 0)
	require.Equal(t, alone, both)
}

func TestEachShuffledEpochHasEveryExampleOnce(t *testing.T) {
	s, order := open(t, "testdata/data.jsonl", 32), Order{Rows: 3, Shuffle: true, Seed: 7}
	var numbers []int
	var position int64
	for range s.Steps(order, 2) {
		position = s.place(order, position, func(number, _, _ int) { numbers = append(numbers, number) })
	}
	first, second := numbers[:s.Len()], numbers[s.Len():]
	require.NotEqual(t, first, second)
	require.ElementsMatch(t, first, second)
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(first))), len(first))
}

func TestPaddingIsNoticed(t *testing.T) {
	type row struct {
		IDs  []int32 `parquet:"input_ids,list"`
		Mask []int32 `parquet:"attention_mask,list"`
	}
	for last := range int32(2) {
		table := filepath.Join(t.TempDir(), "a.parquet")
		require.NoError(t, parquet.WriteFile(table, []row{{[]int32{5, 0}, []int32{1, last}}}))
		line := fmt.Sprintf(`{"input_ids": [5, 0], "attention_mask": [1, %d]}`, last)
		for _, path := range []string{table, fileHolding(t, "plain.jsonl", line), fileHolding(t, "tab.jsonl", "\t"+line)} {
			require.Equal(t, last == 0, open(t, path, 4).Padded, path)
		}
	}
}

func TestRowsThatTRLHasPackedAreNoticed(t *testing.T) {
	type row struct {
		IDs     []int32 `parquet:"input_ids,list"`
		Lengths []int32 `parquet:"seq_lengths,list"`
	}
	table := filepath.Join(t.TempDir(), "a.parquet")
	require.NoError(t, parquet.WriteFile(table, []row{{[]int32{5, 6, 7, 8}, []int32{2, 2}}}))
	const line = `{"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}`
	for _, path := range []string{table, fileHolding(t, "plain.jsonl", line), fileHolding(t, "tab.jsonl", "\t"+line)} {
		require.True(t, open(t, path, 4).Prepacked, path)
	}
	for _, path := range []string{"testdata/data.jsonl", "testdata/datasets.parquet"} {
		require.False(t, open(t, path, 32).Prepacked, path)
	}
}

func TestLabelsUnderAnotherNameAreNoticed(t *testing.T) {
	type row struct {
		IDs   []int32 `parquet:"input_ids,list"`
		Label []int32 `parquet:"label,list"`
	}
	table := filepath.Join(t.TempDir(), "a.parquet")
	require.NoError(t, parquet.WriteFile(table, []row{{[]int32{5, 6}, []int32{Ignored, 6}}}))
	const line = `{"input_ids": [5, 6], "label": [-100, 6]}`
	for _, path := range []string{table, fileHolding(t, "plain.jsonl", line), fileHolding(t, "tab.jsonl", "\t"+line)} {
		require.Equal(t, "label", open(t, path, 4).UnusedMask, path)
	}
}

func TestABadRowIsNamedByItsLine(t *testing.T) {
	for line, cause := range map[string]string{
		`{"input_ids": [1, 1000]}`: "vocabulary", `{"input_ids": [1, 2], "labels": [1, -1]}`: "labels has -1",
		`{"input_ids": [1, 2], "labels": [2]}`: "equally many", `{"input_ids": [1.5]}`: "not an integer", `{"input_ids": [[1]]}`: "not an integer",
		`{"input_ids": "1"}`: "not a list", `{"text": "a"}`: "no input_ids", `[1]`: "not an object", `{"input_ids": [1`: "not valid JSON",
	} {
		_, err := Open(fileHolding(t, "a.jsonl", `{"input_ids": [1, 2]}`+"\n\n"+line), 1000, 4)
		require.ErrorContains(t, err, "line 3: ")
		require.ErrorContains(t, err, cause)
	}
	_, err := Open(fileHolding(t, "a.jsonl", `{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}`), 1000, 2)
	require.ErrorContains(t, err, "no target")
}

func TestAFileThatChangesIsAnError(t *testing.T) {
	path := fileHolding(t, "a.jsonl", `{"input_ids": [1, 2, 3]}`)
	s := open(t, path, 4)
	require.NoError(t, os.WriteFile(path, []byte(`{"input_ids": [1,2,3,4]}`), 0o600))
	_, err := s.Batch(Order{Rows: 1}, 0, []int{0})
	require.ErrorContains(t, err, "has changed")
}

func TestOnlyTheWantedRowsAreRead(t *testing.T) {
	const spoilt = `{"input_ids": [1, 2, 3]}` + "\n"
	rest := `{"input_ids": [4, 5], "labels": [4, -100]}` + "\n" + `{"input_ids": [6, 7]}` + "\n"
	path := fileHolding(t, "a.jsonl", spoilt+rest)
	s := open(t, path, 4)
	require.NoError(t, os.WriteFile(path, []byte(strings.Repeat("?", len(spoilt))+rest), 0o600))
	b, err := s.Batch(Order{Rows: 3}, 0, []int{1})
	require.NoError(t, err)
	require.Equal(t, Batch{[]int32{4, 5, 6, 7}, []int32{Ignored, Ignored, 7, Ignored}, []int32{0, 1, 0, 1}, 3, 3}, b)
}

// with changes one of the package's settings for a test.
func with(t *testing.T, setting *int64, value int64) {
	before := *setting
	*setting = value
	t.Cleanup(func() { *setting = before })
}

func TestItDoesNotMatterWherePartsEnd(t *testing.T) {
	const lines = byteOrderMark + `{"input_ids": [1, 2]}` + "\r\n\n\n" + `{"input_ids": []}` + "\n" + `{"input_ids": [3, 4, 5]}`
	good, bad := fileHolding(t, "a.jsonl", lines), fileHolding(t, "a.jsonl", lines+"\n[]\n[]")
	whole := open(t, good, 8)
	want, _ := batchAt(t, whole, Order{Rows: 1}, 0)
	for size := range int64(len(lines)) {
		with(t, &partBytes, size+1)
		s := open(t, good, 8)
		got, _ := batchAt(t, s, Order{Rows: 1}, 0)
		require.Equal(t, []any{want, whole.Digest(), whole.Len()}, []any{got, s.Digest(), s.Len()})
		_, err := Open(bad, 1000, 8)
		require.ErrorContains(t, err, "line 6: ")
	}
}

func TestTheDigestSeesOrderBordersAndLabels(t *testing.T) {
	seen := map[uint64]bool{}
	for _, lists := range []string{"[1, 2]|[3, 4]", "[3, 4]|[1, 2]", "[1, 2, 3]|[4]", "[2, 1]|[3, 4]", `[1, 2], "labels": [1, -100]|[3, 4]`} {
		text := `{"input_ids": ` + strings.ReplaceAll(lists, "|", "}\n"+`{"input_ids": `) + "}"
		seen[open(t, fileHolding(t, "a.jsonl", text), 8).Digest()] = true
	}
	require.Len(t, seen, 5)
}

func TestParquetInManyRowGroupsAndPages(t *testing.T) {
	type row struct {
		IDs    []int32 `parquet:"input_ids,list"`
		Labels []int64 `parquet:"labels,list"`
	}
	var rows []row
	var lines strings.Builder
	for i := range 100 {
		var r row
		for j := range i % 9 {
			r.IDs, r.Labels = append(r.IDs, int32(i+j)), append(r.Labels, []int64{Ignored, int64(j)}[j%2])
		}
		rows = append(rows, r)
		lines.WriteString(strings.ReplaceAll(fmt.Sprintf(`{"input_ids":%v,"labels":%v}`+"\n", r.IDs, r.Labels), " ", ","))
	}
	path := filepath.Join(t.TempDir(), "a.parquet")
	require.NoError(t, parquet.WriteFile(path, rows, parquet.MaxRowsPerRowGroup(30), parquet.PageBufferSize(64)))
	want, _ := batchAt(t, open(t, fileHolding(t, "a.jsonl", lines.String()), 8), Order{Rows: 100}, 0)
	got, _ := batchAt(t, open(t, path, 8), Order{Rows: 100}, 0)
	require.Equal(t, want, got)
	_, err := Open(path, 80, 8)
	require.ErrorContains(t, err, "row 78: input_ids has 80")
}

func FuzzThePlainDecoderAgreesWithTheGeneralOne(f *testing.F) {
	for _, line := range []string{
		`{"input_ids": [1, 20], "labels": [-100, 20], "attention_mask": [1, 1]}`, `{"a":{"input_ids":[0]},"input_ids":[1,2],"b":"\",}","c":-1.5}`,
		`{"input_ids": [1], "input_ids": [2], "completion_mask": []}`, `{"input_ids": [1,], "labels": null}`, `{"input_ids": [1],}`,
	} {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line string) {
		var plain, general jsonDecoder
		var got, want example
		if plain.decodePlain([]byte(line), &got) {
			require.NoError(t, general.decodeAny([]byte(line), &want))
			require.Equal(t, want, got)
			require.Equal(t, general.unusedMask == "", plain.unusedMask == "")
		}
	})
}

func FuzzOpen(f *testing.F) {
	table, err := os.ReadFile("testdata/plain.parquet")
	require.NoError(f, err)
	f.Add(string(table), true)
	f.Add(string(table[:len(table)/2]), true)
	f.Add(`{"input_ids": [1, 2], "labels": [-100, 2]}`, false)
	f.Fuzz(func(t *testing.T, content string, isTable bool) {
		s, err := Open(fileHolding(t, map[bool]string{true: "a.parquet", false: "a.jsonl"}[isTable], content), 1000, 8)
		if err == nil {
			_, next := batchAt(t, s, Order{Rows: 2}, 0)
			require.Positive(t, next)
			require.NoError(t, s.Close())
		}
	})
}
