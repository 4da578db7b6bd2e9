package cuda

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// traceBand attends from queries that are sharded four ways to more keys than there are of them.
func traceBand(b *tracer, d ir.DType, attrs ir.AttentionAttrs, seq, keys, group, size int64) {
	q := ir.Type{DType: d, Shape: []int64{2, seq, 2, group, size}}.WithDim(1, b.DimOf("x"))
	attrs.Causal, attrs.Scale = true, 0.125
	in := []*ir.Value{b.inputOf(q), b.input(d, 2, keys, 2, size), b.input(d, 2, keys, 2, size)}
	out := b.ApplyAll(ir.Attention, attrs, nil, in...)
	b.outputs(out...)
	b.outputs(b.ApplyAll(ir.AttentionGrad, attrs, nil, append(in, out[0], out[1], b.inputOf(q))...)...)
}

// traceFeatures is attention with values of their own size, and with the sinks and segments that attrs asks for.
func traceFeatures(b *tracer, d ir.DType, attrs ir.AttentionAttrs, seq, size, valueSize int64) {
	attrs.Causal, attrs.Scale = true, 0.125
	in := []*ir.Value{b.input(d, 2, seq, 2, 2, size), b.input(d, 2, seq, 2, size), b.input(d, 2, seq, 2, valueSize)}
	var sinks, segments []*ir.Value
	if attrs.Sinks {
		sinks = append(sinks, b.input(ir.Wide(d), 2, 2))
	}
	if attrs.Segmented {
		ids := make([]float64, 2*seq)
		for i := range ids {
			ids[i] = float64(i / 37)
		}
		own := b.Declare(ir.Const, ir.ConstAttrs{Values: ids}, ir.Type{DType: ir.I32, Shape: []int64{2, seq}})
		segments = append(segments, own, own)
	}
	out := b.ApplyAll(ir.Attention, attrs, nil, slices.Concat(in, sinks, segments)...)
	b.outputs(out...)
	attrs.Sinks = false
	dOut := b.input(d, 2, seq, 2, 2, valueSize)
	b.outputs(b.ApplyAll(ir.AttentionGrad, attrs, nil, slices.Concat(in, out, []*ir.Value{dOut}, segments)...)...)
}

func bandExamples() []example {
	return []example{
		single(func(b *tracer) {
			traceFeatures(b, ir.F32, ir.AttentionAttrs{Window: 50, Chunk: 70, SoftCap: 0.5, Sinks: true, Segmented: true}, 150, 24, 16)
		}, "attention with every feature"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{}, 256, 192, 128) }, "attention with narrow values"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Window: 128, Sinks: true}, 256, 64, 64) }, "attention with sinks"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Window: 99, SoftCap: 0.5}, 256, 256, 256) }, "attention with a soft cap"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Segmented: true}, 256, 64, 64) }, "attention with segments"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Segmented: true}, 333, 128, 128) }, "attention with segments, odd"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{SoftCap: 2}, 333, 64, 64) }, "attention with a soft cap, odd"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Sinks: true}, 333, 72, 40) }, "attention with sinks and narrow values, odd"),
		single(func(b *tracer) { traceFeatures(b, ir.BF16, ir.AttentionAttrs{Chunk: 100}, 256, 64, 64) }, "attention with chunks"),
		{"sharded queries", 4, func(b *tracer) { traceBand(b, ir.BF16, ir.AttentionAttrs{}, 512, 512, 2, 64) }},
		{"mirrored queries in a window", 4, func(b *tracer) {
			traceBand(b, ir.BF16, ir.AttentionAttrs{Mirrored: true, Window: 200}, 512, 1024, 1, 64)
		}},
		{"a window, own kernel", 4, func(b *tracer) { traceBand(b, ir.F32, ir.AttentionAttrs{Mirrored: true, Window: 9}, 148, 170, 2, 8) }},
		single(func(b *tracer) { traceBand(b, ir.BF16, ir.AttentionAttrs{Window: 77}, 384, 384, 2, 64) }, "a window"),
		{"ragged sharded queries", 4, func(b *tracer) { traceBand(b, ir.BF16, ir.AttentionAttrs{}, 300, 300, 2, 64) }},
		{"ragged mirrored queries in a window", 4, func(b *tracer) { traceBand(b, ir.BF16, ir.AttentionAttrs{Mirrored: true, Window: 90}, 300, 600, 1, 64) }},
		single(func(b *tracer) { traceBand(b, ir.BF16, ir.AttentionAttrs{Window: 77}, 333, 333, 2, 64) }, "ragged, in a window"),
	}
}

func routingExamples() []example {
	return []example{
		single(func(b *tracer) {
			for _, count := range []int64{5, 70_001} {
				sorted := b.ApplyAll(ir.SortIDs, ir.SortIDsAttrs{Groups: 37}, nil, b.input(ir.I32, count))
				b.outputs(append(sorted, b.op(ir.Permute, sorted[1], b.input(ir.BF16, count, 24), sorted[0]))...)
			}
		}, "sort and permute"),
		single(func(b *tracer) {
			for _, block := range []int64{700, 2500} {
				attrs := ir.AssignSlotsAttrs{Ranks: 5, PerRank: 3, Block: block}
				slots := b.ApplyAll(ir.AssignSlots, attrs, nil, b.input(ir.I32, 2500, 6))
				b.outputs(append(slots, b.op(ir.Dispatch, slots[0], slots[1], b.input(ir.BF16, 2500, 6)))...)
			}
		}, "assign slots"),
	}
}

// BenchmarkHeavyKernels gives the rates of attention to a band.
func BenchmarkHeavyKernels(b *testing.B) {
	for name, e := range map[string]example{
		"band":   {"", 4, func(t *tracer) { traceBand(t, ir.BF16, ir.AttentionAttrs{Mirrored: true}, 8192, 16384, 4, 128) }},
		"window": single(func(t *tracer) { traceBand(t, ir.BF16, ir.AttentionAttrs{Window: 4096}, 16384, 16384, 4, 128) }),
	} {
		b.Run(name, func(b *testing.B) {
			r := open(b, lowered(b, e.mesh(), e.trace), Options{Rank: e.ranks / 2})
			prime(b, r, r.program, 0)
			var timings []Timing
			for b.Loop() {
				var err error
				timings, err = r.Profile(b.Context())
				require.NoError(b, err)
			}
			for i, t := range timings {
				if n := t.Instr.Node; t.Instr.Kind == lir.Launch && n.Flops() > 0 {
					b.ReportMetric(n.Flops()/t.Duration.Seconds()/1e12, fmt.Sprintf("%d-%s-TFLOP/s", i, n.Op.Name))
				}
			}
		})
	}
}
