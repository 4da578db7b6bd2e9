package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed rotary_matmul.cu
var rotaryMatMulFile string

func rotaryMatMulRefuses(n *ir.Node) string {
	if half := n.In[2].Local[1]; half%8 != 0 || LoopTileColumns%(2*half) != 0 ||
		slices.ContainsFunc(n.Out, func(v *ir.Value) bool { return v.Local[1]%8 != 0 }) {
		return "the rotary matmul's tensor-core kernel needs heads of 16, 32, 64, 128 or 256, and widths that are multiples of 8"
	}
	return denseLoopRefuses(n.In[:2], 1)
}

func rotaryMatMulHopper(in *lir.Instr, t Target) []Launch {
	x, cosines := in.In[0], in.In[2]
	var turned int64
	results := make([]int64, 2*ir.MaxRotaryResults)
	for i, out := range in.Out {
		results[2*i], results[2*i+1] = out.Offset, out.Shape[1]
		if i < in.Node.Attrs.(ir.RotaryMatMulAttrs).Turned {
			turned += out.Shape[1]
		}
	}
	head := fmt.Sprintf("using T = %v; using B = T; using Sum = T; constexpr int PARTS = 1, HALF = %d, MAX_RESULTS = %d;\n%s",
		x.DType, cosines.Shape[1], ir.MaxRotaryResults, epilogueFile)
	arguments := append([]int64{x.Shape[0], in.In[1].Shape[1], cosines.Shape[0], turned, cosines.Offset, in.In[3].Offset}, results...)
	return denseLoop(rotaryMatMulFile, "rotary_matmul", head, squareStripe, in.In[:2], arguments).launches(in, t)
}

// rotaryMatMulPlain makes each result with a product of its own, and turns it in place.
func rotaryMatMulPlain(in *lir.Instr, t Target) (launches []Launch) {
	w, seq, size := in.In[1], in.In[2].Shape[0], 2*in.In[2].Shape[1]
	for i, out := range in.Out {
		w.Shape = []int64{w.Shape[0], out.Shape[1]}
		launches = append(launches, bareProduct(in.In[0], w, out, t)...)
		w.Offset += out.Shape[1] * w.Strides[1] * w.DType.Size()
		if i < in.Node.Attrs.(ir.RotaryMatMulAttrs).Turned {
			out.Shape = []int64{out.Shape[0] / seq, seq, out.Shape[1] / size, size}
			out.Strides = ir.DenseStrides(out.Shape)
			turn := &lir.Instr{Node: &ir.Node{Op: ir.Rotary, Attrs: ir.RotaryAttrs{}}, In: []lir.Operand{out, in.In[2], in.In[3]}, Out: []lir.Operand{out}}
			launches = append(launches, rotary(turn, t)...)
		}
	}
	return launches
}
