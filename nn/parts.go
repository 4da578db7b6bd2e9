package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// TrainParts is Train for a model that is a list of parts, such as an embedding, blocks, and a head that
// returns the loss. Without a pp axis they run one after another. With one, they are dealt to its stages
// by cost and run on the recipe's schedule; a parameter lives on the stages whose parts use it.
func (n *Net) TrainParts(microBatches int, parts ...graph.Part) {
	n.b.Helper()
	if parts = n.endingInLoss(parts); n.mesh.Size(pp) > 1 {
		n.beginTraining(microBatches)
		n.trainStage(n.pipeline(parts))
	} else {
		n.Train(microBatches, inSequence(parts))
	}
}

// endingInLoss is the parts, of which the last is held to giving one value.
func (n *Net) endingInLoss(parts []graph.Part) []graph.Part {
	n.b.Helper()
	if len(parts) == 0 || slices.ContainsFunc(parts, func(p graph.Part) bool { return p == nil }) {
		n.b.Fail("a model needs at least one part, and none may be nil")
	}
	return followedBy(parts, func(out []graph.Value) graph.Value {
		if len(out) != 1 {
			n.b.Fail("the last part must return the loss alone, not %d values", len(out))
		}
		return out[0]
	})
}

// followedBy is the parts with f applied to the results of the last.
func followedBy(parts []graph.Part, f func(out []graph.Value) graph.Value) []graph.Part {
	last := len(parts) - 1
	return append(slices.Clone(parts[:last]), func(index graph.Value, in []graph.Value) []graph.Value {
		return []graph.Value{f(parts[last](index, in))}
	})
}

func inSequence(parts []graph.Part) func(index graph.Value) graph.Value {
	return func(index graph.Value) graph.Value {
		var values []graph.Value
		for _, part := range parts {
			values = part(index, values)
		}
		return values[0]
	}
}

// pipeline deals the parts to the stages. Its losses sum to their mean.
func (n *Net) pipeline(parts []graph.Part) (pipe *graph.Pipeline) {
	parts = followedBy(parts, func(out []graph.Value) graph.Value { return shareOf(out[0], n.microBatches) })
	for i, part := range parts {
		parts[i] = func(index graph.Value, in []graph.Value) []graph.Value {
			n.surveyed = n.surveyed || n.cutting
			out := part(index, in)
			owners, terms := n.takeTerms()
			for j, t := range owners {
				t.sums = append(t.sums, pipe.Sum(terms[j]))
			}
			return out
		}
	}
	n.cutting = true
	defer func() { n.cutting = false }()
	return n.b.Pipeline(graph.PipelineOptions{Axis: pp, MicroBatches: n.microBatches, Schedule: n.Schedule, Interleave: n.Interleave}, parts...)
}

// trainStage traces the step of one stage.
func (n *Net) trainStage(pipe *graph.Pipeline) {
	b := n.b
	terms := map[*Param][]graph.Value{}
	var owners []*Param // one for each sum
	sums, loss := pipe.Accumulate(func(grad func(...graph.Value) []graph.Value) []graph.Value {
		used := slices.DeleteFunc(slices.Clone(n.params), func(p *Param) bool { return len(p.uses) == 0 || !pipe.Reaches(p.master) })
		owners = append(owners, used...)
		defer n.forgetUses()
		return n.gradients(used, gradientTerms(used, grad))
	})
	for i, p := range owners {
		terms[p] = append(terms[p], n.reduce(sums[i], p.master.Type().Layout))
	}

	stage := b.Coordinate(pp)
	var params, unreached []*Param
	var grads, counted []graph.Value
	for _, p := range n.params {
		holders := pipe.Holders(p.master)
		if len(holders) > 0 && !slices.Contains(holders, stage) {
			continue
		}
		if terms[p] == nil {
			unreached = append(unreached, p)
			continue
		}
		grad := terms[p][0]
		for _, term := range terms[p][1:] {
			grad = grad.Add(term)
		}
		grad = pipe.SumShared(p.master, grad)
		if params, grads = append(params, p), append(grads, grad); holders[0] == stage {
			counted = append(counted, grad)
		}
	}
	whole := func(x graph.Value) graph.Value { return x.Reshard(graph.Layout{}).Reshape(1) }
	all := whole(sumSquares(b, counted)).Concat(0, whole(loss)).AllReduce(graph.Over(pp), graph.Sum)
	n.optimize(params, unreached, grads, all.Slice(0, 0, 1).Reshape().Sqrt(), all.Slice(0, 1, 2).Reshape())
}
