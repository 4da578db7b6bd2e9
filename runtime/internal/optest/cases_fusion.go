package optest

import (
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fusionCases hold the ops that only passes make, and that so have no gradient.
func fusionCases() []Case {
	return []Case{fusedFoldCase(0), fusedFoldCase(1), squaredNormCase(), logitLossCase(), linearLossCase(),
		fusedMatMulCase(), lowRankCase(), rotaryMatMulCase(), thinGradCase()}
}

func fusedFoldCase(dim int) Case {
	shape := []int64{4, 5}
	return Case{Name: []string{"fused_fold of columns", "fused_fold of rows"}[dim], DTypes: numbers,
		operands: []operand{data(shape...).noGrad(), data(5).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			d := b.setup.DType
			body := &ir.Region{Results: []int{2, 3}, Steps: []ir.Step{
				{Op: ir.Add, DType: d, Args: []int{0, 1}}, {Op: ir.Mul, DType: d, Args: []int{2, 0}},
			}}
			return b.ApplyAll(ir.FusedFold, ir.FusedFoldAttrs{Body: body, FoldAttrs: ir.FoldAttrs{Dims: []int{dim}, DType: ir.Wide(d)}}, nil, x...)
		},
		want: func(e env) []tensor {
			x, y := e.x[0], e.x[1]
			return []tensor{
				x.like(func(i []int64) float64 { return x.at(i...) + y.at(i...) }),
				tabulate(ir.Wide(e.setup.DType), shape[1-dim:][:1], func(i []int64) float64 {
					return sum(shape[dim], func(j int64) float64 {
						at := []int64{i[0], i[0]}
						at[dim] = j
						return (x.at(at...) + y.at(at...)) * x.at(at...)
					})
				}),
			}
		}}
}

func fusedMatMulCase() Case {
	const m, k, n = 5, 3, 4
	return Case{Name: "fused_matmul", DTypes: floats, operands: []operand{data(m, k).noGrad(), data(k, 2*n).noGrad(), data(m, 1).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			d := b.setup.DType
			body := &ir.Region{Results: []int{3, 4}, Steps: []ir.Step{
				{Op: ir.Add, DType: d, Args: []int{0, 2}}, {Op: ir.Sub, DType: d, Args: []int{3, 1}},
			}}
			return b.ApplyAll(ir.FusedMatMul, ir.FusedMatMulAttrs{Body: body, Parts: 2, Totals: true}, nil, x...)
		},
		want: func(e env) []tensor {
			d := e.setup.DType
			product := tabulate(d, []int64{m, 2 * n}, func(i []int64) float64 {
				return sum(k, func(j int64) float64 { return e.x[0].at(i[0], j) * e.x[1].at(j, i[1]) })
			})
			biased := func(row, column int64) float64 { return product.at(row, column) + e.x[2].at(row, 0) }
			return []tensor{
				tabulate(d, []int64{m, n}, func(i []int64) float64 { return biased(i[0], i[1]) }),
				tabulate(ir.Wide(d), []int64{n}, func(i []int64) float64 {
					return sum(m, func(row int64) float64 { return biased(row, i[0]) - product.at(row, n+i[0]) })
				}),
			}
		}}
}

func lowRankCase() Case {
	const m, k, rank, n = 5, 3, 2, 4
	return Case{Name: "fused_matmul of low rank", DTypes: floats,
		operands: []operand{data(m, k).noGrad(), data(k, n).noGrad(), data(m, rank).noGrad(), data(rank, n).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.ApplyAll(ir.FusedMatMul, ir.FusedMatMulAttrs{Body: &ir.Region{Results: []int{0}}, Parts: 1, MorePairs: 1}, nil, x...)
		},
		want: func(e env) []tensor {
			return []tensor{tabulate(e.setup.DType, []int64{m, n}, func(i []int64) float64 {
				return sum(k, func(j int64) float64 { return e.x[0].at(i[0], j) * e.x[1].at(j, i[1]) }) +
					sum(rank, func(j int64) float64 { return e.x[2].at(i[0], j) * e.x[3].at(j, i[1]) })
			})}
		}}
}

func rotaryMatMulCase() Case {
	const seq, m, k, rank, half, rest = 3, 6, 8, 8, 8, 8
	return Case{Name: "rotary_matmul", DTypes: floats,
		operands: []operand{data(m, k).noGrad(), data(k, 4*half+rest).noGrad(), data(m, rank).noGrad(), data(rank, 4*half+rest).noGrad(),
			data(seq, half).wide().noGrad(), data(seq, half).wide().noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.ApplyAll(ir.RotaryMatMul, ir.RotaryMatMulAttrs{Widths: []int{4 * half, rest}, Turned: 1}, nil, x...)
		},
		want: func(e env) []tensor {
			whole := tabulate(e.setup.DType, []int64{m, 4*half + rest}, func(i []int64) float64 {
				return sum(k, func(j int64) float64 { return e.x[0].at(i[0], j) * e.x[1].at(j, i[1]) }) +
					sum(rank, func(j int64) float64 { return e.x[2].at(i[0], j) * e.x[3].at(j, i[1]) })
			})
			return []tensor{
				tabulate(e.setup.DType, []int64{m, 4 * half}, func(i []int64) float64 {
					cos, sin := e.x[4].at(i[0]%seq, i[1]%half), e.x[5].at(i[0]%seq, i[1]%half)
					if i[1]/half%2 == 0 {
						return whole.at(i...)*cos - whole.at(i[0], i[1]+half)*sin
					}
					return whole.at(i...)*cos + whole.at(i[0], i[1]-half)*sin
				}),
				tabulate(e.setup.DType, []int64{m, rest}, func(i []int64) float64 { return whole.at(i[0], 4*half+i[1]) }),
			}
		}}
}

func thinGradCase() Case {
	const m, n, rank = 19, 24, 8
	return Case{Name: "thin_matmul_grad", DTypes: floats, operands: []operand{data(m, n).noGrad(), data(n, rank).noGrad(), data(m, rank).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value { return b.ApplyAll(ir.ThinMatMulGrad, nil, nil, x...) },
		want: func(e env) []tensor {
			return []tensor{
				tabulate(e.setup.DType, []int64{m, rank}, func(i []int64) float64 {
					return sum(n, func(j int64) float64 { return e.x[0].at(i[0], j) * e.x[1].at(j, i[1]) })
				}),
				tabulate(e.setup.DType, []int64{n, rank}, func(i []int64) float64 {
					return sum(m, func(j int64) float64 { return e.x[0].at(j, i[0]) * e.x[2].at(j, i[1]) })
				}),
			}
		}}
}

func squaredNormCase() Case {
	return Case{Name: "squared_norm", DTypes: floats, operands: []operand{data(3, 5).noGrad(), data(7).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value { return b.ApplyAll(ir.SquaredNorm, nil, nil, x...) },
		want: func(e env) []tensor {
			return []tensor{tabulate(ir.Wide(e.setup.DType), nil, func([]int64) float64 {
				return sum(15, func(i int64) float64 { return math.Pow(e.x[0].at(i/5, i%5), 2) }) +
					sum(7, func(i int64) float64 { return math.Pow(e.x[1].at(i), 2) })
			})}
		}}
}

func logitLossCase() Case {
	const tokens, classes = 5, 7
	return Case{Name: "logit_loss", DTypes: floats,
		operands: []operand{data(tokens, classes).noGrad(), indices(ir.I32, classes, tokens),
			data(1, tokens).wide().noGrad(), data(tokens).wide().noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			x[0] = b.Reshard(x[0], x[0].Type.WithDim(1, ir.Dim{})) // its statistics are those of one shard
			return b.ApplyAll(ir.LogitLoss, nil, nil, x...)
		},
		want: func(e env) []tensor { return logitLossOf(e.x[0], e.x[1], e.x[2], e.x[3]) }}
}

func linearLossCase() Case {
	const tokens, width, classes = 5, 8, 16
	return Case{Name: "linear_loss", DTypes: floats,
		operands: []operand{data(tokens, width).noGrad(), data(classes, width).noGrad(), indices(ir.I32, classes, tokens),
			data(1, tokens).wide().noGrad(), data(tokens).wide().noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			x[1] = b.Flip(b.Reshard(x[1], x[1].Type.WithDim(0, ir.Dim{})))
			out := b.ApplyAll(ir.LinearLoss, nil, nil, x...)
			return append(out[:2:2], b.Cast(b.Apply(ir.Mul, nil, b.Cast(out[2], out[3].Type.DType), out[3]), b.setup.DType))
		},
		want: func(e env) []tensor {
			logits := tabulate(e.setup.DType, []int64{tokens, classes}, func(i []int64) float64 {
				return sum(width, func(j int64) float64 { return e.x[0].at(i[0], j) * e.x[1].at(i[1], j) })
			})
			return logitLossOf(logits, e.x[2], e.x[3], e.x[4])
		}}
}

func logitLossOf(logits, targets, dLevel, dPicked tensor) []tensor {
	classes := logits.shape[1]
	total := func(t int64) float64 { return sum(classes, func(c int64) float64 { return math.Exp(logits.at(t, c)) }) }
	hit := func(t, c int64) float64 { return truth(c == int64(targets.at(t))) }
	return []tensor{
		dLevel.like(func(i []int64) float64 { return math.Log(total(i[1])) }),
		dPicked.like(func(i []int64) float64 {
			return sum(classes, func(c int64) float64 { return hit(i[0], c) * logits.at(i[0], c) })
		}),
		logits.like(func(i []int64) float64 {
			return dLevel.at(0, i[0])*math.Exp(logits.at(i...))/total(i[0]) + hit(i[0], i[1])*dPicked.at(i[0])
		}),
	}
}
