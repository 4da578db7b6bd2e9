package drivertest

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"
)

// Format is a way to store a number on the device. Tests should upload only
// values that the format holds exactly.
type Format struct {
	Size     int // in bytes
	toBits   func(float64) uint64
	fromBits func(uint64) float64
}

// The element formats.
var (
	Uint8 = Format{1,
		func(v float64) uint64 { return uint64(v) },
		func(b uint64) float64 { return float64(b) }}
	Int32 = Format{4,
		func(v float64) uint64 { return uint64(int64(v)) },
		func(b uint64) float64 { return float64(int32(b)) }}
	Int64 = Format{8,
		func(v float64) uint64 { return uint64(int64(v)) },
		func(b uint64) float64 { return float64(int64(b)) }}
	Float16 = Format{2,
		func(v float64) uint64 { return uint64(float16.Fromfloat32(float32(v)).Bits()) },
		func(b uint64) float64 { return float64(float16.Frombits(uint16(b)).Float32()) }}
	BFloat16 = Format{2,
		func(v float64) uint64 { return uint64(math.Float32bits(float32(v)) >> 16) },
		func(b uint64) float64 { return float64(math.Float32frombits(uint32(b) << 16)) }}
	Float32 = Format{4,
		func(v float64) uint64 { return uint64(math.Float32bits(float32(v))) },
		func(b uint64) float64 { return float64(math.Float32frombits(uint32(b))) }}
	Float64 = Format{8, math.Float64bits, math.Float64frombits}
)

func (f Format) append(data []byte, value float64) []byte {
	return binary.LittleEndian.AppendUint64(data, f.toBits(value))[:len(data)+f.Size]
}

func (f Format) decode(data []byte) float64 {
	var word [8]byte
	copy(word[:], data[:f.Size])
	return f.fromBits(binary.LittleEndian.Uint64(word[:]))
}
