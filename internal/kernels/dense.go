package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed dense_hopper.cu
	denseHopperFile string
	//go:embed dense_plain.cu
	densePlainFile string
)

// DenseCluster is how many blocks work together on a fused matmul.
const DenseCluster = 2

// denseYielded is room for one collective. The experts' products yield all, since two often run beside them.
const denseYielded = 0.25

// A denseProduct is a fused matmul. n counts the columns of one part.
type denseProduct struct {
	*lir.Instr
	epilogue epilogue
	a, b     ir.Matrix
	m, n, k  int64
}

func newDenseProduct(in *lir.Instr) denseProduct {
	attrs, x, w := in.Node.Attrs.(ir.FusedMatMulAttrs), in.In[0], in.In[1]
	p := denseProduct{Instr: in, m: x.Shape[0], n: w.Shape[1] / int64(attrs.Parts), k: x.Shape[1],
		epilogue: epilogue{body: attrs.Body, sum: x.DType, parts: attrs.Parts, in: in.In[2:], out: in.Out}}
	p.a, _ = ir.AsMatrix(x.Shape, x.Strides)
	p.b, _ = ir.AsMatrix(w.Shape, w.Strides)
	if attrs.Totals {
		totals := vector(in.Scratch.Offset+counterBytes, ir.Wide(x.DType), p.bands()*p.n)
		p.epilogue.out, p.epilogue.totals = in.Out[:len(in.Out)-1], &totals
	}
	return p
}

// bands counts the rows of totals.
func (p denseProduct) bands() int64 { return ir.CeilDiv(p.m, LoopTileRows) }

func denseWorkspace(n *ir.Node) int64 {
	if !n.Attrs.(ir.FusedMatMulAttrs).Totals {
		return counterBytes
	}
	return counterBytes + ir.CeilDiv(n.In[0].Local[0], LoopTileRows)*n.Out[len(n.Out)-1].Bytes()
}

func (p denseProduct) head(pack int64) string {
	return fmt.Sprintf("using T = %v; using B = T; using Sum = %v; constexpr int PARTS = %d;\n%s", p.In[0].DType, p.epilogue.sum, p.epilogue.parts, p.epilogue.source(pack))
}

// arguments are those that go with head.
func (p denseProduct) arguments() []int64 {
	return append([]int64{p.m, p.n, p.k}, p.epilogue.arguments()...)
}

// thenTotals follows the launches with one that adds up the bands' totals, if there are any.
func (p denseProduct) thenTotals(launches ...Launch) []Launch {
	if p.epilogue.totals == nil {
		return launches
	}
	bands := folding{from: *p.epilogue.totals, to: p.Out[len(p.Out)-1], outer: 1, length: p.bands(), inner: p.n, reducer: ir.Sum}
	return append(launches, bands.launch(1))
}

func denseHopperRefuses(n *ir.Node) string {
	x, w := n.In[0].Local, n.In[1].Local
	switch {
	case !is16Bit(n.In[0]):
		return "the fused matmul's tensor-core kernel takes only bf16 and f16"
	case x[1]%8 != 0 || w[1]/int64(n.Attrs.(ir.FusedMatMulAttrs).Parts)%8 != 0:
		return "the fused matmul's tensor-core kernel needs widths that are multiples of 8"
	case max(slices.Max(x), w[1]) >= 1<<30:
		return "the fused matmul's tensor-core kernel takes only sizes below 2^30"
	}
	return ""
}

func denseHopper(in *lir.Instr, t Target) []Launch {
	p := newDenseProduct(in)
	head := p.head(packBytes/p.epilogue.sum.Size()) +
		fmt.Sprintf("constexpr bool GATHERED = false, A_BY_ROWS = %t, B_BY_COLUMNS = %t;\n", p.a.Column == 1, p.b.Column != 1)
	return p.thenTotals(loop{file: denseHopperFile, entry: "dense", head: head, cluster: DenseCluster, yielded: denseYielded,
		arguments: p.arguments(), factors: []TensorMap{matrixMap(in.In[0]), matrixMap(in.In[1])}}.launches(in, t)...)
}

// matrixMap presents a matrix as lines along its contiguous dimension.
func matrixMap(o lir.Operand) TensorMap {
	layout, _ := ir.AsMatrix(o.Shape, o.Strides)
	lines, columns, pitch := o.Shape[0], o.Shape[1], layout.Row
	if layout.Column != 1 {
		lines, columns, pitch = columns, lines, layout.Column
	}
	size := o.DType.Size()
	return TensorMap{Address: uintptr(o.Offset), ElementBytes: size, BoxLines: panelEdge,
		Columns: columns, Lines: lines, Matrices: 1, LineBytes: pitch * size, MatrixBytes: pitch * size}
}

func densePlain(in *lir.Instr, _ Target) []Launch {
	p := newDenseProduct(in)
	source := Source{prelude, p.head(1) + fmt.Sprintf("constexpr int ROWS = %d;\n", LoopTileRows), densePlainFile}
	return p.thenTotals(source.launch("dense", ir.CeilDiv(p.bands()*p.n, blockThreads), blockThreads,
		append(p.arguments(), in.In[0].Offset, in.In[1].Offset, p.a.Row, p.a.Column, p.b.Row, p.b.Column)...))
}
