package host

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// stretchedTo broadcasts each tensor to the shape.
func stretchedTo(shape []int64, tensors []tensor) []tensor {
	tensors = slices.Clone(tensors)
	for i, t := range tensors {
		tensors[i].shape, tensors[i].strides = shape, ir.StretchStrides(t.shape, t.strides, shape)
		tensors[i].elements = int(ir.Product(shape))
	}
	return tensors
}

func findScale(l *launch) kernel {
	shape := l.Domain()
	results := make([]tensor, len(l.Region().Results))
	for i := range results {
		results[i] = newTensor(ir.F32, shape)
	}
	measure := func(l *launch, w *workspace) {
		writeScale(l.out[0], readAll[float64](w, l.in[0])[0], results, l.Attrs.(ir.FindScaleAttrs).Format, w)
	}
	return inTurn(mapRegion(l.Region(), stretchedTo(shape, l.in), results), plain(measure)(l))
}

// writeScale writes the smallest power of two at which the tensors fit the format, or least if that is more.
func writeScale(scale tensor, least float64, tensors []tensor, format ir.DType, w *workspace) {
	largest := 0.0
	for _, t := range tensors {
		for _, x := range readAll[float32](w, t) {
			largest = max(largest, math.Abs(float64(x)))
		}
	}
	needed := math.Inf(1)
	if largest < math.Inf(1) {
		needed = math.Exp2(math.Ceil(math.Log2(largest / format.Largest())))
	}
	writeRow(scale, 0, []float64{max(least, needed)})
}

// quantize has the region write through views that leave out each result's padding, and undo its transposition.
func quantize(l *launch) kernel {
	shape, transposed := l.Domain(), l.Attrs.(ir.QuantizeAttrs).Transposed
	views := slices.Clone(l.out)
	for i := range views {
		view := &views[i]
		view.shape, view.strides, view.elements = shape, slices.Clone(view.strides), int(ir.Product(shape))
		if slices.Contains(transposed, i) {
			slices.Reverse(view.strides)
		}
	}
	zero := &ir.Region{Steps: []ir.Step{{Op: ir.Const, DType: ir.F32}}, Results: []int{0}}
	var steps []kernel
	for i, out := range l.out {
		if out.elements > views[i].elements {
			steps = append(steps, mapRegion(zero, nil, l.out[i:i+1]))
		}
	}
	return inTurn(append(steps, mapRegion(l.Region(), stretchedTo(shape, l.in), views))...)
}

func scaledMatMul(l *launch, w *workspace) {
	product := newMatrix[float32](w, l.out[0].size(0), l.out[0].size(1))
	a, b := factor[float32](w, l.in[0], 0), factor[float32](w, l.in[1], 0).flip()
	gemm(1, a, b, 0, product)
	applyScales(product.data, l.in[2:4], w)
	if operand := l.EpilogueOperand(ir.AddBias); operand >= 0 {
		bias := readAll[float32](w, l.in[operand])
		for r := range product.rows {
			combine(ir.Sum, product.row(r), bias)
		}
	}
	if operand := l.EpilogueOperand(ir.AddTensor); operand >= 0 {
		combine(ir.Sum, product.data, readAll[float32](w, l.in[operand]))
	}
	writeRow(l.out[0], 0, product.data)
}

// applyScales multiplies the sums of a product in 8 bits by the scales of its two factors.
func applyScales[T float](sums []T, scales []tensor, w *workspace) {
	scale := readAll[T](w, scales[0])[0] * readAll[T](w, scales[1])[0]
	for i := range sums {
		sums[i] *= scale
	}
}
