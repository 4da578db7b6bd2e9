package examples

import (
	"encoding/binary"
	"fmt"
	"math/bits"
)

// Ignored is the label of a token that is no target.
const Ignored = -100

// The columns that are read.
const idsColumn, labelsColumn = "input_ids", "labels"

// attentionColumn has a 0 for each token with which a tokenizer has padded an example.
const attentionColumn = "attention_mask"

// packingColumn has the lengths of the examples that TRL has packed into a row.
const packingColumn = "seq_lengths"

// maskColumns are those with which other trainers choose the targets: transformers' other names for labels, and TRL's masks.
var maskColumns = []string{"label", "label_ids", "completion_mask", "assistant_masks"}

// An example has no labels if all of its tokens are targets.
type example struct {
	ids, labels []int64
	hasLabels   bool
}

// allLabels has a label for each token.
func (e *example) allLabels() []int64 {
	if e.hasLabels {
		return e.labels
	}
	return e.ids
}

func (e *example) check(vocab int64) error {
	labels := e.allLabels()
	if len(labels) != len(e.ids) {
		return fmt.Errorf("it has %d %s and %d %s; they must be equally many, and not shifted", len(e.ids), idsColumn, len(labels), labelsColumn)
	}
	const outside = "%s has %d, which is outside the model's vocabulary of %d; was the data tokenized for another model?"
	for i, id := range e.ids {
		if id < 0 || id >= vocab {
			return fmt.Errorf(outside, idsColumn, id, vocab)
		}
		if label := labels[i]; label != Ignored && (label < 0 || label >= vocab) {
			return fmt.Errorf(outside, labelsColumn, label, vocab)
		}
	}
	return nil
}

// size counts the tokens that fit in a row, and the targets among them.
func (e *example) size(seq int) (tokens, targets int32) {
	used := e.allLabels()[:min(len(e.ids), seq)]
	for i := 1; i < len(used); i++ {
		if used[i] != Ignored {
			targets++
		}
	}
	return int32(len(used)), targets
}

// digestFactor is odd, so multiplying by it loses nothing. Checkpoints keep digests, so their formulas must not change.
const digestFactor = 0x9e3779b97f4a7c15

func (e *example) digest() uint64 {
	sum, labels := uint64(len(e.ids)), e.allLabels()
	for i, id := range e.ids {
		sum = bits.RotateLeft64((sum^uint64(id)^uint64(labels[i])<<32)*digestFactor, 29)
	}
	return sum
}

// appendRecord writes the number of tokens, and then each id and its label's difference from it, as varints.
func appendRecord(record []byte, e *example) []byte {
	record = binary.AppendVarint(record, int64(len(e.ids)))
	labels := e.allLabels()
	for i, id := range e.ids {
		record = binary.AppendVarint(binary.AppendVarint(record, id), labels[i]-id)
	}
	return record
}

func decodeRecord(record []byte, e *example) error {
	next := func() int64 {
		x, size := binary.Varint(record)
		record = record[max(size, 0):]
		return x
	}
	e.ids, e.labels, e.hasLabels = e.ids[:0], e.labels[:0], true
	for range next() {
		id := next()
		e.ids, e.labels = append(e.ids, id), append(e.labels, id+next())
	}
	return nil
}
