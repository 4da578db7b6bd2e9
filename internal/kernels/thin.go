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
	// thinChunk is the rows that a block loads at once, into one of at most thinStages buffers.
	thinChunk, thinStages = 16, 8
	// maxThinRank is what the registers hold.
	maxThinRank = 32
)

func thinGradRefuses(n *ir.Node) string {
	columns, rank := n.In[1].Local[0], n.In[1].Local[1]
	if !is16Bit(n.In[0]) || columns%8 != 0 || rank%8 != 0 || rank > maxThinRank || n.In[0].Local[0] >= 1<<30 {
		return "the thin gradients' tensor-core kernel needs bf16 or f16, fewer than 2^30 rows, a width that is a multiple of 8, and a rank of 8, 16, 24 or 32"
	}
	return ""
}

// thinRows is the rows that a block takes: enough for one wave of blocks, in whole chunks.
func thinRows(m, n int64) int64 {
	down := max(thinBlocks/ir.CeilDiv(n, thinColumns), 1)
	return ir.CeilDiv(m, down*thinChunk) * thinChunk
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

func thinGrad(in *lir.Instr, t Target) []Launch {
	m, n, rank := in.In[0].Shape[0], in.In[0].Shape[1], in.In[1].Shape[1]
	stageBytes, sumsBytes := int64(thinChunk*(thinColumns+maxThinRank+16)*2), 2*blockThreads/warpThreads*thinChunk*rank*ir.F32.Size()
	stages := min((int64(t.SharedBytes)-reservedShared-sumsBytes)/stageBytes, thinStages)
	shared := stages*stageBytes + sumsBytes
	source := specialize(mmaFile+thinFile, "using T = %v; using B = T; using Out = %v;\n"+
		"constexpr int RANK = %d, COLUMNS = %d, CHUNK = %d, STAGES = %d, SHARED_BYTES = %d;",
		in.In[0].DType, in.Out[1].DType, rank, thinColumns, thinChunk, stages, shared)
	dtBytes, _ := thinShares(in.Node)
	dtShares, dbShares := in.Scratch.Offset, in.Scratch.Offset+dtBytes
	rows := thinRows(m, n)
	arguments := []int64{m, n, rows, dtShares, dbShares}
	for _, o := range in.In {
		arguments = append(arguments, o.Offset, o.Strides[0])
	}
	products := source.launch("thin_grad", ir.CeilDiv(m, rows)*ir.CeilDiv(n, thinColumns), blockThreads, arguments...)
	products.SharedBytes = int(shared)
	return []Launch{
		products,
		source.launch("thin_sums", ir.CeilDiv((m+n)*rank/4, blockThreads), blockThreads, m, n, rows, dtShares, dbShares, in.Out[0].Offset, in.Out[1].Offset),
	}
}

func thinGradPlain(in *lir.Instr, t Target) []Launch {
	dy, flipped := in.In[0], in.In[0]
	flipped.Shape, flipped.Strides = []int64{dy.Shape[1], dy.Shape[0]}, []int64{dy.Strides[1], dy.Strides[0]}
	return append(bareProduct(dy, in.In[1], in.Out[0], t), bareProduct(flipped, in.In[2], in.Out[1], t)...)
}
