package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed dense_problem.cu
	denseProblemFile string
	//go:embed dense_hopper.cu
	denseHopperFile string
	//go:embed dense_plain.cu
	densePlainFile string
)

// DenseCluster is how many blocks work together on a fused matmul.
const DenseCluster = 2

// denseYielded is room for one collective. The experts' products yield all, since two often run beside them.
const denseYielded = 0.25

// squareStripe is the clusters in a stripe of tiles, if a wave is to cover about a square.
const squareStripe = 8

// narrowTiles is the widest product whose tiles go row by row. A wave then spans it, and reads its rows of x only once.
const narrowTiles = 12

// A denseProduct is a fused matmul. n counts the columns of one part.
type denseProduct struct {
	*lir.Instr
	epilogue epilogue
	factors  []lir.Operand
	m, n     int64
}

func newDenseProduct(in *lir.Instr) denseProduct {
	attrs, x, w := in.Node.Attrs.(ir.FusedMatMulAttrs), in.In[0], in.In[1]
	p := denseProduct{Instr: in, m: x.Shape[0], n: w.Shape[1] / int64(attrs.Parts), factors: in.In[:attrs.Factors()],
		epilogue: epilogue{body: attrs.Body, sum: x.DType, parts: attrs.Parts, in: in.In[attrs.Factors():], out: in.Out}}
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
	return fmt.Sprintf("using T = %v; using B = T; using Sum = %v; constexpr int PARTS = %d;\n%s",
		p.In[0].DType, p.epilogue.sum, p.epilogue.parts, p.epilogue.source(pack))
}

// arguments are those that go with head.
func (p denseProduct) arguments() []int64 {
	return append([]int64{p.m, p.n}, p.epilogue.arguments()...)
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
	return denseLoopRefuses(n.Factors(), n.Attrs.(ir.FusedMatMulAttrs).Parts)
}

func denseLoopRefuses(factors []*ir.Value, parts int) string {
	for pair := range slices.Chunk(factors, 2) {
		x, w := pair[0].Local, pair[1].Local
		switch {
		case !is16Bit(pair[0]):
			return "the fused matmul's tensor-core kernel takes only bf16 and f16"
		case x[1]%8 != 0 || w[1]/int64(parts)%8 != 0:
			return "the fused matmul's tensor-core kernel needs widths that are multiples of 8"
		case max(x[0], x[1]*ir.MaxPairs, w[1]) >= 1<<30:
			return "the fused matmul's tensor-core kernel takes only sizes below 2^30, and inner ones below 2^27"
		case len(factors) > 2 && (liesByRows(pair[0]) != liesByRows(factors[0]) || liesByRows(pair[1]) != liesByRows(factors[1])):
			return "the fused matmul's tensor-core kernel needs all pairs of factors transposed alike"
		}
	}
	return ""
}

func liesByRows(v *ir.Value) bool {
	strides, _, ok := v.InBase()
	if !ok || !MatrixLines.allows(v.Local, strides) {
		return true // It will be copied.
	}
	layout, _ := ir.AsMatrix(v.Local, strides)
	return layout.Column == 1
}

func layoutOf(o lir.Operand) ir.Matrix {
	layout, _ := ir.AsMatrix(o.Shape, o.Strides)
	return layout
}

func denseHopper(in *lir.Instr, t Target) []Launch {
	p := newDenseProduct(in)
	head := p.head(packBytes / p.epilogue.sum.Size())
	return p.thenTotals(denseLoop(denseHopperFile, "dense", head, squareStripe, p.factors, p.arguments()).launches(in, t)...)
}

// denseLoop is a kernel that sums the products of pairs of factors.
func denseLoop(file, entry, head string, stripe int64, factors []lir.Operand, arguments []int64) loop {
	var maps []TensorMap
	ends, steps := make([]int64, ir.MaxPairs), int64(0)
	for i, factor := range factors {
		if maps = append(maps, matrixMap(factor)); i%2 == 0 {
			steps += ir.CeilDiv(factor.Shape[1], LoopStep)
			ends[i/2] = steps
		}
	}
	down, across := ir.CeilDiv(factors[0].Shape[0], DenseCluster*LoopTileRows), ir.CeilDiv(factors[1].Shape[1], LoopTileColumns)
	line := stripe
	if across <= narrowTiles {
		stripe, line = 1, across
	}
	filled := (factors[len(factors)-1].Shape[0]-1)%LoopStep/LoopSlice + 1
	head += fmt.Sprintf("constexpr int PAIRS = %d, MAX_PAIRS = %d, FILLED_SLICES = %d, STRIPE = %d;\n"+
		"constexpr bool GATHERED = false, A_BY_ROWS = %t, B_BY_COLUMNS = %t;\n",
		len(factors)/2, ir.MaxPairs, filled, stripe, layoutOf(factors[0]).Column == 1, layoutOf(factors[1]).Column != 1)
	return loop{file: denseProblemFile + file, entry: entry, head: head, cluster: DenseCluster, yielded: denseYielded, tiles: down * across, line: line,
		arguments: arguments, beforeFactors: ends, factors: maps}
}

// matrixMap presents a matrix as lines along its contiguous dimension.
func matrixMap(o lir.Operand) TensorMap {
	layout := layoutOf(o)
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
	source := Source{prelude, p.head(1) + fmt.Sprintf("constexpr int ROWS = %d, PAIRS = %d;\n", LoopTileRows, len(p.factors)/2), densePlainFile}
	arguments := p.arguments()
	for pair := range slices.Chunk(p.factors, 2) {
		a, b := layoutOf(pair[0]), layoutOf(pair[1])
		arguments = append(arguments, pair[0].Offset, pair[1].Offset, pair[0].Shape[1], a.Row, a.Column, b.Row, b.Column)
	}
	return p.thenTotals(source.launch("dense", ir.CeilDiv(p.bands()*p.n, blockThreads), blockThreads, arguments...))
}
