package cuda

import (
	"errors"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cublas"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// A product is a matmul that waits to be bound.
type product struct {
	block       int
	in, located *lir.Instr
	slot        *action
}

// A productPlan serves all the products that pose one problem.
type productPlan struct {
	*cublas.Plan // nil if cuBLASLt refuses the problem
	refusal      error
	example      *lir.Instr
	stepFlops    float64
}

func (b *binder) bindProducts() error {
	handle, err := cublas.NewHandle()
	if err != nil {
		return err
	}
	b.owned.add(handle.Close)
	times := timesInStep(b.program)
	byProblem := map[cublas.Problem]*productPlan{}
	var plans []*productPlan
	for _, p := range b.products {
		problem := problemOf(p.located)
		plan := byProblem[problem]
		if plan == nil {
			plan = &productPlan{example: p.in}
			plan.Plan, err = handle.NewPlan(problem)
			switch {
			case err == nil:
				b.owned.add(plan.Close)
			case errors.Is(err, cublas.ErrUnsupported):
				plan.refusal = err
			default:
				return blame(p.in, err)
			}
			byProblem[problem], plans = plan, append(plans, plan)
		}
		plan.stepFlops += p.in.Node.Flops() * float64(times[p.block])
		if plan.Plan != nil {
			*p.slot = plan.action(p.located)
		} else if *p.slot, err = b.bindRefused(p.located, plan.refusal); err != nil {
			return blame(p.in, err)
		}
	}
	return b.tune(plans)
}

func (p *productPlan) action(in *lir.Instr) action {
	bias, addend := kernels.MatMulExtras(in)
	_, _, xScale, yScale := kernels.MatMulFactors(in)
	return func(s driver.Stream) error {
		if in.Node.Op == ir.ScaledMatMul {
			if err := p.SetScales(uintptr(xScale), uintptr(yScale)); err != nil {
				return err
			}
		}
		return p.Run(s, uintptr(in.In[0].Offset), uintptr(in.In[1].Offset), uintptr(addend), uintptr(bias),
			uintptr(in.Out[0].Offset), uintptr(in.Scratch.Offset))
	}
}

func problemOf(in *lir.Instr) cublas.Problem {
	x, y, _, _ := kernels.MatMulFactors(in)
	out := in.Out[0]
	last := len(out.Shape) - 1
	m, n := out.Shape[last-1], out.Shape[last]
	addresses := int64(lir.Alignment)
	for _, o := range slices.Concat(in.In, in.Out) {
		if len(o.Shape) > 0 { // A scale needs no more than its own alignment.
			addresses |= o.Offset
		}
	}
	dense := cublas.Matrix{RowStride: n, ColStride: 1, BatchStride: m * n}
	return cublas.Problem{
		M: m, N: n, K: x.Shape[last], Batch: out.Elements() / (m * n),
		A: matrixOf(x), B: matrixOf(y), C: dense, D: dense,
		Input: libraryTypes[x.DType].cublas, Output: libraryTypes[out.DType].cublas,
		// Sums in the tensor cores are exact enough for the forward pass, as in Transformer Engine, but not for gradients.
		InputB: libraryTypes[y.DType].cublas, FastSums: x.DType == ir.E4M3 && y.DType == ir.E4M3,
		Bias: in.Node.Epilogue().Has(ir.AddBias), Addend: in.Node.Epilogue().Has(ir.AddTensor),
		Alignment: addresses & -addresses, WorkspaceLimit: in.Scratch.Bytes,
	}
}

func matrixOf(o lir.Operand) cublas.Matrix {
	m, _ := ir.AsMatrix(o.Shape, o.Strides)
	return cublas.Matrix{RowStride: m.Row, ColStride: m.Column, BatchStride: m.Batch}
}

// timesInStep counts the runs of each block.
func timesInStep(p *lir.Program) []int64 {
	times := make([]int64, len(p.Blocks))
	for _, call := range p.Schedule {
		times[call.Block] += call.Times
	}
	return times
}
