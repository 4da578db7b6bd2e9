package graph

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/pipeline"
)

// A Schedule is the order in which the stages of a pipeline take their micro-batches.
type Schedule uint8

// The schedules; docs/pipelines.md compares them.
const (
	// OneForwardOneBackward starts each backward pass as early as it can, so a stage keeps the
	// activations of only as many micro-batches as there are stages from it to the end.
	OneForwardOneBackward = Schedule(pipeline.OneForwardOneBackward)
	// GPipe runs every forward pass first, and keeps the activations of them all.
	GPipe = Schedule(pipeline.GPipe)
	// ZeroBubble sends each input gradient ahead, and computes weight gradients where a stage would wait.
	ZeroBubble = Schedule(pipeline.ZeroBubble)
)

// A Part is a piece of a model that is never cut, such as a transformer's block. It gets the number of
// the micro-batch as an i64 scalar, and the results of the part before it. The first gets none, and the
// last returns the loss alone. It may also use any value that was made before the pipeline.
//
// A part is called more than once, and not on every rank, so it must do nothing but trace.
type Part func(index Value, in []Value) []Value

// PipelineOptions shape a Pipeline.
type PipelineOptions struct {
	// Axis is the mesh axis whose coordinates are the stages.
	Axis         string
	MicroBatches int
	Schedule     Schedule
	// Interleave is how many separate runs of parts, or chunks, each stage gets; 0 stands for 1.
	Interleave int
}

// A Pipeline is a model's parts dealt to stages, as the rank being traced sees it.
type Pipeline struct {
	b     *Builder
	stage *ir.PipelineStage
}

// Pipeline cuts the parts into chunks of about equal cost. The traced function then runs once for each
// stage, whose program leaves out the states that only other stages' parts read. A job has one pipeline.
func (b *Builder) Pipeline(o PipelineOptions, parts ...Part) *Pipeline {
	g, model := b.here(), make([]ir.ModelPart, len(parts))
	for i, part := range parts {
		if part == nil {
			g.Fail("pipeline: part %d is nil", i)
		}
		model[i] = func(index *ir.Value, in []*ir.Value) []*ir.Value {
			return b.unwrap(part(b.wrap(index), b.wrapAll(in))...)
		}
	}
	shape := pipeline.Shape{Schedule: pipeline.Schedule(o.Schedule), Interleave: cmp.Or(o.Interleave, 1), MicroBatches: o.MicroBatches}
	return &Pipeline{b, g.Cut(g.Part(o.Axis), shape, model)}
}

// Holders lists, ascending, the stages whose parts read a state. Several hold a tied weight.
func (p *Pipeline) Holders(state Value) []int {
	p.b.here()
	return slices.Clone(p.stage.Holders(p.b.unwrap(state)[0]))
}

// Reaches reports whether the gradient of the loss gets to a state, on any stage. It does not if every path
// from the state to the loss passes through Detach or through integers, or if there is no path.
func (p *Pipeline) Reaches(state Value) bool {
	p.b.here()
	return p.stage.Reaches(p.b.unwrap(state)[0])
}

// Accumulate is the loop over micro-batches. For each of this stage's chunks it traces the parts, and then
// calls backward, which must call grad once for the gradients of the loss that it wants. Each is traced
// once, whatever the number of micro-batches.
//
// The results are sums over the micro-batches: of what backward returns, chunk after chunk, and of the
// loss, which is an f32 zero on all stages but the last.
func (p *Pipeline) Accumulate(backward func(grad func(of ...Value) []Value) []Value) (sums []Value, loss Value) {
	b := p.b
	b.here()
	totals, total := p.stage.Accumulate(func(grad func([]*ir.Value) []*ir.Value) []*ir.Value {
		return b.unwrap(backward(func(of ...Value) []Value {
			b.here()
			return b.wrapAll(grad(b.unwrap(of...)))
		})...)
	})
	return b.wrapAll(totals), p.lossOrZero(total)
}

// Forward takes the place of Accumulate where no gradient is wanted, and gives the same sum of the loss.
func (p *Pipeline) Forward() (loss Value) {
	p.b.here()
	_, total := p.stage.Accumulate(nil)
	return p.lossOrZero(total)
}

// Sum is the sum of a part's value over all micro-batches, to be read on this stage once Accumulate or Forward
// has returned. Call it in the part, but not in the trial calls that Builder.Pipeline makes before it returns.
func (p *Pipeline) Sum(term Value) Value {
	p.b.here()
	return p.b.wrap(p.stage.Sum(p.b.unwrap(term)[0]))
}

func (p *Pipeline) lossOrZero(loss *ir.Value) Value {
	if loss == nil {
		return p.b.Scalar(F32, 0)
	}
	return p.b.wrap(loss)
}

// SumShared is the sum of x, such as a state's gradient, over the stages that hold the state. They all
// get the same bits, and must call it for their states in the same order.
func (p *Pipeline) SumShared(state, x Value) Value {
	p.b.here()
	in := p.b.unwrap(state, x)
	return p.b.wrap(p.stage.SumShared(in[0], in[1]))
}
