package cublas

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// DataType is the type of a matrix's elements.
type DataType int

// The element types.
const (
	BFloat16 DataType = iota + 1
	Float16
	Float32
	Float64
	Float8E4M3
	Float8E5M2
)

var dataTypes = map[DataType]struct {
	code int32 // cudaDataType
	size int64
}{
	BFloat16:   {14, 2},
	Float16:    {2, 2},
	Float32:    {0, 4},
	Float64:    {1, 8},
	Float8E4M3: {28, 1},
	Float8E5M2: {29, 1},
}

// maxAlignment is the most that any algorithm asks of an address.
const maxAlignment = 256

// Matrix says where an operand's elements lie: element (b, i, j) is at
// b×BatchStride + i×RowStride + j×ColStride. Either RowStride or ColStride is
// 1. The stride of a dimension of size 1 is ignored.
type Matrix struct{ RowStride, ColStride, BatchStride int64 }

// Problem describes D = A·B (+ C) (+ bias) for Batch matrices, where A is M×K
// and B is K×N. Sums are formed in true float32, or float64 for Float64.
// Problems are comparable, so they can key a cache of plans.
type Problem struct {
	M, N, K, Batch int64

	A, B Matrix // row-major or column-major; BatchStride may be 0
	C, D Matrix // row-major; C is ignored without Addend

	Input  DataType // of A and B
	Output DataType // of C, D and the bias: Input, or Float32 for 16-bit inputs
	// InputB, if set, is the type of B. Only 8-bit inputs may differ. They give BFloat16 or Float32, each has a
	// scale, and on Hopper A must be row-major and B column-major.
	InputB DataType
	// FastSums lets the sums of 8-bit inputs stay in the tensor cores, which keep fewer bits than a float32 has.
	FastSums bool

	Addend bool // add C, which may be D itself
	Bias   bool // add a dense vector of length N to every row

	// Alignment is a number of bytes that divides every operand's address. Zero
	// promises only the element's size; the fast algorithms need 16.
	Alignment int64
	// WorkspaceLimit is the size in bytes of the workspace that Run is given.
	WorkspaceLimit int64
}

// operand is the column-major matrix that cuBLASLt sees. Reading row-major
// memory that way transposes it, so a plan computes Dᵀ = Bᵀ·Aᵀ.
type operand struct {
	dataType            DataType
	rows, cols, leading int64
	batchStride         int64
	operation           int32 // what yields the transpose of the caller's matrix
}

type operands struct{ a, b, c, d operand }

func (p Problem) operands() (o operands, err error) {
	if err := p.validate(); err != nil {
		return o, err
	}
	if o.a, err = p.operand("A", p.A, p.M, p.K, p.Input); err != nil {
		return o, err
	}
	if o.b, err = p.operand("B", p.B, p.K, p.N, cmp.Or(p.InputB, p.Input)); err != nil {
		return o, err
	}
	if o.d, err = p.operand("D", p.D, p.M, p.N, p.Output); err != nil {
		return o, err
	}
	o.c = o.d
	if p.Addend {
		if o.c, err = p.operand("C", p.C, p.M, p.N, p.Output); err != nil {
			return o, err
		}
	}
	if o.c.operation != operationN || o.d.operation != operationN {
		return o, errors.New("matrices C and D must be row-major")
	}
	if p.Batch > 1 && o.d.batchStride == 0 {
		return o, errors.New("the batches of D overlap")
	}
	return o, nil
}

func (p Problem) scaled() bool { return dataTypes[p.Input].size == 1 }

func (p Problem) validate() error {
	input, known := dataTypes[p.Input]
	widens := input.size == 2 && p.Output == Float32
	switch {
	case min(p.M, p.N, p.K, p.Batch) < 1 || max(p.M, p.N, p.K, p.Batch) > math.MaxInt32:
		return fmt.Errorf("sizes must be between 1 and %d", math.MaxInt32)
	case p.InputB != 0 && p.InputB != p.Input && (!p.scaled() || dataTypes[p.InputB].size != 1):
		return fmt.Errorf("input types %d and %d cannot be multiplied", p.Input, p.InputB)
	case p.scaled() && p.Output != BFloat16 && p.Output != Float32, !p.scaled() && (!known || p.Output != p.Input && !widens):
		return fmt.Errorf("input type %d cannot give output type %d", p.Input, p.Output)
	case p.Alignment < 0 || p.WorkspaceLimit < 0:
		return errors.New("alignment and workspace limit must not be negative")
	}
	return nil
}

func (p Problem) operand(name string, m Matrix, rows, cols int64, dataType DataType) (operand, error) {
	if p.Batch == 1 {
		m.BatchStride = 0
	}
	if m.BatchStride >= 0 {
		if leading, ok := leadingDimension(rows, m.RowStride, cols, m.ColStride); ok {
			return operand{dataType, cols, rows, leading, m.BatchStride, operationN}, nil
		}
		if leading, ok := leadingDimension(cols, m.ColStride, rows, m.RowStride); ok {
			return operand{dataType, rows, cols, leading, m.BatchStride, operationT}, nil
		}
	}
	return operand{}, fmt.Errorf("%s has strides %+v, neither row-major nor column-major", name, m)
}

// leadingDimension returns the distance between runs of the inner dimension,
// and whether those runs are dense and apart.
func leadingDimension(outer, outerStride, inner, innerStride int64) (int64, bool) {
	if outer == 1 {
		outerStride = inner
	}
	return outerStride, (inner == 1 || innerStride == 1) && outerStride >= inner
}

// alignment returns the power of two that divides the address of every matrix
// in the batch, given a divisor of the first address.
func (o operand) alignment(first int64) int32 {
	size := dataTypes[o.dataType].size
	if first == 0 {
		return int32(size)
	}
	bits := first | o.batchStride*size | maxAlignment
	return int32(max(bits&-bits, size))
}
