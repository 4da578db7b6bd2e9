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
	if half := n.In[len(n.In)-1].Local[1]; half%8 != 0 || LoopTileColumns%(2*half) != 0 ||
		slices.ContainsFunc(n.Out, func(v *ir.Value) bool { return v.Local[1]%8 != 0 }) {
		return "the rotary matmul's tensor-core kernel needs heads of 16, 32, 64, 128 or 256, and widths that are multiples of 8"
	}
	return denseLoopRefuses(n.Factors(), 1)
}

func rotaryMatMulHopper(in *lir.Instr, t Target) []Launch {
	factors := in.In[:len(in.In)-2]
	x, cosines, sines := factors[0], in.In[len(factors)], in.In[len(factors)+1]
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
	arguments := append([]int64{x.Shape[0], in.In[1].Shape[1], cosines.Shape[0], turned, cosines.Offset, sines.Offset}, results...)
	return denseLoop(rotaryMatMulFile, "rotary_matmul", head, squareStripe, factors, arguments).launches(in, t)
}

// rotaryMatMulPlain makes each result with a product of its own, and turns it in place.
func rotaryMatMulPlain(in *lir.Instr, t Target) (launches []Launch) {
	factors, angles := slices.Clone(in.In[:len(in.In)-2]), in.In[len(in.In)-2:]
	seq, size := angles[0].Shape[0], 2*angles[0].Shape[1]
	sum := &ir.Node{Op: ir.FusedMatMul, Attrs: ir.SumOfProducts(len(factors) / 2)}
	for i, out := range in.Out {
		for pair := range slices.Chunk(factors, 2) {
			pair[1].Shape = []int64{pair[1].Shape[0], out.Shape[1]}
		}
		launches = append(launches, densePlain(&lir.Instr{Node: sum, In: factors, Out: []lir.Operand{out}}, t)...)
		for pair := range slices.Chunk(factors, 2) {
			pair[1].Offset += out.Shape[1] * pair[1].Strides[1] * out.DType.Size()
		}
		if i < in.Node.Attrs.(ir.RotaryMatMulAttrs).Turned {
			out.Shape = []int64{out.Shape[0] / seq, seq, out.Shape[1] / size, size}
			out.Strides = ir.DenseStrides(out.Shape)
			turn := &lir.Instr{Node: &ir.Node{Op: ir.Rotary, Attrs: ir.RotaryAttrs{}}, In: append([]lir.Operand{out}, angles...), Out: []lir.Operand{out}}
			launches = append(launches, rotary(turn, t)...)
		}
	}
	return launches
}
