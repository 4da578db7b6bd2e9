package optest

import (
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func leafCases() []Case {
	constants := []float64{1, 0, 0, 1, 1, 0}
	cases := []Case{
		{Name: "input", DTypes: anyDType, operands: one(data(3, 5)), want: unchanged,
			build: func(_ *tracer, x []*ir.Value) []*ir.Value { return x }},
		{Name: "const", DTypes: anyDType,
			build: func(b *tracer, _ []*ir.Value) []*ir.Value {
				return one(b.Declare(ir.Const, ir.Attrs{Values: constants}, ir.Type{DType: b.setup.DType, Shape: []int64{2, 3}}))
			},
			want: func(e env) []tensor { return one(tensor{e.setup.DType, []int64{2, 3}, constants}) }},
		{Name: "full", DTypes: anyDType,
			build: func(b *tracer, _ []*ir.Value) []*ir.Value { return one(b.Full(b.layout(b.setup.DType, 3, 5), 1)) },
			want: func(e env) []tensor {
				return one(tabulate(e.setup.DType, []int64{3, 5}, func([]int64) float64 { return 1 }))
			}},
		{Name: "update", DTypes: numbers, operands: one(data(3, 5).noGrad()),
			build: func(b *tracer, x []*ir.Value) []*ir.Value {
				t := b.layout(b.setup.DType, 3, 5)
				t.Varying = b.varying
				next := b.Apply(ir.Add, ir.Attrs{}, b.Declare(ir.State, ir.Attrs{Name: "total"}, t), x[0])
				b.Update("total", next)
				return one(next)
			},
			want: func(e env) []tensor {
				return one(e.x[0].like(func(i []int64) float64 { return steps * e.x[0].at(i...) }))
			}},
		{Name: "state", DTypes: floats,
			build: func(b *tracer, _ []*ir.Value) []*ir.Value {
				return one(b.Declare(ir.State, ir.Attrs{Name: "drawn", Mean: 1, Std: 0.5}, b.layout(b.setup.DType, 3, 5)))
			},
			want: func(e env) []tensor {
				return one(e.drawn(-1, ir.NameSalt("drawn"), 0, func(bits uint64) float64 { return 1 + ir.StandardNormal(bits)/2 }))
			}},
		randomCase("random uniform", ir.Attrs{}, ir.Uniform),
		randomCase("random normal", ir.Attrs{Normal: true, Mean: -1, Std: 2},
			func(bits uint64) float64 { return 2*ir.StandardNormal(bits) - 1 }),
	}
	for dim := range 3 {
		cases = append(cases, Case{Name: fmt.Sprint("iota ", dim), DTypes: numbers,
			build: func(b *tracer, _ []*ir.Value) []*ir.Value {
				return one(b.Declare(ir.Iota, ir.Attrs{Dim: dim, Start: -2}, b.layout(b.setup.DType, 3, 5, 4)))
			},
			want: func(e env) []tensor {
				return one(tabulate(e.setup.DType, []int64{3, 5, 4}, func(i []int64) float64 { return float64(i[dim] - 2) }))
			}})
	}
	for count := int64(1); count <= 6; count++ {
		cases = append(cases, loopCase(count))
	}
	return cases
}

func randomCase(name string, attrs ir.Attrs, value func(bits uint64) float64) Case {
	const salt, trip = 7, 3
	attrs.Salt = salt
	return Case{Name: name, DTypes: floats,
		build: func(b *tracer, _ []*ir.Value) []*ir.Value {
			return one(b.Declare(ir.Random, attrs, b.layout(b.setup.DType, 3, 5), b.Apply(ir.Key, ir.Attrs{}), b.Scalar(ir.I64, trip)))
		},
		want: func(e env) []tensor { return one(e.drawn(steps-1, salt, trip, value)) }}
}

// drawn is a random [3, 5] tensor that all ranks share.
func (e env) drawn(step int64, salt uint64, trip int64, value func(bits uint64) float64) tensor {
	key, salt := ir.StepKey(e.setup.Seed, step), ir.Mix(ir.Mix(salt)+ir.RandomIncrement)
	return tabulate(e.setup.DType, []int64{3, 5}, func(i []int64) float64 {
		return value(ir.RandomBits(key, salt, uint64((trip*3+i[0])*5+i[1])))
	})
}

// loopCase sums x × index and x itself. The first is a new value on every trip, the second is not.
func loopCase(count int64) Case {
	return Case{Name: fmt.Sprint("loop of ", count), DTypes: numbers, operands: one(data(3, 5).noGrad()),
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.Loop(count, func(index *ir.Value) []*ir.Value {
				return []*ir.Value{b.Apply(ir.Mul, ir.Attrs{}, x[0], b.Cast(index, b.setup.DType)), x[0], index}
			})
		},
		want: func(e env) []tensor {
			x, indices := e.x[0], float64(count*(count-1)/2)
			return []tensor{
				x.like(func(i []int64) float64 { return indices * x.at(i...) }),
				x.like(func(i []int64) float64 { return float64(count) * x.at(i...) }),
				{ir.I64, nil, one(indices)},
			}
		}}
}
