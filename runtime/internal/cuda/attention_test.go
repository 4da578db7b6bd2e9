package cuda

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// An attentionCase is both passes of attention. A zero field stands for that of a small causal attention in bf16.
type attentionCase struct {
	name string
	ir.AttentionAttrs
	dtype                                        ir.DType
	batch, seq, keys, kv, group, size, valueSize int64
	// ranks share the queries.
	ranks int
	// segment gives the id at a key's position in a row.
	segment func(row, position int) int
	// biasShape has the first three sizes of a bias.
	biasShape []int64
	// fused makes q, k and v parts of one tensor, and tiled takes our kernel where cuDNN's would do.
	fused, full, tiled bool
}

func (c attentionCase) example() example { return example{c.name, max(c.ranks, 1), c.trace} }

func (c attentionCase) plan(t testing.TB) *lir.Plan {
	plan := lowered(t, c.example().mesh(), c.trace)
	for _, block := range plan.Programs[0].Blocks {
		for i := range block.Instrs {
			for in := &block.Instrs[i]; c.tiled && in.Kind == lir.Launch && kernels.Of(in).Library == kernels.CuDNN; {
				in.Kernel = kernels.Of(in).Substitute(in, hopper).ID
			}
		}
	}
	return plan
}

func (c attentionCase) trace(b *tracer) {
	d, batch, seq, kv, group := cmp.Or(c.dtype, ir.BF16), cmp.Or(c.batch, 2), cmp.Or(c.seq, 256), cmp.Or(c.kv, 2), cmp.Or(c.group, 2)
	keys, size := cmp.Or(c.keys, seq), cmp.Or(c.size, 64)
	valueSize, attrs := cmp.Or(c.valueSize, size), c.AttentionAttrs
	attrs.Causal, attrs.Scale, attrs.Segmented, attrs.Biased = !c.full, cmp.Or(c.Scale, 0.125), c.segment != nil, c.biasShape != nil
	sharded := func(d ir.DType, shape ...int64) ir.Type {
		if c.ranks == 0 {
			return ir.Type{DType: d, Shape: shape}
		}
		return ir.Type{DType: d, Shape: shape}.WithDim(1, b.DimOf("x"))
	}
	var in, sinks, masks []*ir.Value
	if c.fused {
		all := b.input(d, batch, seq, (group+2)*kv, size)
		q := b.Reshape(b.Slice(all, 2, 0, group*kv), []int64{batch, seq, kv, group, size})
		in = []*ir.Value{q, b.Slice(all, 2, group*kv, kv), b.Slice(all, 2, (group+1)*kv, kv)}
	} else {
		in = []*ir.Value{b.inputOf(sharded(d, batch, seq, kv, group, size)), b.input(d, batch, keys, kv, size), b.input(d, batch, keys, kv, valueSize)}
	}
	if attrs.Sinks {
		sinks = append(sinks, b.input(ir.Wide(d), kv, group))
	}
	if attrs.Segmented {
		own := c.ids(b, batch, seq, keys-seq, c.Mirrored)
		own = b.Reshard(own, own.Type.WithDim(0, in[0].Type.Dim(1)))
		for _, ids := range []*ir.Value{own, c.ids(b, batch, keys, 0, false)} {
			masks = append(masks, b.op(ir.Add, b.Flip(ids), b.Scalar(ir.I32, 0)))
		}
	}
	if attrs.Biased {
		bias := b.input(ir.Wide(d), append(slices.Clone(c.biasShape), seq, keys)...)
		hidden := b.op(ir.Less, bias, b.Scalar(ir.Wide(d), -1))
		masks = append(masks, b.op(ir.Select, hidden, b.Scalar(ir.Wide(d), -1<<20), bias))
		attrs.Sinks, sinks = true, []*ir.Value{b.op(ir.Neg, b.Full(ir.Type{DType: ir.Wide(d), Shape: []int64{kv, group}}, 1<<19))}
	}
	out := b.ApplyAll(ir.Attention, attrs, nil, slices.Concat(in, sinks, masks)...)
	b.outputs(out...)
	attrs.Sinks = false
	dOut := b.inputOf(sharded(d, batch, seq, kv, group, valueSize))
	b.outputs(b.ApplyAll(ir.AttentionGrad, attrs, nil, slices.Concat(in, out, []*ir.Value{dOut}, masks)...)...)
}

// ids are those of so many positions from the first on, as [count, batch].
func (c attentionCase) ids(b *tracer, batch, count, first int64, mirrored bool) *ir.Value {
	var ids []float64
	for i := range batch * count {
		position := i / batch
		if shard := count / int64(max(c.ranks, 1)); mirrored {
			position = count - shard - position/shard*shard + position%shard
		}
		ids = append(ids, float64(c.segment(int(i%batch), int(first+position))))
	}
	return b.Declare(ir.Const, ir.ConstAttrs{Values: ids}, ir.Type{DType: ir.I32, Shape: []int64{count, batch}})
}

// packedRows fills each row with examples of up to so many tokens, and pads it from a position on.
func packedRows(longest, padFrom int) func(row, position int) int {
	starts := map[int][]int{}
	return func(row, position int) int {
		if starts[row] == nil {
			random := rand.New(rand.NewPCG(uint64(longest), uint64(row)))
			for start := 0; start < padFrom; start += 1 + random.IntN(longest) {
				starts[row] = append(starts[row], start)
			}
		}
		if position >= padFrom {
			return -1
		}
		after, _ := slices.BinarySearch(starts[row], position+1)
		return after
	}
}

// oddRows has a row of padding, one of single tokens, one of interleaved segments, one whose ids fall, one with
// both short and long examples, and one with a single example.
func oddRows(row, position int) int {
	mixed := position / 200 * 200
	if position%200 >= 130 {
		mixed = position / 3 * 3
	}
	return []int{-1, position, position / 50 % 2, 9 - position/70, mixed, 0}[row]
}

// featureCases reach every branch of our own kernels between them.
func featureCases() []attentionCase {
	every := ir.AttentionAttrs{Window: 50, Chunk: 70, SoftCap: 0.5, Sinks: true}
	return []attentionCase{
		{name: "every feature in f32", dtype: ir.F32, AttentionAttrs: every, seq: 150, size: 24, valueSize: 16, segment: packedRows(60, 140)},
		{name: "every feature", AttentionAttrs: every, seq: 150, size: 32, valueSize: 16, segment: packedRows(90, 140)},
		{name: "tiled, biased", tiled: true, dtype: ir.F16, seq: 70, keys: 133, full: true, size: 24, biasShape: []int64{2, 1, 2}},
	}
}

func attentionCases() []attentionCase {
	type attrs = ir.AttentionAttrs
	return []attentionCase{
		{name: "narrow values", size: 192, valueSize: 128},
		{name: "sinks", AttentionAttrs: attrs{Window: 128, Sinks: true}},
		{name: "a soft cap", AttentionAttrs: attrs{Window: 99, SoftCap: 0.5}, size: 256},
		{name: "a soft cap, odd", AttentionAttrs: attrs{SoftCap: 2}, seq: 333},
		{name: "sinks and narrow values, odd", AttentionAttrs: attrs{Sinks: true}, seq: 333, size: 72, valueSize: 40},
		{name: "sharded queries", ranks: 4, seq: 512},
		{name: "mirrored queries in a window", AttentionAttrs: attrs{Mirrored: true, Window: 200}, ranks: 4, seq: 512, keys: 1024, group: 1},
		{name: "a window, own kernel", dtype: ir.F32, AttentionAttrs: attrs{Mirrored: true, Window: 9}, ranks: 4, seq: 148, keys: 170, size: 8},
		{name: "a window", AttentionAttrs: attrs{Window: 77}, seq: 384},
		{name: "sharded queries, odd", ranks: 4, seq: 300},
		{name: "mirrored queries in a window, odd", AttentionAttrs: attrs{Mirrored: true, Window: 90}, ranks: 4, seq: 300, keys: 600, group: 1},
		{name: "a window, odd", AttentionAttrs: attrs{Window: 77}, seq: 333},

		{name: "packed", seq: 512, segment: packedRows(300, 500)},
		{name: "packed without groups", dtype: ir.F16, seq: 333, group: 1, size: 128, segment: packedRows(200, 333)},
		{name: "packed in odd rows", batch: 6, seq: 600, kv: 1, segment: oddRows},
		{name: "packed with nothing", segment: packedRows(1, 0)},
		{name: "packed with heads of 80", seq: 400, size: 80, segment: packedRows(300, 390)},
		{name: "packed with sinks", AttentionAttrs: attrs{Window: 100, Sinks: true}, seq: 512, segment: packedRows(400, 500)},
		{name: "packed with a soft cap", AttentionAttrs: attrs{Window: 150, SoftCap: 0.5}, seq: 512, kv: 1, size: 256, segment: packedRows(400, 500)},
		{name: "packed with huge scores", AttentionAttrs: attrs{Scale: 8, Window: 130}, seq: 400, segment: packedRows(300, 390)},
		{name: "packed with narrow values", seq: 400, kv: 1, size: 192, valueSize: 128, segment: packedRows(390, 390)},
		{name: "packed with long examples", batch: 1, seq: 1100, kv: 1, size: 128, segment: packedRows(1100, 1090)},
		{name: "packed with more examples than slots", seq: 600, kv: 1, segment: packedRows(70, 590)},
		{name: "packed and not causal", full: true, seq: 400, ranks: 2, size: 96, segment: packedRows(300, 390)},
		{name: "packed and sharded", seq: 600, ranks: 2, segment: packedRows(500, 550)},
		{name: "packed and mirrored", AttentionAttrs: attrs{Mirrored: true, Window: 170, SoftCap: 1}, batch: 6, kv: 1, seq: 300, keys: 600, ranks: 2, segment: oddRows},
		{name: "chunks", AttentionAttrs: attrs{Chunk: 100}},
		{name: "chunks, mirrored", AttentionAttrs: attrs{Mirrored: true, Chunk: 170}, seq: 400, keys: 800, ranks: 2},

		{name: "tiled, odd", tiled: true, AttentionAttrs: attrs{Window: 77, Sinks: true}, seq: 333, size: 72, valueSize: 40},
		{name: "tiled, wide", tiled: true, seq: 203, kv: 1, size: 256, segment: packedRows(200, 190)},
		{name: "tiled, from one tensor", tiled: true, seq: 203, fused: true},
		{name: "tiled, in odd rows", tiled: true, batch: 6, seq: 400, kv: 1, segment: oddRows},
		{name: "tiled, with huge scores", tiled: true, AttentionAttrs: attrs{Scale: 8}, seq: 300, segment: packedRows(300, 290)},
		{name: "tiled, not causal", tiled: true, full: true, seq: 200, ranks: 2, size: 128, segment: packedRows(150, 190)},
		{name: "tiled, mirrored", tiled: true, AttentionAttrs: attrs{Mirrored: true, Window: 90, Chunk: 170}, seq: 200, keys: 400, ranks: 2},

		{name: "biased by head", biasShape: []int64{1, 2, 2}},
		{name: "biased by row, odd", seq: 203, keys: 333, full: true, biasShape: []int64{2, 1, 1}},
		{name: "biased throughout", dtype: ir.F16, seq: 203, size: 128, biasShape: []int64{2, 2, 2}},
		{name: "biased with a soft cap", AttentionAttrs: attrs{SoftCap: 0.5}, biasShape: []int64{1, 1, 1}},
		{name: "biased with huge scores", AttentionAttrs: attrs{Scale: 8}, seq: 203, biasShape: []int64{1, 2, 2}},
		{name: "biased with wide heads", kv: 1, size: 256, biasShape: []int64{1, 1, 2}},
		{name: "biased with narrow values", group: 1, size: 192, valueSize: 128, biasShape: []int64{1, 2, 1}},
		{name: "biased, own kernel", dtype: ir.F32, AttentionAttrs: attrs{SoftCap: 2}, seq: 70, size: 8, biasShape: []int64{2, 1, 2}},
	}
}

// The scratch starts as NaNs, since cuDNN's tiles reach past the ends of examples, into parts that nothing has written.
func TestAttentionMatchesTheHost(t *testing.T) {
	needGPU(t)
	for _, c := range slices.Concat(featureCases(), attentionCases()) {
		for rank := range c.example().ranks {
			t.Run(fmt.Sprint(c.name, " on rank ", rank), func(t *testing.T) {
				t.Parallel()
				plan := c.plan(t)
				r := open(t, plan, Options{Rank: rank})
				for _, block := range r.program.Blocks {
					for _, in := range block.Instrs {
						if in.Scratch.Bytes > 0 {
							require.NoError(t, r.Write(in.Scratch.Offset, bytes.Repeat([]byte{0xff}, int(in.Scratch.Bytes))))
						}
					}
				}
				matchHost(t, plan, r)
			})
		}
	}
}

// timedAttention has the sizes of Llama 3, gpt-oss, Gemma 2, DeepSeek and Phi-3, whole and packed.
func timedAttention() (all []attentionCase) {
	type attrs = ir.AttentionAttrs
	for _, c := range []attentionCase{
		{name: "llama", batch: 2, seq: 8192, kv: 8, group: 4, size: 128},
		{name: "llama-short", batch: 8, seq: 2048, kv: 8, group: 4, size: 64},
		{name: "llama-biased", batch: 2, seq: 2048, kv: 8, group: 4, size: 128, biasShape: []int64{1, 8, 4}},
		{name: "llama-tiled", batch: 2, seq: 4096, kv: 8, group: 4, size: 128, tiled: true},
		{name: "llama-short-tiled", batch: 8, seq: 2048, kv: 8, group: 4, size: 64, tiled: true},
		{name: "gpt-oss", AttentionAttrs: attrs{Window: 128, Sinks: true}, batch: 2, seq: 4096, kv: 8, group: 8},
		{name: "gemma-uncapped", batch: 2, seq: 4096, kv: 8, size: 256},
		{name: "gemma", AttentionAttrs: attrs{SoftCap: 50}, batch: 2, seq: 4096, kv: 8, size: 256},
		{name: "gemma-window", AttentionAttrs: attrs{SoftCap: 50, Window: 1024}, batch: 2, seq: 4096, kv: 8, size: 256},
		{name: "gemma-27b", AttentionAttrs: attrs{SoftCap: 50}, batch: 2, seq: 4096, kv: 16, size: 128},
		{name: "deepseek", batch: 1, seq: 4096, kv: 128, group: 1, size: 192, valueSize: 128},
		{name: "heads-of-80", batch: 2, seq: 4096, kv: 32, group: 1, size: 80},
		{name: "heads-of-96", batch: 2, seq: 4096, kv: 32, group: 1, size: 96},
		{name: "heads-of-128", batch: 2, seq: 4096, kv: 32, group: 1, size: 128},
		{name: "heads-of-160", batch: 2, seq: 4096, kv: 32, group: 1, size: 160},
	} {
		add := func(rows string, segment func(row, position int) int) {
			variant := c
			variant.name, variant.segment = c.name+"/"+rows, segment
			all = append(all, variant)
		}
		if add("whole", nil); c.biasShape != nil {
			continue
		}
		add("one-example", func(int, int) int { return 0 })
		for _, longest := range []int{2000, 400, 60} {
			add(fmt.Sprint("examples-up-to-", longest), packedRows(longest, int(c.seq)-20))
		}
	}
	return all
}

// BenchmarkAttention gives the least time of each pass.
func BenchmarkAttention(b *testing.B) {
	for _, c := range timedAttention() {
		b.Run(c.name, c.benchmark)
	}
}

func (c attentionCase) benchmark(b *testing.B) {
	r := open(b, c.plan(b), Options{})
	prime(b, r, r.program, 0)
	least := map[string]float64{}
	for b.Loop() {
		timings, err := r.Profile(b.Context(), 0)
		require.NoError(b, err)
		for _, t := range timings {
			if t.Instr.Kind == lir.Launch && t.Instr.Node.Flops() > 0 {
				name, micros := kernels.Of(t.Instr).Name, t.Duration.Seconds()*1e6
				least[name] = min(cmp.Or(least[name], micros), micros)
			}
		}
	}
	for name, micros := range least {
		b.ReportMetric(micros, "µs/"+name)
	}
}
