package ir

import "fmt"

// A DType is an element type.
type DType uint8

// The element types. The zero DType is not one, so that a forgotten type is an error. Users' programs
// hold these numbers, so a new type goes at the end.
const (
	F32 DType = iota + 1
	BF16
	F16
	F64
	I32
	I64
	Bool
	// E4M3 and E5M2 are the 8-bit floats, named for their bits of exponent and mantissa.
	E4M3
	E5M2
)

type numberKind uint8

const (
	floating numberKind = iota
	integral
	logical
)

var dtypes = [...]struct {
	// name serves the text form and the kernels' source, and storedName safetensors files.
	name, storedName string
	size             int64
	kind             numberKind
	// minifloat is set for a float that is narrower than f32, and so is computed with in f32.
	minifloat *Minifloat
}{
	F32:  {"f32", "F32", 4, floating, nil},
	BF16: {"bf16", "BF16", 2, floating, &Minifloat{loadBF16, storeBF16}},
	F16:  {"f16", "F16", 2, floating, &Minifloat{loadF16, storeF16}},
	F64:  {"f64", "F64", 8, floating, nil},
	I32:  {"i32", "I32", 4, integral, nil},
	I64:  {"i64", "I64", 8, integral, nil},
	Bool: {"bool", "BOOL", 1, logical, nil},
	E4M3: {"e4m3", "F8_E4M3", 1, floating, e4m3.minifloat()},
	E5M2: {"e5m2", "F8_E5M2", 1, floating, e5m2.minifloat()},
}

// dtypeNames lists the types' names from F32 on.
var dtypeNames = func() (names []string) {
	for _, row := range dtypes[F32:] {
		names = append(names, row.name)
	}
	return names
}()

func (d DType) valid() bool { return d >= F32 && int(d) < len(dtypes) }

func (d DType) String() string {
	if !d.valid() {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypes[d].name
}

// StoredName is the type's name in a safetensors file.
func (d DType) StoredName() string { return dtypes[d].storedName }

// Size is the number of bytes in one element.
func (d DType) Size() int64 { return dtypes[d].size }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return d.valid() && dtypes[d].kind == floating }

// IsInt reports whether d is an integer type.
func (d DType) IsInt() bool { return d.valid() && dtypes[d].kind == integral }

// Minifloat is nil unless d is a float that Go has no type for.
func (d DType) Minifloat() *Minifloat { return dtypes[d].minifloat }

// Wide is the type in which d is accumulated: f32 for the minifloats, else d itself.
func Wide(d DType) DType {
	if d.valid() && d.Minifloat() != nil {
		return F32
	}
	return d
}
