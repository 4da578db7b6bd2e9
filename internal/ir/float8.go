package ir

import "math"

// A float8 is one of the two 8-bit formats of Micikevicius et al., "FP8 Formats for Deep Learning", 2022.
type float8 struct {
	mantissaBits, bias int
	// largest is the code of the largest finite number. Those above it are NaN, except for an infinity.
	largest     byte
	hasInfinity bool
}

var (
	e4m3 = float8{mantissaBits: 3, bias: 7, largest: 0x7e}
	e5m2 = float8{mantissaBits: 2, bias: 15, largest: 0x7b, hasInfinity: true}
)

const float8Sign, float8NaN = 0x80, 0x7f

func (f float8) minifloat() *Minifloat {
	var numbers [256]float32
	for code := range byte(float8Sign) {
		numbers[code] = f.magnitude(code)
		numbers[code|float8Sign] = -numbers[code]
	}
	return &Minifloat{
		Load:  func(memory []byte) float32 { return numbers[memory[0]] },
		Store: func(memory []byte, x float32) { memory[0] = f.encode(x) },
	}
}

func (f float8) magnitude(code byte) float32 {
	switch {
	case code == f.largest+1 && f.hasInfinity:
		return float32(math.Inf(1))
	case code > f.largest:
		return float32(math.NaN())
	}
	// The subnormal numbers are spaced like those of the first normal exponent.
	exponent := max(int(code)>>f.mantissaBits, 1)
	steps := int(code) - (exponent-1)<<f.mantissaBits
	return float32(math.Ldexp(float64(steps), exponent-f.bias-f.mantissaBits))
}

// encode rounds to nearest, ties to even. Whatever is too large gives the largest finite number, as on a GPU.
func (f float8) encode(x float32) byte {
	if x != x {
		return float8NaN
	}
	const f32MantissaBits, f32Bias = 23, 127
	sign, size := byte(math.Float32bits(x)>>24)&float8Sign, float32(min(math.Abs(float64(x)), 1<<20))
	exponent := max(int(math.Float32bits(size)>>f32MantissaBits)-f32Bias+f.bias, 1)
	steps := int(math.RoundToEven(math.Ldexp(float64(size), f.bias+f.mantissaBits-exponent)))
	return sign | byte(min((exponent-1)<<f.mantissaBits+steps, int(f.largest)))
}

// IsFloat8 reports whether d is E4M3 or E5M2.
func (d DType) IsFloat8() bool { return d == E4M3 || d == E5M2 }

// Largest is the largest finite number of an 8-bit float.
func (d DType) Largest() float64 {
	format := e4m3
	if d == E5M2 {
		format = e5m2
	}
	return float64(format.magnitude(format.largest))
}
