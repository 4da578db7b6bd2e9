package passes

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A factor is a tensor that products read in 8 bits, traced back to where it can best be rounded.
type factor struct {
	value  *ir.Value
	format ir.DType
	home   ir.Context // where it is rounded
	parts  []part     // which are joined along dim
	dim    int
	scale  *ir.Value

	rounders   []*rounder
	straight   *ir.Value
	transposes map[trip]*ir.Value // by where each is made
}

type trip struct{ section, number int }

type factorKey struct {
	valueIn
	format ir.DType
	stream string
}

// A part is a value and the route, of gathers and slices of its rows, by which it joins a factor.
type part struct {
	value *ir.Value
	route []*ir.Node
	// computed means that the launches which need the value do the work of its elementwise node themselves.
	computed bool
}

// operands are what a launch reads for the part.
func (p part) operands() []*ir.Value {
	if p.computed {
		return p.value.Node.In
	}
	return []*ir.Value{p.value}
}

// source is the same for the parts that one node computes.
func (p part) source() *ir.Value {
	if p.computed {
		return p.value.Node.Out[0]
	}
	return p.value
}

func (f *factor) gathered() bool {
	return slices.ContainsFunc(f.parts, func(p part) bool { return len(p.route) > 0 })
}

// factorOf rounds a weight where it is made ready, which may be once for all micro-batches, and anything else
// where it is first multiplied.
func (q *quantizer) factorOf(product *ir.Node, v *ir.Value, format ir.DType) *factor {
	home := product.Context
	if q.fromLeaves[v.Node.ID] {
		home = v.Node.Context
		home.Stream = product.Stream
	}
	key := factorKey{valueIn{v, home.Section}, format, home.Stream}
	if known := q.factors[key]; known != nil {
		return known
	}
	carried := factorKey{valueIn{v, v.Base().Node.Section}, format, home.Stream}
	if known := q.factors[carried]; known != nil && q.graph.Carries(v, home.Section) {
		return known
	}
	f := &factor{value: v, format: format, home: home, transposes: map[trip]*ir.Value{}}
	q.findParts(f)
	f.scale, q.factors[key] = q.scaleOf(f), f
	return f
}

// findParts takes a concatenation apart, unless its parts must be stored in 16 bits anyway.
func (q *quantizer) findParts(f *factor) {
	if n := f.value.Node; n.Op == ir.Concat && !q.readWide[f.value.ID] && q.standsAt(n, f.home) {
		f.dim = n.Attrs.(ir.ConcatAttrs).Dim
		stored := false
		for _, v := range n.In {
			p := q.partOf(v, f.home)
			f.parts = append(f.parts, p)
			stored = stored || !p.computed && len(p.route) == 0 && !q.fromLeaves[p.value.Node.ID]
		}
		if !stored {
			return
		}
	}
	f.dim, f.parts = 0, []part{q.partOf(f.value, f.home)}
}

// standsAt reports whether a node's work can be done in the given context, without more memory crossing a section.
func (q *quantizer) standsAt(n *ir.Node, context ir.Context) bool {
	return !fixed(n) && (n.Section == context.Section || q.fromLeaves[n.ID] && !q.graph.Loops(n.Section))
}

func (q *quantizer) partOf(v *ir.Value, home ir.Context) part {
	p := part{value: unlabelled(v)}
	var slicesSeen []*ir.Node
	for at := p.value; !q.readWide[at.Base().ID] && at.Node.Section == home.Section; at = unlabelled(at.Node.In[0]) {
		if slice, ok := at.Node.Attrs.(ir.SliceAttrs); ok && slice.Dim == 0 {
			slicesSeen = slices.Insert(slicesSeen, 0, at.Node)
		} else if movableGather(at.Node) {
			p.value, p.route, slicesSeen = unlabelled(at.Node.In[0]), slices.Concat([]*ir.Node{at.Node}, slicesSeen, p.route), nil
		} else {
			break
		}
	}
	n := p.value.Node
	isWide := func(v *ir.Value) bool { return q.readWide[v.ID] }
	p.computed = n.Op.Class == ir.Elementwise && !n.Accumulates() && q.standsAt(n, home) && !slices.ContainsFunc(n.Out, isWide)
	return p
}

// scaleOf finds one scale for all of a factor's parts, and for all the ranks that they are gathered from.
func (q *quantizer) scaleOf(f *factor) *ir.Value {
	var ranks ir.Axes
	for _, p := range f.parts {
		for _, n := range p.route {
			ranks = ranks.Union(n.Collective().Group.Axes)
		}
	}
	if len(ranks) == 0 {
		return q.localScale(f, f.home)
	}
	name, context, isWeight := weightName(f)
	if !isWeight {
		return q.agree(q.localScale(f, f.home), ranks, f.home)
	}
	if q.weightScales[name] == nil {
		local := q.localScale(f, context)
		q.weightScales[name] = q.add(context, ir.Reshape, nil, local.Type, local)
		q.unshared = append(q.unshared, weightScale{q.weightScales[name].Node, ranks})
	}
	return q.weightScales[name]
}

// weightName identifies a factor whose parts are only cast from state. Its scale serves every gather of the step,
// and is found in the given context.
func weightName(f *factor) (name string, context ir.Context, ok bool) {
	name = f.format.String()
	for _, p := range f.parts {
		state := p.value.Node
		if p.computed && state.Op == ir.Cast {
			state = state.In[0].Node
		}
		if state.Op != ir.State || f.home.Stream != "" {
			return "", context, false
		}
		name += fmt.Sprint(" ", state.ID)
		for _, n := range p.route {
			name += fmt.Sprint(n.Collective().Group.Axes)
		}
		context = ir.Context{Pos: state.Pos, Section: max(context.Section, state.Section)}
	}
	return name, context, true
}

// localScale has a launch for each source, which raises the scale that the one before has found.
func (q *quantizer) localScale(f *factor, context ir.Context) *ir.Value {
	if scale := scaleFromNorm(f); scale != nil {
		return scale
	}
	if q.least == nil {
		q.least = q.add(ir.Context{Pos: context.Pos}, ir.Const, ir.ConstAttrs{Values: []float64{ir.LeastScale}}, ir.Type{DType: ir.F32})
	}
	scale := q.least
	for i, p := range f.parts {
		sameSource := func(other part) bool { return other.source() == p.source() }
		if slices.IndexFunc(f.parts, sameSource) < i {
			continue
		}
		var body regionBuilder
		body.operand(scale)
		for _, other := range f.parts[i:] {
			if sameSource(other) {
				body.results = append(body.results, body.part(other))
			}
		}
		scale = q.add(context, ir.FindScale, ir.FindScaleAttrs{Format: f.format, Body: body.region()},
			localType(f.value, nil).WithDType(ir.F32), body.operands...)
	}
	return scale
}

// scaleFromNorm has the norm, or the norm's gradient, that makes a factor find its scale on the way. It is nil for any other factor.
func scaleFromNorm(f *factor) *ir.Value {
	v := f.parts[0].value
	n := v.Node
	if n.Op != ir.Norm && n.Op != ir.NormGrad || len(f.parts) > 1 || v != n.Out[0] || n.Norm().ScaleFor != 0 {
		return nil
	}
	switch attrs := n.Attrs.(type) {
	case ir.NormAttrs:
		attrs.ScaleFor = f.format
		n.Attrs = attrs
	case ir.NormGradAttrs:
		attrs.ScaleFor = f.format
		n.Attrs = attrs
	}
	scale := &ir.Value{Node: n, Type: localType(v, nil).WithDType(ir.F32)}
	n.Out = append(slices.Clip(n.Out), scale)
	return scale
}

// agree gives every rank the largest of their scales.
func (q *quantizer) agree(scales *ir.Value, ranks ir.Axes, context ir.Context) *ir.Value {
	v := q.add(context, ir.AllReduce, ir.CollectiveAttrs{Group: ir.Group{Axes: ranks}, Reducer: ir.Max}, scales.Type, scales)
	v.Node.Inserted, v.Node.Why = true, "agrees on the scale at which a tensor is gathered in 8 bits"
	return v
}

// A weightScale is a view of one rank's scale, which is yet to be pointed at the scale that the ranks agree on.
type weightScale struct {
	view  *ir.Node
	ranks ir.Axes
}

// shareWeightScales has the same ranks agree on all their weights' scales in one call.
func (q *quantizer) shareWeightScales() {
	const spacing = 4 // keeps each scale on the 16 bytes that libraries like
	for len(q.unshared) > 0 {
		first := q.unshared[0]
		var views []*ir.Node
		var spread []*ir.Value
		q.unshared = slices.DeleteFunc(q.unshared, func(s weightScale) bool {
			joins := slices.Equal(s.ranks, first.ranks) && s.view.Section == first.view.Section
			if joins {
				views = append(views, s.view)
			}
			return joins
		})
		for _, view := range views {
			spread = append(spread, q.add(view.Context, ir.Expand, nil, localType(view.In[0], []int64{spacing}), view.In[0]))
		}
		context := first.view.Context
		all := q.add(context, ir.Concat, ir.ConcatAttrs{}, localType(spread[0], []int64{width(spread, 0)}), spread...)
		all = q.agree(all, first.ranks, context)
		for i, view := range views {
			view.In[0] = q.add(context, ir.Slice, ir.SliceAttrs{Start: int64(i) * spacing, Size: 1}, localType(all, []int64{1}), all)
		}
	}
}
