package examples

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/tokens"
)

// Padding is the position of the tokens that complete a row.
const Padding = -1

// An Order says which examples make up the steps of a run.
type Order struct {
	// Rows is the rows in a step.
	Rows int
	// Shuffle takes the examples in a new random order in each epoch, drawn from Seed.
	Shuffle bool
	Seed    uint64
}

// place packs the step that follows so many examples of the run. It tells put the number of each example and where
// it starts, and returns the position after the step. A step ends with its epoch.
func (s *Set) place(o Order, position int64, put func(number, row, column int)) int64 {
	row, column := 0, 0
	for end := (position/s.Len() + 1) * s.Len(); position < end; position++ {
		number := int(position % s.Len())
		if o.Shuffle {
			number = int(tokens.Shuffled(position, s.Len(), o.Seed))
		}
		length := int(s.lengths[number])
		if column+length > s.seq {
			row, column = row+1, 0
		}
		if row == o.Rows {
			break
		}
		put(number, row, column)
		column += length
	}
	return position
}

// Steps counts the steps of a run's first epochs.
func (s *Set) Steps(o Order, epochs int64) (steps int64) {
	if !o.Shuffle && epochs > 1 {
		return epochs * s.Steps(o, 1)
	}
	known := len(s.epochSteps[o])
	counts := append(s.epochSteps[o], make([]int64, max(int(epochs)-known, 0))...)
	inParallel(len(counts)-known, func(i int) error {
		epoch := int64(known + i)
		counts[epoch] = s.stepsUntil(o, epoch*s.Len(), epoch+1)
		return nil
	})
	s.epochSteps[o] = counts
	for _, count := range counts[:epochs] {
		steps += count
	}
	return steps
}

// StepsLeft counts the steps from a position to the end of a run's first epochs.
func (s *Set) StepsLeft(o Order, position, epochs int64) int64 {
	if position/s.Len() >= epochs {
		return 0
	}
	begun := (position + s.Len() - 1) / s.Len()
	return s.stepsUntil(o, position, begun) + s.Steps(o, epochs) - s.Steps(o, begun)
}

// stepsUntil counts the steps from a position to the start of an epoch.
func (s *Set) stepsUntil(o Order, position, epoch int64) (steps int64) {
	for ; position < epoch*s.Len(); steps++ {
		position = s.place(o, position, func(_, _, _ int) {})
	}
	return steps
}

// A Batch is some of the rows of a step. A token's target is the next one's label, or Ignored. Its position counts
// from 0 in its example, or is Padding.
type Batch struct {
	Inputs, Targets, Positions []int32
	// Counted is the number of targets in the whole step, and Next the position in the data that follows it.
	Counted, Next int64
}

// Batch gives the rows, in rising order, of the step that follows so many examples of the run. It reads no others.
// After an error the rows are valid, but incomplete.
func (s *Set) Batch(o Order, position int64, rows []int) (b Batch, err error) {
	size := len(rows) * s.seq
	b = Batch{Inputs: make([]int32, size), Targets: slices.Repeat([]int32{Ignored}, size), Positions: slices.Repeat([]int32{Padding}, size)}
	var e example
	b.Next = s.place(o, position, func(number, row, column int) {
		p, i := s.find(number)
		b.Counted += int64(p.Targets[i])
		own, wanted := slices.BinarySearch(rows, row)
		if !wanted || err != nil {
			return
		}
		err = s.read(number, &e)
		if err == nil {
			b.put(own*s.seq+column, e.ids[:s.lengths[number]], e.allLabels())
		}
	})
	return b, err
}

func (b *Batch) put(start int, ids, labels []int64) {
	for i, id := range ids {
		b.Inputs[start+i], b.Positions[start+i] = int32(id), int32(i)
		if i+1 < len(ids) {
			b.Targets[start+i] = int32(labels[i+1])
		}
	}
}
