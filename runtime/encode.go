package runtime

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// encode gives a tensor's elements as memory of the declared dtype.
func encode(t tensor.Tensor, d ir.DType, shape []int64) ([]byte, error) {
	if t == nil || reflect.ValueOf(t).IsZero() {
		return nil, errors.New("the tensor is nil")
	}
	sameShape := slices.EqualFunc(t.Shape(), shape, func(a int, b int64) bool { return int64(a) == b })
	if !sameShape && (t.Shape().TotalSize() != 1 || ir.Product(shape) != 1) {
		return nil, fmt.Errorf("the tensor has shape %v, not %v", []int(t.Shape()), shape)
	}
	elements, err := rowMajor(t)
	if err != nil {
		return nil, err
	}
	switch values := elements.(type) {
	case []float32:
		return encodeFloats(d, values)
	case []float64:
		return encodeFloats(d, values)
	case []int:
		return encodeInts(d, values)
	case []int64:
		return encodeInts(d, values)
	case []int32:
		if d == ir.I32 { // Every step's tokens come this way.
			return element.Bytes(values), nil
		}
		return encodeInts(d, values)
	case []uint32:
		return encodeInts(d, values)
	case []int16:
		return encodeInts(d, values)
	case []int8:
		return encodeInts(d, values)
	case []uint16:
		return encodeInts(d, values)
	case []uint8:
		return encodeInts(d, values)
	case []bool:
		numbers := make([]uint8, len(values))
		for i, truth := range values {
			if truth {
				numbers[i] = 1
			}
		}
		return element.Encode(d, numbers), nil
	}
	return nil, fmt.Errorf("elements of type %v are not supported", t.Dtype())
}

func encodeFloats[T float32 | float64](d ir.DType, values []T) ([]byte, error) {
	if !d.IsFloat() {
		return nil, fmt.Errorf("the tensor holds floats, not %v", d)
	}
	return element.Encode(d, values), nil
}

func encodeInts[T int | int64 | int32 | int16 | int8 | uint32 | uint16 | uint8](d ir.DType, values []T) ([]byte, error) {
	pastI32 := func(x T) bool { return int64(x) > math.MaxInt32 || int64(x) < math.MinInt32 }
	if i := slices.IndexFunc(values, pastI32); i >= 0 && d == ir.I32 {
		return nil, fmt.Errorf("i32 does not hold element %d, %d", i, values[i])
	}
	return element.Encode(d, values), nil
}

// rowMajor gives a tensor's elements as a slice, whatever view of its memory the tensor is.
func rowMajor(t tensor.Tensor) (any, error) {
	data, count := reflect.ValueOf(t.Data()), max(t.Shape().TotalSize(), 1)
	if data.Kind() == reflect.Slice && data.Len() == count && slices.Equal(t.Strides(), t.Shape().CalcStrides()) {
		return data.Interface(), nil
	}
	elements := reflect.MakeSlice(reflect.SliceOf(t.Dtype().Type), count, count)
	if data.Kind() != reflect.Slice {
		elements.Index(0).Set(data)
		return elements.Interface(), nil
	}
	shape, at := t.Shape(), make([]int, t.Dims())
	for i := range count {
		x, err := t.At(at...)
		if err != nil {
			return nil, err
		}
		elements.Index(i).Set(reflect.ValueOf(x))
		for d := len(at) - 1; d >= 0; d-- {
			if at[d] = (at[d] + 1) % shape[d]; at[d] != 0 {
				break
			}
		}
	}
	return elements.Interface(), nil
}
