package gorgon

import (
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
)

// The values of a linAlgBinOp's operator.
const (
	matrixMatrix = iota
	matrixVector
	inner
	outer
	batched
)

func product(c call) graph.Value {
	x, y := c.in(0), c.in(1)
	flipped := func(v graph.Value, flag string) graph.Value {
		if setting[bool](c, flag) {
			return v.Transpose()
		}
		return v
	}
	switch setting[byte](c, "āBinaryOperator") {
	case matrixMatrix, batched:
		return flipped(x, "transA").MatMul(flipped(y, "transB"))
	case matrixVector:
		return flipped(x, "transA").MatMul(y.Reshape(-1, 1))
	case inner:
		return x.Reshape(1, -1).MatMul(y.Reshape(-1, 1))
	case outer:
		return x.Reshape(-1, 1).Mul(y.Reshape(1, -1))
	}
	c.refuse("the product is unknown")
	return graph.Value{}
}

func tensordot(c call) graph.Value {
	// asRows makes the summed dimensions into columns, and the others into rows.
	asRows := func(x graph.Value, summed []int) graph.Value {
		var kept []int
		rows := 1
		for d, size := range x.Shape() {
			if !slices.Contains(summed, d) {
				kept, rows = append(kept, d), rows*size
			}
		}
		return x.Transpose(append(kept, summed...)...).Reshape(rows, -1)
	}
	return asRows(c.in(0), setting[[]int](c, "aAxes")).MatMul(asRows(c.in(1), setting[[]int](c, "bAxes")).Transpose())
}

func sum(c call) graph.Value { return c.in(0).Sum(setting[[]int](c, "along")...) }

// maximum gives the whole gradient to each of several greatest elements, as Gorgonia does.
func maximum(c call) graph.Value {
	x, along := c.in(0), setting[[]int](c, "along")
	if c.dtype != graph.F32 && c.dtype != graph.F64 {
		return x.Max(along...)
	}
	fixed := x.Detach()
	greatest := fixed.Max(along...)
	chosen := fixed.Equal(keeping(greatest, x, along...)).And(fixed.IsFinite())
	return greatest.Add(chosen.Select(x.Sub(fixed), like(x, 0)).Sum(along...))
}

// keeping gives a reduction of x the dimensions back, at size 1.
func keeping(reduced, x graph.Value, dims ...int) graph.Value {
	shape := x.Shape()
	for _, d := range dims {
		shape[d] = 1
	}
	return reduced.Reshape(shape...)
}

// softmaxDim is by default the last dimension, but a column's first.
func softmaxDim(c call) int {
	dim := setting[int](c, "axis")
	switch {
	case dim == -1 && tensor.Shape(c.shape).IsColVec():
		return 0
	case dim < -len(c.shape) || dim >= len(c.shape):
		c.refuse("the shape %v has no axis %d", c.shape, dim)
	}
	return (dim + len(c.shape)) % len(c.shape)
}

func softmax(c call) graph.Value {
	x, dim := c.in(0), softmaxDim(c)
	if !setting[bool](c, "isLog") {
		return x.Softmax(dim)
	}
	x = x.Sub(keeping(x.Detach().Max(dim), x, dim))
	return x.Sub(keeping(x.Exp().Sum(dim).Log(), x, dim))
}

func softmaxGradient(c call) graph.Value {
	y, dy, dim := c.in(1), reshape(c.in(2), c.shape...), softmaxDim(c)
	if setting[bool](c, "isLog") {
		return dy.Sub(y.Exp().Mul(keeping(dy.Sum(dim), y, dim)))
	}
	return y.Mul(dy.Sub(keeping(dy.Mul(y).Sum(dim), y, dim)))
}
