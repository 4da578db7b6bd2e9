package gorgon

import (
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
)

func transpose(c call) graph.Value { return c.in(0).Transpose(setting[[]int](c, "pattern")...) }

func concat(c call) graph.Value {
	var rest []graph.Value
	for i := 1; i < len(c.operands); i++ {
		rest = append(rest, c.in(i))
	}
	return c.in(0).Concat(setting[int](c, "axis"), rest...)
}

// repeat is how Gorgonia broadcasts. It repeats each element in turn, and may add dimensions at the end.
func repeat(c call) graph.Value {
	dim := setting[int](c, "along")
	added := slices.Repeat([]int{1}, len(c.shape)-len(c.operands[0].Shape()))
	if x := c.values[c.operands[0]]; append(x.Shape(), added...)[dim] == 1 {
		return reshape(x, append(x.Shape(), added...)...)
	}
	x := c.in(0)
	shape := append(x.Shape(), added...)
	size := shape[dim]
	return x.Reshape(resized(shape, dim, size, 1)...).Expand(resized(shape, dim, size, c.shape[dim]/size)...)
}

// at has no gradient in Gorgonia.
func at(c call) graph.Value {
	x := c.in(0).Detach()
	for dim, i := range setting[[]int](c, "coordinates") {
		x = x.Slice(dim, i, i+1)
	}
	return x
}

// A span is count elements along a dimension, step apart.
type span struct{ dim, start, count, step int }

func (s span) end() int { return s.start + s.count*s.step }

func spanOf(c call) span {
	dim, s := setting[int](c, "along"), setting[tensor.Slice](c, "Slice")
	size := c.operands[0].Shape()[dim]
	if s == nil || s.End() <= s.Start() {
		return span{dim, 0, size, 1}
	}
	length := min(s.End(), size) - s.Start()
	step := min(max(s.Step(), 1), length)
	if length%step != 0 {
		c.refuse("the step does not divide the length %d, and Gorgonia has no one shape for that", length)
	}
	return span{dim, s.Start(), length / step, step}
}

func slice(c call) graph.Value {
	x, s := c.in(0), spanOf(c)
	if s.end()-s.start < x.Shape()[s.dim] {
		x = x.Slice(s.dim, s.start, s.end())
	}
	if s.step > 1 {
		x = x.Reshape(resized(x.Shape(), s.dim, s.count, s.step)...).Slice(s.dim+1, 0, 1)
	}
	return x
}

func sliceGradient(c call) graph.Value {
	dy, s := c.in(1), spanOf(c)
	if s.step > 1 {
		dy = dy.Reshape(resized(c.shape, s.dim, s.count, 1)...).Pad(s.dim+1, 0, s.step-1, 0)
	}
	return reshape(dy, resized(c.shape, s.dim, s.count*s.step)...).Pad(s.dim, s.start, c.shape[s.dim]-s.end(), 0)
}

// swapped exchanges dim with the first dimension.
func swapped(x graph.Value, dim int) graph.Value {
	order := make([]int, len(x.Shape()))
	for d := range order {
		order[d] = d
	}
	order[0], order[dim] = dim, 0
	return x.Transpose(order...)
}

func byIndices(c call) graph.Value {
	dim := setting[int](c, "axis")
	return swapped(swapped(c.in(0), dim).Gather(c.in(1).Reshape(-1)), dim)
}

func byIndicesGradient(c call) graph.Value {
	dim, indices := setting[int](c, "axis"), c.in(2).Reshape(-1)
	dy := reshape(c.in(1), resized(c.shape, dim, indices.Shape()[0])...)
	zeros := like(dy, 0).Expand(c.shape...)
	return swapped(swapped(zeros, dim).ScatterAdd(indices, swapped(dy, dim)), dim)
}
