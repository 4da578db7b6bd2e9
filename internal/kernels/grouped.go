package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed grouped_plain.cu
	groupedPlainFile string
	//go:embed grouped_ampere.cu
	groupedAmpereFile string
	//go:embed grouped_hopper.cu
	groupedHopperFile string
	//go:embed runs.cu
	runsFile string
)

// A groupedProduct is a grouped matmul or outer product, as out[m, n] = sum over k of a(m, k) × b(n, k).
type groupedProduct struct {
	*lir.Instr
	ir.GroupedForm
	a, b, ends lir.Operand
	indices    lir.Operand // that pick the rows of a, if it is gathered
	// n counts the columns of one part.
	m, n, k, groups int64
}

func newGroupedProduct(in *lir.Instr) groupedProduct {
	p := groupedProduct{Instr: in, GroupedForm: in.Node.GroupedForm(), a: in.In[0], b: in.In[1], ends: in.In[2]}
	out := in.Out[0]
	p.m, p.n, p.k, p.groups = out.Shape[0], out.Shape[len(out.Shape)-1], p.a.Shape[1], p.ends.Elements()
	if p.Outer {
		p.k = p.a.Shape[0]
	}
	if addend := in.Node.EpilogueOperand(ir.AddTensor); addend >= 0 {
		// The epilogue steps from row to row by the groups' stride, which may be anything in a view of one group.
		p.Instr = new(*in)
		p.In = append(in.In[:addend:addend], in.In[addend])
		p.In[addend].Strides = ir.DenseStrides(out.Shape)
	}
	if p.Gathered {
		p.indices = in.In[3]
	}
	return p
}

// head declares the parameters that all three kernels share, and the epilogue on packs of the given size.
func (p groupedProduct) head(pack int64) string {
	const format = "using T = %v; using B = %v; using Sum = %v; constexpr bool OUTER = %t, TRANSPOSED = %t, GATHERED = %t; constexpr int PARTS = %d;\n%s"
	return fmt.Sprintf(format, p.a.DType, p.b.DType, p.Sum, p.Outer, p.Transposed, p.Gathered, p.Parts, p.epilogue().source(pack))
}

func (p groupedProduct) epilogue() epilogue {
	return epilogue{body: p.Body, sum: p.Sum, parts: p.Parts, in: p.In[p.FirstExtra:], out: p.Out}
}

// arguments are those that go with head.
func (p groupedProduct) arguments() []int64 {
	return append([]int64{p.ends.Offset, p.m, p.n, p.k, p.groups, p.indices.Offset, p.a.Shape[0]}, p.epilogue().arguments()...)
}

// scales are the addresses of the scales of factors in 8 bits, and null for any others.
func (p groupedProduct) scales() []int64 {
	if p.FirstScale == 0 {
		return []int64{0, 0}
	}
	return addresses(p.In[p.FirstScale:p.FirstExtra])
}

func tiledGroupedRefuses(n *ir.Node) string {
	ragged := func(v *ir.Value) bool { return v.Local[len(v.Local)-1]%8 != 0 }
	switch {
	case n.In[0].Type.DType.IsFloat8():
		if !n.GroupedForm().Transposed || n.In[0].Local[1]%16 != 0 || ragged(n.Out[0]) {
			return "in 8 bits, the experts' tensor-core kernel needs weights whose rows are a multiple of 16 long and of 8 in number"
		}
	case !is16Bit(n.In[0]):
		return "the experts' tensor-core kernel takes only bf16, f16 and fp8"
	case ragged(n.In[0]) || ragged(n.In[1]) || ragged(n.Out[0]):
		return "the experts' tensor-core kernel needs widths that are multiples of 8"
	}
	return ""
}

func groupedPlain(in *lir.Instr, _ Target) []Launch {
	p := newGroupedProduct(in)
	source := Source{prelude, p.head(1), runsFile + groupedPlainFile}
	return []Launch{source.launch("grouped", ir.CeilDiv(in.Out[0].Elements(), blockThreads), blockThreads,
		slices.Concat(p.arguments(), addresses(p.In[:2]), p.scales())...)}
}

const (
	ampereTile   = 128
	ampereStripe = 8
	// ampereShared holds three stages of two tiles.
	ampereShared = 3 * 2 * ampereTile * 64 * 2
)

func groupedAmpere(in *lir.Instr, _ Target) []Launch {
	p := newGroupedProduct(in)
	tilesM, copies := ir.CeilDiv(p.m, ampereTile)+p.groups, int64(1) // each run may end in a part of a tile
	if p.Outer {
		tilesM, copies = ir.CeilDiv(p.m, ampereTile), p.groups
	}
	tilesM = ir.CeilDiv(tilesM, ampereStripe) * ampereStripe
	source := specialize(runsFile+mmaFile+groupedAmpereFile, "%sconstexpr int TILE = %d, STRIPE = %d;", p.head(2), ampereTile, ampereStripe)
	l := source.launch("grouped", copies*tilesM*ir.CeilDiv(p.n*int64(p.Parts), ampereTile), blockThreads,
		slices.Concat(p.arguments(), addresses(p.In[:2]), p.scales(), []int64{tilesM})...)
	l.SharedBytes = ampereShared
	return []Launch{l}
}

func groupedHopper(in *lir.Instr, t Target) []Launch {
	p := newGroupedProduct(in)
	return loop{file: groupedHopperFile, entry: "grouped", head: p.head(packBytes / p.Sum.Size()), cluster: 1, yielded: 1,
		arguments: slices.Concat(p.arguments(), addresses(p.In[:1]), p.scales()),
		factors:   []TensorMap{p.tensorMap(p.a), p.tensorMap(p.b)}}.launches(in, t)
}

// tensorMap presents a factor as grouped_hopper.cu reads it.
func (p groupedProduct) tensorMap(o lir.Operand) TensorMap {
	size := o.DType.Size()
	m := TensorMap{Address: uintptr(o.Offset), ElementBytes: size, BoxLines: panelEdge,
		Columns: o.Shape[len(o.Shape)-1], Lines: o.Shape[0], Matrices: 1, LineBytes: ir.Product(o.Shape[1:]) * size}
	m.MatrixBytes = m.Columns * size
	switch {
	case p.Outer:
		m.Lines, m.Matrices = panelEdge, o.Shape[0]
	case len(o.Shape) == 3:
		m.Matrices = p.groups
	}
	return m
}
