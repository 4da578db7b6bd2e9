package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// A Layer maps rows to rows. Linear, Norm, Embedding, Attention, GatedMLP and Mixture are layers, and Chain
// and Residual make larger ones of them.
type Layer interface {
	Apply(x graph.Value) graph.Value
}

// requireLayers explains a missing layer before it is applied to x.
func requireLayers(x graph.Value, which string, layers ...Layer) {
	if slices.Contains(layers, nil) {
		x.Builder().Fail("%s may not be nil; an empty Chain is a layer that does nothing", which)
	}
}

// A LayerFunc makes a layer of a function, as in LayerFunc(graph.Value.SiLU).
type LayerFunc func(x graph.Value) graph.Value

// Apply calls the function.
func (f LayerFunc) Apply(x graph.Value) graph.Value { return f(x) }

// A Chain is layers that follow one another.
type Chain []Layer

// Apply gives each layer the result of the one before it.
func (c Chain) Apply(x graph.Value) graph.Value {
	requireLayers(x, "the layers of a Chain or a Residual", c...)
	for _, layer := range c {
		x = layer.Apply(x)
	}
	return x
}

// A Residual is a chain whose result is added to its input. Residual{norm, attention} is half of a Llama
// block, and Residual{attention, norm} is half of an OLMo 2 block.
type Residual []Layer

// Apply adds the chain's result to x.
func (r Residual) Apply(x graph.Value) graph.Value { return x.Add(Chain(r).Apply(x)) }

// A Parallel is layers that take the same input. Parallel{mixture, mlp} is a mixture with a shared expert.
type Parallel []Layer

// Apply adds up the layers' results.
func (p Parallel) Apply(x graph.Value) graph.Value {
	if len(p) == 0 {
		x.Builder().Fail("a Parallel needs at least one layer")
	}
	requireLayers(x, "the layers of a Parallel", p...)
	sum := p[0].Apply(x)
	for _, layer := range p[1:] {
		sum = sum.Add(layer.Apply(x))
	}
	return sum
}

// SoftCap is a layer that keeps its results below a limit: limit × tanh(x / limit).
func SoftCap(limit float64) Layer {
	return LayerFunc(func(x graph.Value) graph.Value {
		if !allPositive(limit) {
			x.Builder().Fail("a soft cap needs a positive limit, not %v", limit)
		}
		return x.Cast(graph.F32).Scale(1 / limit).Tanh().Scale(limit).Cast(x.DType())
	})
}

// A GatedMLP is Down(Activation(Gate(x)) × Up(x)). With SiLU it is known as SwiGLU.
type GatedMLP struct {
	Gate, Up, Activation, Down Layer
}

// Apply applies the layer to rows.
func (m GatedMLP) Apply(x graph.Value) graph.Value {
	requireLayers(x, "a GatedMLP's Gate, Up, Activation and Down", m.Gate, m.Up, m.Activation, m.Down)
	gate := m.Gate.Apply(x)
	up := m.Up.Apply(x)
	return m.Down.Apply(m.Activation.Apply(gate).Mul(up))
}
