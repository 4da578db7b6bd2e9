package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed attention.cu
	attentionFile string
	//go:embed attention_problem.cu
	attentionProblemFile string
	//go:embed sinks.cu
	sinksFile string
	//go:embed rotary.cu
	rotaryFile string
)

const (
	attentionThreads = 128
	// attentionShare is the elements of a head that one thread should hold.
	attentionShare = 8
)

// plainAttention launches attention.cu, on every row unless it has lists of leftovers.
type plainAttention struct {
	in            *lir.Instr
	target        Target
	queries, keys leftovers
}

// launch runs an entry with a group of threads for each of so many rows of so many heads.
func (p plainAttention) launch(entry string, heads, rows int64, list leftovers, pointers ...int64) Launch {
	in, listed := p.in, list != leftovers{}
	batch, size, valueSize := in.In[0].Shape[0], in.In[0].Shape[4], in.In[2].Shape[3]
	operands := slices.Concat(in.In, in.Out)
	pack := min(packSize(size, operands...), packSize(valueSize, operands...))
	lanes := powerOfTwo(ir.CeilDiv(max(size, valueSize), attentionShare), 1, warpThreads)
	source := attentionSource(in, attentionFile, fmt.Sprintf("constexpr int V = %d, LANES = %d; constexpr bool LISTED = %t;", pack, lanes, listed))
	blocks := heads * ir.CeilDiv(rows, attentionThreads/lanes)
	if listed {
		blocks = min(blocks, ir.CeilDiv(p.target.fullGrid(), batch))
	}
	return source.launch(entry, batch*blocks, attentionThreads, slices.Concat(pointers, attentionProblem(in, p.target, blocks, list))...)
}

// attentionSource puts attention_problem.cu and its parameters before a kernel file with parameters of its own.
func attentionSource(in *lir.Instr, file, parameters string) Source {
	q, attrs := in.In[0], in.Node.Attrs.(ir.AttentionAttrs)
	return specialize(file, "using T = %v; constexpr int SIZE = %d, VALUE_SIZE = %d;\n"+
		"constexpr bool CAUSAL = %t, CAPPED = %t, SEGMENTED = %t, BIASED = %t;\n#define GRADIENT %d\n%s\n%s",
		q.DType, q.Shape[4], in.In[2].Shape[3], attrs.Causal, attrs.SoftCap > 0, attrs.Segmented, attrs.Biased,
		flag(in.Node.Op == ir.AttentionGrad), parameters, attentionProblemFile)
}

// attentionProblem gives the fields of a Problem, with so many blocks for each sequence.
func attentionProblem(in *lir.Instr, t Target, blocks int64, list leftovers) []int64 {
	q, attrs, band := in.In[0].Shape, in.Node.Attrs.(ir.AttentionAttrs), in.Node.Band(t.Rank)
	return slices.Concat(
		[]int64{q[1], in.In[1].Shape[1], band.First, band.Window, band.Chunk, q[2], q[3], floatArg(attrs.Scale), floatArg(attrs.SoftCap)},
		segmentAddresses(in), biasArguments(in), []int64{blocks, list.counts, list.entries}, attentionPitches(in))
}

// attentionPitches are those of q, k and v, and then of their gradients. The forward pass has the first three again.
func attentionPitches(in *lir.Instr) (pitches []int64) {
	strided := in.In[:3]
	if in.Node.Op == ir.AttentionGrad {
		strided = slices.Concat(strided, in.Out)
	}
	for i := range 6 {
		pitches = append(pitches, Pitch(strided[i%len(strided)]))
	}
	return pitches
}

// forward takes the address of the sinks, or 0.
func (p plainAttention) forward(sinks int64) Launch {
	shape, pointers := p.in.In[0].Shape, slices.Concat(addresses(p.in.In[:3]), []int64{sinks}, addresses(p.in.Out))
	return p.launch("attention", shape[2]*shape[3], shape[1], p.queries, pointers...)
}

// backward needs room for a number for each query.
func (p plainAttention) backward(deltas int64) []Launch {
	in, shape := p.in, p.in.In[0].Shape
	return []Launch{
		p.launch("query_grad", shape[2]*shape[3], shape[1], p.queries, append(addresses(in.In[:6]), deltas, in.Out[0].Offset)...),
		p.launch("key_grad", shape[2], in.In[1].Shape[1], p.keys,
			append(addresses(in.In[:3], in.In[4:6]), deltas, in.Out[1].Offset, in.Out[2].Offset)...),
	}
}

func segmentAddresses(in *lir.Instr) []int64 {
	if !in.Node.Attrs.(ir.AttentionAttrs).Segmented {
		return []int64{0, 0}
	}
	return addresses(in.In[len(in.In)-2:])
}

// biasArguments are the bias's address, and its strides along the batch, the key heads and a group's query heads.
func biasArguments(in *lir.Instr) []int64 {
	args := make([]int64, 4)
	if in.Node.Attrs.(ir.AttentionAttrs).Biased {
		bias := in.In[len(in.In)-1]
		args[0] = bias.Offset
		for d, size := range bias.Shape[:3] {
			if size > 1 {
				args[1+d] = bias.Strides[d]
			}
		}
	}
	return args
}

// Pitch is the stride between the tokens of an operand that satisfies ir.Pitch.
func Pitch(o lir.Operand) int64 {
	pitch, _ := ir.Pitch(o.Shape, o.Strides)
	return pitch
}

func attention(in *lir.Instr, t Target) []Launch {
	return []Launch{plainAttention{in: in, target: t}.forward(sinksAddress(in))}
}

func sinksAddress(in *lir.Instr) int64 {
	if !in.Node.Attrs.(ir.AttentionAttrs).Sinks {
		return 0
	}
	return in.In[3].Offset
}

// AddSinks completes an attention with sinks, whose results a library has computed without them.
func AddSinks(in *lir.Instr) Launch {
	out := in.Out[0]
	seq, heads, size := out.Shape[1], out.Shape[2]*out.Shape[3], out.Shape[4]
	pack, rows := packSize(size, out), out.Elements()/size
	lanes := powerOfTwo(size/pack, 1, warpThreads)
	source := specialize(sinksFile, "using T = %v; constexpr int V = %d, SIZE = %d, LANES = %d;", out.DType, pack, size, lanes)
	return source.launch("add_sinks", ir.CeilDiv(rows*lanes, blockThreads), blockThreads,
		in.In[3].Offset, out.Offset, in.Out[1].Offset, rows, seq, heads)
}

// attentionGradWorkspace holds a number for each query, as the forward pass's statistics do.
func attentionGradWorkspace(n *ir.Node) int64 { return n.In[4].Bytes() }

func attentionGrad(in *lir.Instr, t Target) []Launch {
	return plainAttention{in: in, target: t}.backward(in.Scratch.Offset)
}

func rotary(in *lir.Instr, _ Target) []Launch {
	x := in.In[0]
	half, direction := x.Shape[3]/2, int64(1)
	if in.Node.Attrs.(ir.RotaryAttrs).Inverse {
		direction = -1
	}
	pack := packSize(half, slices.Concat(in.In, in.Out)...)
	packs := x.Elements() / (2 * pack)
	source := specialize(rotaryFile, "using T = %v; using Index = %s; constexpr int V = %d;",
		x.DType, indexType(max(x.Span().Bytes, in.Out[0].Span().Bytes)/x.DType.Size()), pack)
	return []Launch{source.launch("rotary", ir.CeilDiv(packs, blockThreads), blockThreads,
		append(addresses(in.In, in.Out), packs, x.Shape[1], x.Shape[2], half, Pitch(x), Pitch(in.Out[0]), direction)...)}
}
