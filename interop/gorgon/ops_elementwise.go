package gorgon

import (
	"math"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
)

// unaries and binaries go by the symbols that Gorgonia prints.
var unaries = map[string]func(x graph.Value) graph.Value{
	"abs": graph.Value.Abs, "neg": graph.Value.Neg, "sqrt": graph.Value.Sqrt,
	"sin": graph.Value.Sin, "cos": graph.Value.Cos, "exp": graph.Value.Exp, "ln": graph.Value.Log,
	"tanh": graph.Value.Tanh, "sigmoid": graph.Value.Sigmoid,
	"sign": sign, "floor": floor, "log1p": log1p,

	"ceil":     func(x graph.Value) graph.Value { return floor(x.Neg()).Neg() },
	"log2":     func(x graph.Value) graph.Value { return x.Log().Scale(math.Log2E) },
	"square":   func(x graph.Value) graph.Value { return x.Mul(x) },
	"cube":     func(x graph.Value) graph.Value { return x.Mul(x).Mul(x) },
	"inv":      func(x graph.Value) graph.Value { return like(x, 1).Div(x) },
	"invSqrt":  func(x graph.Value) graph.Value { return like(x, 1).Div(x.Sqrt()) },
	"softplus": func(x graph.Value) graph.Value { return x.Maximum(like(x, 0)).Add(log1p(x.Abs().Neg().Exp())) },
	// This form does not cancel near 0.
	"expm1": func(x graph.Value) graph.Value { return x.Scale(0.5).Tanh().Mul(x.Exp().Shift(1)) },
}

var binaries = map[string]func(x, y graph.Value) graph.Value{
	"+": graph.Value.Add, "-": graph.Value.Sub, "⊙": graph.Value.Mul, "÷": graph.Value.Div, "^": graph.Value.Pow,
	"<": graph.Value.Less, "<=": graph.Value.AtMost, ">": graph.Value.Greater, ">=": graph.Value.AtLeast,
	"==": graph.Value.Equal,
	"!=": func(x, y graph.Value) graph.Value { return x.Equal(y).Not() },
}

func operator[F any](c call, table map[string]F) F {
	symbol, _, _ := strings.Cut(c.node.Op().String(), " ")
	f, ok := table[symbol]
	if !ok {
		c.refuse("the operator %q is unknown", symbol)
	}
	return f
}

func unary(c call) graph.Value { return operator(c, unaries)(c.aligned(0)) }

func binary(c call) graph.Value { return operator(c, binaries)(c.aligned(0), c.aligned(1)) }

// minBetween and maxBetween give the gradient of a tie to the first operand, as Gorgonia does.
func minBetween(c call) graph.Value {
	x, y := c.aligned(0), c.aligned(1)
	return y.Less(x).Select(y, x)
}

func maxBetween(c call) graph.Value {
	x, y := c.aligned(0), c.aligned(1)
	return y.Greater(x).Select(y, x)
}

func like(x graph.Value, number float64) graph.Value { return x.Builder().Scalar(x.DType(), number) }

func sign(x graph.Value) graph.Value {
	zero := like(x, 0)
	return x.Greater(zero).Cast(x.DType()).Sub(x.Less(zero).Cast(x.DType()))
}

func floor(x graph.Value) graph.Value {
	const allWhole = 1 << 52 // from here on floats have no fraction
	x = x.Detach()
	truncated := x.Cast(graph.I64).Cast(x.DType())
	return x.Abs().Less(like(x, allWhole)).Select(truncated.Sub(x.Less(truncated).Cast(x.DType())), x)
}

// log1p adds back, to first order, what rounding 1 + x loses.
func log1p(x graph.Value) graph.Value {
	rounded := x.Shift(1)
	lost := x.Sub(rounded.Shift(-1)).Div(rounded).Detach()
	return rounded.Log().Add(lost.IsFinite().Select(lost, like(x, 0)))
}
