package optest

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const eps = 1e-2

func nnCases() []Case {
	return []Case{
		normCase("rms", false, data(3, 5, 6), data(6)),
		normCase("centered", true, data(5, 7), data(7), data(7)),
		normCase("of a vector", true, data(8), data(8)),
		normGradCase(),
		frozenNormGradCase(),
		rotaryCase(false), rotaryCase(true),
		attentionCase(false, 3, 4, 2, 3, 2), attentionCase(true, 2, 5, 3, 1, 8), attentionCase(true, 1, 37, 1, 2, 2),
		bandCase(true, 17, 5, 1, 12, 2, 2, 2), bandCase(false, 3, 0, 2, 6, 1, 2, 2), attentionRowsCase(),
		featureCase("soft cap", ir.AttentionAttrs{SoftCap: 1.5}, 4, 4), featureCase("narrow values", ir.AttentionAttrs{Causal: true}, 6, 4),
		featureCase("sinks", ir.AttentionAttrs{Causal: true, Sinks: true}, 2, 2),
		featureCase("segments", ir.AttentionAttrs{Segmented: true}, 2, 2),
		featureCase("chunks", ir.AttentionAttrs{Causal: true, Chunk: 3}, 2, 2),
		featureCase("a bias", ir.AttentionAttrs{Causal: true, SoftCap: 2, Sinks: true, Biased: true}, 2, 3),
		featureCase("every feature", ir.AttentionAttrs{Causal: true, Window: 3, Chunk: 4, SoftCap: 2, Sinks: true, Segmented: true}, 2, 3),
		crossEntropyCase(ir.I32, 5, 7), crossEntropyCase(ir.I64, 4, 2),
	}
}

// moments are the mean that a norm takes from the row of an element, and the divisor that follows.
func moments(x tensor, i []int64, centered bool) (mean, deviation float64) {
	last := len(i) - 1
	width := x.shape[last]
	row := x.values[x.offset(i...)-i[last]:]
	if centered {
		mean = sum(width, func(j int64) float64 { return row[j] }) / float64(width)
	}
	return mean, math.Sqrt(sum(width, func(j int64) float64 { return (row[j] - mean) * (row[j] - mean) })/float64(width) + eps)
}

func normCase(variant string, centered bool, operands ...operand) Case {
	return Case{Name: "norm " + variant, DTypes: floats, operands: operands,
		build: apply(ir.Norm, ir.NormAttrs{Eps: eps, Centered: centered}),
		want: func(e env) []tensor {
			return one(e.x[0].like(func(i []int64) float64 {
				mean, deviation := moments(e.x[0], i, centered)
				y := (e.x[0].at(i...) - mean) / deviation * e.x[1].at(i...)
				if len(e.x) == 3 {
					y += e.x[2].at(i...)
				}
				return y
			}))
		}}
}

// normGradCase covers the addend and the totals, which no gradient rule uses.
func normGradCase() Case {
	const rows, width = 3, 8
	matrix := data(rows, width).noGrad()
	return Case{Name: "norm_grad addend", DTypes: floats, operands: []operand{matrix, data(width).noGrad(), matrix, matrix},
		build: apply(ir.NormGrad, ir.NormGradAttrs{NormAttrs: ir.NormAttrs{Eps: eps}, Epilogue: ir.Epilogue{ir.AddTensor}, Totals: true}),
		want: func(e env) []tensor {
			x, gain, dy, wide := e.x[0], e.x[1], e.x[2], ir.Wide(e.setup.DType)
			rms := func(row int64) float64 {
				_, deviation := moments(x, []int64{row, 0}, false)
				return deviation
			}
			dx := func(i []int64) float64 {
				through := sum(width, func(j int64) float64 { return dy.at(i[0], j) * gain.at(j) * x.at(i[0], j) })
				return e.x[3].at(i...) + dy.at(i...)*gain.at(i...)/rms(i[0]) - through*x.at(i...)/width/math.Pow(rms(i[0]), 3)
			}
			return []tensor{
				x.like(dx),
				tabulate(wide, gain.shape, func(i []int64) float64 {
					return sum(rows, func(r int64) float64 { return dy.at(r, i[0]) * x.at(r, i[0]) / rms(r) })
				}),
				tabulate(wide, gain.shape, func(i []int64) float64 {
					return sum(rows, func(r int64) float64 { return dy.at(r, i[0]) })
				}),
				tabulate(wide, gain.shape, func(i []int64) float64 {
					return sum(rows, func(r int64) float64 { return dx([]int64{r, i[0]}) })
				}),
			}
		}}
}

func frozenNormGradCase() Case {
	c := normGradCase()
	all := c.want
	c.Name, c.want = "norm_grad frozen", func(e env) []tensor { return all(e)[:1] }
	c.build = apply(ir.NormGrad, ir.NormGradAttrs{NormAttrs: ir.NormAttrs{Eps: eps}, Epilogue: ir.Epilogue{ir.AddTensor}, Frozen: true})
	return c
}

func rotaryCase(inverse bool) Case {
	const pairs = 2
	table := data(3, pairs).between(-1, 1).wide().noGrad()
	return Case{Name: fmt.Sprint("rotary inverse=", inverse), DTypes: floats,
		operands: []operand{data(2, 3, 4, 2*pairs), table, table}, build: apply(ir.Rotary, ir.RotaryAttrs{Inverse: inverse}),
		want: func(e env) []tensor {
			x := e.x[0]
			return one(x.like(func(i []int64) float64 {
				pair := i[3] % pairs
				turn := complex(e.x[1].at(i[1], pair), (1-2*truth(inverse))*e.x[2].at(i[1], pair))
				turned := turn * complex(x.at(i[0], i[1], i[2], pair), x.at(i[0], i[1], i[2], pair+pairs))
				if i[3] < pairs {
					return real(turned)
				}
				return imag(turned)
			}))
		}}
}

// attentionRowsCase is about the log-sum-exp, which has no gradient.
func attentionRowsCase() Case {
	kv := data(3, 4, 2, 2).noGrad()
	return Case{Name: "attention log-sum-exp", DTypes: floats, operands: []operand{data(3, 4, 2, 3, 2).noGrad(), kv, kv},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return b.ApplyAll(ir.Attention, ir.AttentionAttrs{Scale: 0.5, Causal: true}, nil, x...)[1:]
		},
		want: func(e env) []tensor {
			q, k := e.x[0], e.x[1]
			return one(tabulate(ir.Wide(q.dtype), []int64{3, 2, 3, 4}, func(i []int64) float64 {
				return math.Log(sum(i[3]+1, func(j int64) float64 {
					return math.Exp(sum(2, func(d int64) float64 {
						return q.at(i[0], i[3], i[1], i[2], d) * k.at(i[0], j, i[1], d)
					}) / 2)
				}))
			}))
		}}
}

func attentionCase(causal bool, batch, seq, heads, group, size int64) Case {
	return bandCase(causal, seq, 0, batch, seq, heads, group, size)
}

// bandCase is attention to so many keys, within a window unless that is 0.
func bandCase(causal bool, keys, window, batch, seq, heads, group, size int64) Case {
	const scale = 0.375
	q, kv := data(batch, seq, heads, group, size), data(batch, keys, heads, size)
	name := fmt.Sprint("attention ", q.shape, " causal=", causal, " keys=", keys, " window=", window)
	return Case{Name: name, DTypes: floats, operands: []operand{q, kv, kv},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			return one(b.Apply(ir.Attention, ir.AttentionAttrs{Scale: scale, Causal: causal, Window: window}, x...))
		},
		want: func(e env) []tensor {
			q, k, v, weights := e.x[0], e.x[1], e.x[2], make([]float64, keys)
			y := zeros(q.dtype, q.shape...)
			for row, i := range positions(q.shape[:4]) {
				query, key, visible := int64(row)*size, func(j int64) int64 { return k.offset(i[0], j, i[2], 0) }, keys
				if causal {
					visible = keys - seq + i[1] + 1
				}
				total := sum(visible, func(j int64) float64 {
					if weights[j] = 0; window > 0 && j < visible-window {
						return 0
					}
					weights[j] = math.Exp(scale * sum(size, func(d int64) float64 {
						return q.values[query+d] * k.values[key(j)+d]
					}))
					return weights[j]
				})
				for d := range size {
					y.values[query+d] = sum(visible, func(j int64) float64 { return weights[j] * v.values[key(j)+d] }) / total
				}
			}
			return one(y)
		}}
}

// featureCase is attention with some of its options. Some queries may have no key of their own segment.
func featureCase(name string, a ir.AttentionAttrs, size, valueSize int64) Case {
	const batch, seq, keys, heads, group = 2, 6, 7, 2, 2
	a.Scale = 0.75
	operands := []operand{data(batch, seq, heads, group, size), data(batch, keys, heads, size), data(batch, keys, heads, valueSize)}
	if a.Sinks {
		operands = append(operands, data(heads, group).wide())
	}
	if a.Segmented {
		operands = append(operands, indices(ir.I32, 1, batch, seq), indices(ir.I32, 1, batch, keys))
	}
	if a.Biased {
		operands = append(operands, data(1, heads, group, seq, keys).wide())
	}
	return Case{Name: "attention with " + name, DTypes: floats, operands: operands,
		build: func(b *tracer, x []*ir.Value) []*ir.Value { return one(b.Apply(ir.Attention, a, x...)) },
		want: func(e env) []tensor {
			q, k, v, segments := e.x[0], e.x[1], e.x[2], e.x[len(e.x)-2:]
			weight := func(i []int64, key int64) float64 {
				position := keys - seq + i[1]
				if a.Causal && key > position || a.Window > 0 && key <= position-a.Window || a.Chunk > 0 && key/a.Chunk != position/a.Chunk ||
					a.Segmented && (segments[0].at(i[0], i[1]) != segments[1].at(i[0], key) || segments[1].at(i[0], key) < 0) {
					return 0
				}
				score := a.Scale * sum(size, func(d int64) float64 { return q.at(i[0], i[1], i[2], i[3], d) * k.at(i[0], key, i[2], d) })
				if a.SoftCap > 0 {
					score = a.SoftCap * math.Tanh(score/a.SoftCap)
				}
				if a.Biased {
					score += e.x[len(e.x)-1].at(0, i[2], i[3], i[1], key)
				}
				return math.Exp(score)
			}
			return one(tabulate(q.dtype, []int64{batch, seq, heads, group, valueSize}, func(i []int64) float64 {
				total := sum(keys, func(key int64) float64 { return weight(i, key) })
				if a.Sinks {
					total += math.Exp(e.x[3].at(i[2], i[3]))
				}
				return sum(keys, func(key int64) float64 { return weight(i, key) * v.at(i[0], key, i[2], i[4]) }) / cmp.Or(total, 1)
			}))
		}}
}

// crossEntropyCase joins the shards' statistics, since they alone depend on the layout. Some targets
// name no class.
func crossEntropyCase(index ir.DType, tokens, classes int64) Case {
	return Case{Name: "logit_stats by " + index.String(), DTypes: floats,
		operands: []operand{data(tokens, classes), indices(index, int(classes), tokens)},
		build: func(b *tracer, x []*ir.Value) []*ir.Value {
			stats := b.ApplyAll(ir.LogitStats, nil, nil, x...)
			total := b.Reduce(b.Apply(ir.Exp, nil, stats[0]), ir.Sum, one(0))
			return []*ir.Value{b.Apply(ir.Log, nil, total), stats[1]}
		},
		want: func(e env) []tensor {
			logits, targets, wide := e.x[0], e.x[1], ir.Wide(e.setup.DType)
			return []tensor{
				tabulate(wide, targets.shape, func(i []int64) float64 {
					return math.Log(sum(classes, func(c int64) float64 { return math.Exp(logits.at(i[0], c)) }))
				}),
				tabulate(wide, targets.shape, func(i []int64) float64 {
					return sum(classes, func(c int64) float64 {
						return truth(c == int64(targets.at(i...))) * logits.at(i[0], c)
					})
				}),
			}
		}}
}
