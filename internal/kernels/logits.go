package kernels

import (
	_ "embed"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed logits.cu
var logitsFile string

// reservedShared is what the driver and the kernel's reductions take of a block's shared memory.
const reservedShared = 2 << 10

func logits(in *lir.Instr, t Target) []Launch {
	x := in.In[0]
	rows, width := x.Shape[0], x.Shape[1]
	pack := packSize(0, x)
	if in.Node.Op != ir.LogitStats {
		pack = packSize(0, x, in.Out[len(in.Out)-1])
	}
	s := rowShare{blocks: 1, lanes: powerOfTwo(ir.CeilDiv(width, 4*pack), warpThreads, 2*blockThreads)}
	if in.Node.Op == ir.LogitLoss {
		s = s.holding(ir.CeilDiv(width, pack), pack*x.DType.Size(), t)
	}
	source := specialize(logitsFile, "using T = %v; using Target = %v; using Index = %s;\n#define CLUSTER %d\n"+
		"constexpr int V = %d, LANES = %d, HELD = %d; constexpr f64 EMPTY_LOG_SUM_EXP = %g; constexpr i64 INVALID_TARGET = %d;",
		x.DType, in.In[1].DType, indexType(width), s.blocks, pack, s.lanes, s.held, ir.EmptyLogSumExp, ir.InvalidTarget)
	offset, valid := in.Node.In[0].Type.Window(t.Rank, 1)
	l := source.launch(in.Node.Op.Name, rows*s.blocks, s.lanes, append(addresses(in.In, in.Out), width, offset, valid)...)
	l.SharedBytes = int(s.held * s.lanes * pack * x.DType.Size())
	return []Launch{l}
}

// A rowShare gives a row to so many blocks of so many lanes, each of which holds so many packs in shared memory.
type rowShare struct{ blocks, lanes, held int64 }

// holding is the share that keeps a row of so many packs on the chip, as far as it fits.
func (s rowShare) holding(packs, bytesInPack int64, t Target) rowShare {
	const clusterBlocks = 8
	fits := func(bytes int) int64 { return int64(bytes-reservedShared) / bytesInPack / s.lanes }
	// A share that fits twice leaves one block to read while another writes. Any other has the
	// multiprocessor to itself, and what does not fit is still in the L2 cache.
	fitsTwice := func() bool { return ir.CeilDiv(packs, s.blocks*s.lanes) <= fits(t.SharedBytes/2) }
	if !fitsTwice() && t.Capability == Hopper {
		s.blocks, s.lanes = clusterBlocks, blockThreads
	}
	if !fitsTwice() {
		s.lanes = 4 * blockThreads
	}
	s.held = min(ir.CeilDiv(packs, s.blocks*s.lanes), fits(t.SharedBytes))
	return s
}
