package nn

import (
	"math"

	"github.com/lockstep-ml/lockstep/graph"
)

// This file has what adapters need beyond a plain linear layer: dropout, the head and the experts.

// An inputDropout drops what goes into the adapters. Layers that share an A also share a mask, as they do in PEFT,
// where they are one layer.
type inputDropout struct {
	sequences *Sequences
	rate      float64
	// The latest use.
	a               *Param
	source, dropped graph.Value
}

// adapterInput is x, which a layer has made of source, as its adapter sees it.
func (n *Net) adapterInput(l *lowRank, source, x graph.Value) graph.Value {
	n.b.Helper()
	d := &n.inputDropout
	if n.b.DropoutRate(d.rate) == 0 {
		return x
	}
	if d.a != l.a || d.source != source {
		d.a, d.source, d.dropped = l.a, source, d.sequences.dropout(x, d.rate)
	}
	return d.dropped
}

// head scores rows against a table, with the adapter of the model's head if it has one.
func (n *Net) head(table *Embedding, tokens, width int) Layer {
	n.b.Helper()
	ad, adapted := n.adapters[headName]
	if !adapted {
		return LayerFunc(table.Logits)
	}
	l := n.lowRank(ad, width, tokens, n.vocabulary(tokens), graph.Dim{})
	return LayerFunc(func(source graph.Value) graph.Value {
		x := source.Reshard(n.rows())
		return table.Logits(x).Add(l.Apply(n.adapterInput(l, source, x)))
	})
}

// An expertMatrix is one matrix of all of a mixture's experts, [out, experts, in].
type expertMatrix struct {
	weight  *Param
	lowRank *lowRank // nil without an adapter
}

// expertMatrix declares the weight's adapter, if it has one: an A and a B for each expert.
func (n *Net) expertMatrix(weight *Param) expertMatrix {
	n.b.Helper()
	ad, adapted := n.adapters[weight.name]
	if !adapted {
		return expertMatrix{weight: weight}
	}
	shape, dims := weight.master.Shape(), weight.inUse.Dims
	if n.downs[ad.a] == nil {
		init := graph.Normal(0, 1/math.Sqrt(3*float64(shape[2])))
		n.downs[ad.a] = n.paramKeptAs(graph.F32, ad.a, []int{ad.rank, shape[1], shape[2]}, init, graph.Dim{}, dims[1], dims[2])
	}
	b := n.paramKeptAs(graph.F32, ad.b, []int{shape[0], shape[1], ad.rank}, graph.Init{}, dims[0], dims[1], graph.Dim{})
	return expertMatrix{weight, &lowRank{a: n.downs[ad.a], b: b, scale: ad.scale}}
}

// apply multiplies each row by its own expert's matrix.
func (m expertMatrix) apply(project func(rows, weights graph.Value) graph.Value, rows graph.Value) graph.Value {
	n := m.weight.net
	n.b.Helper()
	y := n.multiply(true, project, rows, m.weight.Value())
	if l := m.lowRank; l != nil {
		y = y.Add(project(project(rows, l.a.Value()).Scale(l.scale), l.b.Value()))
	}
	return y
}
