package kernels

import (
	_ "embed"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed activations.cu
var activationsFile string

// sharedTrips is how many packs a thread takes when it has uniform steps to spread over them.
const sharedTrips = 8

// A thread needs about bytesInFlight of loads under way for the memory to run at full speed. If a pack of each
// operand comes to less, the thread loads several packs ahead.
const bytesInFlight, mostPacksAhead = 32, 16

func elementwise(in *lir.Instr, t Target) []Launch {
	return []Launch{mapRegion(in.Node.Region(), in.In, in.Out, t)}
}

func copyElements(from, to lir.Operand, t Target) Launch {
	return mapRegion(&ir.Region{Results: []int{0}}, []lir.Operand{from}, []lir.Operand{to}, t)
}

// Zero clears an operand.
func Zero(to lir.Operand, t Target) Launch { return fill(to, 0, t) }

func fill(to lir.Operand, value float64, t Target) Launch {
	constant := &ir.Region{Steps: []ir.Step{{Op: ir.Const, DType: to.DType, Number: value}}, Results: []int{0}}
	return mapRegion(constant, nil, []lir.Operand{to}, t)
}

func shard(in *lir.Instr, t Target) []Launch {
	d, count := in.Out[0].DType, in.Out[0].Elements()
	chunk := in.In[0].Offset + int64(in.Node.Collective().Group.Index(t.Rank))*count*d.Size()
	return []Launch{copyElements(vector(chunk, d, count), vector(in.Out[0].Offset, d, count), t)}
}

// mapRegion writes a kernel for one region and layout. The element count is an argument, so dense
// operands of every size share the kernel.
func mapRegion(region *ir.Region, in, out []lir.Operand, t Target) Launch {
	w := regionWriter{layout: newLayout(slices.Concat(in, out)), region: region, inputs: len(in)}
	count := out[0].Elements()
	w.line("using Index = %s;", w.indexType(count))
	w.line("KERNEL(%d) elementwise(%sIndex count) {", blockThreads, w.pointers(", "))
	w.line("await_previous_kernel();\nconst Index block = blockIdx.x, blocks = gridDim.x;")
	w.loop(count%w.pack != 0)
	return w.source().launch("elementwise", w.blocks(count, t), blockThreads, append(addresses(in, out), count)...)
}

// A regionWriter names operand i's pointer pi, and the region's value i vi.
type regionWriter struct {
	layout
	region *ir.Region
	inputs int

	text       strings.Builder
	dtypes     []ir.DType // by value
	varies     []bool     // by value: whether it differs between elements
	sharesWork bool       // some step is the same for all elements
}

func (w *regionWriter) line(format string, args ...any) { fmt.Fprintf(&w.text, format+"\n", args...) }

func (w *regionWriter) source() Source { return Source{prelude, activationsFile, w.text.String()} }

func (w *regionWriter) blocks(count int64, t Target) int64 {
	blocks := ir.CeilDiv(count, w.pack*blockThreads)
	if w.sharesWork {
		return max(min(blocks, 4*t.fullGrid()), blocks/sharedTrips)
	}
	return max(min(blocks, t.fullGrid()), ir.CeilDiv(blocks, w.packsAhead()))
}

func (w *regionWriter) packsAhead() int64 {
	var bytes int64
	for i, o := range w.operands[:w.inputs] {
		if w.inner().strides[i] == 1 {
			bytes += w.pack * o.DType.Size()
		}
	}
	if bytes == 0 {
		return 1
	}
	return min(max(bytesInFlight/bytes, 1), mostPacksAhead)
}

func (w *regionWriter) indexType(count int64) string {
	for _, o := range w.operands {
		count = max(count, o.Span().Bytes/o.DType.Size())
	}
	return indexType(count)
}

// pointers declares each operand's, with the separator after each.
func (w *regionWriter) pointers(separator string) (text string) {
	for i, o := range w.operands {
		text += fmt.Sprintf("%v* p%d%s", o.DType, i, separator)
	}
	return text
}

// loop ends a kernel that has declared the pointers, count, and its block among so many blocks.
func (w *regionWriter) loop(hasTail bool) {
	w.uniformValues()
	w.line("const Index thread = block * %d + threadIdx.x, step = blocks * %d;", blockThreads, blockThreads*w.pack)
	w.line("Index first = thread * %d;", w.pack)
	if ahead := w.packsAhead(); ahead > 1 {
		w.loopAhead(ahead)
	}
	w.line("#pragma unroll 1")
	w.line("for (Index at = first; at + %d <= count; at += step) {", w.pack)
	w.elements(fmt.Sprint(w.pack), false)
	if hasTail {
		w.line("}\nif (const Index at = count / %d * %d + thread; at < count) {", w.pack, w.pack)
		w.elements("1", false)
	}
	w.line("}\n}")
}

// loopAhead takes so many packs at a time for as long as there are that many, and loads them all before it stores any.
func (w *regionWriter) loopAhead(packs int64) {
	w.line("#pragma unroll 1")
	w.line("for (; first + %d * u64(step) + %d <= count; first += %d * step) {", packs-1, w.pack, packs)
	var loads string
	for i, o := range w.operands[:w.inputs] {
		if w.inner().strides[i] == 1 {
			w.line("Pack<%v, %d> ahead%d[%d];", o.DType, w.pack, i, packs)
			loads += fmt.Sprintf("ahead%d[trip] = load<%d>(%s); ", i, w.pack, w.address(i))
		}
	}
	w.line("UNROLLED(trip, %d) {\nconst Index at = first + trip * step;", packs)
	w.indices()
	w.line("%s}\nUNROLLED(trip, %d) {\nconst Index at = first + trip * step;", loads, packs)
	w.elements(fmt.Sprint(w.pack), true)
	w.line("}\n}")
}

// uniformValues computes, once for each thread, all that depends on scalar operands alone.
func (w *regionWriter) uniformValues() {
	for i, o := range w.operands[:w.inputs] {
		w.dtypes, w.varies = append(w.dtypes, o.DType), append(w.varies, !w.uniform(i))
		if w.uniform(i) {
			w.line("const auto v%d = widen(*p%d);", i, i)
		}
	}
	for i, step := range w.region.Steps {
		varies := slices.ContainsFunc(step.Args, func(arg int) bool { return w.varies[arg] })
		w.dtypes, w.varies = append(w.dtypes, step.DType), append(w.varies, varies)
		if !varies {
			w.step(w.inputs+i, step)
			w.sharesWork = w.sharesWork || step.Op != ir.Const && step.Op != ir.Cast
		}
	}
}

// indices splits `at` into an index for each of the layout's dims.
func (w *regionWriter) indices() {
	w.line("Index i0 = at;")
	for d := len(w.dims) - 1; d > 0; d-- {
		w.line("const Index i%d = i0 %% %d; i0 /= %d;", d, w.dims[d].size, w.dims[d].size)
	}
}

// elements handles the pack that starts at element `at`. Every load comes before every store, since
// an output may be an input's memory.
func (w *regionWriter) elements(pack string, loadedAhead bool) {
	w.indices()
	strides := w.inner().strides
	for i, o := range w.operands {
		switch {
		case i >= w.inputs:
			w.line("Wide<%v> x%d[%s];", o.DType, i, pack)
		case w.uniform(i):
		case strides[i] == 1 && loadedAhead:
			w.line("const auto x%d = ahead%[1]d[trip];", i)
		case strides[i] == 1:
			w.line("const auto x%d = load<%s>(%s);", i, pack, w.address(i))
		default:
			w.line("Wide<%v> x%d[%s]; UNROLLED(j, %s) x%d[j] = widen((%s)[j * Index(%d)]);",
				o.DType, i, pack, pack, i, w.address(i), strides[i])
		}
	}
	w.line("UNROLLED(j, %s) {", pack)
	for v, varies := range w.varies {
		if varies && v < w.inputs {
			w.line("const auto v%d = x%d[j];", v, v)
		} else if varies {
			w.step(v, w.region.Steps[v-w.inputs])
		}
	}
	for i, result := range w.region.Results {
		if w.inputs+i == len(w.operands) {
			w.line("terms[j] = v%d;", result) // the one that is folded
		} else {
			w.line("x%d[j] = v%d;", w.inputs+i, result)
		}
	}
	w.line("}")
	for i := w.inputs; i < len(w.operands); i++ {
		if strides[i] == 1 {
			w.line("store(%s, x%d);", w.address(i), i)
		} else {
			w.line("UNROLLED(j, %s) (%s)[j * Index(%d)] = narrow<%v>(x%d[j]);",
				pack, w.address(i), strides[i], w.operands[i].DType, i)
		}
	}
}

func (w *regionWriter) address(operand int) string {
	offset := "0"
	for d, dim := range w.dims {
		if stride := dim.strides[operand]; stride != 0 {
			offset += fmt.Sprintf(" + i%d * %d", d, stride)
		}
	}
	return fmt.Sprintf("p%d + (%s)", operand, offset)
}

func (w *regionWriter) step(v int, step ir.Step) {
	switch step.Op {
	case ir.Const:
		w.line("const Wide<%v> v%d = %s;", step.DType, v, literal(step.DType, step.Number))
		return
	case ir.Cast:
		w.line("const auto v%d = widen(narrow<%v>(v%d));", v, step.DType, step.Args[0])
		return
	}
	computed, expression := ir.Wide(w.dtypes[step.Args[len(step.Args)-1]]), step.Op.Scalar.C
	if !computed.IsFloat() {
		if computed = ir.I64; step.Op.Scalar.CInt != "" {
			expression = step.Op.Scalar.CInt
		}
	}
	var operands string
	for i, arg := range step.Args {
		operands += fmt.Sprintf("const T %c = v%d; ", 'a'+i, arg)
	}
	w.line("Wide<%v> v%d; { using T = %v; %sv%d = %s; }", step.DType, v, computed, operands, v, expression)
}

// literal spells the number as the dtype holds it, bit for bit.
func literal(d ir.DType, x float64) string {
	stored := element.Encode(d, []float64{x})
	switch ir.Wide(d) {
	case ir.F32:
		return fmt.Sprintf("__uint_as_float(%#x)", math.Float32bits(element.Decode[float32](d, stored)[0]))
	case ir.F64:
		return fmt.Sprintf("__longlong_as_double(%#x)", math.Float64bits(x))
	}
	return fmt.Sprintf("i64(%#x)", uint64(element.Decode[int64](d, stored)[0]))
}
