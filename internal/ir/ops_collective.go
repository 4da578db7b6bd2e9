package ir

import "slices"

// The collectives, as NCCL has them: on what each rank holds, and along dimension 0. One with
// several operands is a bucket: that many calls launched as a group, with a result for each.
var (
	AllReduce     = declare("all_reduce")
	AllGather     = declare("all_gather")
	ReduceScatter = declare("reduce_scatter")
	// AllToAll sends chunk i to member i, and receives chunk i from it.
	AllToAll  = declare("all_to_all")
	Broadcast = declare("broadcast")
	// Reduce gives its result to Root, and zeros to the other members.
	Reduce  = declare("reduce")
	Barrier = declare("barrier")
	// Exchange sends operand i to To[i] and receives result i from From[i], all as one group. Send
	// and Recv are the exchanges of a single transfer.
	Exchange, Send, Recv = declare("exchange"), declare("send"), declare("recv")
)

func (op *Op) transfers() bool { return op == Exchange || op == Send || op == Recv }

// Transfers reports whether the node is point-to-point communication.
func (n *Node) Transfers() bool { return n.Op.transfers() }

// Volume is the size by which a collective is priced: the larger buffer of each call, summed.
func (n *Node) Volume() int64 {
	var in, out int64
	for _, v := range n.In {
		in += v.Bytes()
	}
	for _, v := range n.Out {
		out += v.Bytes()
	}
	return max(in, out)
}

func init() {
	same := func(s *Signature) { s.computed = s.In }
	define := func(op, transposed *Op, meta func(*Signature), own ...*attribute) {
		reduces, rooted := slices.Contains(own, attrReducer), slices.Contains(own, attrRoot)
		op.Def = Def{Class: Collective, Operands: [2]int{1, -1}, Attrs: append(attrs(attrGroup), own...), PerRank: true,
			Meta: func(s *Signature) {
				groupMeta(s)
				a := s.Attrs
				s.require(!rooted || a.Group.RootIndex(a.Root) >= 0, "root %d is not in the group", a.Root)
				s.require(a.Reducer != SumSquares, "it cannot sum squares")
				for _, t := range s.In {
					s.require(!reduces || t.DType != Bool || a.Reducer == Max || a.Reducer == Min, "bool has only max and min")
				}
				meta(s)
			},
			Grad: func(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
				return []*Value{b.collectiveGrad(n, transposed, b.orZeros(dOut[0], n.Out[0]))}
			}}
	}
	define(AllReduce, AllReduce, same, attrReducer)
	define(AllGather, ReduceScatter, func(s *Signature) {
		for i, t := range s.In {
			s.requireDim(i, 0)
			s.computed = append(s.computed, t.WithSize(0, t.Shape[0]*int64(s.Attrs.Group.Size())))
		}
	})
	define(ReduceScatter, AllGather, scatteredMeta, attrReducer)
	define(AllToAll, AllToAll, func(s *Signature) {
		scatteredMeta(s)
		same(s)
	})
	define(Broadcast, Reduce, same, attrRoot)
	define(Reduce, Broadcast, same, attrReducer, attrRoot)
	AllReduce.Overwrites = func(_ *Node, out, in int) bool { return out == in }

	Barrier.Def = Def{Class: Collective, Attrs: attrs(attrGroup), PerRank: true, Meta: groupMeta}

	Exchange.Def = Def{Class: Collective, Operands: [2]int{0, -1}, Attrs: attrs(attrTo, attrFrom), PerRank: true,
		Meta: exchangeMeta, Grad: exchangeGrad}
	Send.Def, Recv.Def = Exchange.Def, Exchange.Def
	Send.Operands, Send.Attrs = exactly(1), attrs(attrTo)
	Recv.Operands, Recv.Attrs, Recv.Declared = exactly(0), attrs(attrFrom), true
}

func groupMeta(s *Signature) {
	ranks := s.Attrs.Group.Ranks
	s.require(ranks == nil || len(ranks) > 0, "the group is empty")
	all := s.b.mesh.Ranks()
	for i, r := range ranks {
		if r < 0 || r >= all || i > 0 && ranks[i-1] >= r { // require would allocate for each rank of a long list
			s.require(r >= 0 && r < all, "the mesh has no rank %d", r)
			s.require(false, "rank %d is listed twice or out of order", r)
		}
	}
}

func scatteredMeta(s *Signature) {
	n := int64(s.Attrs.Group.Size())
	for i, t := range s.In {
		s.requireDim(i, 0)
		s.require(t.Shape[0]%n == 0, "a dimension of %d does not divide among %d ranks", t.Shape[0], n)
		s.computed = append(s.computed, t.WithSize(0, t.Shape[0]/n))
	}
}

func exchangeMeta(s *Signature) {
	a := s.Attrs
	s.require(len(a.To) == len(s.In), "it has %d values to send and %d peers to send to", len(s.In), len(a.To))
	s.require(len(a.From) == len(s.Declared), "it has %d results and %d peers to receive from", len(s.Declared), len(a.From))
	s.require(len(a.To)+len(a.From) > 0, "it has nothing to transfer")
	for _, p := range slices.Concat(a.To, a.From) {
		s.require(p.Relative() || p.Offset >= 0 && p.Offset < s.b.mesh.Ranks(), "the mesh has no rank %d", p.Offset)
	}
	s.computed = s.Declared
}

// collectiveGrad is the gradient of a collective on per-rank data: for sums and copies, the
// transposed collective.
func (b *Builder) collectiveGrad(n *Node, transposed *Op, dy *Value) *Value {
	x, a := n.In[0], n.Attrs
	call := func(op *Op, r Reducer, v *Value) *Value {
		attrs := Attrs{Group: a.Group, Reducer: r}
		if op == Broadcast || op == Reduce {
			attrs.Root = a.Root
		}
		return b.perRankCollective(op, attrs, v)
	}
	dx := call(transposed, Sum, dy)
	if a.Reducer == Sum {
		return dx
	}
	combine := func(v *Value, r Reducer) *Value { return call(AllReduce, r, v) }
	y := n.Out[0]
	if n.Op != AllReduce {
		y = call(transposed, Sum, y)
	}
	return formula{b, x.Type.DType}.reducedSlope(a.Reducer, x, y, dx, combine)
}

// exchangeGrad reverses every floating-point transfer. It cannot skip the ones that this rank has
// no use for, since the peer may.
func exchangeGrad(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
	var back Attrs
	var sent []*Value
	var expected []Type
	for i, y := range n.Out {
		if y.Type.DType.IsFloat() {
			back.To, sent = append(back.To, n.Attrs.From[i]), append(sent, b.orZeros(dOut[i], y))
		}
	}
	for i, x := range n.In {
		if x.Type.DType.IsFloat() {
			back.From, expected = append(back.From, n.Attrs.To[i]), append(expected, x.Type)
		}
	}
	received, grads := b.Exchange(back, sent, expected), make([]*Value, len(n.In))
	for i, x := range n.In {
		if x.Type.DType.IsFloat() {
			grads[i], received = received[0], received[1:]
		}
	}
	return grads
}
