package optest

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func routingCases() []Case {
	return []Case{sortCase(), slotsCase(), permuteCase(), groupedCase(false), groupedCase(true), fusedGroupedCase(), summedOuterCase(),
		routeCase(ir.Dispatch, false), routeCase(ir.Dispatch, true), routeCase(ir.Combine, false), routeCase(ir.Combine, true)}
}

func constant(b *tracer, values ...float64) *ir.Value {
	return b.Declare(ir.Const, ir.ConstAttrs{Values: values}, ir.Type{DType: ir.I32, Shape: []int64{int64(len(values))}})
}

func sortCase() Case {
	const count, values = 23, 4
	return Case{Name: "sort_ids", DTypes: []ir.DType{ir.I32}, operands: []operand{data(count).oneOf(-1, 0, 1, 3, 4).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.ApplyAll(ir.SortIDs, ir.SortIDsAttrs{Groups: values}, nil, x...)
		},
		want: func(e env) []tensor {
			ids, sources := e.x[0], ir.Iotas(count)
			key := func(i int) int { return (int(ids.values[i]) + values + 1) % (values + 1) }
			slices.SortStableFunc(sources, func(i, j int) int { return key(i) - key(j) })
			return []tensor{
				ids.like(func(i []int64) float64 { return float64(slices.Index(sources, int(i[0]))) }),
				ids.like(func(i []int64) float64 { return float64(sources[i[0]]) }),
				tabulate(ir.I32, []int64{values}, func(i []int64) float64 {
					return sum(count, func(j int64) float64 { return truth(key(int(j)) <= int(i[0])) })
				}),
			}
		}}
}

// slotsCase has choices that name no expert, and more tokens for some ranks than their blocks hold.
func slotsCase() Case {
	const tokens, k, ranks, perRank, block = 13, 3, 3, 2, 7
	return Case{Name: "assign_slots", DTypes: []ir.DType{ir.I32}, operands: []operand{data(tokens, k).oneOf(-1, 0, 1, 1, 2, 3, 5, 6).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.ApplyAll(ir.AssignSlots, ir.AssignSlotsAttrs{Ranks: ranks, PerRank: perRank, Block: block}, nil, x...)
		},
		want: func(e env) []tensor {
			rankOf := func(token, j int64) int64 { return (int64(e.x[0].at(token, j))+perRank)/perRank - 1 }
			visitors := map[int64][]int64{}
			for i := range int64(tokens * k) {
				if rank := rankOf(i/k, i%k); !slices.Contains(visitors[rank], i/k) {
					visitors[rank] = append(visitors[rank], i/k)
				}
			}
			tokenIn := func(slot int64) int64 {
				if own := visitors[slot/block]; slot%block < int64(len(own)) {
					return own[slot%block]
				}
				return -1
			}
			return []tensor{
				e.x[0].like(func(i []int64) float64 {
					rank := rankOf(i[0], i[1])
					position := int64(slices.Index(visitors[rank], i[0]))
					repeats := sum(i[1], func(j int64) float64 { return truth(rankOf(i[0], j) == rank) })
					if rank < 0 || rank >= ranks || position >= block || repeats > 0 {
						return -1
					}
					return float64(rank*block + position)
				}),
				tabulate(ir.I32, []int64{ranks * block}, func(i []int64) float64 { return float64(tokenIn(i[0])) }),
				tabulate(ir.I32, []int64{ranks * block, k}, func(i []int64) float64 {
					if token, rank := tokenIn(i[0]), i[0]/block; token >= 0 && rankOf(token, i[1]) == rank {
						return e.x[0].at(token, i[1]) - float64(rank*perRank)
					}
					return -1
				}),
				tabulate(ir.I32, []int64{ranks}, func(i []int64) float64 { return float64(len(visitors[i[0]])) }),
			}
		}}
}

func permuteCase() Case {
	picks := []float64{3, -1, 0, 1, -1}
	return Case{Name: "permute", DTypes: anyDType, operands: []operand{data(4, 6)},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return one(b.Apply(ir.Permute, nil, constant(b, picks...), x[0], constant(b, 2, 3, -1, 0)))
		},
		want: func(e env) []tensor {
			return one(tabulate(e.setup.DType, []int64{5, 6}, func(i []int64) float64 {
				if picks[i[0]] < 0 {
					return 0
				}
				return e.x[0].at(int64(picks[i[0]]), i[1])
			}))
		}}
}

// groupedCase has an empty group, and rows that belong to none. Its gradient reaches grouped_outer.
// summedOuterCase has an empty group, whose sum must stay as it is.
func summedOuterCase() Case {
	const rows, k, n = 7, 4, 5
	groupOf := []int64{0, 0, 2, 2, 2}
	return Case{Name: "grouped_outer addend", DTypes: floats,
		operands: []operand{data(rows, n).noGrad(), data(rows, k).noGrad(), data(n, 3, k).noGrad()},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return one(b.Apply(ir.GroupedOuter, ir.GroupedOuterAttrs{Epilogue: ir.Epilogue{ir.AddTensor}}, x[0], x[1], constant(b, 2, 2, 5), x[2]))
		},
		want: func(e env) []tensor {
			return one(e.x[2].like(func(i []int64) float64 {
				return e.x[2].at(i...) + sum(int64(len(groupOf)), func(row int64) float64 {
					return truth(groupOf[row] == i[1]) * e.x[0].at(row, i[0]) * e.x[1].at(row, i[2])
				})
			}))
		}}
}

func groupedCase(inverse bool) Case {
	const rows, k, n = 7, 4, 5
	groupOf, weights := []int64{0, 0, 2, 2, 2}, data(n, 3, k)
	if inverse {
		weights = data(k, 3, n)
	}
	return Case{Name: fmt.Sprint("grouped_matmul inverse=", inverse), DTypes: floats, operands: []operand{data(rows, k), weights},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return one(b.Apply(ir.GroupedMatMul, ir.GroupedMatMulAttrs{Untransposed: inverse}, x[0], x[1], constant(b, 2, 2, 5)))
		},
		want: func(e env) []tensor {
			return one(tabulate(e.setup.DType, []int64{rows, n}, func(i []int64) float64 {
				if i[0] >= int64(len(groupOf)) {
					return 0
				}
				return sum(k, func(j int64) float64 {
					if inverse {
						return e.x[0].at(i[0], j) * e.x[1].at(j, groupOf[i[0]], i[1])
					}
					return e.x[0].at(i[0], j) * e.x[1].at(i[1], groupOf[i[0]], j)
				})
			}))
		}}
}
