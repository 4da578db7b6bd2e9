package main

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/examples"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// noToken is the value of --end-of-text when it is not given.
const noToken = -1

// A dataset is a stream of tokens, or a set of examples. A position in it counts tokens, or examples.
type dataset struct {
	tokens   *tokens.Data
	examples *examples.Set
	// endOfText is the id after which a packed step sees a border in the tokens, or noToken.
	endOfText int32
}

func isRandom(source string) bool { return strings.EqualFold(source, "random") }

func (t *training) openData(source string, seed uint64) (d dataset, err error) {
	d.endOfText = t.endOfText
	switch vocabulary := int64(t.model.Vocabulary()); {
	case isRandom(source):
		d.tokens = tokens.Random(vocabulary, seed)
	case examples.Matches(source):
		d.examples, err = examples.Open(source, vocabulary, t.step.Seq)
	default:
		d.tokens, err = tokens.Open(source, vocabulary)
	}
	return d, err
}

// unit names what length and positions count.
func (d dataset) unit() string {
	if d.examples != nil {
		return "examples"
	}
	return "tokens"
}

func (d dataset) length() int64 {
	if d.examples != nil {
		return d.examples.Len()
	}
	return d.tokens.Len()
}

func (d dataset) digest() (uint64, error) {
	if d.examples != nil {
		return d.examples.Digest(), nil
	}
	return d.tokens.Digest()
}

// commonFile names a file that is in both, or is empty if there is none.
func (d dataset) commonFile(other dataset) string {
	switch {
	case d.examples != nil && other.examples != nil:
		return d.examples.CommonFile(other.examples)
	case d.tokens != nil && other.tokens != nil:
		return d.tokens.CommonFile(other.tokens)
	}
	return ""
}

func (d dataset) close() {
	if d.examples != nil {
		d.examples.Close()
	} else if d.tokens != nil {
		d.tokens.Close()
	}
}

// batchAt reads some rows of the batch at a position. Only a packed one has positions. After an error, its ids are in
// the vocabulary but mean nothing.
func (d dataset) batchAt(step nn.Step, o tokens.Order, position int64, rows []int) (*batch, error) {
	if d.examples != nil {
		b, err := d.examples.Batch(examples.Order{Rows: step.Batch, Shuffle: o.Shuffle, Seed: o.Seed}, position, rows)
		return &b, err
	}
	seq, whole, size := step.Seq, int64(step.Batch)*int64(step.Seq), len(rows)*step.Seq
	b := &batch{Inputs: make([]int32, size), Targets: make([]int32, size), Counted: whole, Next: position + whole}
	var err error
	for i := 0; err == nil && i < len(rows); i++ {
		err = d.tokens.Batch(o, position+int64(rows[i])*int64(seq), b.Inputs[i*seq:][:seq], b.Targets[i*seq:][:seq])
	}
	if step.Packed {
		b.Positions = make([]int32, size)
	}
	for i := range b.Positions {
		if i%seq > 0 && b.Inputs[i-1] != d.endOfText {
			b.Positions[i] = b.Positions[i-1] + 1
		}
	}
	return b, err
}

// settleEpochs turns --epochs into steps, for a run that stands at a step and a position in the data. The steps
// before may have had another size.
func (t *training) settleEpochs(step, position int64) error {
	switch {
	case t.epochs == 0:
		return nil
	case isRandom(t.dataSource):
		return errors.New("--epochs needs data that ends, and random data does not; use --steps")
	case t.data.examples != nil:
		t.steps = step + t.data.examples.StepsLeft(t.exampleOrder(), position, t.epochs)
	default:
		left := max(float64(t.epochs)*float64(t.data.length())-float64(position), 0)
		t.steps = step + int64(math.Ceil(left/float64(t.step.Batch*t.step.Seq)))
	}
	return t.rate.settle(t.steps)
}

func (t *training) exampleOrder() examples.Order {
	return examples.Order{Rows: t.step.Batch, Shuffle: t.shuffle, Seed: t.seed}
}

// sayOfData says how full the rows are, and what is doubtful about the data.
func (t *training) sayOfData() {
	if !t.speaks() {
		return // Counting the steps takes a while.
	}
	if set := t.data.examples; set != nil {
		steps := set.Steps(t.exampleOrder(), 1)
		t.say("An epoch packs %s into %s, whose rows are %s full", counted(int(set.Len()), "example"), counted(int(steps), "step"),
			percent(float64(set.Tokens), float64(steps)*float64(t.step.Batch*t.step.Seq)))
	} else if t.weights != nil && t.data.tokens.IsText() && t.model.Vocabulary() > 256 {
		t.say("warning: %s is read as a token for each byte, but the loaded weights expect their own tokenizer; "+
			"tokenize it into a .bin file", t.dataSource)
	}
	t.warnOfExamples("data", t.data.examples)
	t.warnOfExamples("val-data", t.validation.data.examples)
}

func (t *training) warnOfExamples(flag string, set *examples.Set) {
	if set == nil {
		return
	}
	if set.Cut > 0 {
		t.say("warning: --%s has %s longer than --seq, and the ends are cut off", flag, counted(int(set.Cut), "example"))
	}
	if set.Padded {
		t.say("warning: --%s has an attention_mask with zeros, which is ignored, so padding counts as text; tokenize without padding", flag)
	}
	if set.Prepacked {
		t.say("warning: --%s has seq_lengths, which is ignored, so the examples of a row attend to one another; write them without packing", flag)
	}
	if set.UnusedMask != "" {
		t.say("warning: --%s has %s, which is ignored, so every token is a target; "+
			"to leave tokens out of the loss, give them -100 in a column named labels", flag, set.UnusedMask)
	}
}

// describe is what ranks compare of their data.
func (d dataset) describe(digest int64) string {
	if digest == randomDigest {
		return "random"
	}
	compared := "ids"
	if d.tokens != nil && d.length() > tokens.MaxDigestTokens {
		compared = "sampled ids"
	}
	return fmt.Sprintf("of %d %s whose %s have the digest %016x", d.length(), d.unit(), compared, uint64(digest))
}
