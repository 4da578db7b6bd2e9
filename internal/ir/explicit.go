package ir

import "slices"

// Collective adds a hand-written collective along dimension dim of what each rank holds. Results
// that all members share are typed as replicated; the rest are per-rank data.
//
// Where the call is just a layout change (summing a partial sum, gathering a shard) it is traced
// as one, and the value keeps its global shape and its ordinary gradient.
func (b *Builder) Collective(op *Op, attrs CollectiveAttrs, dim int, x *Value) *Value {
	group, axes := attrs.Group, attrs.Group.Axes
	splits := op == AllGather || op == ReduceScatter || op == AllToAll
	if splits && (dim < 0 || dim >= len(x.Local)) {
		b.op = op.Name
		b.failOp([]Type{x.Type}, "there is no dimension %d", dim)
	}
	if y := b.asLayoutChange(op, attrs, dim, x); y != nil {
		return y
	}
	if group.Listed() {
		axes = b.mesh.All()
	}
	if splits {
		order := FrontOrder(len(x.Local), dim)
		x = b.Transpose(b.Localize(x, axes), order)
		if first := x.Type.Dim(0); first.padded(x.Type.Shape[0]) {
			x = b.reshard(x, x.Type.WithDim(0, Dim{}), purpose(op.Name))
		}
		return b.Transpose(b.perRankCollective(op, attrs, x), InverseOrder(order))
	}
	y := b.perRankCollective(op, attrs, b.Localize(x, axes))
	if op == Reduce || group.Listed() {
		return y
	}
	t := y.Type
	t.Varying = t.Varying.Minus(axes)
	return b.Relabel(y, t)
}

// asLayoutChange traces a collective over mesh axes as a reshard, if it is one.
func (b *Builder) asLayoutChange(op *Op, attrs CollectiveAttrs, dim int, x *Value) *Value {
	axes := attrs.Group.Axes
	if attrs.Group.Listed() || attrs.Reducer != Sum || len(axes) == 0 || x.Type.DType == Bool && op != AllGather {
		return nil
	}
	parts := b.mesh.Split(axes)
	wasPartial := len(axes.Minus(x.Type.Partial)) == 0
	asPartial := func() *Value {
		if wasPartial {
			return x
		}
		local := b.Localize(x, axes)
		t := local.Type
		t.Partial, t.Varying = t.Partial.Union(axes), t.Varying.Minus(axes)
		return b.Relabel(local, t)
	}
	sharded := func(t Type) Type {
		d := t.Dim(dim)
		for _, p := range parts {
			d.Parts = b.mesh.appendPart(d.Parts, p)
		}
		return t.WithDim(dim, d)
	}
	switch op {
	case AllReduce:
		x = asPartial()
		t := x.Type
		t.Partial = t.Partial.Minus(axes)
		return b.reshardAnew(x, t, handWritten)
	case ReduceScatter:
		if !wasPartial && b.Localize(x, axes).Local[dim]%int64(axes.Size()) != 0 {
			return nil
		}
		x = asPartial()
		t := sharded(x.Type)
		t.Partial = t.Partial.Minus(axes)
		if x = b.reshardAnew(x, t, handWritten); wasPartial {
			return x
		}
		return b.Localize(x, axes)
	case AllGather:
		d := x.Type.Dim(dim)
		if keep := len(d.Parts) - len(parts); keep >= 0 && slices.Equal(d.Parts[keep:], parts) {
			return b.reshardAnew(x, x.Type.WithDim(dim, Dim{Parts: d.Parts[:keep:keep], Pad: d.Pad}), handWritten)
		}
		x = b.Localize(x, axes)
		if x.Type.Dim(dim).padded(x.Type.Shape[dim]) {
			return nil
		}
		t := x.Type.WithSize(dim, x.Type.Shape[dim]*int64(axes.Size()))
		t.Varying = t.Varying.Minus(axes)
		return b.reshardAnew(b.Relabel(x, sharded(t)), t, handWritten)
	}
	return nil
}

// perRankCollective adds a collective on a value that is already per-rank over the group.
func (b *Builder) perRankCollective(op *Op, attrs CollectiveAttrs, x *Value) *Value {
	if attrs.Reducer != Sum {
		x = b.Resolve(x, op.Name)
	}
	t := x.Type
	if local := b.signature(op, attrs, nil, []*Value{x}, true).computed[0].Shape; !slices.Equal(local, x.Local) {
		t = t.WithSize(0, local[0]*int64(ways(t.Dim(0).Parts)))
	}
	return b.Declare(op, attrs, t, x)
}

// AllToAllBucket adds one launch of an all-to-all for each value, along dimension 0, which must not be sharded.
// The reason is for reports, and reads as the rest of "it ...".
func (b *Builder) AllToAllBucket(axes Axes, why string, values ...*Value) []*Value {
	sent, types := make([]*Value, len(values)), make([]Type, len(values))
	for i, x := range values {
		sent[i] = b.Localize(x, axes)
		types[i] = sent[i].Type
	}
	arrived := b.ApplyAll(AllToAll, CollectiveAttrs{Group: Group{Axes: axes}}, types, sent...)
	arrived[0].Node.Why = why
	return arrived
}

// Exchange sends and receives as one group. What arrives is per-rank data of the given shapes.
func (b *Builder) Exchange(peers TransferAttrs, sent []*Value, expected []Type) []*Value {
	op := Exchange
	switch {
	case len(sent) == 1 && len(expected) == 0:
		op = Send
	case len(sent) == 0 && len(expected) == 1:
		op = Recv
	}
	sent, expected = slices.Clone(sent), slices.Clone(expected)
	for i, x := range sent {
		sent[i] = b.Localize(b.Resolve(x, "send"), b.mesh.All())
	}
	for i, t := range expected {
		expected[i] = Type{DType: t.DType, Shape: t.Shape, Varying: b.mesh.All()}
	}
	return b.ApplyAll(op, peers, expected, sent...)
}
