package cuda

import (
	"iter"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lower"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
	"github.com/lockstep-ml/lockstep/internal/runtime/cuda/kernels"
)

const (
	// Fewer launches than leastBatch save too little to pay for compiling a kernel of their own.
	leastBatch = 8
	// mostBatch bounds the work of proving a batch's members independent.
	mostBatch = 256
)

// batches cuts a block into single instructions and runs of elementwise launches that may go at
// once, such as an optimizer's, and yields each with its position.
func batches(instrs []lower.Instr) iter.Seq2[int, []lower.Instr] {
	return func(yield func(int, []lower.Instr) bool) {
		for start := 0; start < len(instrs); {
			length := independentRun(instrs[start:min(start+mostBatch, len(instrs))])
			if length < leastBatch {
				length = 1
			}
			if !yield(start, instrs[start:start+length]) {
				return
			}
			start += length
		}
	}
}

// independentRun counts the leading elementwise launches of one stream of which none touches what another writes.
func independentRun(instrs []lower.Instr) int {
	var read, written []lower.Span
	touches := func(operands []lower.Operand, spans []lower.Span) bool {
		return slices.ContainsFunc(operands, func(o lower.Operand) bool {
			own := o.Span()
			return slices.ContainsFunc(spans, func(s lower.Span) bool { return own.Offset < s.End() && s.Offset < own.End() })
		})
	}
	for i, in := range instrs {
		if in.Kind != lower.Launch || in.Node.Op.Class != ir.Elementwise || in.Stream != instrs[0].Stream ||
			touches(in.In, written) || touches(in.Out, written) || touches(in.Out, read) {
			return i
		}
		for _, o := range in.In {
			read = append(read, o.Span())
		}
		for _, o := range in.Out {
			written = append(written, o.Span())
		}
	}
	return len(instrs)
}

// bindBatch has the first slot launch the whole batch.
func (b *binder) bindBatch(batch []lower.Instr, afterLaunch bool, slots []action) {
	located := make([]*lower.Instr, len(batch))
	for i := range batch {
		located[i], slots[i] = b.memory.locate(&batch[i]), func(driver.Stream) error { return nil }
	}
	b.tasks.Go(func() (err error) {
		launches := kernels.Batch(located, b.target)
		launches[0].Awaits = afterLaunch
		slots[0], err = b.compiler.bind(launches...)
		return blame(&batch[0], err)
	})
}
