package gorgon

import (
	"context"
	"errors"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// LearningRate is the scalar input of a Model's training step. Changing it recompiles nothing.
const LearningRate = "learning_rate"

// A Model says what the nodes of a Gorgonia graph are for. Variables that it does not list are inputs of
// which every rank has all.
type Model struct {
	// Loss is the scalar to minimise. Without one, a step only computes the Outputs.
	Loss *gorgonia.Node
	// Learnables become state, of which every rank has all.
	Learnables gorgonia.Nodes
	// Batch are the inputs whose first dimension is split among the ranks. Their shapes are those of the
	// whole batch, so the results are those of one rank, whatever the mesh.
	Batch gorgonia.Nodes
	// BatchAxes are the mesh axes that split the batch. None stands for all.
	BatchAxes []string
	// Outputs can be read after a step, as the Loss can. They are from before the update.
	Outputs gorgonia.Nodes
}

// Trace traces one step of plain gradient descent: each learnable loses LearningRate times its gradient.
// The graph needs no call of gorgonia.Grad, and is not changed.
func (m Model) Trace(mesh graph.Mesh) (*graph.Job, error) {
	if len(m.results()) == 0 {
		return nil, errors.New("the model has neither a Loss nor Outputs")
	}
	return graph.Trace(mesh, m.step)
}

func (m Model) results() gorgonia.Nodes {
	if m.Loss == nil {
		return m.Outputs
	}
	return append(gorgonia.Nodes{m.Loss}, m.Outputs...)
}

func (m Model) step(b *graph.Builder) {
	im, axes := NewImporter(b), m.BatchAxes
	if len(axes) == 0 {
		for _, axis := range b.Mesh() {
			axes = append(axes, axis.Name)
		}
	}
	for _, n := range m.Batch {
		if _, shape := im.fresh(n); len(shape) == 0 {
			b.Fail("%q is a scalar, so it cannot be in the Batch", Name(n))
		}
		im.Input(n, graph.Sharded(strings.Join(axes, ",")))
	}
	var weights []graph.Value
	for _, n := range m.Learnables {
		weights = append(weights, im.State(n, graph.Layout{}))
	}
	results := m.results()
	for i, n := range results {
		// Variables can be read as they are.
		if x := im.Value(n); !n.IsVar() && slices.Index(results, n) == i {
			b.Output(im.claim(n), x)
		}
	}
	if m.Loss == nil {
		return
	}
	loss := im.Value(m.Loss)
	if elements(loss.Shape()) != 1 {
		b.Fail("the loss %q has shape %v; reduce it to a scalar", Name(m.Loss), loss.Shape())
	}
	if len(weights) == 0 {
		b.Fail("the model has a Loss and no Learnables; to compute it alone, list it among the Outputs")
	}
	used, _ := dependencies(gorgonia.Nodes{m.Loss}, func(*gorgonia.Node) bool { return false }) // it has been imported
	for _, n := range m.Learnables {
		if !slices.Contains(used, n) {
			b.Fail("the loss does not use learnable %q", Name(n))
		}
	}
	rate := b.Input(LearningRate, graph.F64, nil, graph.Layout{})
	for i, gradient := range b.Grad(reshape(loss), weights...) {
		w := weights[i]
		b.Update(w, w.Sub(gradient.Reshard(graph.Layout{}).Mul(rate.Cast(w.DType()))))
	}
}

// Open opens a program compiled from the model's Trace, and Loads the learnables and every input that has a value.
// In a Cluster, those values must be the same in every process.
func (m Model) Open(ctx context.Context, p *lockstep.Program, o lockstep.RunOptions) (*lockstep.Session, error) {
	used, err := dependencies(slices.Concat(m.Batch, m.results()), func(n *gorgonia.Node) bool {
		return slices.Contains(m.Learnables, n)
	})
	if err != nil {
		return nil, err
	}
	bound := slices.DeleteFunc(used, func(n *gorgonia.Node) bool {
		return n.Value() == nil || !n.IsVar() && !slices.Contains(m.Batch, n)
	})
	s, err := p.Open(ctx, o)
	if err != nil {
		return nil, err
	}
	if err := Load(s, slices.Concat(m.Learnables, bound)...); err != nil {
		err = o.Cluster.Fail(err)
		_ = s.Close() // the first error is the cause
		return nil, err
	}
	return s, nil
}
