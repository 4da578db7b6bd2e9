package nn

import (
	"maps"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
)

// The tensors of a training step, beside the parameters and the optimizer's state.
const (
	// LearningRate, WeightDecay and Clip are f32 scalar inputs, so changing one recompiles nothing.
	// Vectors do not decay. Clip bounds the gradient's global norm, unless it is 0 or less.
	LearningRate = "learning_rate"
	WeightDecay  = "weight_decay"
	Clip         = "clip"
	// Loss and GradNorm, which is unclipped, are f32 outputs from before the update. Skipped is a
	// bool output: when either, or any rate or decay, is not finite, every rank leaves its state as it was.
	Loss     = "loss"
	GradNorm = "grad_norm"
	Skipped  = "skipped"
)

const clipEps = 1e-6

// Train traces a whole step: the mean of loss over so many micro-batches, its gradient, clipping
// and the recipe's optimizer. loss gets the micro-batch's number as an i64 scalar. A mesh with pp
// needs TrainParts.
//
// Declare inputs and layers before Train, and apply the layers inside loss. What is applied after Train,
// for an output, sees the parameters from before the update.
//
// As in PyTorch, a parameter that no gradient reaches is left as it is: it does not even decay.
func (n *Net) Train(microBatches int, loss func(index graph.Value) graph.Value) {
	n.requireOneStage("TrainParts")
	n.beginTraining(microBatches)
	var reached, unreached []*Param
	sums := n.accumulate(func(index graph.Value) []graph.Value {
		n.forgetUses()
		value := shareOf(loss(index), microBatches)
		terms := gradientTerms(n.params, func(of ...graph.Value) []graph.Value { return n.b.Grad(value, of...) })
		reached, unreached = n.splitByReach(terms)
		return append(n.gradients(reached, terms), value)
	})
	grads, total := sums[:len(reached)], sums[len(reached)]
	for i, p := range reached {
		grads[i] = n.reduce(grads[i], p.master.Type().Layout)
	}
	total = total.Reshard(graph.Layout{})
	n.optimize(reached, unreached, grads, sumSquares(n.b, grads).Sqrt(), total)
}

func (n *Net) requireOneStage(otherwise string) {
	if stages := n.mesh.Size(pp); stages > 1 {
		n.b.Fail("a model in one piece cannot be spread over pp=%d; give its parts to %s", stages, otherwise)
	}
}

// beginTraining refuses a use of a parameter that the gradient would take for a constant.
func (n *Net) beginTraining(microBatches int) {
	if n.RouterBiasRate > 0 && !n.balancesRouters {
		n.b.Fail("a router bias rate balances routers that have a choice bias, as DeepSeek-V3's do, and the model has none that is not frozen")
	}
	n.beginPasses(microBatches)
	n.training = true
	for _, p := range n.params {
		if len(p.uses) > 0 {
			n.b.Fail("parameter %q is used before training begins, where it gets no gradient; apply layers inside the loss", p.name)
		}
	}
}

// beginPasses starts training or evaluation.
func (n *Net) beginPasses(microBatches int) {
	if n.microBatches != 0 {
		n.b.Fail("a Net is trained once or evaluated once in a step; add the losses in one call, and trace an evaluation as a job of its own")
	}
	if owners, _ := n.takeTerms(); len(owners) > 0 {
		n.b.Fail("a tally or a metric is added to before training or evaluation begins; add to it inside the loss")
	}
	n.microBatches = microBatches
}

func (n *Net) forgetUses() {
	for _, p := range n.params {
		p.uses = nil
	}
}

// shareOf is what one micro-batch adds to the mean loss.
func shareOf(loss graph.Value, microBatches int) graph.Value {
	if loss = loss.Cast(graph.F32); microBatches > 1 {
		return loss.Scale(1 / float64(microBatches))
	}
	return loss
}

// gradientTerms differentiates one micro-batch's loss. Each parameter gets a term for each of its uses.
func gradientTerms(params []*Param, grad func(of ...graph.Value) []graph.Value) map[*Param][]graph.Value {
	var uses []graph.Value
	for _, p := range params {
		uses = append(uses, p.uses...)
	}
	all, terms := grad(uses...), make(map[*Param][]graph.Value, len(params))
	for _, p := range params {
		terms[p], all = all[:len(p.uses)], all[len(p.uses):]
	}
	return terms
}

// splitByReach separates the parameters that get a gradient from those that get none.
func (n *Net) splitByReach(terms map[*Param][]graph.Value) (reached, unreached []*Param) {
	for _, p := range n.params {
		if slices.ContainsFunc(terms[p], func(term graph.Value) bool { return !n.b.Unreached(term) }) {
			reached = append(reached, p)
		} else {
			unreached = append(unreached, p)
		}
	}
	return reached, unreached
}

// gradients adds up each parameter's terms in f32. Only what ZeRO shards is reduced over the ranks now:
// the rest waits for the end of the step.
func (n *Net) gradients(params []*Param, terms map[*Param][]graph.Value) []graph.Value {
	grads := make([]graph.Value, len(params))
	for i, p := range params {
		sum := terms[p][0]
		for _, term := range terms[p][1:] {
			sum = sum.Cast(graph.F32).Add(term.Cast(graph.F32))
		}
		if n.ZeRO >= 2 {
			sharded := p.master.Type().Layout
			sharded.Partial = slices.DeleteFunc(sum.Type().Layout.Partial, func(axis string) bool { return axis == fsdp })
			sum = n.reduce(sum, sharded)
		}
		grads[i] = sum.Cast(graph.F32)
	}
	return grads
}

// reduce brings a gradient to a layout, in the dtype that gradients travel in, and gives it in f32.
func (n *Net) reduce(grad graph.Value, to graph.Layout) graph.Value {
	n.b.Helper()
	if len(grad.Type().Layout.Partial) > len(to.Partial) {
		grad = grad.Cast(n.ReduceDType)
	}
	return grad.Reshard(to).Cast(graph.F32)
}

// sumSquares sums the squares that are sharded alike before it reduces them, so that a few scalars
// travel and replicated gradients count once.
func sumSquares(b *graph.Builder, grads []graph.Value) graph.Value {
	var kinds []string
	var sums []graph.Value
	for _, g := range grads {
		squares := g.SumSquares()
		kind := strings.Join(squares.Type().Layout.Partial, ",")
		if i := slices.Index(kinds, kind); i >= 0 {
			sums[i] = sums[i].Add(squares)
		} else {
			kinds, sums = append(kinds, kind), append(sums, squares)
		}
	}
	total := b.Scalar(graph.F32, 0)
	for _, sum := range sums {
		total = total.Add(sum)
	}
	return total
}

// optimize clips the gradients, applies the recipe's optimizer, updates the buffers and gives the step's outputs.
// grads are those of params. The unreached parameters have none, and are not updated.
func (n *Net) optimize(params, unreached []*Param, grads []graph.Value, norm, loss graph.Value) {
	b := n.b
	n.endPasses()
	s := &optimizerStep{
		b: b, finite: b.UnlessOverflowed(norm.IsFinite().And(loss.IsFinite())),
		settings: map[string]graph.Value{}, counts: map[string]graph.Value{},
		held: map[graph.Value]bool{}, changed: map[graph.Value]bool{},
	}
	u := &Update{Builder: b, Rate: s.setting(LearningRate), Decay: s.setting(WeightDecay), step: s, everywhere: n.params}
	clip, one := b.Input(Clip, graph.F32, nil, graph.Layout{}), b.Scalar(graph.F32, 1)
	s.clipping = clip.Greater(b.Scalar(graph.F32, 0)).Select(clip.Div(norm.Shift(clipEps)).Minimum(one), one)
	for i, p := range slices.Concat(params, unreached) {
		own := Trainable{Name: p.name, Weight: p.master, Decays: len(p.master.Shape()) > 1, step: s}
		if i < len(grads) {
			own.grad = grads[i]
		} else {
			s.held[p.master] = true
		}
		u.Params = append(u.Params, own)
	}

	if err := n.Optimizer.Step(u); err != nil {
		b.Fail("%v", err)
	}
	for _, p := range params {
		if !s.changed[p.master] {
			b.Fail("the optimizer does not update parameter %q; call Update.Set on its Weight, or freeze it", p.name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.counts)) {
		b.Update(s.counts[name], s.counts[name].Add(s.finite.Cast(graph.I64)))
	}
	n.updateBuffers(s)
	b.Output(Loss, loss)
	b.Output(GradNorm, norm)
	b.Output(Skipped, s.finite.Not())
}
