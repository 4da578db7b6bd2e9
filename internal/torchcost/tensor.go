package torchcost

import "slices"

// size is the extent of a dimension, counted from the end if it is negative. A dimension that the tensor
// lacks has extent 1, as in broadcasting.
func (t Tensor) size(dim int) float64 {
	if dim < 0 {
		dim += len(t.Shape)
	}
	if dim < 0 || dim >= len(t.Shape) {
		return 1
	}
	return float64(t.Shape[dim])
}

// stride counts dimensions as size does. It is 0 where the extent is 1, since no step is ever taken there.
func (t Tensor) stride(dim int) int64 {
	if t.size(dim) == 1 {
		return 0
	}
	if dim < 0 {
		dim += len(t.Shape)
	}
	if len(t.Strides) == len(t.Shape) {
		return t.Strides[dim]
	}
	stride := int64(1)
	for _, size := range t.Shape[dim+1:] {
		stride *= size
	}
	return stride
}

func (t Tensor) elements() float64 {
	n := 1.0
	for _, size := range t.Shape {
		n *= float64(size)
	}
	return n
}

func (t Tensor) elementBytes() float64 { return float64(ElementBytes(t.DType)) }

// ElementBytes is the size of a dtype, by PyTorch's name for it.
func ElementBytes(dtype string) int64 {
	switch dtype {
	case "complex128":
		return 16
	case "float64", "int64", "uint64", "complex64":
		return 8
	case "float32", "int32", "uint32", "complex32":
		return 4
	case "bfloat16", "float16", "int16", "uint16":
		return 2
	}
	return 1
}

// bytes is the memory under the tensor: an expanded dimension counts once.
func (t Tensor) bytes() float64 {
	n := t.elementBytes()
	for dim, size := range t.Shape {
		if size == 0 || t.stride(dim) != 0 {
			n *= float64(size)
		}
	}
	return n
}

func (t Tensor) same(u Tensor) bool {
	return t.Storage == u.Storage && slices.Equal(t.Shape, u.Shape) && slices.Equal(t.Strides, u.Strides)
}

// channelsLast reports whether an image's channels are adjacent in memory.
func (t Tensor) channelsLast() bool { return len(t.Shape) >= 4 && t.stride(1) == 1 && t.size(-1) > 1 }

func totalBytes(tensors []Tensor) (sum float64) {
	for _, t := range tensors {
		sum += t.bytes()
	}
	return sum
}

// largest returns the first of the tensors with the most elements.
func largest(tensors []Tensor) (found Tensor) {
	for i, t := range tensors {
		if i == 0 || t.elements() > found.elements() {
			found = t
		}
	}
	return found
}
