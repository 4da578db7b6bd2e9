package ir

import "slices"

// DenseStrides are the row-major strides of a shape, in elements.
func DenseStrides(shape []int64) []int64 {
	strides, step := make([]int64, len(shape)), int64(1)
	for d, size := range slices.Backward(shape) {
		strides[d] = step
		step *= size
	}
	return strides
}

// IsDense reports whether strides lay a shape out row-major with no gaps.
func IsDense(shape, strides []int64) bool {
	step := int64(1)
	for d, size := range slices.Backward(shape) {
		if size > 1 && strides[d] != step {
			return false
		}
		step *= size
	}
	return true
}

// StretchStrides are the strides that broadcast a shape to a larger one.
func StretchStrides(shape, strides, to []int64) []int64 {
	stretched, extra := make([]int64, len(to)), len(to)-len(shape)
	for d, size := range shape {
		if size == to[extra+d] {
			stretched[extra+d] = strides[d]
		}
	}
	return stretched
}

// ReshapeStrides are the strides that view the same elements under another shape, if any do.
func ReshapeStrides(from, strides, to []int64) ([]int64, bool) {
	out := DenseStrides(to)
	if IsDense(from, strides) {
		return out, true
	}
	for _, s := range spans(from, to) {
		step := strides[s.fromEnd-1]
		for d, next := s.fromEnd-1, step; d >= s.from; d-- {
			if from[d] > 1 && strides[d] != next {
				return nil, false
			}
			next *= from[d]
		}
		for d := s.toEnd - 1; d >= s.to; d-- {
			out[d] = step
			step *= to[d]
		}
	}
	return out, true
}

// A Matrix is how a batch of matrices lies in memory, in elements.
type Matrix struct{ Batch, Row, Column int64 }

// AsMatrix describes a strided value as a BLAS library takes it: one stride between the matrices
// of a batch, and either rows or columns contiguous. The stride of a lone row or column is made up.
func AsMatrix(shape, strides []int64) (Matrix, bool) {
	r := len(shape) - 2
	rows, columns := shape[r], shape[r+1]
	batch, ok := ReshapeStrides(shape[:r], strides[:r], []int64{Product(shape[:r])})
	if !ok {
		return Matrix{}, false
	}
	m := Matrix{Batch: batch[0], Row: strides[r], Column: strides[r+1]}
	if columns == 1 {
		m.Column = 1
	}
	if rows == 1 {
		if m.Row = 1; m.Column == 1 {
			m.Row = columns
		}
	}
	return m, m.Column == 1 && m.Row >= columns || m.Row == 1 && m.Column >= rows
}

// Pitch describes a [batch, seq, ...] value whose tokens are each dense, and lie evenly apart: a slice
// of the columns of a matrix with a row for each token. It gives the stride between tokens.
func Pitch(shape, strides []int64) (int64, bool) {
	width := Product(shape[2:])
	tokens, ok := ReshapeStrides(shape[:2], strides[:2], []int64{shape[0] * shape[1]})
	if !ok || !IsDense(shape[2:], strides[2:]) {
		return 0, false
	}
	if shape[0]*shape[1] == 1 || tokens[0] == width {
		return width, true
	}
	return tokens[0], tokens[0] > width && tokens[0]%8 == 0 // for 16-byte accesses
}

// InBase gives where a value lies in its base, if that is dense and strides can express it.
func (v *Value) InBase() (strides []int64, offset int64, ok bool) {
	if v.Node.Op.Class != View {
		return DenseStrides(v.Local), 0, true
	}
	if strides, offset, ok = v.Node.In[0].InBase(); !ok {
		return nil, 0, false
	}
	strides, further, ok := v.Node.Op.Strides(v.Node, strides)
	return strides, offset + further, ok
}
