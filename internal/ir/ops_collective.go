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

// CollectiveAttrs are the attributes of the collectives on a group, and of Shard. Each op reads those
// that NCCL's call has.
type CollectiveAttrs struct {
	attrs
	Group   Group   `text:"group"`
	Reducer Reducer `text:"op"`
	Root    int     `text:"root"`
}

// TransferAttrs are the attributes of Exchange, Send and Recv.
type TransferAttrs struct {
	attrs
	To   []Peer `text:"to"`
	From []Peer `text:"from"`
}

// Collective gives the attributes of a collective on a group. They are zero for any other node.
func (n *Node) Collective() CollectiveAttrs {
	a, _ := n.Attrs.(CollectiveAttrs)
	return a
}

// Transfer gives the attributes of point-to-point communication. They are zero for any other node.
func (n *Node) Transfer() TransferAttrs {
	a, _ := n.Attrs.(TransferAttrs)
	return a
}

// Peers lists the ranks that are sent to, and then those that are received from.
func (a TransferAttrs) Peers() []Peer { return slices.Concat(a.To, a.From) }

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
	define := func(op, transposed *Op, meta func(*Signature), own ...string) {
		reduces, rooted := slices.Contains(own, "op"), slices.Contains(own, "root")
		op.Def = Def{Class: Collective, Operands: [2]int{1, -1}, Attrs: attrsOf[CollectiveAttrs](append(own, "group")...), PerRank: true,
			Meta: func(s *Signature) {
				groupMeta(s)
				a := s.Attrs.(CollectiveAttrs)
				s.require(!rooted || a.Group.RootIndex(a.Root) >= 0, "root %d is not in the group", a.Root)
				s.require(a.Reducer != SumSquares, "it cannot sum squares")
				for _, t := range s.In {
					s.require(!reduces || t.DType != Bool || a.Reducer == Max || a.Reducer == Min, "bool has only max and min")
					s.require(!reduces || !t.DType.IsFloat8(), "it cannot reduce in 8 bits")
				}
				meta(s)
			},
			Grad: func(b *Builder, n *Node, dOut []*Value, wanted []bool) []*Value {
				grads := make([]*Value, len(n.In))
				for i, y := range n.Out {
					if wanted[i] {
						grads[i] = b.collectiveGrad(n, i, transposed, b.orZeros(dOut[i], y))
					}
				}
				return grads
			}}
	}
	define(AllReduce, AllReduce, same, "op")
	define(AllGather, ReduceScatter, func(s *Signature) {
		for i, t := range s.In {
			s.requireDim(i, 0)
			s.computed = append(s.computed, t.WithSize(0, t.Shape[0]*int64(s.Attrs.(CollectiveAttrs).Group.Size())))
		}
	})
	define(ReduceScatter, AllGather, scatteredMeta, "op")
	define(AllToAll, AllToAll, func(s *Signature) {
		scatteredMeta(s)
		same(s)
	})
	define(Broadcast, Reduce, same, "root")
	define(Reduce, Broadcast, same, "op", "root")
	AllReduce.Overwrites = func(_ *Node, out, in int) bool { return out == in }

	Barrier.Def = Def{Class: Collective, Attrs: attrsOf[CollectiveAttrs]("group"), PerRank: true, Meta: groupMeta}

	Exchange.Def = Def{Class: Collective, Operands: [2]int{0, -1}, Attrs: attrsOf[TransferAttrs](), PerRank: true,
		Meta: exchangeMeta, Grad: exchangeGrad}
	Send.Def, Recv.Def = Exchange.Def, Exchange.Def
	Send.Operands, Send.Attrs = exactly(1), attrsOf[TransferAttrs]("to")
	Recv.Operands, Recv.Attrs, Recv.Declared = exactly(0), attrsOf[TransferAttrs]("from"), true
}

func groupMeta(s *Signature) {
	ranks := s.Attrs.(CollectiveAttrs).Group.Ranks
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
	n := int64(s.Attrs.(CollectiveAttrs).Group.Size())
	for i, t := range s.In {
		s.requireDim(i, 0)
		s.require(t.Shape[0]%n == 0, "a dimension of %d does not divide among %d ranks", t.Shape[0], n)
		s.computed = append(s.computed, t.WithSize(0, t.Shape[0]/n))
	}
}

func exchangeMeta(s *Signature) {
	a := s.Attrs.(TransferAttrs)
	s.require(len(a.To) == len(s.In), "it has %d values to send and %d peers to send to", len(s.In), len(a.To))
	s.require(len(a.From) == len(s.Declared), "it has %d results and %d peers to receive from", len(s.Declared), len(a.From))
	s.require(len(a.To)+len(a.From) > 0, "it has nothing to transfer")
	for _, p := range a.Peers() {
		s.require(p.Relative() || p.Offset >= 0 && p.Offset < s.b.mesh.Ranks(), "the mesh has no rank %d", p.Offset)
	}
	s.computed = s.Declared
}

// collectiveGrad is the gradient of one operand of a collective on per-rank data: for sums and copies, the
// transposed collective.
func (b *Builder) collectiveGrad(n *Node, operand int, transposed *Op, dy *Value) *Value {
	x, a := n.In[operand], n.Collective()
	call := func(op *Op, r Reducer, v *Value) *Value {
		attrs := CollectiveAttrs{Group: a.Group, Reducer: r}
		if op == Broadcast || op == Reduce {
			attrs.Root = a.Root
		}
		return b.perRankCollective(op, attrs, v)
	}
	dx := call(transposed, Sum, dy)
	if n.Why != "" && !n.Inserted {
		dx.Node.Why = "is the gradient of one that " + n.Why
	}
	if a.Reducer == Sum {
		return dx
	}
	combine := func(v *Value, r Reducer) *Value { return call(AllReduce, r, v) }
	y := n.Out[operand]
	if n.Op != AllReduce {
		y = call(transposed, Sum, y)
	}
	return formula{b, x.Type.DType}.reducedSlope(a.Reducer, x, y, dx, combine)
}

// exchangeGrad reverses every floating-point transfer. It cannot skip the ones that this rank has
// no use for, since the peer may.
func exchangeGrad(b *Builder, n *Node, dOut []*Value, _ []bool) []*Value {
	var back TransferAttrs
	var sent []*Value
	var expected []Type
	for i, y := range n.Out {
		if y.Type.DType.IsFloat() {
			back.To, sent = append(back.To, n.Transfer().From[i]), append(sent, b.orZeros(dOut[i], y))
		}
	}
	for i, x := range n.In {
		if x.Type.DType.IsFloat() {
			back.From, expected = append(back.From, n.Transfer().To[i]), append(expected, x.Type)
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
