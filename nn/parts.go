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
	if len(parts) == 0 || slices.ContainsFunc(parts, func(p graph.Part) bool { return p == nil }) {
		n.b.Fail("a model needs at least one part, and none may be nil")
	}
	head := parts[len(parts)-1]
	loss := func(index graph.Value, in []graph.Value) graph.Value {
		out := head(index, in)
		if len(out) != 1 {
			n.b.Fail("the last part must return the loss alone, not %d values", len(out))
		}
		return out[0]
	}
	if parts = slices.Clone(parts[:len(parts)-1]); n.mesh.Size(pp) > 1 {
		n.trainStage(microBatches, append(parts, func(index graph.Value, in []graph.Value) []graph.Value {
			return []graph.Value{shareOf(loss(index, in), microBatches)}
		}))
		return
	}
	n.Train(microBatches, func(index graph.Value) graph.Value {
		var values []graph.Value
		for _, part := range parts {
			values = part(index, values)
		}
		return loss(index, values)
	})
}

// trainStage traces the step of one stage.
func (n *Net) trainStage(microBatches int, parts []graph.Part) {
	b := n.b
	pipe := b.Pipeline(graph.PipelineOptions{Axis: pp, MicroBatches: microBatches, Schedule: n.Schedule, Interleave: n.Interleave}, parts...)
	n.forgetUses()
	var owners []*Param // of each sum
	sums, loss := pipe.Accumulate(func(grad func(...graph.Value) []graph.Value) []graph.Value {
		used := slices.DeleteFunc(slices.Clone(n.params), func(p *Param) bool { return len(p.uses) == 0 })
		owners = append(owners, used...)
		defer n.forgetUses()
		return n.gradients(used, grad)
	})
	terms := map[*Param][]graph.Value{}
	for i, p := range owners {
		terms[p] = append(terms[p], n.reduce(sums[i], p.master.Type().Layout))
	}

	stage := b.Coordinate(pp)
	var params []*Param
	var grads, counted []graph.Value
	for _, p := range n.params {
		holders := pipe.Holders(p.master)
		if len(holders) > 0 && !slices.Contains(holders, stage) {
			continue
		} else if terms[p] == nil {
			b.Fail("the loss does not use parameter %q", p.name)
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
	n.adamW(params, grads, all.Slice(0, 0, 1).Reshape().Sqrt(), all.Slice(0, 1, 2).Reshape())
}
