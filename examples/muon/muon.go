package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// Muon moves each matrix along its momentum, with every singular value of that brought close to 1 (Jordan et al.,
// "Muon: An optimizer for hidden layers in neural networks", 2024). It follows the defaults of torch.optim.Muon.
type Muon struct {
	Momentum float64
	// DType is what the orthogonalization computes in. PyTorch uses BF16.
	DType graph.DType
}

// Step traces the update. Its state is "muon.momentum" for each parameter.
func (m Muon) Step(u *nn.Update) error {
	for _, p := range u.Params {
		if len(p.Weight.Shape()) != 2 {
			return fmt.Errorf("Muon updates matrices, and %s has the shape %v", p.Name, p.Weight.Shape())
		}
	}
	for _, batch := range batches(u.Params, u.Builder.Mesh().Size("fsdp")) {
		var directions []graph.Value
		for _, p := range batch {
			grad, momentum := p.Grad().Scale(1-m.Momentum), p.State("muon.momentum")
			next := momentum.Scale(m.Momentum).Add(grad)
			u.Set(momentum, next)
			directions = append(directions, next.Scale(m.Momentum).Add(grad).Cast(m.DType)) // Nesterov's look ahead
		}
		for i, direction := range onWholeMatrices(directions, orthogonalize) {
			weight, shape := batch[i].Weight, direction.Shape()
			rate := u.Rate.Scale(math.Sqrt(max(1, float64(shape[0])/float64(shape[1]))))
			decayed := weight.Mul(u.Rate.Mul(u.Decay).Neg().Shift(1))
			u.Set(weight, decayed.Sub(direction.Cast(graph.F32).Mul(rate)))
		}
	}
	return nil
}

// orthogonalize takes five Newton-Schulz steps on each matrix of x [matrices, rows, columns].
func orthogonalize(x graph.Value) graph.Value {
	const a, b, c, steps, eps = 3.4445, -4.7750, 2.0315, 5, 1e-7
	flip := func(v graph.Value) graph.Value { return v.Transpose(0, 2, 1) }
	if x.Shape()[1] > x.Shape()[2] { // The Gram matrix of the shorter side is the smaller one.
		return flip(orthogonalize(flip(x)))
	}
	wide, dtype := func(v graph.Value) graph.Value { return v.Cast(graph.F32) }, x.DType()
	norm := x.SumSquares(1, 2).Sqrt().Maximum(x.Builder().Scalar(graph.F32, eps))
	x = wide(x).Div(norm.Reshape(-1, 1, 1)).Cast(dtype)
	for range steps {
		gram := x.MatMul(flip(x))
		polynomial := wide(gram).Scale(b).Add(wide(gram.MatMul(gram)).Scale(c)).Cast(dtype)
		x = wide(x).Scale(a).Add(wide(polynomial.MatMul(x))).Cast(dtype)
	}
	return x
}

// batches sorts parameters into lists of up to size that have one shape and layout.
func batches(params []nn.Trainable, size int) (all [][]nn.Trainable) {
	filling := map[string]int{} // the latest batch of each type
	for _, p := range params {
		kind := fmt.Sprint(p.Weight.Type())
		if i, begun := filling[kind]; !begun || len(all[i]) == size {
			filling[kind], all = len(all), append(all, nil)
		}
		all[filling[kind]] = append(all[filling[kind]], p)
	}
	return all
}

// onWholeMatrices applies f to a stack of sharded matrices, of which each rank of fsdp gets a whole one.
//
// Reshard(graph.Layout{}) on each matrix would give the same numbers, but every rank would then gather every matrix
// and repeat the others' work.
func onWholeMatrices(matrices []graph.Value, f func(stack graph.Value) graph.Value) []graph.Value {
	shape, ranks := matrices[0].Shape(), matrices[0].Builder().Mesh().Size("fsdp")
	layers := make([]graph.Value, len(matrices))
	for i, x := range matrices {
		layers[i] = x.Reshape(1, shape[0], shape[1])
	}
	stack := layers[0].Concat(0, layers[1:]...).Pad(0, 0, ranks-len(layers), 0)

	// A master weight has fsdp as the last axis of its rows. Moving that axis to the stack is an all-to-all.
	stored, dealt := stack.Type().Layout, stack.Type().Layout
	if rows := stored.Dims[1].Axes; ranks > 1 {
		dealt.Dims[0].Axes, dealt.Dims[1].Axes = []string{"fsdp"}, slices.Clone(rows[:len(rows)-1])
	}
	whole := graph.Layout{Dims: dealt.Dims[:1]}
	stack = f(stack.Reshard(dealt).Reshard(whole)).Reshard(dealt).Reshard(stored)

	for i := range layers {
		layers[i] = stack.Slice(0, i, i+1).Reshape(shape...)
	}
	return layers
}
