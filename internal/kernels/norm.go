package kernels

import (
	_ "embed"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed norm.cu
var normFile string

const (
	// normLanes threads have enough registers each for normItems packs and their column sums.
	normLanes = 512
	normItems = 4
	// WidestTotals is the longest row for which a norm's gradient has the registers to keep its totals too.
	WidestTotals = normLanes * normItems * 4
)

// A normShape shares rows among blocks.
type normShape struct {
	source                       Source
	rows, width, threads, blocks int64
}

func newNormShape(in *lir.Instr, adds bool) normShape {
	x := in.In[0]
	width := x.Shape[len(x.Shape)-1]
	pack := packSize(width, slices.Concat(in.In, in.Out[:1])...)
	// With more than the gain's sums, whole packs of 16-bit elements would spill registers.
	sums := columnSums(in.Node)
	if (sums == 3 || sums > 0 && in.Node.Norm().Centered) && width <= WidestTotals {
		pack = min(pack, 4)
	}
	lanes := powerOfTwo(ir.CeilDiv(width/pack, normItems-1), powerOfTwo(width/pack, 1, warpThreads), normLanes)
	items := ir.CeilDiv(width/pack, lanes)
	s := normShape{rows: x.Elements() / width, width: width, threads: max(lanes, blockThreads)}
	s.blocks = ir.CeilDiv(s.rows, s.threads/lanes)
	format := "void"
	if d := in.Node.Norm().ScaleFor; d != 0 {
		format = d.String()
	}
	s.source = specialize(scaleFile+normFile, "using T = %v; using Format = %s; constexpr i64 WIDTH = %d; constexpr int V = %d, LANES = %d, ITEMS = %d, SUMS = %d;\n"+
		"constexpr bool HELD = %t, CENTERED = %t, ADDS = %t;\n#define GRADIENT %d",
		x.DType, format, width, pack, lanes, items, sums, items <= normItems, in.Node.Norm().Centered, adds, flag(in.Node.Op == ir.NormGrad))
	return s
}

// leastScale starts the scale that a norm finds, if it finds one. That is its last result.
func leastScale(in *lir.Instr, t Target) []Launch {
	if in.Node.Norm().ScaleFor == 0 {
		return nil
	}
	least := &ir.Region{Steps: []ir.Step{{Op: ir.Const, DType: ir.F32, Number: ir.LeastScale}}, Results: []int{0}}
	return []Launch{mapRegion(least, nil, in.Out[len(in.Out)-1:], t)}
}

func norm(in *lir.Instr, t Target) []Launch {
	s, bias := newNormShape(in, len(in.In) == 3), in.In[len(in.In)-1]
	return append(leastScale(in, t), s.source.launch("norm_rows", s.blocks, s.threads,
		in.In[0].Offset, in.In[1].Offset, bias.Offset, in.Out[0].Offset, s.rows, floatArg(in.Node.Norm().Eps), in.Out[len(in.Out)-1].Offset))
}

func normGrad(in *lir.Instr, t Target) []Launch {
	s, addend := newNormShape(in, in.Node.Epilogue().Has(ir.AddTensor)), in.In[len(in.In)-1]
	blocks, count := s.blocks, columnSums(in.Node)
	if count > 0 {
		blocks = min(blocks, int64(t.Multiprocessors)*normLanes/s.threads, maxPartials)
	}
	rows := s.source.launch("norm_grad", blocks, s.threads, append(addresses(in.In[:3]),
		addend.Offset, in.Out[0].Offset, in.Scratch.Offset, s.rows, floatArg(in.Node.Norm().Eps), in.Out[len(in.Out)-1].Offset)...)
	if count == 0 {
		return append(leastScale(in, t), rows)
	}
	sums := s.source.launch("sum_partials", ir.CeilDiv(s.width, warpThreads), warpThreads*warpThreads,
		in.Scratch.Offset, in.Out[1].Offset, in.Out[2].Offset, in.Out[count].Offset, blocks)
	sums.Grid[1] = uint32(count)
	return append(leastScale(in, t), rows, sums)
}

// columnSums is 0 for a norm that is no gradient.
func columnSums(n *ir.Node) int64 {
	if attrs, ok := n.Attrs.(ir.NormGradAttrs); ok {
		return int64(attrs.ColumnSums())
	}
	return 0
}

// normGradWorkspace holds each block's share of those sums.
func normGradWorkspace(n *ir.Node) int64 {
	width := n.In[1].Elements()
	return columnSums(n) * width * ir.Wide(n.In[0].Type.DType).Size() * min(maxPartials, n.In[0].Elements()/width)
}
