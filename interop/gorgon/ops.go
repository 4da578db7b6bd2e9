package gorgon

import (
	"math"

	"github.com/lockstep-ml/lockstep/graph"
)

// rules trace a node, by its kind of op. The importer brings the result to the node's dtype and shape.
// The ops that only gorgonia.Grad makes are here too, so that its nodes import like any others.
var rules = map[string]func(call) graph.Value{
	"gorgonia.constantScalar":    constant,
	"gorgonia.constantTensor":    constant,
	"gorgonia.randomOp":          random,
	"gorgonia.sizeOp":            sizeOf,
	"gorgonia.Iop":               first,
	"gorgonia.dtConvOp":          first,
	"gorgonia.elemUnaryOp":       unary,
	"gorgonia.elemBinOp":         binary,
	"gorgonia.minBetween":        minBetween,
	"gorgonia.maxBetween":        maxBetween,
	"gorgonia.linAlgBinOp":       product,
	"gorgonia.tensordotOp":       tensordot,
	"gorgonia.sumOp":             sum,
	"gorgonia.maxOp":             maximum,
	"gorgonia.softmaxOp":         softmax,
	"gorgonia.softmaxDiffOp":     softmaxGradient,
	"gorgonia.dropoutOp":         dropout,
	"gorgonia.dropoutDiffOp":     dropoutGradient,
	"gorgonia.reshapeOp":         first,
	"gorgonia.transposeOp":       transpose,
	"gorgonia.concatOp":          concat,
	"gorgonia.repeatOp":          repeat,
	"gorgonia.atOp":              at,
	"gorgonia.sliceOp":           slice,
	"gorgonia.sliceIncrOp":       sliceGradient,
	"gorgonia.byIndicesOp":       byIndices,
	"gorgonia.byIndicesOpDiffOp": byIndicesGradient,
	kindOf(collective{}):         communicate,
}

const (
	maxConstant = 1 << 16 // what graph.Builder.Const holds
	maxTrials   = 1 << 10 // each takes a random number for every element
)

func first(c call) graph.Value { return c.in(0) }

func sizeOf(c call) graph.Value {
	size := 1
	if shape := c.operands[0].Shape(); len(shape) > 0 {
		size = shape[setting[int](c, "axis")]
	}
	return c.b.Scalar(c.dtype, float64(size))
}

func constant(c call) graph.Value {
	if elements(c.shape) > maxConstant {
		c.b.Fail("a constant of shape %v has more than %d elements; make it a variable with gorgonia.NodeFromAny",
			c.shape, maxConstant)
	}
	values, err := numbers(c.node.Value())
	c.check(err)
	return c.b.Const(c.dtype, c.shape, values)
}

// The values of a randomOp's field "which".
const (
	uniform = iota
	gaussian
	binomial
)

func random(c call) graph.Value {
	a, b := setting[float64](c, "a"), setting[float64](c, "b")
	draw := func(shape ...int) graph.Value { return c.b.Uniform(shape, graph.Layout{}).Cast(c.dtype) }
	switch setting[byte](c, "which") {
	case uniform:
		return draw(c.shape...).Scale(b - a).Shift(a)
	case gaussian: // the Box-Muller transform
		radius := draw(c.shape...).Neg().Shift(1).Log().Scale(-2).Sqrt()
		return radius.Mul(draw(c.shape...).Scale(2 * math.Pi).Cos()).Scale(b).Shift(a)
	case binomial:
		if a >= 1 && a <= maxTrials {
			trials := draw(append([]int{int(a)}, c.shape...)...)
			return trials.Less(like(trials, b)).Cast(c.dtype).Sum(0)
		}
	}
	c.refuse("only uniform, Gaussian and binomial numbers are drawn, the last with 1 to %d trials", maxTrials)
	return graph.Value{}
}

// dropRate is 0 after gorgonia.TrainModeOp.SetTraining(false).
func dropRate(c call) float64 {
	if !setting[bool](c, "isTraining") {
		return 0
	}
	return setting[float64](c, "probability")
}

func dropout(c call) graph.Value { return c.in(0).Dropout(dropRate(c)) }

// dropoutGradient scales by the share that is kept, as the forward op does. Gorgonia uses the share that is dropped.
func dropoutGradient(c call) graph.Value {
	y, dy, rate := c.aligned(1), c.aligned(2), dropRate(c)
	if rate == 0 {
		return dy
	}
	return y.Equal(like(y, 0)).Select(like(y, 0), dy.Scale(1/(1-rate)))
}
