package ir

import "math"

// The elementwise ops. Operands broadcast as in NumPy and, but for Select's condition, have one dtype.
var (
	Add, Sub, Mul, Div  = declare("add"), declare("sub"), declare("mul"), declare("div")
	Maximum, Minimum    = declare("maximum"), declare("minimum")
	Pow, Neg, Abs       = declare("pow"), declare("neg"), declare("abs")
	Exp, Log, Sqrt      = declare("exp"), declare("log"), declare("sqrt")
	Sin, Cos, Tanh, Erf = declare("sin"), declare("cos"), declare("tanh"), declare("erf")
	Sigmoid             = declare("sigmoid")
	SiLU, SiLUSlope     = declare("silu"), declare("silu_slope")
	GELU, GELUSlope     = declare("gelu"), declare("gelu_slope") // the tanh form
	Equal, Less, AtMost = declare("equal"), declare("less"), declare("at_most")
	IsFinite            = declare("is_finite")
	And, Or, Not        = declare("and"), declare("or"), declare("not")
	Select              = declare("select")
	Cast                = declare("cast") // to the DType attribute; to the same dtype it is a copy
)

// A Scalar is one row of the elementwise table: what the op does to one element, in Go and in C.
// Floats compute in f32 or f64, integers and bools in int64. The C forms name operands a, b and
// c, and their type T.
type Scalar struct {
	Float   func(a, b, c float64) float64
	Int     func(a, b, c int64) int64
	C, CInt string // CInt defaults to C

	arity     int
	predicate bool // the result is bool
	logical   bool // the operands are bool
	zeros     zeroRule
	linear    []uint64
	// slope returns dy times the derivative in operand i. The result is y.
	slope func(f formula, i int, dy, y *Value, x []*Value) *Value
}

// zeroRule says when zeros in the operands' padding give zeros in the result's.
type zeroRule uint8

const (
	zeroNever zeroRule = iota
	zeroIfAll          // when every operand has the padded dimension
	zeroIfAny
)

const (
	geluScale = 0.7978845608028654 // √(2/π)
	geluCubic = 0.044715
)

func truth[T float64 | int64](b bool) T {
	if b {
		return 1
	}
	return 0
}

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

func unary(f func(float64) float64, c string, zeros zeroRule, derivative func(f formula, x, y *Value) *Value) Scalar {
	s := Scalar{arity: 1, Float: func(a, _, _ float64) float64 { return f(a) }, C: c, zeros: zeros}
	if derivative != nil {
		s.slope = func(f formula, _ int, dy, y *Value, x []*Value) *Value { return f.mul(dy, derivative(f, x[0], y)) }
	}
	return s
}

// extremumSlope splits a tie evenly, as PyTorch does. It does not look for the result among the operands,
// which may have been made again with other rounding.
func extremumSlope(greatest bool) func(f formula, i int, dy, _ *Value, x []*Value) *Value {
	return func(f formula, i int, dy, _ *Value, x []*Value) *Value {
		loses, wins := f.of(Less, x[i], x[1-i]), f.of(Less, x[1-i], x[i])
		if !greatest {
			loses, wins = wins, loses
		}
		return f.mul(dy, f.of(Select, wins, f.number(1), f.of(Select, loses, f.number(0), f.number(0.5))))
	}
}

func arithmetic() map[*Op]Scalar {
	return map[*Op]Scalar{
		Add: {arity: 2, C: "a + b", zeros: zeroIfAll, linear: []uint64{0b11},
			Float: func(a, b, _ float64) float64 { return a + b },
			Int:   func(a, b, _ int64) int64 { return a + b },
			slope: func(_ formula, _ int, dy, _ *Value, _ []*Value) *Value { return dy }},
		Sub: {arity: 2, C: "a - b", zeros: zeroIfAll, linear: []uint64{0b11},
			Float: func(a, b, _ float64) float64 { return a - b },
			Int:   func(a, b, _ int64) int64 { return a - b },
			slope: func(f formula, i int, dy, _ *Value, _ []*Value) *Value {
				if i == 1 {
					return f.of(Neg, dy)
				}
				return dy
			}},
		Mul: {arity: 2, C: "a * b", zeros: zeroIfAny, linear: []uint64{0b01, 0b10},
			Float: func(a, b, _ float64) float64 { return a * b },
			Int:   func(a, b, _ int64) int64 { return a * b },
			slope: func(f formula, i int, dy, _ *Value, x []*Value) *Value { return f.mul(dy, x[1-i]) }},
		Div: {arity: 2, C: "a / b", CInt: "b == 0 ? 0 : a / b", linear: []uint64{0b01},
			Float: func(a, b, _ float64) float64 { return a / b },
			Int: func(a, b, _ int64) int64 {
				if b == 0 {
					return 0
				}
				return a / b
			},
			slope: func(f formula, i int, dy, y *Value, x []*Value) *Value {
				if i == 1 {
					dy = f.of(Neg, f.mul(dy, y))
				}
				return f.of(Div, dy, x[1])
			}},
		Maximum: {arity: 2, C: "a > b || a != a ? a : b", zeros: zeroIfAll, slope: extremumSlope(true),
			Float: func(a, b, _ float64) float64 { return max(a, b) },
			Int:   func(a, b, _ int64) int64 { return max(a, b) }},
		Minimum: {arity: 2, C: "a < b || a != a ? a : b", zeros: zeroIfAll, slope: extremumSlope(false),
			Float: func(a, b, _ float64) float64 { return min(a, b) },
			Int:   func(a, b, _ int64) int64 { return min(a, b) }},
		Pow: {arity: 2, C: "pow(a, b)",
			Float: func(a, b, _ float64) float64 { return math.Pow(a, b) },
			slope: func(f formula, i int, dy, y *Value, x []*Value) *Value {
				if i == 1 {
					return f.mul(dy, f.of(Select, f.of(Equal, x[0], f.number(0)), f.number(0), f.mul(y, f.of(Log, x[0]))))
				}
				slope := f.mul(x[1], f.of(Pow, x[0], f.of(Sub, x[1], f.number(1))))
				return f.mul(dy, f.of(Select, f.of(Equal, x[1], f.number(0)), f.number(0), slope))
			}},
		Neg: {arity: 1, C: "-a", zeros: zeroIfAll, linear: []uint64{1},
			Float: func(a, _, _ float64) float64 { return -a },
			Int:   func(a, _, _ int64) int64 { return -a },
			slope: func(f formula, _ int, dy, _ *Value, _ []*Value) *Value { return f.of(Neg, dy) }},
		Abs: {arity: 1, C: "a < 0 ? -a : a", zeros: zeroIfAll,
			Float: func(a, _, _ float64) float64 { return math.Abs(a) },
			Int:   func(a, _, _ int64) int64 { return max(a, -a) },
			slope: func(f formula, _ int, dy, _ *Value, x []*Value) *Value {
				positive := f.Cast(f.of(Less, f.number(0), x[0]), f.dtype)
				return f.mul(dy, f.of(Select, f.of(Less, x[0], f.number(0)), f.number(-1), positive))
			}},
	}
}

func transcendental() map[*Op]Scalar {
	return map[*Op]Scalar{
		Exp: unary(math.Exp, "exp(a)", zeroNever, func(_ formula, _, y *Value) *Value { return y }),
		Log: unary(math.Log, "log(a)", zeroNever, func(f formula, x, _ *Value) *Value { return f.of(Div, f.number(1), x) }),
		Sqrt: unary(math.Sqrt, "sqrt(a)", zeroIfAll,
			func(f formula, _, y *Value) *Value { return f.of(Div, f.number(0.5), y) }),
		Sin: unary(math.Sin, "sin(a)", zeroIfAll, func(f formula, x, _ *Value) *Value { return f.of(Cos, x) }),
		Cos: unary(math.Cos, "cos(a)", zeroNever, func(f formula, x, _ *Value) *Value { return f.of(Neg, f.of(Sin, x)) }),
		Tanh: unary(math.Tanh, "tanh(a)", zeroIfAll,
			func(f formula, _, y *Value) *Value { return f.of(Sub, f.number(1), f.mul(y, y)) }),
		Erf: unary(math.Erf, "erf(a)", zeroIfAll, func(f formula, x, _ *Value) *Value {
			return f.mul(f.number(2/math.SqrtPi), f.of(Exp, f.of(Neg, f.mul(x, x))))
		}),
		Sigmoid: unary(sigmoid, "sigmoid(a)", zeroNever,
			func(f formula, _, y *Value) *Value { return f.mul(y, f.of(Sub, f.number(1), y)) }),
		SiLU: unary(func(x float64) float64 { return x * sigmoid(x) }, "a * sigmoid(a)", zeroIfAll,
			func(f formula, x, _ *Value) *Value { return f.of(SiLUSlope, x) }),
		SiLUSlope: unary(func(x float64) float64 {
			s := sigmoid(x)
			return s * (1 + x*(1-s))
		}, "silu_slope(a)", zeroNever, nil),
		// (1 + tanh u) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
		GELU: unary(func(x float64) float64 { return x * sigmoid(2*geluScale*(x+geluCubic*x*x*x)) }, "gelu(a)", zeroIfAll,
			func(f formula, x, _ *Value) *Value { return f.of(GELUSlope, x) }),
		GELUSlope: unary(func(x float64) float64 {
			s := sigmoid(2 * geluScale * (x + geluCubic*x*x*x))
			return s * (1 + x*(1-s)*2*geluScale*(1+3*geluCubic*x*x))
		}, "gelu_slope(a)", zeroNever, nil),
	}
}

func logic() map[*Op]Scalar {
	return map[*Op]Scalar{
		Equal: {arity: 2, predicate: true, C: "a == b",
			Float: func(a, b, _ float64) float64 { return truth[float64](a == b) },
			Int:   func(a, b, _ int64) int64 { return truth[int64](a == b) }},
		Less: {arity: 2, predicate: true, C: "a < b", zeros: zeroIfAll,
			Float: func(a, b, _ float64) float64 { return truth[float64](a < b) },
			Int:   func(a, b, _ int64) int64 { return truth[int64](a < b) }},
		AtMost: {arity: 2, predicate: true, C: "a <= b",
			Float: func(a, b, _ float64) float64 { return truth[float64](a <= b) },
			Int:   func(a, b, _ int64) int64 { return truth[int64](a <= b) }},
		IsFinite: {arity: 1, predicate: true, C: "a - a == 0",
			Float: func(a, _, _ float64) float64 { return truth[float64](!math.IsNaN(a) && !math.IsInf(a, 0)) }},
		And: {arity: 2, logical: true, C: "a && b", zeros: zeroIfAny, Int: func(a, b, _ int64) int64 { return a & b }},
		Or:  {arity: 2, logical: true, C: "a || b", zeros: zeroIfAll, Int: func(a, b, _ int64) int64 { return a | b }},
		Not: {arity: 1, logical: true, C: "!a", Int: func(a, _, _ int64) int64 { return 1 - a }},
		Select: {arity: 3, C: "a ? b : c", zeros: zeroIfAll, linear: []uint64{0b110},
			Float: pick[float64], Int: pick[int64],
			slope: func(f formula, i int, dy, _ *Value, x []*Value) *Value {
				if i == 1 {
					return f.of(Select, x[0], dy, f.number(0))
				}
				return f.of(Select, x[0], f.number(0), dy)
			}},
		Cast: {arity: 1, C: "a", zeros: zeroIfAll, linear: []uint64{1},
			Float: func(a, _, _ float64) float64 { return a },
			Int:   func(a, _, _ int64) int64 { return a },
			slope: func(f formula, _ int, dy, _ *Value, x []*Value) *Value { return f.Cast(dy, x[0].Type.DType) }},
	}
}

func pick[T float64 | int64](condition, a, b T) T {
	if condition != 0 {
		return a
	}
	return b
}
