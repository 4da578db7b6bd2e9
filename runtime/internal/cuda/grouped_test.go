package cuda

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// integers joins as many constants as it takes to hold the values.
func (b *tracer) integers(values ...float64) *ir.Value {
	var parts []*ir.Value
	for part := range slices.Chunk(values, 1<<16) {
		parts = append(parts, b.Declare(ir.Const, ir.ConstAttrs{Values: part}, ir.Type{DType: ir.I32, Shape: []int64{int64(len(part))}}))
	}
	return b.Apply(ir.Concat, ir.ConcatAttrs{}, parts...)
}

// groupedProducts are the three that a linear layer needs, with the weights' gradient in both types and added to a sum.
func groupedProducts(b *tracer, x, dy, w, ends *ir.Value) []*ir.Value {
	adding := ir.GroupedOuterAttrs{DType: ir.Wide(x.Type.DType), Epilogue: ir.Epilogue{ir.AddTensor}}
	sum := b.op(ir.Neg, b.input(adding.DType, w.Local...)) // The result takes its place.
	return []*ir.Value{b.op(ir.GroupedMatMul, x, w, ends), b.Apply(ir.GroupedMatMul, ir.GroupedMatMulAttrs{Untransposed: true}, dy, w, ends),
		b.Apply(ir.GroupedOuter, ir.GroupedOuterAttrs{DType: ir.Wide(x.Type.DType)}, dy, x, ends), b.op(ir.GroupedOuter, dy, x, ends),
		b.op(ir.Neg, b.Apply(ir.GroupedOuter, adding, dy, x, ends, sum))}
}

func traceGrouped(b *tracer, d ir.DType, rows, k, n int64, ends ...float64) {
	b.outputs(groupedProducts(b, b.input(d, rows, k), b.input(d, rows, n), b.input(d, n, int64(len(ends)), k), b.integers(ends...))...)
}

// traceExtremeGrouped has NaNs in a run of one row, in the rows that belong to no run, and in the weights of an
// empty group. None may reach a neighbour's results. The other numbers are scaled toward the ends of the range.
func traceExtremeGrouped(b *tracer, scale float64) {
	const rows, k, n = 300, 72, 40
	spoilt := func(x *ir.Value, dim int, bad ...int) *ir.Value {
		factors, shape := slices.Repeat([]float64{scale}, int(x.Local[dim])), slices.Repeat([]int64{1}, len(x.Local))
		for _, i := range bad {
			factors[i] = math.NaN()
		}
		shape[dim] = x.Local[dim]
		return b.op(ir.Mul, x, b.Declare(ir.Const, ir.ConstAttrs{Values: factors}, ir.Type{DType: ir.BF16, Shape: shape}))
	}
	b.outputs(groupedProducts(b, spoilt(b.input(ir.BF16, rows, k), 0, 70, 290, 299), spoilt(b.input(ir.BF16, rows, n), 0, 70, 290, 299),
		spoilt(b.input(ir.BF16, n, 4, k), 1, 2), b.integers(70, 71, 71, 290))...)
}

// A routing is where the choices of some tokens go, as Dispatch and the grouped products take it.
type routing struct{ places, tokens, ends []float64 }

// randomRouting favours some experts over others, as a new router does, and drops one choice in dropEvery.
func randomRouting(tokens, choices, experts, dropEvery int) routing {
	random, byExpert := rand.New(rand.NewPCG(1, 2)), make([][]int, experts)
	r := routing{places: slices.Repeat([]float64{-1}, tokens*choices)}
	for choice := range r.places {
		if expert := int(math.Pow(random.Float64(), 1.3) * float64(experts)); random.IntN(dropEvery) > 0 {
			byExpert[expert] = append(byExpert[expert], choice)
		}
	}
	for _, own := range byExpert {
		for _, choice := range own {
			r.places[choice], r.tokens = float64(len(r.tokens)), append(r.tokens, float64(choice/choices))
		}
		r.ends = append(r.ends, float64(len(r.tokens)))
	}
	r.tokens = append(r.tokens, slices.Repeat([]float64{-1}, len(r.places)-len(r.tokens))...)
	return r
}

func traceDispatch(b *tracer, d ir.DType, r routing, n, width int64) {
	rows := int64(len(r.places))
	places, tokens := b.Reshape(b.integers(r.places...), []int64{n, rows / n}), b.integers(r.tokens...)
	x, y, weights := b.input(d, n, width), b.input(d, rows, width), b.input(d, n, rows/n)
	b.outputs(b.op(ir.Dispatch, places, tokens, x), b.op(ir.Dispatch, places, tokens, x, weights),
		b.op(ir.Combine, places, tokens, y), b.op(ir.Combine, places, tokens, y, weights), b.op(ir.ChoiceDots, places, y, x))
}

// traceGatedExperts has the fused products of SwiGLU experts: gate and up from gathered rows, and the activation's
// gradient written into one matrix.
func traceGatedExperts(b *tracer, d ir.DType, r routing, n, width, inner int64) {
	rows, experts := int64(len(r.tokens)), int64(len(r.ends))
	x, ends, tokens := b.input(d, n, width), b.integers(r.ends...), b.integers(r.tokens...)
	step := stepsOf(d)
	forward := &ir.Region{Steps: []ir.Step{step(ir.SiLU, 0), step(ir.Mul, 2, 1)}, Results: []int{3, 0, 1}}
	b.outputs(b.ApplyAll(ir.GroupedMatMul, ir.GroupedMatMulAttrs{Gathered: true, Parts: 2, Body: forward}, nil,
		x, b.input(d, 2*inner, experts, width), ends, tokens)...)

	backward := &ir.Region{Results: []int{7, 5},
		Steps: []ir.Step{step(ir.Mul, 0, 2), step(ir.SiLU, 1), step(ir.Mul, 0, 4), step(ir.SiLUSlope, 1), step(ir.Mul, 3, 6)}}
	slopes := b.ApplyAll(ir.GroupedMatMul, ir.GroupedMatMulAttrs{Untransposed: true, Parts: 1, Body: backward}, nil,
		b.input(d, rows, width), b.input(d, width, experts, inner), ends, b.input(d, rows, inner), b.input(d, rows, inner))
	b.outputs(b.op(ir.Neg, b.Apply(ir.Concat, ir.ConcatAttrs{Dim: 1}, slopes...)))
}

// traceGatedExpertsIn8Bits has the same products on factors in 8 bits, and one that is bare.
func traceGatedExpertsIn8Bits(b *tracer, r routing, n, width, inner int64) {
	rows, experts, step := int64(len(r.tokens)), int64(len(r.ends)), stepsOf(ir.BF16)
	ends, scales := b.integers(r.ends...), []*ir.Value{b.Scalar(ir.F32, 0.25), b.input(ir.F32)}
	product := func(attrs ir.GroupedMatMulAttrs, own []*ir.Value, others ...*ir.Value) {
		b.outputs(b.ApplyAll(ir.GroupedMatMul, attrs, nil, slices.Concat(own, scales, others)...)...)
	}
	forward := &ir.Region{Steps: []ir.Step{step(ir.SiLU, 0), step(ir.Mul, 2, 1)}, Results: []int{3, 0, 1}}
	product(ir.GroupedMatMulAttrs{Gathered: true, Parts: 2, Body: forward},
		[]*ir.Value{b.input(ir.E4M3, n, width), b.input(ir.E4M3, 2*inner, experts, width), ends, b.integers(r.tokens...)})
	product(ir.GroupedMatMulAttrs{Parts: 1, Body: &ir.Region{Steps: []ir.Step{step(ir.SiLUSlope, 1), step(ir.Mul, 0, 2)}, Results: []int{3}}},
		[]*ir.Value{b.input(ir.E5M2, rows, width), b.input(ir.E4M3, inner, experts, width), ends}, b.input(ir.BF16, rows, inner))
	product(ir.GroupedMatMulAttrs{}, []*ir.Value{b.input(ir.E4M3, rows, width), b.input(ir.E5M2, inner, experts, width), ends})
}

func groupedExamples() []example {
	return []example{
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 1500, 328, 136, 1, 1, 129, 700, 1301) }, "grouped, tiled"),
		single(func(b *tracer) { traceGrouped(b, ir.F16, 256, 64, 256, 128, 256) }, "grouped, whole tiles"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 9000, 776, 520, randomRouting(3000, 3, 70, 50).ends...) }, "grouped, many tiles"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 2400, 8, 2184, 2300, 2400) }, "grouped, several stripes"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 300, 72, 136, 290) }, "grouped, one expert"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 3, 8, 8, 0, 0) }, "grouped, all empty"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 50, 16, 24, -4, 30, 10, 99) }, "grouped, ends out of order"),
		single(func(b *tracer) { traceGrouped(b, ir.BF16, 50, 7, 9, 0, 20, 99) }, "grouped, odd"),
		single(func(b *tracer) { traceGrouped(b, ir.F64, 50, 8, 8, 10, 5, 40) }, "grouped, falling ends"),
		single(func(b *tracer) { traceExtremeGrouped(b, 1e17) }, "grouped, huge and NaN"),
		single(func(b *tracer) { traceExtremeGrouped(b, 1e-17) }, "grouped, tiny and NaN"),
		single(func(b *tracer) { traceGatedExperts(b, ir.BF16, randomRouting(3000, 3, 70, 20), 3000, 264, 328) }, "grouped, gated"),
		single(func(b *tracer) { traceGatedExperts(b, ir.BF16, randomRouting(20, 2, 50, 3), 20, 8, 8) }, "grouped, gated and sparse"),
		single(func(b *tracer) { traceGatedExperts(b, ir.F32, randomRouting(20, 2, 5, 9), 20, 7, 5) }, "grouped, gated and odd"),
		single(func(b *tracer) {
			traceDispatch(b, ir.BF16, randomRouting(333, 8, 16, 10), 333, 520)
			traceDispatch(b, ir.F32, randomRouting(50, 11, 16, 2), 50, 3)
		}, "dispatch and combine"),
	}
}

// On Hopper, this is the only test of the kernel that other GPUs use.
func TestGroupedKernelOfOlderGPUsMatchesTheHost(t *testing.T) {
	needGPU(t)
	for _, e := range examples() {
		if !strings.Contains(e.name, "grouped") {
			continue
		}
		t.Run(e.name, func(t *testing.T) {
			t.Parallel()
			plan := loweredFor(t, kernels.Ada, e.mesh(), e.trace)
			matchHost(t, plan, open(t, plan, Options{}))
		})
	}
}

// BenchmarkExperts gives the rate of each of the experts' kernels, at the sizes of Qwen3-30B-A3B and of Mixtral.
func BenchmarkExperts(b *testing.B) {
	for _, m := range []struct {
		name                                   string
		tokens, choices, experts, width, inner int64
	}{{"qwen3", 16384, 8, 128, 2048, 768}, {"mixtral", 8192, 2, 8, 4096, 14336}} {
		b.Run(m.name, func(b *testing.B) {
			routes, rows := randomRouting(int(m.tokens), int(m.choices), int(m.experts), math.MaxInt), m.tokens*m.choices
			r := open(b, lowered(b, nil, func(t *tracer) {
				traceGrouped(t, ir.BF16, rows, m.width, 2*m.inner, routes.ends...)
				traceGrouped(t, ir.BF16, rows, m.inner, m.width, routes.ends...)
				traceGatedExperts(t, ir.BF16, routes, m.tokens, m.width, m.inner)
				traceGatedExpertsIn8Bits(t, routes, m.tokens, m.width, m.inner)
				traceDispatch(t, ir.BF16, routes, m.tokens, m.width)
			}), Options{})
			prime(b, r, r.program, 0)
			var steps [][]Timing
			for b.Loop() {
				timings, err := r.Profile(b.Context(), 0)
				require.NoError(b, err)
				steps = append(steps, timings)
			}
			for i, t := range steps[0] {
				slices.SortFunc(steps, func(x, y []Timing) int { return int(x[i].Duration - y[i].Duration) })
				n, median := t.Instr.Node, steps[len(steps)/2][i].Duration.Seconds()
				if n.Op.Class != ir.Elementwise {
					fmt.Printf("%-15s %-16v -> %-16v %-4v %7.1f µs %4.0f TFLOP/s %5.0f GB/s\n", n.Op.Name, fmt.Sprint(n.In[0].Local),
						fmt.Sprint(n.Out[0].Local), n.Out[0].Type.DType, median*1e6, n.Flops()/median/1e12, n.Bytes()/median/1e9)
				}
			}
		})
	}
}
