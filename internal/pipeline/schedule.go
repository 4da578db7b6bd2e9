// Package pipeline works out, with no graph at hand, where to cut a model and in what order each stage
// computes, sends and receives. Its answers are plain data; the check proves them like any other job.
package pipeline

import (
	"fmt"
	"slices"
)

// MaxForwards bounds stages × chunks of a stage × micro-batches.
const MaxForwards = 1 << 18

// A Schedule is a family of orders.
type Schedule uint8

// The schedules.
const (
	// OneForwardOneBackward is PipeDream-Flush, and with several chunks Megatron's interleaved form of it
	// (Narayanan et al., 2021).
	OneForwardOneBackward Schedule = iota
	// GPipe runs every forward pass before any backward pass (Huang et al., 2019).
	GPipe
	// ZeroBubble is 1F1B with stage s putting each weight gradient off by s backward passes, which is
	// ZB-H1 (Qi et al., 2024).
	ZeroBubble
)

// A Kind is one of the things that a chunk does for each micro-batch.
type Kind uint8

// The kinds, in an order in which each comes after those whose results it reads.
const (
	ReceiveInput Kind = iota
	ReceiveGradient
	Forward
	SendOutput
	Backward
	SendGradient
	Weights // the weight gradients, where they are apart from Backward
)

func (k Kind) String() string {
	return [...]string{"recv-input", "recv-gradient", "forward", "send-output", "backward", "send-gradient", "weights"}[k]
}

// A Task is a chunk's work of one kind. Each time that it is run, it takes the next micro-batch.
type Task struct {
	Kind  Kind
	Chunk int
}

func (t Task) String() string { return fmt.Sprint(t.Kind, ".", t.Chunk) }

// A Shape sizes a pipeline. The model is cut into Stages × Interleave chunks, which are dealt to the
// stages in turn.
type Shape struct {
	Schedule                         Schedule
	Stages, Interleave, MicroBatches int
}

// Validate refuses shapes that have no schedule.
func (s Shape) Validate() error {
	switch {
	case s.Schedule > ZeroBubble:
		return fmt.Errorf("there is no schedule %d", s.Schedule)
	case s.Stages < 2:
		return fmt.Errorf("it needs at least 2 stages, not %d", s.Stages)
	case s.Interleave < 1 || s.MicroBatches < 1:
		return fmt.Errorf("the interleave (%d) and the count of micro-batches (%d) must be positive", s.Interleave, s.MicroBatches)
	case s.MicroBatches > MaxForwards/s.Stages/s.Interleave:
		return fmt.Errorf("%d stages × interleave %d × %d micro-batches is past the limit of %d",
			s.Stages, s.Interleave, s.MicroBatches, MaxForwards)
	}
	return nil
}

// Chunks is the number of pieces that the model is cut into.
func (s Shape) Chunks() int { return s.Stages * s.Interleave }

// StageOf is the stage that runs a chunk.
func (s Shape) StageOf(chunk int) int { return chunk % s.Stages }

// Defers reports whether a chunk has a Weights task. The first has no input gradient to send ahead.
func (s Shape) Defers(chunk int) bool { return s.Schedule == ZeroBubble && chunk > 0 }

// turns lists which of its chunks a stage takes for each forward pass: a round of micro-batches goes
// through one chunk, and then through the next. A round fills the pipeline, so it has at least Stages
// of them if there are as many.
func (s Shape) turns() (turns []int, longestRound int) {
	rounds := max(s.MicroBatches/s.Stages, 1)
	for round := range rounds {
		size := (s.MicroBatches + round) / rounds
		for turn := range s.Interleave {
			turns = append(turns, slices.Repeat([]int{turn}, size)...)
		}
		longestRound = size
	}
	return turns, longestRound
}

// work is the order in which a stage computes.
func (s Shape) work(stage int) (tasks []Task) {
	turns, round := s.turns()
	warmUp := s.Stages - 1 - stage
	if s.Schedule == GPipe {
		warmUp = len(turns)
	} else if s.Interleave > 1 {
		warmUp = min(2*warmUp+(s.Interleave-1)*round, len(turns))
	}
	within := func(i int) bool { return i >= 0 && i < len(turns) }
	backwardChunk := func(i int) int { return (s.Interleave-1-turns[i])*s.Stages + stage }
	for i := range len(turns) + warmUp + stage {
		if within(i) {
			tasks = append(tasks, Task{Forward, turns[i]*s.Stages + stage})
		}
		if i -= warmUp; within(i) {
			tasks = append(tasks, Task{Backward, backwardChunk(i)})
		}
		if i -= stage; within(i) && s.Defers(backwardChunk(i)) {
			tasks = append(tasks, Task{Weights, backwardChunk(i)})
		}
	}
	return tasks
}
