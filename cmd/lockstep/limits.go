package main

import (
	"errors"
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/nn"
)

const (
	// maxSeq is the last position that an f32 holds exactly, as rotary angles need.
	maxSeq = 1 << 24
	// maxBatch and maxRankTokens keep the numbers of sequences, and of a rank's rows, within an i32.
	maxBatch      = math.MaxInt32
	maxRankTokens = math.MaxInt32
)

// checkLimits refuses sizes that no layout could run.
func (j *jobFlags) checkLimits() error {
	switch {
	case j.batch > maxBatch:
		return fmt.Errorf("--batch %d is past the limit of %d sequences", j.batch, maxBatch)
	case j.seq > maxSeq:
		return fmt.Errorf("--seq %d is past the limit of %d tokens", j.seq, maxSeq)
	case j.expertChunks > ir.MaxExchangeChunks:
		return fmt.Errorf("--expert-chunks %d is past the limit of %d", j.expertChunks, ir.MaxExchangeChunks)
	}
	return nil
}

// checkShare refuses a batch that does not divide among the ranks, or that leaves one of them too much.
func (j *jobFlags) checkShare(s nn.Step) error {
	shape, err := s.InputShape()
	if err != nil {
		return fmt.Errorf("%s: %w", j.sizes(), err)
	}
	sharers := s.Mesh.Ranks() / s.Mesh.Size("pp") / s.Mesh.Size("tp")
	if tokens := shape[1] * shape[2] / sharers; tokens > maxRankTokens {
		return fmt.Errorf("%s: a rank would take %d tokens at a time, past the limit of %d; give a smaller --micro-batch",
			j.sizes(), tokens, maxRankTokens)
	}
	return nil
}

// blameFlags says which flags an error from tracing a built-in model is about. They take the place of
// any line of the model's source that it names, since the user did not write that line.
func (j *jobFlags) blameFlags(err error) error {
	if traced, ok := errors.AsType[*ir.Error](err); ok {
		err = errors.New(traced.Message)
	}
	if err != nil {
		err = fmt.Errorf("--model %s with %s: %w", j.model, j.sizes(), err)
	}
	return err
}

// sizes repeats the flags that decide how large a step's tensors are.
func (j *jobFlags) sizes() string {
	text := fmt.Sprintf("--batch %d --seq %d", j.batch, j.seq)
	if j.microBatch > 0 {
		text += fmt.Sprint(" --micro-batch ", j.microBatch)
	}
	if j.mesh != "" {
		text += " --mesh " + j.mesh
	}
	return text
}
