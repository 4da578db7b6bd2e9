package kernels

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed quantize.cu
	quantizeFile string
	//go:embed scale.cu
	scaleFile string
)

// These are TILE and RUN of quantize.cu.
const quantizeTile, quantizeRun = 128, 8

// NoFP8 is the error for a job in 8 bits on a GPU before Ada. A capability of 0 is a profile's that gives none.
func NoFP8(gpu string, c Capability) error {
	has := fmt.Sprintf("%s has %d.%d", gpu, c/10, c%10)
	if c == 0 {
		has = "the profile of " + gpu + " gives no compute_capability"
	}
	return fmt.Errorf("fp8 needs a GPU of compute capability 8.9 or later, and %s; use bf16", has)
}

// A tiledRegion writes the kernels of FindScale and Quantize, which see every tensor as [rows, groups, columns].
type tiledRegion struct {
	regionWriter
	shape        []int64
	down, across int64 // the extent that the tiles must cover
	transposed   int
}

func newTiledRegion(in *lir.Instr) *tiledRegion {
	domain := in.Node.Domain()
	w := &tiledRegion{regionWriter: regionWriter{region: in.Node.Region(), inputs: len(in.In)}, shape: asStack(domain, 1)}
	w.down, w.across, w.operands = w.shape[0], w.shape[2], slices.Concat(in.In, in.Out)
	for _, size := range w.shape {
		w.dims = append(w.dims, dim{size: size})
	}
	for _, o := range in.In {
		for d, stride := range asStack(ir.StretchStrides(o.Shape, o.Strides, domain), 0) {
			w.dims[d].strides = append(w.dims[d].strides, stride)
		}
	}
	return w
}

// asStack gives the sizes or strides of a matrix a middle dimension.
func asStack(dims []int64, middle int64) []int64 {
	if len(dims) == 3 {
		return dims
	}
	return []int64{dims[0], middle, dims[1]}
}

// startsAligned reports whether every line of an operand starts on a multiple of so many bytes.
func startsAligned(o lir.Operand, line, group, bytes int64) bool {
	return (o.Offset|(line|group)*o.DType.Size())%bytes == 0
}

// begin opens the kernel, and defines its fetch and compute for the given values of the region.
func (w *tiledRegion) begin(entry string, results []int) {
	w.line("KERNEL(%d) %s(%s) {\nawait_previous_kernel();", blockThreads, entry, strings.TrimSuffix(w.pointers(", "), ", "))
	w.uniformValues()
	var fields, loads string
	for i, o := range w.operands[:w.inputs] {
		if w.varies[i] {
			row, group, column := w.dims[0].strides[i], w.dims[1].strides[i], w.dims[2].strides[i]
			aligned := column == 1 && startsAligned(o, row, group, min(quantizeRun*o.DType.Size(), packBytes))
			fields += fmt.Sprintf("Pack<%v, RUN> x%d; ", o.DType, i)
			loads += fmt.Sprintf("load_run<%d, %d, %d, %t>(p%d, at), ", row, group, column, aligned, i)
		}
	}
	w.line("struct Loaded { %s};\nconst auto fetch = [&](Place at) { return Loaded{%s}; };", fields, loads)
	w.line("const auto compute = [&](const Loaded& loaded, f32 (&results)[RESULTS][RUN]) {\nUNROLLED(j, RUN) {")
	for v, varies := range w.varies {
		if varies && v < w.inputs {
			w.line("const auto v%d = loaded.x%[1]d[j];", v)
		} else if varies {
			w.step(v, w.region.Steps[v-w.inputs])
		}
	}
	for i, v := range results {
		w.line("results[%d][j] = v%d;", i, v)
	}
	w.line("}\n};")
}

func (w *tiledRegion) launch(entry string) Launch {
	down, across := ir.CeilDiv(w.down, quantizeTile), ir.CeilDiv(w.across, quantizeTile)
	source := specialize(activationsFile+scaleFile+quantizeFile+w.text.String(),
		"constexpr i64 ROWS = %d, GROUPS = %d, COLUMNS = %d; constexpr u32 TILES_DOWN = %d, TILES_ACROSS = %d;\n"+
			"constexpr int RESULTS = %d, TRANSPOSED = %d;", w.shape[0], w.shape[1], w.shape[2], down, across, len(w.region.Results), w.transposed)
	return source.launch(entry, down*across*w.shape[1], blockThreads, addresses(w.operands)...)
}

func findScale(in *lir.Instr, t Target) []Launch {
	w := newTiledRegion(in)
	w.begin("find_scale", w.region.Results)
	w.line("find_scale_of_tile<%v>(p%d, fetch, compute);\n}", in.Node.Attrs.(ir.FindScaleAttrs).Format, w.inputs)
	if least, scale := in.In[0], in.Out[0]; least.Offset != scale.Offset {
		return []Launch{copyElements(least, scale, t), w.launch("find_scale")}
	}
	return []Launch{w.launch("find_scale")}
}

func quantize(in *lir.Instr, _ Target) []Launch {
	w := newTiledRegion(in)
	results, targets := slices.Clone(w.region.Results), ""
	for i, o := range in.Out {
		// Storing a result rounds it, so a cast that ends its computation is left out.
		if step := results[i] - w.inputs; step >= 0 && w.region.Steps[step].Op == ir.Cast {
			results[i] = w.region.Steps[step].Args[0]
		}
		strides, length := asStack(o.Strides, 0), o.Shape[len(o.Shape)-1]
		slot, extent, access := -1, &w.across, int64(quantizeRun)
		if slices.Contains(in.Node.Attrs.(ir.QuantizeAttrs).Transposed, i) {
			slot, extent, access = w.transposed, &w.down, packBytes
			w.transposed++
		}
		*extent = max(*extent, length)
		targets += fmt.Sprintf(", Result<%v, %d, %d, %d, %d, %d, %t>{p%d}", o.DType, i, slot, strides[0], strides[1], length,
			startsAligned(o, strides[0], strides[1], access), w.inputs+i)
	}
	w.begin("quantize", results)
	w.line("quantize_tile(fetch, compute%s);\n}", targets)
	return []Launch{w.launch("quantize")}
}
