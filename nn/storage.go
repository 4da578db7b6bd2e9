package nn

import (
	"regexp"
	"slices"
	"strings"
)

// A storage says which tensor of a family's files holds a parameter. Parameters that share a tensor are joined
// along their first dimension.
type storage struct {
	tensor string
	// transposed moves the first dimension to the end. Experts [out, experts, in] that are not transposed are
	// stored one by one.
	transposed bool
	// interleaved has the parameters take turns row by row, in place of following one another.
	interleaved bool
	// saysTransposed is set where transformers' module of the experts has is_transposed, which PEFT looks at.
	saysTransposed bool
	flattened      flattening
}

// A flattening makes a matrix of three dimensions. It puts them in an order, and takes the first so many for the rows.
type flattening struct {
	order         [3]int
	rowDimensions int
}

func (f flattening) isSet() bool { return f.rowDimensions > 0 }

// each visits the elements of a tensor of the given shape, by their places in the matrix and in the tensor.
func (f flattening) each(shape [3]int, visit func(flat, own int)) {
	strides, flat := [3]int{shape[1] * shape[2], shape[2], 1}, 0
	for i := range shape[f.order[0]] {
		for j := range shape[f.order[1]] {
			for k := range shape[f.order[2]] {
				visit(flat, i*strides[f.order[0]]+j*strides[f.order[1]]+k*strides[f.order[2]])
				flat++
			}
		}
	}
}

var expertParam = regexp.MustCompile(`^(.*\.experts\.)(gate|up|down)_proj\.(weight|bias)$`)

// storedAsStacks follows files that keep all of a mixture's experts in tensors [experts, in, out], with gate and up joined.
func storedAsStacks(param string) storage {
	match := expertParam.FindStringSubmatch(param)
	if match == nil {
		return storage{tensor: param}
	}
	experts, isDown, isBias := match[1], match[2] == "down", match[3] == "bias"
	s := storage{tensor: experts + "gate_up_proj", transposed: !isDown || !isBias}
	if isDown {
		s.tensor = experts + "down_proj"
	}
	if isBias {
		s.tensor += "_bias"
	}
	return s
}

// joinedShape is the shape of the parts, once they are joined and perhaps transposed.
func (t fileTensor) joinedShape() []int64 {
	if f := t.flattened; f.isSet() {
		matrix := []int64{1, 1}
		for i, d := range f.order {
			matrix[min(i/f.rowDimensions, 1)] *= int64(t.joinedExperts()[d])
		}
		return matrix
	}
	rows := t.rows()
	var rest []int64
	for _, size := range t.parts[0].shape[1:] {
		rest = append(rest, int64(size))
	}
	if len(rest) == 2 && strings.HasSuffix(t.parts[0].name, ".bias") {
		rest = rest[:1] // Experts' biases are [out, experts, 1].
	}
	if t.transposed {
		return append(rest, rows)
	}
	return slices.Insert(rest, 0, rows)
}

// rows is the size of the dimension along which the parts are joined.
func (t fileTensor) rows() (rows int64) {
	for _, p := range t.parts {
		rows += int64(p.shape[0])
	}
	return rows
}

// joinedExperts is the shape of parts that have three dimensions, once they are joined.
func (t fileTensor) joinedExperts() [3]int {
	return [3]int{int(t.rows()), t.parts[0].shape[1], t.parts[0].shape[2]}
}

// unpack turns a stored tensor into its parts, one after another.
func (t fileTensor) unpack(data []float32) []float32 {
	if matrix := data; t.flattened.isSet() {
		data = make([]float32, len(matrix))
		t.flattened.each(t.joinedExperts(), func(flat, own int) { data[own] = matrix[flat] })
	}
	width := t.elements() / t.rows()
	if t.transposed {
		data = transpose(data, width, 1)
	}
	if t.interleaved {
		data = transpose(data, t.rows()/int64(len(t.parts)), width)
	}
	return data
}

// pack is the inverse of unpack.
func (t fileTensor) pack(data []float32) []float32 {
	if t.interleaved {
		data = transpose(data, int64(len(t.parts)), t.elements()/t.rows())
	}
	if t.transposed {
		data = transpose(data, t.rows(), 1)
	}
	if joined := data; t.flattened.isSet() {
		data = make([]float32, len(joined))
		t.flattened.each(t.joinedExperts(), func(flat, own int) { data[flat] = joined[own] })
	}
	return data
}

// transpose transposes a matrix of so many rows, whose elements are each width numbers.
func transpose(data []float32, rows, width int64) []float32 {
	out, columns := make([]float32, len(data)), int64(len(data))/rows/width
	for i := range rows * columns {
		copy(out[(i%columns*rows+i/columns)*width:][:width], data[i*width:])
	}
	return out
}
