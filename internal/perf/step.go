// Package perf holds what the cost model and the simulator tell the rest of the compiler. As public types,
// these could never change.
package perf

import (
	"fmt"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A Step is what one step takes on the ranks of one program.
type Step struct {
	// Seconds is the whole job's step. BubbleSeconds is the part of it in which these ranks wait for
	// those of other programs, or have finished before them.
	Seconds, BubbleSeconds float64
	// CommSeconds sums the collectives' durations; ExposedSeconds is how long compute waits for them.
	CommSeconds, ExposedSeconds float64
	// Flops is the arithmetic of matmuls and attention, without what is recomputed.
	Flops     float64
	Traffic   []Traffic
	Exposures []Exposure // the longest first
	Fallbacks []Fallback
}

// Traffic sums the collectives of one kind on one group. A bucket counts once.
type Traffic struct {
	Op, Group    string
	Count, Bytes int64
}

// An Exposure sums the waits for the collectives that one line causes in one stage.
type Exposure struct {
	Node    *ir.Node // the first of them
	Group   string
	Because string // why it is not hidden
	Count   int64
	Seconds float64
	// Reasons say what each collective is for: one line may insert them for many tensors.
	Reasons []string
}

// shownReasons is how many different tensors an exposure names.
const shownReasons = 3

// Why says what the collectives do, as a clause.
func (e *Exposure) Why() string {
	if len(e.Reasons) == 0 {
		return "it is written by hand, or is the gradient of one that is"
	}
	text := "it " + strings.Join(e.Reasons[:min(len(e.Reasons), shownReasons)], "; ")
	if more := len(e.Reasons) - shownReasons; more > 0 {
		text += fmt.Sprintf("; and does the like for %d more", more)
	}
	return text
}

// A Fallback sums the launches of a slow kernel that stands in for a fast one, for one reason.
type Fallback struct {
	Node        *ir.Node // the first of them
	Kernel, Why string
	Seconds     float64
}

// A Span is a launch, and when it runs in the step.
type Span struct {
	Instr      *lir.Instr
	Start, End float64
}

// A Run is a block running Times times over, each Period seconds after the last. Spans are those of the first.
type Run struct {
	Program, Block int
	Times          int64
	Period         float64
	Spans          []Span
}
