package ir

import "fmt"

// A DType is an element type.
type DType uint8

// The element types. The zero DType is not one, so that a forgotten type is an error.
const (
	F32 DType = iota + 1
	BF16
	F16
	F64
	I32
	I64
	Bool
)

var (
	dtypeNames = []string{F32: "f32", BF16: "bf16", F16: "f16", F64: "f64", I32: "i32", I64: "i64", Bool: "bool"}
	dtypeSizes = []int64{F32: 4, BF16: 2, F16: 2, F64: 8, I32: 4, I64: 8, Bool: 1}
)

func (d DType) valid() bool { return d >= F32 && d <= Bool }

func (d DType) String() string {
	if !d.valid() {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypeNames[d]
}

// Size is the number of bytes in one element.
func (d DType) Size() int64 { return dtypeSizes[d] }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return d >= F32 && d <= F64 }

// IsInt reports whether d is an integer type.
func (d DType) IsInt() bool { return d == I32 || d == I64 }

// Wide is the type in which d is accumulated: f32 for the 16-bit types, else d itself.
func Wide(d DType) DType {
	if d == BF16 || d == F16 {
		return F32
	}
	return d
}
