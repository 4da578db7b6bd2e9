package nn

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// A Decoder is the layers of a language model. They lead from a token id for each row to that row's logits.
type Decoder struct {
	Embed Layer
	// Blocks are the units that recomputation drops and a pipeline deals to its stages.
	Blocks     []Layer
	Norm, Head Layer
	// Loss, unless nil, takes the place of the cross-entropy. It gets the logits [rows, vocabulary] and their targets
	// [rows], and gives each row's loss. A row whose target is graph.IgnoredTarget does not count, whatever it is given.
	Loss func(logits, targets graph.Value) graph.Value
}

// Parts joins a decoder to its loss, for Net.TrainParts or Net.EvaluateParts. tokens and targets are i32 ids
// [micro-batches, sequences, length] in any layout. Each rank keeps the sequences that Net.Batch gives it.
//
// The loss is the mean cross-entropy over all of the step's targets that are not graph.IgnoredTarget, however
// they fall among ranks and micro-batches. The mixtures' auxiliary loss is added to it.
func (s *Sequences) Parts(d Decoder, tokens, targets graph.Value) []graph.Part {
	s.b.Helper()
	s.joined, tokens, targets = true, s.perToken("tokens", tokens), s.perToken("targets", targets)
	requireLayers(tokens, "a Decoder's Embed, Blocks, Norm and Head", append([]Layer{d.Embed, d.Norm, d.Head}, d.Blocks...)...)
	if s.packing != nil {
		targets = s.packing.withoutPadding(targets)
	}
	embed := func(index graph.Value, _ []graph.Value) []graph.Value {
		return s.pass(index, d.Embed, []graph.Value{s.arrange(tokens.Gather(index))})
	}
	parts := []graph.Part{embed}
	for number, block := range d.Blocks {
		parts = append(parts, func(index graph.Value, in []graph.Value) (out []graph.Value) {
			s.b.Layer(fmt.Sprint("block.", number), func() { out = s.pass(index, block, in) })
			return out
		})
	}
	weight := targetWeight(targets)
	return append(parts, func(index graph.Value, in []graph.Value) []graph.Value {
		out := s.pass(index, Chain{d.Norm, d.Head}, in)
		losses := s.rowLosses(d, out[0], s.arrange(targets.Gather(index)))
		loss := s.mean(losses).Mul(weight)
		for _, sums := range out[1:] {
			loss = loss.Add(s.balanced.balanceLoss(sums))
		}
		return []graph.Value{loss}
	})
}

// perToken checks that x has a number for each token of a step, and splits its sequences among the data ranks.
func (s *Sequences) perToken(what string, x graph.Value) graph.Value {
	s.b.Helper()
	if shape := x.Shape(); len(shape) != 3 || shape[1] != s.count || shape[2] != s.length {
		s.b.Fail("the %s have the shape %v, not [micro-batches %d %d]", what, shape, s.count, s.length)
	}
	return x.Reshard(graph.Layout{Dims: append([]graph.Dim{{}}, s.batch().Dims...)})
}

func (s *Sequences) rowLosses(d Decoder, logits, targets graph.Value) graph.Value {
	if d.Loss == nil {
		return logits.CrossEntropyByRow(targets, graph.IgnoredTarget)
	}
	targets = s.orFiller(targets, graph.IgnoredTarget)
	losses := d.Loss(logits, targets).Cast(graph.F32)
	if !slices.Equal(losses.Shape(), targets.Shape()) {
		s.b.Fail("a decoder's Loss must give a number for each of its %d rows, not the shape %v", targets.Shape()[0], losses.Shape())
	}
	return targets.Equal(s.b.Scalar(targets.DType(), graph.IgnoredTarget)).Select(s.b.Scalar(graph.F32, 0), losses)
}

// pass applies a layer to what one part hands the next: the rows, and then the routers' sums, if there are any yet.
func (s *Sequences) pass(index graph.Value, layer Layer, in []graph.Value) []graph.Value {
	if s.packing != nil {
		s.packing.index = index
	}
	s.routing = in[1:]
	rows := layer.Apply(in[0])
	return append([]graph.Value{rows}, s.routing...)
}

// targetWeight turns a mean over all tokens into a mean over the targets that count. It is exactly 1 if all do.
func targetWeight(targets graph.Value) graph.Value {
	b, tokens := targets.Builder(), 1.0
	for _, size := range targets.Shape() {
		tokens *= float64(size)
	}
	counted := targets.Equal(b.Scalar(targets.DType(), graph.IgnoredTarget)).Not().Cast(graph.I64).Sum().Reshard(graph.Layout{})
	return b.Scalar(graph.F32, tokens).Div(counted.Cast(graph.F32).Maximum(b.Scalar(graph.F32, 1)))
}
