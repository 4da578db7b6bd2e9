// Package optest is one table of cases that covers every op, and the means to hold any backend to it.
//
// A case pairs a few lines of IR with a formula in plain Go. A trial of it picks a mesh, a dtype and,
// from a seed, data and layouts. Results must match the formula, gradients must match its finite
// differences, replicas must agree, and padding must hold zeros.
package optest

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Case is one use of an op.
type Case struct {
	Name string
	// DTypes are all that the case can be traced in.
	DTypes []ir.DType
	// Mesh is set where the case is about one mesh. It then needs all of that mesh's ranks.
	Mesh ir.Mesh

	operands []operand
	build    func(b *tracer, x []*ir.Value) []*ir.Value
	want     func(e env) []tensor
	perRank  bool // every rank has operands of its own
	whole    bool // operands arrive replicated, and the case lays them out itself
}

// Cases is the table.
func Cases() []Case {
	return slices.Concat(elementwiseCases(), leafCases(), shapeCases(), linearCases(), nnCases(), collectiveCases(),
		chainCases(), fusionCases(), routingCases(), fp8Cases())
}

// The sets of dtypes that ops allow.
var (
	floats   = []ir.DType{ir.F32, ir.BF16, ir.F16, ir.F64}
	numbers  = slices.Concat(floats, []ir.DType{ir.I32, ir.I64})
	anyDType = slices.Concat(numbers, []ir.DType{ir.Bool})
)

// grid is the spacing of floating-point data. It lets every dtype hold the data exactly, and the
// terms of partial sums too.
const grid = 1.0 / 32

// An operand describes the data that a case is given.
type operand struct {
	shape []int64
	dtype func(trial ir.DType) ir.DType
	// draw gives the element with the given serial number, which counts through the ranks.
	draw  func(r *rand.Rand, d ir.DType, serial int) float64
	fixed bool // its gradient is not asked for
}

// data is an operand in the trial's dtype, of small numbers of either sign.
func data(shape ...int64) operand {
	return operand{shape: shape, dtype: func(d ir.DType) ir.DType { return d }}.between(-2, 2)
}

// indices is an operand of integers from -1, which is out of range, to most.
func indices(d ir.DType, most int, shape ...int64) operand {
	o := data(shape...).as(d)
	o.draw = func(r *rand.Rand, _ ir.DType, _ int) float64 { return float64(r.IntN(most+2) - 1) }
	return o
}

func (o operand) between(least, most float64) operand {
	o.draw = func(r *rand.Rand, d ir.DType, _ int) float64 { return quantize(d, least+(most-least)*r.Float64()) }
	return o
}

// distinct avoids ties among three, where finite differences do not give the gradient of a maximum.
// It skips zero, which padding holds.
func (o operand) distinct() operand {
	o.draw = func(_ *rand.Rand, d ir.DType, serial int) float64 {
		return quantize(d, float64(1+serial*47%61)*float64(1-serial%2*2)*grid)
	}
	return o
}

// oneOf draws from a list of numbers.
func (o operand) oneOf(choices ...float64) operand {
	o.draw = func(r *rand.Rand, _ ir.DType, _ int) float64 { return choices[r.IntN(len(choices))] }
	return o
}

func (o operand) as(d ir.DType) operand {
	o.dtype = func(ir.DType) ir.DType { return d }
	return o
}

func (o operand) wide() operand {
	o.dtype = ir.Wide
	return o
}

func (o operand) noGrad() operand {
	o.fixed = true
	return o
}

func quantize(d ir.DType, x float64) float64 {
	switch {
	case d == ir.Bool:
		return truth(x > 0)
	case d.IsInt():
		return math.Round(4 * x)
	}
	return math.Round(x/grid) * grid
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

// An env is what a formula sees: one rank's view of the whole operands.
type env struct {
	*Trial
	rank int
	x    []tensor
}

func (t *Trial) envOf(rank int) env {
	e := env{Trial: t, rank: rank}
	for _, s := range t.operands {
		e.x = append(e.x, s.of(rank))
	}
	return e
}

func one[T any](x T) []T { return []T{x} }

// apply is the build function of a case that is a single node.
func apply(op *ir.Op, attrs ir.Attrs) func(*tracer, []*ir.Value) []*ir.Value {
	return func(b *tracer, x []*ir.Value) []*ir.Value { return b.ApplyAll(op, attrs, nil, x...) }
}

// unchanged is the formula of a case that returns its operands.
func unchanged(e env) []tensor { return e.x }
