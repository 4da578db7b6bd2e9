package nn

import (
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// A Tally adds up a value of the forward pass over a whole step: over its micro-batches, and over the stages of
// a pipeline. Recomputation does not count a value again. Declare a tally with the layers, Add to it inside the
// loss or a part, and read it in Net.UpdateBuffer or after training or evaluation is traced.
type Tally struct {
	net    *Net
	dtype  graph.DType
	shape  []int
	metric string // the output that gives its mean, if any

	// pending holds the terms that the loop over micro-batches has yet to take, and sums what it made of them.
	pending, sums []graph.Value
	// surveyed is set if a part added to the tally while a pipeline was being cut.
	surveyed bool
	// total and count are over all stages. They are unset until they are first needed.
	total, count graph.Value
}

// Tally declares a sum of f32, f64, i32 or i64 values of the given shape.
func (n *Net) Tally(dtype graph.DType, shape ...int) *Tally {
	n.b.Helper()
	if n.microBatches != 0 {
		n.b.Fail("a tally or a metric must be declared with the layers, before training or evaluation begins")
	}
	if !slices.Contains([]graph.DType{graph.F32, graph.F64, graph.I32, graph.I64}, dtype) {
		n.b.Fail("a tally sums in f32, f64, i32 or i64, not in %v", dtype)
	}
	t := &Tally{net: n, dtype: dtype, shape: slices.Clone(shape)}
	n.tallies = append(n.tallies, t)
	return t
}

// Metric declares an f32 Tally whose Mean is an output of the given name, on every rank, in training and in
// evaluation. It is NaN if nothing is added.
func (n *Net) Metric(name string, shape ...int) *Tally {
	n.b.Helper()
	if name == "" {
		n.b.Fail("a metric needs a name")
	}
	t := n.Tally(graph.F32, shape...)
	t.metric = name
	return t
}

// Add adds x, cast to the tally's dtype. No gradient flows through it. As everywhere, x stands for a whole tensor,
// so a mean over a sharded batch is the mean over all its ranks. The ranks' shares are combined once a step.
//
// Add has no effect in a trace that neither trains nor evaluates, or once that is done.
func (t *Tally) Add(x graph.Value) {
	n := t.net
	n.b.Helper()
	if !slices.Equal(x.Shape(), t.shape) {
		n.b.Fail("a value of shape %v is added to a tally of shape %v", x.Shape(), t.shape)
	}
	if axes := x.Type().Layout.PerRank; len(axes) > 0 {
		n.b.Fail("a value that differs between the ranks of %v is added to a tally; reduce it first", axes)
	}
	if n.cutting {
		t.surveyed = true
	} else {
		t.pending = append(t.pending, x.Detach().Cast(t.dtype))
	}
}

// Sum is the sum of all that the step added. Every rank has all of it.
func (t *Tally) Sum() graph.Value {
	t.net.b.Helper()
	t.net.totalTallies()
	return t.total
}

// Mean is Sum over the number of terms, to which each call of Add gives one for each micro-batch. The mean of
// integers is f32.
func (t *Tally) Mean() graph.Value {
	n := t.net
	n.b.Helper()
	n.totalTallies()
	// Only the stage that cuts a pipeline sees every part, and its error ends the trace for all.
	if seenAll := n.mesh.Size(pp) == 1 || n.surveyed; seenAll && len(t.sums) == 0 && !t.surveyed {
		n.b.Fail("the mean of a tally is asked for, but the model adds nothing to it")
	}
	return t.mean()
}

func (t *Tally) mean() graph.Value {
	t.net.b.Helper()
	total := t.Sum()
	if t.dtype != graph.F64 {
		total = total.Cast(graph.F32)
	}
	return total.Div(t.count.Cast(total.DType()))
}

// takeTerms returns the terms that were added since the last call, and the tally of each.
func (n *Net) takeTerms() (owners []*Tally, terms []graph.Value) {
	for _, t := range n.tallies {
		for _, term := range t.pending {
			owners, terms = append(owners, t), append(terms, term)
		}
		t.pending = nil
	}
	return owners, terms
}

// accumulate is graph.Builder.Accumulate, and also sums what the body adds to tallies.
func (n *Net) accumulate(body func(index graph.Value) []graph.Value) []graph.Value {
	var owners []*Tally
	sums := n.b.Accumulate(n.microBatches, func(index graph.Value) []graph.Value {
		own := body(index)
		var terms []graph.Value
		owners, terms = n.takeTerms()
		return append(own, terms...)
	})
	own := len(sums) - len(owners)
	for i, t := range owners {
		t.sums = append(t.sums, sums[own+i])
	}
	return sums[:own]
}

// endPasses lets the tallies be read, and gives the metrics.
func (n *Net) endPasses() {
	n.b.Helper()
	n.training, n.ended = false, true
	for _, t := range n.tallies {
		if t.metric != "" {
			n.b.Output(t.metric, t.mean())
		}
	}
}

// totalTallies combines the sums of all ranks, the first time that any is read.
func (n *Net) totalTallies() {
	b := n.b
	b.Helper()
	if !n.ended {
		b.Fail("a tally is read before the step has summed it; read it in UpdateBuffer, or after training or evaluation")
	}
	if n.tallies[0].total != (graph.Value{}) {
		return
	}
	var all []*graph.Value
	for _, t := range n.tallies {
		t.total, t.count = t.ownSum(), b.Scalar(graph.F32, float64(len(t.sums)*n.microBatches))
		all = append(all, &t.total, &t.count)
	}
	if n.mesh.Size(pp) > 1 {
		sumOverStages(all)
	}
}

// ownSum is what this stage added.
func (t *Tally) ownSum() graph.Value {
	t.net.b.Helper()
	if len(t.sums) == 0 {
		return t.net.b.Scalar(t.dtype, 0).Expand(t.shape...)
	}
	sum := t.sums[0]
	for _, term := range t.sums[1:] {
		sum = sum.Add(term)
	}
	return sum.Reshard(graph.Layout{})
}

// sumOverStages replaces each value by its sum over pp, with one all-reduce for each dtype.
func sumOverStages(values []*graph.Value) {
	for len(values) > 0 {
		var alike, rest []*graph.Value
		var flat []graph.Value
		for _, v := range values {
			if v.DType() == values[0].DType() {
				alike, flat = append(alike, v), append(flat, v.Reshape(-1))
			} else {
				rest = append(rest, v)
			}
		}
		sums, start := flat[0].Concat(0, flat[1:]...).AllReduce(graph.Over(pp), graph.Sum), 0
		for i, v := range alike {
			end := start + flat[i].Shape()[0]
			*v, start = sums.Slice(0, start, end).Reshape(v.Shape()...), end
		}
		values = rest
	}
}
