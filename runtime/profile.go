package runtime

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/runtime/internal/cuda"
)

// A Timing is what one launch of a step took on the GPU.
type Timing struct {
	// Op is the op's name, and Shapes are those of its operands and results on this rank.
	Op, Shapes string
	// Source is the line that it comes from, and Stage is forward, backward or recompute.
	Source, Stage, Stream string
	// Times is how often it runs in a step, and Duration the mean of those runs.
	Times    int64
	Duration time.Duration
	// Flops and Bytes are the arithmetic and the memory traffic of one run.
	Flops, Bytes float64
}

// Profile is Step with a timer on each launch: it updates the state, and Steps counts it. It runs outside
// the step's CUDA graph, and timing adds a few microseconds to each launch. In a Cluster, every process
// calls it.
func (s *Session) Profile(ctx context.Context) ([]Timing, error) {
	if s.gpu == nil {
		return nil, errors.New("only a session on a GPU can be profiled")
	}
	if err := s.beginStep(ctx); err != nil {
		return nil, err
	}
	var measured []cuda.Timing
	err := s.inner.StepBy(ctx, func(variant int) (err error) {
		measured, err = s.gpu.Profile(ctx, variant)
		return s.diagnose(ctx, err)
	})
	if err != nil {
		return nil, err
	}
	streams := s.plan.ProgramOf(s.inner.Ranks()[0]).Streams
	timings := make([]Timing, len(measured))
	for i, m := range measured {
		n := m.Instr.Node
		timings[i] = Timing{
			Op: n.Op.Name, Shapes: shapes(m.Instr), Source: n.Pos, Stage: n.Phase.String(), Stream: streams[m.Instr.Stream],
			Times: m.Times, Duration: m.Duration, Flops: n.Flops(), Bytes: n.Bytes(),
		}
	}
	return timings, nil
}

// shapes leaves out scalar operands, which say little.
func shapes(in *lir.Instr) string {
	list := func(values []*ir.Value) string {
		var words []string
		for _, v := range values {
			if len(v.Local) > 0 || len(values) == 1 {
				words = append(words, strings.ReplaceAll(ir.Mesh{}.Format(ir.Type{DType: v.Type.DType, Shape: v.Local}), " ", ""))
			}
		}
		return strings.Join(words, " ")
	}
	return list(in.Node.In) + " → " + list(in.Node.Out)
}
