package graph

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// Sum adds the elements along the dimensions, or along all of them, which the result lacks. Like
// every reduction and product, it accumulates in at least f32 on each rank. Ranks' terms are added in x's dtype.
func (x Value) Sum(dims ...int) Value { return x.fold(ir.Sum, dims) }

// SumSquares is Sum of the squares. For a 16-bit x the result is f32.
func (x Value) SumSquares(dims ...int) Value {
	if len(x.Shape()) == 0 {
		return x.wide().Mul(x.wide())
	}
	return x.fold(ir.SumSquares, dims)
}

// Max is like Sum, for the greatest element.
func (x Value) Max(dims ...int) Value { return x.fold(ir.Max, dims) }

// Min is like Sum, for the least element.
func (x Value) Min(dims ...int) Value { return x.fold(ir.Min, dims) }

// Prod is like Sum, for the product.
func (x Value) Prod(dims ...int) Value { return x.fold(ir.Prod, dims) }

// Mean is like Sum, for the mean of floating-point elements.
func (x Value) Mean(dims ...int) Value {
	x.requireFloat("mean")
	sum := x.wide().Sum(dims...)
	return sum.Scale(float64(ir.Product(sum.v.Type.Shape)) / float64(ir.Product(x.v.Type.Shape))).Cast(x.DType())
}

func (x Value) requireFloat(op string) {
	if !ir.DType(x.DType()).IsFloat() {
		x.b.Fail("%s: %v is not floating-point; cast it first", op, x)
	}
}

func (x Value) fold(r ir.Reducer, dims []int) Value {
	g, resolved := x.here(), make([]int, len(dims))
	for i, d := range dims {
		resolved[i] = x.dim(r.String(), d)
	}
	if slices.Sort(resolved); len(dims) == 0 {
		resolved = ir.Iotas(len(x.v.Local))
	}
	return x.with(g.Reduce(x.v, r, slices.Compact(resolved)))
}

// MatMul multiplies [..., m, k] by [..., k, n]. The leading dimensions broadcast.
func (x Value) MatMul(y Value) Value {
	left, right := x.Shape(), y.Shape()
	if len(left) < 2 || len(right) < 2 || slices.Equal(left[:len(left)-2], right[:len(right)-2]) {
		return x.apply(ir.MatMul, y)
	}
	// One large product is faster than many small ones, but must not cost the rows their shards.
	if inner := len(left) - 1; len(right) == 2 && x.mergesFreely(inner) && left[inner] == right[0] {
		return x.Reshape(-1, left[inner]).MatMul(y).Reshape(append(left[:inner], right[1])...)
	}
	batch := slices.Repeat([]int{1}, max(len(left), len(right))-2)
	for _, shape := range [][]int{left, right} {
		for d, size := range shape[:len(shape)-2] {
			at := d + len(batch) + 2 - len(shape)
			batch[at] = max(batch[at], size)
		}
	}
	stretch := func(v Value, shape []int) Value { return v.Expand(slices.Concat(batch, shape[len(shape)-2:])...) }
	return stretch(x, left).apply(ir.MatMul, stretch(y, right))
}

// mergesFreely reports whether the dimensions before end can become one with no communication.
func (x Value) mergesFreely(end int) bool {
	for d := 1; d < end; d++ {
		if !x.v.Type.Dim(d).Equal(ir.Dim{}) {
			return false
		}
	}
	return x.v.Type.Shape[0] == x.v.Local[0]*int64(ir.AxesOf(x.v.Type.Dim(0).Parts...).Size())
}

// Gather picks rows of x: the result has the shape of indices, and then that of a row. An index
// outside x gives zeros.
func (x Value) Gather(indices Value) Value { return indices.apply(ir.Gather, x) }

// ScatterAdd is x with each of rows added at its index, in order. An index outside x is skipped.
func (x Value) ScatterAdd(indices, rows Value) Value {
	g, in := x.here(), x.b.unwrap(indices, rows)
	x.dim("scatter", 0)
	return x.Add(x.with(g.Scatter(in[0], in[1], x.v.Type)))
}
