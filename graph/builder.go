package graph

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Builder records one program. It and its values serve only during the call that Trace gave it to,
// and on that goroutine.
type Builder struct {
	ir        *ir.Builder
	noDropout bool
}

// here is the builder, set to the caller's line.
func (b *Builder) here() *ir.Builder {
	b.ir.Pos = callerPosition()
	return b.ir
}

func (b *Builder) wrap(v *ir.Value) Value { return Value{b, v} }

func (b *Builder) wrapAll(values []*ir.Value) []Value {
	out := make([]Value, len(values))
	for i, v := range values {
		out[i] = Value{b, v}
	}
	return out
}

func (b *Builder) unwrap(values ...Value) []*ir.Value {
	out := make([]*ir.Value, len(values))
	for i, x := range values {
		switch {
		case x.b == nil:
			b.ir.Fail("a Value is used before it is set")
		case x.b.ir != b.ir:
			b.ir.Fail("a Value from another trace is used; the traced function runs once for each distinct rank")
		}
		out[i] = x.v
	}
	return out
}

// Mesh is the mesh that the program is traced on.
func (b *Builder) Mesh() Mesh { return publicMesh(b.ir.Mesh()) }

// Fail ends the trace with an error at the caller's line.
func (b *Builder) Fail(format string, args ...any) { b.here().Fail(format, args...) }

// Coordinate is this rank's position on an axis, for Go code to branch on. The function is then
// traced once for each position, so prefer RunTimeCoordinate where only data depends on it.
func (b *Builder) Coordinate(axis string) int { return b.here().Position(b.ir.Axes(axis)) }

// Rank is like Coordinate, for the whole mesh.
func (b *Builder) Rank() int { return b.ir.Position(b.ir.Mesh().All()) }

// RunTimeCoordinate is each rank's position on the axes, as an i64 scalar. All ranks share the program.
func (b *Builder) RunTimeCoordinate(axes ...string) Value {
	return b.wrap(b.here().Coord(b.ir.Axes(axes...)))
}

// Input declares a tensor that the caller sets before a step.
func (b *Builder) Input(name string, d DType, shape []int, l Layout) Value {
	return b.wrap(b.here().Declare(ir.Input, ir.NameAttrs{Name: name}, b.typeOf(d, shape, l)))
}

// An Init says how state starts. The zero Init is zeros.
type Init struct{ mean, std float64 }

// Normal draws each element from the seed, the state's name and the element's global index, so
// that the values do not depend on the mesh.
func Normal(mean, std float64) Init { return Init{mean, std} }

// Constant starts every element at x.
func Constant(x float64) Init { return Init{mean: x} }

// State declares a tensor that lasts from step to step, such as a parameter.
func (b *Builder) State(name string, d DType, shape []int, l Layout, init Init) Value {
	return b.wrap(b.here().Declare(ir.State, ir.StateAttrs{Name: name, Mean: init.mean, Std: init.std}, b.typeOf(d, shape, l)))
}

// Update replaces a state with x when the step ends, resharding or reducing x if need be.
func (b *Builder) Update(state, x Value) {
	g, in := b.here(), b.unwrap(state, x)
	if in[0].Node.Op != ir.State {
		g.Fail("update: only a value that State returned can be updated")
	}
	g.Update(in[0].Node.Name(), in[1])
}

// Output makes x readable by name after a step. A partial sum is reduced.
func (b *Builder) Output(name string, x Value) { b.here().Output(name, b.unwrap(x)[0]) }

// Scalar is a constant with no dimensions.
func (b *Builder) Scalar(d DType, x float64) Value { return b.wrap(b.here().Scalar(ir.DType(d), x)) }

// Const is a constant of up to 65,536 elements, given in row-major order.
func (b *Builder) Const(d DType, shape []int, values []float64) Value {
	return b.wrap(b.here().Declare(ir.Const, ir.ConstAttrs{Values: slices.Clone(values)}, b.typeOf(d, shape, Layout{})))
}

// Iota is the tensor in which each element is its own index along dim.
func (b *Builder) Iota(d DType, shape []int, l Layout, dim int) Value {
	if dim < 0 {
		dim += len(shape)
	}
	return b.wrap(b.here().Declare(ir.Iota, ir.IotaAttrs{Dim: dim}, b.typeOf(d, shape, l)))
}

// Uniform draws f32 numbers from [0, 1), anew at each step. They do not depend on the mesh.
func (b *Builder) Uniform(shape []int, l Layout) Value {
	return b.wrap(b.here().Draw(b.typeOf(F32, shape, l), ir.RandomAttrs{}))
}

// Grad is the gradient of a scalar loss with respect to each value. A loss that differs between
// ranks stands for its sum over them.
//
// A gradient is laid out like its value, except that where the value is replicated it may be a
// partial sum. That is reduced wherever it is first needed whole. Where ranks branch, one that does
// not use a value adds zeros to the others' gradient.
//
// A gradient crosses the Send and Recv pairs traced since the last Grad, and in Accumulate only those
// of the body. What an earlier Recv gave counts as a constant.
func (b *Builder) Grad(loss Value, of ...Value) []Value {
	return b.wrapAll(b.here().Grad(b.unwrap(loss)[0], b.unwrap(of...)))
}

// Unreached reports whether a result of Grad is zeros because the loss does not depend on the value at all.
// PyTorch's gradient is None in that case, and its optimizers leave the parameter alone.
func (b *Builder) Unreached(gradient Value) bool { return b.here().Unreached(b.unwrap(gradient)[0]) }

// Accumulate sums what body returns for each index from 0 to count-1, which it gets as an i64
// scalar. It is the loop over micro-batches: body is traced at most three times, whatever the
// count, so it must not count its own calls. The sums have the terms' dtypes: cast 16-bit terms to f32.
// Loops do not nest, and gradients are taken inside them.
func (b *Builder) Accumulate(count int, body func(index Value) []Value) []Value {
	return b.wrapAll(b.here().Loop(int64(count), func(index *ir.Value) []*ir.Value { return b.unwrap(body(b.wrap(index))...) }))
}

// Layer names what f traces as one unit of recomputation, such as a transformer's block.
func (b *Builder) Layer(name string, f func()) {
	b.ir.InLayer(name, f)
}

// Transient has what f traces made again for the backward pass, never kept for it. This is how a
// gathered parameter is freed after use.
func (b *Builder) Transient(f func()) { within(&b.ir.Transient, true, f) }

// FP8 has the matmuls that f traces round their factors to 8 bits: e4m3, and e5m2 for the gradients, each tensor at a scale
// that fits its largest element. Factors and results stay bf16 values, and the factors must be matrices. Experts' products count too.
func (b *Builder) FP8(f func()) { within(&b.ir.FP8, true, f) }

// OnStream pins what f traces to the named stream, where it runs in the order traced. The main
// stream is "compute". Events between streams are inserted.
func (b *Builder) OnStream(name string, f func()) { within(&b.ir.Stream, name, f) }

// WithoutDropout turns off the dropout in what f traces, attention's included, as evaluation needs.
func (b *Builder) WithoutDropout(f func()) { within(&b.noDropout, true, f) }

// DropoutRate is p, or 0 inside WithoutDropout. It serves dropout that is written by hand.
func (b *Builder) DropoutRate(p float64) float64 {
	if b.noDropout {
		return 0
	}
	return p
}

func within[T any](setting *T, value T, f func()) {
	outer := *setting
	*setting = value
	f()
	*setting = outer
}
