package kernels

import (
	_ "embed"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lower"
)

//go:embed logits.cu
var logitsFile string

func logits(in *lower.Instr, t Target) []Launch {
	x := in.In[0]
	rows, width := x.Shape[0], x.Shape[1]
	pack := packSize(0, x)
	if in.Node.Op == ir.LogitGrad {
		pack = packSize(0, x, in.Out[0])
	}
	lanes := powerOfTwo(ir.CeilDiv(width, 4*pack), warpThreads, 2*blockThreads)
	source := specialize(logitsFile, "using T = %v; using Target = %v; using Index = %s; constexpr int V = %d, LANES = %d;\n"+
		"constexpr f64 EMPTY_LOG_SUM_EXP = %g;", x.DType, in.In[1].DType, indexType(width), pack, lanes, ir.EmptyLogSumExp)
	offset, valid := in.Node.In[0].Type.Window(t.Rank, 1)
	return []Launch{source.launch(in.Node.Op.Name, rows, lanes, append(addresses(in.In, in.Out), width, offset, valid)...)}
}
