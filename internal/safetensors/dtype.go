package safetensors

import (
	"encoding/binary"
	"math"

	"github.com/x448/float16"
)

// floatFormat is a dtype that converts to float32.
type floatFormat struct {
	width  int64
	decode func(dst []float32, raw []byte)
}

var floatFormats = map[string]floatFormat{
	"F32":  {4, decodeF32},
	"BF16": {2, decodeBF16},
	"F16":  {2, decodeF16},
	"F64":  {8, decodeF64},
}

func decodeF32(dst []float32, raw []byte) {
	for i := range dst {
		dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(raw[4*i:]))
	}
}

func decodeBF16(dst []float32, raw []byte) {
	for i := range dst {
		dst[i] = math.Float32frombits(uint32(binary.LittleEndian.Uint16(raw[2*i:])) << 16)
	}
}

func decodeF16(dst []float32, raw []byte) {
	for i := range dst {
		dst[i] = float16.Frombits(binary.LittleEndian.Uint16(raw[2*i:])).Float32()
	}
}

func decodeF64(dst []float32, raw []byte) {
	for i := range dst {
		dst[i] = float32(math.Float64frombits(binary.LittleEndian.Uint64(raw[8*i:])))
	}
}

func appendF32(raw []byte, values []float32) []byte {
	for _, value := range values {
		raw = binary.LittleEndian.AppendUint32(raw, math.Float32bits(value))
	}
	return raw
}
