package kernels

import (
	_ "embed"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed mma.cu
	mmaFile string
	//go:embed thin.cu
	thinFile string
)

const (
	// thinColumns is what a block takes of dy, and thinBlocks about how many a large GPU runs at once.
	thinColumns, thinBlocks = 512, 132
	// maxThinRank is what the registers hold.
	maxThinRank = 32
)

func thinGradRefuses(n *ir.Node) string {
	columns, rank := n.In[1].Local[0], n.In[1].Local[1]
	if !is16Bit(n.In[0]) || columns%8 != 0 || rank%8 != 0 || rank > maxThinRank {
		return "the thin gradients' tensor-core kernel needs bf16 or f16, a width that is a multiple of 8, and a rank of 8, 16, 24 or 32"
	}
	return ""
}

// thinRows is the rows that a block takes: enough for one wave of blocks, in whole turns of the kernel's ring.
func thinRows(m, n int64) int64 {
	const turn = 96
	down := max(thinBlocks/ir.CeilDiv(n, thinColumns), 1)
	return ir.CeilDiv(m, down*turn) * turn
}

// thinShares gives the bytes of the blocks' shares of each result.
func thinShares(n *ir.Node) (dt, db int64) {
	rows, columns, line := n.In[0].Local[0], n.In[0].Local[1], n.In[1].Local[1]*ir.F32.Size()
	return ir.CeilDiv(columns, thinColumns) * rows * line, ir.CeilDiv(rows, thinRows(rows, columns)) * columns * line
}

func thinGradWorkspace(n *ir.Node) int64 {
	dt, db := thinShares(n)
	return dt + db
}

func thinGrad(in *lir.Instr, _ Target) []Launch {
	m, n, rank := in.In[0].Shape[0], in.In[0].Shape[1], in.In[1].Shape[1]
	source := specialize(mmaFile+thinFile, "using T = %v; using B = T; using Out = %v; constexpr int RANK = %d, COLUMNS = %d;",
		in.In[0].DType, in.Out[1].DType, rank, thinColumns)
	dtBytes, _ := thinShares(in.Node)
	dtShares, dbShares := in.Scratch.Offset, in.Scratch.Offset+dtBytes
	rows := thinRows(m, n)
	arguments := []int64{m, n, rows, dtShares, dbShares}
	for _, o := range in.In {
		arguments = append(arguments, o.Offset, o.Strides[0])
	}
	return []Launch{
		source.launch("thin_grad", ir.CeilDiv(m, rows)*ir.CeilDiv(n, thinColumns), blockThreads, arguments...),
		source.launch("thin_sums", ir.CeilDiv((m+n)*rank/4, blockThreads), blockThreads, m, n, rows, dtShares, dbShares, in.Out[0].Offset, in.Out[1].Offset),
	}
}

func thinGradPlain(in *lir.Instr, t Target) []Launch {
	dy, product := in.In[0], &ir.Node{Op: ir.MatMul, Attrs: ir.MatMulAttrs{}}
	flipped := dy
	flipped.Shape, flipped.Strides = []int64{dy.Shape[1], dy.Shape[0]}, []int64{dy.Strides[1], dy.Strides[0]}
	return append(matMul(&lir.Instr{Node: product, In: []lir.Operand{dy, in.In[1]}, Out: in.Out[:1]}, t),
		matMul(&lir.Instr{Node: product, In: []lir.Operand{flipped, in.In[2]}, Out: in.Out[1:]}, t)...)
}
