package kernels

import (
	_ "embed"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed matmul.cu
	matMulFile string
	//go:embed noise.cu
	noiseFile string
)

// MatMulExtras returns the addresses of a product's bias and addend, or 0 for one that it lacks.
func MatMulExtras(in *lir.Instr) (bias, addend int64) {
	if i := in.Node.EpilogueOperand(ir.AddBias); i >= 0 {
		bias = in.In[i].Offset
	}
	if i := in.Node.EpilogueOperand(ir.AddTensor); i >= 0 {
		addend = in.In[i].Offset
	}
	return bias, addend
}

// MatMulFactors returns a product's factors as [m, k] and [k, n], and the addresses of their scales, or 0 if they have none.
func MatMulFactors(in *lir.Instr) (x, y lir.Operand, xScale, yScale int64) {
	x, y = in.In[0], in.In[1]
	if in.Node.Op != ir.ScaledMatMul {
		return x, y, 0, 0
	}
	y.Shape, y.Strides = []int64{y.Shape[1], y.Shape[0]}, []int64{y.Strides[1], y.Strides[0]}
	return x, y, in.In[2].Offset, in.In[3].Offset
}

func matMul(in *lir.Instr, _ Target) []Launch {
	x, y, xScale, yScale := MatMulFactors(in)
	out := in.Out[0]
	a, _ := ir.AsMatrix(x.Shape, x.Strides)
	b, _ := ir.AsMatrix(y.Shape, y.Strides)
	bias, addend := MatMulExtras(in)
	last := len(out.Shape) - 1
	source := specialize(matMulFile, "using A = %v; using B = %v; using Out = %v;", x.DType, y.DType, out.DType)
	return []Launch{source.launch("matmul", ir.CeilDiv(out.Elements(), blockThreads), blockThreads,
		x.Offset, y.Offset, xScale, yScale, bias, addend, out.Offset, out.Elements(), out.Shape[last-1], out.Shape[last], x.Shape[last],
		a.Batch, a.Row, a.Column, b.Batch, b.Row, b.Column)}
}

func bareProduct(x, y, out lir.Operand, t Target) []Launch {
	return matMul(&lir.Instr{Node: &ir.Node{Op: ir.MatMul, Attrs: ir.MatMulAttrs{}}, In: []lir.Operand{x, y}, Out: []lir.Operand{out}}, t)
}

// Noise fills the span of a floating-point operand with arbitrary numbers.
func Noise(o lir.Operand, t Target) Launch {
	return specialize(noiseFile, "using T = %v;", o.DType).
		launch("noise", t.fullGrid(), blockThreads, o.Offset, o.Span().Bytes/o.DType.Size())
}
