package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed linear_loss.cu
var linearLossFile string

const (
	recordBytes = 8        // of the kernel's Base, and of its Share
	cachedBytes = 16 << 20 // what stays in the L2 cache while the weights and the powers pass through it
)

func linearLossRefuses(n *ir.Node) string {
	switch {
	case n.In[0].Type.DType != ir.BF16:
		return "the linear loss's tensor-core kernel needs the range of bf16"
	case n.Out[0].Type.Shape[0] > 1:
		return "the linear loss's tensor-core kernel needs all the classes on one rank"
	case !liesByRows(n.In[0]) || liesByRows(n.In[1]):
		return "the linear loss's tensor-core kernel needs both factors to lie along the inner dimension"
	}
	return denseLoopRefuses(n.In[:2], 1)
}

func linearLossWorkspace(n *ir.Node) int64 {
	rows, columns := n.Out[2].Local[0], n.Out[2].Local[1]
	return counterBytes + rows*(1+ir.CeilDiv(columns, LoopTileColumns))*recordBytes
}

func linearLossHopper(in *lir.Instr, t Target) []Launch {
	x, w, targets := in.In[0], in.In[1], in.In[2]
	logSumExp, picked, powers, scales := in.Out[0].Offset, in.Out[1].Offset, in.Out[2].Offset, in.Out[3].Offset
	m, columns := x.Shape[0], w.Shape[1]
	_, valid := in.Node.Out[2].Type.Window(t.Rank, 1)
	bases := in.Scratch.Offset + counterBytes
	shares := bases + m*recordBytes

	head := fmt.Sprintf("using T = bf16; using B = T; using Sum = T; using Target = %v; constexpr int PARTS = 1; constexpr i64 INVALID_TARGET = %d;\n%s",
		targets.DType, ir.InvalidTarget, epilogueFile)
	// Each stripe reads all the weights from memory, so it is as tall as lets its rows of x stay in the L2 cache.
	stripe := powerOfTwo(cachedBytes/(2*DenseCluster*LoopTileRows*x.Shape[1]*x.DType.Size())+1, squareStripe, 4*squareStripe)
	product := denseLoop(linearLossFile, "linear_loss", head, stripe, in.In[:2], []int64{m, columns, valid, bases, picked, powers, shares})
	byRow := func(entry string, arguments ...int64) []Launch {
		return []Launch{product.source().launch(entry, ir.CeilDiv(m*warpThreads, blockThreads), blockThreads, arguments...)}
	}
	return slices.Concat(
		byRow("find_bases", m, x.Shape[1], valid, x.Offset, layoutOf(x).Row, w.Offset, layoutOf(w).Column, targets.Offset, bases, picked),
		product.launches(in, t),
		byRow("settle_rows", m, columns, bases, picked, powers, shares, in.In[3].Offset, in.In[4].Offset, logSumExp, scales))
}

// linearLossPlain stores the logits, and then their gradient over them.
func linearLossPlain(in *lir.Instr, t Target) []Launch {
	stored := in.Out[2:3]
	loss := &lir.Instr{Node: &ir.Node{Op: ir.LogitLoss, In: in.Node.Out[2:3]}, In: slices.Concat(stored, in.In[2:]), Out: in.Out[:3]}
	return slices.Concat(bareProduct(in.In[0], in.In[1], stored[0], t), logits(loss, t), []Launch{fill(in.Out[3], 1, t)})
}
