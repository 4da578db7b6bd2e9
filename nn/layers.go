package nn

import (
	"cmp"

	"github.com/lockstep-ml/lockstep/graph"
)

// Layers take and give activations as rows: [tokens, features].

// defaultStd is the deviation of initial weights where none is given.
const defaultStd = 0.02

// A Linear is x·Wᵀ + bias, with W stored [out, in] as "name.weight" and the bias as "name.bias".
type Linear struct {
	net          *Net
	split        Split
	noFP8        bool
	weight, bias *Param
	lowRank      *lowRank // nil without an adapter
}

// LinearOptions vary a Linear.
type LinearOptions struct {
	Bias  bool
	Split Split
	// Heads, if set, is how many equal blocks the split features form. No block is cut.
	Heads int
	// Std is the deviation of the initial weights; 0 stands for 0.02.
	Std float64
	// NoFP8 keeps the layer in 16 bits under Recipe.FP8, as suits a head or a router.
	NoFP8 bool
}

// Linear declares a linear layer.
func (n *Net) Linear(name string, in, out int, o LinearOptions) *Linear {
	n.b.Helper()
	var rows, columns graph.Dim
	switch o.Split {
	case SplitOutputs:
		rows = n.features(o.Heads)
	case SplitInputs:
		columns = n.features(o.Heads)
	}
	l := &Linear{net: n, split: o.Split, noFP8: o.NoFP8}
	l.weight = n.param(name+".weight", []int{out, in}, graph.Normal(0, cmp.Or(o.Std, defaultStd)), rows, columns)
	l.weight.adaptable = true
	if a, adapted := n.adapters[l.weight.name]; adapted {
		l.lowRank = n.lowRank(a, in, out, rows, columns)
	}
	if o.Bias {
		l.bias = n.param(name+".bias", []int{out}, graph.Init{}, rows)
	}
	return l
}

// Apply applies the layer to rows.
func (l *Linear) Apply(source graph.Value) graph.Value {
	n := l.net
	n.b.Helper()
	x := source.Cast(n.DType)
	if l.split == SplitOutputs {
		x = x.Reshard(n.rows())
	}
	y := n.multiply(!l.noFP8, graph.Value.MatMul, x, l.weight.Value().Transpose())
	if l.lowRank != nil {
		y = y.Add(l.lowRank.Apply(n.adapterInput(l.lowRank, source, x)))
	}
	if l.split == SplitInputs {
		y = y.Reshard(n.residual())
	}
	if l.bias != nil {
		y = y.Add(l.bias.Value())
	}
	return y
}

// multiply traces a product, in 8 bits if it suits them and the recipe asks for that.
func (n *Net) multiply(suitsFP8 bool, product func(x, w graph.Value) graph.Value, x, w graph.Value) (y graph.Value) {
	n.b.Helper()
	if !n.FP8 || !suitsFP8 {
		return product(x, w)
	}
	n.b.FP8(func() {
		n.b.Helper()
		y = product(x, w)
	})
	return y
}

// A Norm is an RMSNorm or a LayerNorm over the last dimension.
type Norm struct {
	gain, bias *Param
	eps        float64
	offset     bool // the gain is one more than its parameter
}

// RMSNorm declares a norm with the gain "name.weight".
func (n *Net) RMSNorm(name string, width int, eps float64) *Norm {
	n.b.Helper()
	return &Norm{gain: n.Param(name+".weight", []int{width}, graph.Constant(1)), eps: eps}
}

// OffsetRMSNorm declares a norm whose gain is 1 + "name.weight", as in Gemma.
func (n *Net) OffsetRMSNorm(name string, width int, eps float64) *Norm {
	n.b.Helper()
	return &Norm{gain: n.Param(name+".weight", []int{width}, graph.Init{}), eps: eps, offset: true}
}

// LayerNorm declares a centred norm, which also has "name.bias".
func (n *Net) LayerNorm(name string, width int, eps float64) *Norm {
	n.b.Helper()
	norm := n.RMSNorm(name, width, eps)
	norm.bias = n.Param(name+".bias", []int{width}, graph.Init{})
	return norm
}

// Apply normalises x.
func (n *Norm) Apply(x graph.Value) graph.Value {
	x.Builder().Helper()
	if n.offset {
		return x.RMSNorm(n.gain.Value().Shift(1), n.eps)
	}
	if n.bias == nil {
		return x.RMSNorm(n.gain.Value(), n.eps)
	}
	return x.LayerNorm(n.gain.Value(), n.bias.Value(), n.eps)
}

// An Embedding is a table "name.weight" with a row for each token, split over tp by rows.
type Embedding struct {
	net   *Net
	table *Param
}

// Embedding declares a table whose initial weights have the given deviation.
func (n *Net) Embedding(name string, tokens, width int, std float64) *Embedding {
	n.b.Helper()
	return &Embedding{n, n.param(name+".weight", []int{tokens, width}, graph.Normal(0, std), n.vocabulary(tokens))}
}

// Apply looks up a vector of token ids.
func (e *Embedding) Apply(ids graph.Value) graph.Value {
	e.net.b.Helper()
	return e.table.Value().Gather(ids).Reshard(e.net.residual())
}

// Logits scores rows against every token. They stay split over tp, as the losses in package graph allow.
func (e *Embedding) Logits(x graph.Value) graph.Value {
	e.net.b.Helper()
	return x.Reshard(e.net.rows()).MatMul(e.table.Value().Transpose())
}
