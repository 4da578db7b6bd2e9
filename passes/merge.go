package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// mergeMatMuls makes one wide product of several that share an operand, such as the projections to
// queries, keys and values, and likewise of their gradients. Wide products run nearer the tensor
// cores' peak, and read the shared operand once.
//
//	before                          after
//	%q = matmul %x (transpose %wq)  %w = concat %wq %wk
//	%k = matmul %x (transpose %wk)  %qk = matmul %x (transpose %w)
//	                                %q, %k = two slices of the columns of %qk
//
// It merges only where that copies nothing large: lowering has weights cast, and gradients written,
// straight into their concatenations, and the kernels that follow read slices in place.
func mergeMatMuls(g *ir.Graph, c *Config) {
	stackFactors(g)
	pairThinGradients(g, c)
}

func stackFactors(g *ir.Graph) {
	m := &merger{graph: g, users: g.Users(), readBy: readers(g), fromLeaves: madeFromLeaves(g),
		keys: map[*ir.Node]int{}, stacks: map[*ir.Value]*ir.Value{}}
	nodes := slices.Clone(g.Nodes)
	for _, n := range nodes {
		m.mergeSiblings(n)
		m.mergeGroupedSiblings(n)
	}
	for _, n := range slices.Backward(nodes) {
		m.mergeSum(n)
		m.mergeGroupedSum(n)
	}
	if len(m.keys) == 0 {
		return
	}
	g.Renumber()
	keys := ir.Iotas(len(g.Nodes))
	for n, key := range m.keys {
		keys[n.ID] = key
	}
	reorder(g, keys)
	dropDead(g)
}

// A merger appends its new nodes to the graph, and turns those that they replace into views.
type merger struct {
	graph         *ir.Graph
	users, readBy [][]*ir.Node
	fromLeaves    []bool
	keys          map[*ir.Node]int        // the places of the nodes that are new or changed
	stacks        map[*ir.Value]*ir.Value // the concatenations of weights, by their first
}

func (m *merger) add(like *ir.Node, at int, op *ir.Op, attrs ir.Attrs, t ir.Type, in ...*ir.Value) *ir.Value {
	n := ir.NewNode(op, attrs, like.Context, in, t)
	m.graph.Nodes, m.keys[n] = append(m.graph.Nodes, n), at
	return n.Out[0]
}

func (m *merger) untouched(n *ir.Node) bool {
	_, changed := m.keys[n]
	return !changed
}

// mergeable reports whether n is a product of 16-bit matrices. Others gain little, and their
// weights are used where they are stored.
func (m *merger) mergeable(n *ir.Node) bool {
	return n.Op == ir.MatMul && !n.Accumulates() && m.untouched(n) && n.Stream == "" &&
		len(n.In[0].Local) == 2 && n.In[0].Type.DType.Size() == 2
}

func alike(n, m *ir.Node) bool {
	return together(n, m) && n.Phase == m.Phase && n.Out[0].Type.DType == m.Out[0].Type.DType && n.Rounding() == m.Rounding()
}

// stackable reports whether a weight is made ready by a launch, which can as well write it into a stack.
func (m *merger) stackable(w *ir.Value) bool {
	_, ok := kernels.CanWrite(w, ir.DenseStrides(w.Local))
	return ok && m.fromLeaves[w.Node.ID]
}

// flipped is the matrix of which v is the transpose, or nil.
func flipped(v *ir.Value) *ir.Value {
	if v.Node.Op == ir.Transpose && slices.Equal(v.Node.Attrs.(ir.TransposeAttrs).Order, []int{1, 0}) {
		return v.Node.In[0]
	}
	return nil
}

func (m *merger) flip(like *ir.Node, v *ir.Value) *ir.Value {
	return m.add(like, onDemand, ir.Transpose, ir.TransposeAttrs{Order: []int{1, 0}}, localType(v, []int64{v.Local[1], v.Local[0]}), v)
}

func width(values []*ir.Value, dim int) (sum int64) {
	for _, v := range values {
		sum += v.Local[dim]
	}
	return sum
}

func (m *merger) concat(like *ir.Node, dim int, parts []*ir.Value) *ir.Value {
	t := localType(parts[0], resized(parts[0].Local, dim, width(parts, dim)))
	return m.add(like, onDemand, ir.Concat, ir.ConcatAttrs{Dim: dim}, t, parts...)
}

// stack joins weights by rows, once for both passes.
func (m *merger) stack(like *ir.Node, weights []*ir.Value) *ir.Value {
	bases := make([]*ir.Value, len(weights))
	for i, w := range weights {
		bases[i] = unlabelled(w)
	}
	known := m.stacks[bases[0]]
	if known == nil || !slices.Equal(known.Node.In, bases) ||
		known.Node.Section != like.Section && (known.Node.Section > like.Section || m.graph.Loops(known.Node.Section)) {
		known = m.concat(like, 0, bases)
		// No trip of a pipeline comes before the others, so what they can share is made ahead of them all.
		p := m.graph.Pipeline
		madeInside := func(w *ir.Value) bool { return p.Has(w.Node.Section) }
		if p.Has(like.Section) && !slices.ContainsFunc(bases, madeInside) {
			known.Node.Context = ir.Context{Pos: like.Pos, Section: p.First - 1}
		}
		m.stacks[bases[0]] = known
	}
	return known
}

// slice turns each node into its slice of the merged result.
func (m *merger) slice(nodes []*ir.Node, merged *ir.Value, dim int) {
	var start int64
	for _, n := range nodes {
		out := n.Out[0]
		attrs := ir.SliceAttrs{Dim: dim, Start: start, Size: out.Local[dim]}
		start += attrs.Size
		if n.Epilogue().Has(ir.AddTensor) {
			part := m.add(n, onDemand, ir.Slice, attrs, out.Type, merged)
			n.Op, n.Attrs, n.In = ir.Add, nil, []*ir.Value{n.In[len(n.In)-1], part}
			m.keys[n] = m.keys[merged.Node]
		} else {
			n.Op, n.Attrs, n.In, m.keys[n] = ir.Slice, attrs, []*ir.Value{merged}, onDemand
		}
	}
}

func operands(nodes []*ir.Node, pick func(*ir.Node) *ir.Value) []*ir.Value {
	values := make([]*ir.Value, len(nodes))
	for i, n := range nodes {
		values[i] = pick(n)
	}
	return values
}

func result(n *ir.Node) *ir.Value { return n.Out[0] }

// isSibling reports whether n is a product like first, of the same left factor, whose weights can be stacked.
func (m *merger) isSibling(n, first *ir.Node) bool {
	x := first.In[0]
	if !m.mergeable(n) || n.In[0] != x || n.In[1] == x || !alike(n, first) {
		return false
	}
	if n.Epilogue().Has(ir.AddTensor) || n.Epilogue().Has(ir.AddBias) != first.Epilogue().Has(ir.AddBias) || n.Out[0].Local[1]%8 != 0 {
		return false
	}
	weight := flipped(n.In[1])
	return weight != nil && m.stackable(weight) && (!n.Epilogue().Has(ir.AddBias) || m.stackable(n.In[2]))
}

// mergeSiblings rewrites x·Aᵀ, x·Bᵀ, ... as slices of x·[A; B; ...]ᵀ.
func (m *merger) mergeSiblings(first *ir.Node) {
	if !m.mergeable(first) {
		return
	}
	x := first.In[0]
	siblings := slices.DeleteFunc(slices.Clone(m.users[x.ID]), func(n *ir.Node) bool { return !m.isSibling(n, first) })
	if len(siblings) < 2 || siblings[0] != first {
		return
	}
	slices.SortStableFunc(siblings, func(a, b *ir.Node) int { return a.In[1].Base().ID - b.In[1].Base().ID })
	results := operands(siblings, result)
	total := width(results, 1)
	// A slice that the backward pass reads would keep all the others alive, so it is copied if small.
	kept := slices.DeleteFunc(slices.Clone(results), func(v *ir.Value) bool {
		return first.Phase != ir.Forward || !slices.ContainsFunc(m.readBy[v.ID], func(n *ir.Node) bool { return n.Phase != ir.Forward })
	})
	if len(kept) == len(results) {
		kept = nil
	}
	copied := slices.DeleteFunc(slices.Clone(results), func(v *ir.Value) bool {
		return !slices.Contains(kept, v) && m.readInPlace(v, []int64{total, 1})
	})
	if !isSmallShare(width(copied, 1), total) {
		return
	}
	weights := operands(siblings, func(n *ir.Node) *ir.Value { return flipped(n.In[1]) })
	in := []*ir.Value{x, m.flip(first, m.stack(first, weights))}
	if first.Epilogue().Has(ir.AddBias) {
		in = append(in, m.stack(first, operands(siblings, func(n *ir.Node) *ir.Value { return n.In[2] })))
	}
	merged := m.add(first, first.ID, ir.MatMul, first.Attrs, localType(results[0], []int64{x.Local[0], total}), in...)
	m.slice(siblings, merged, 1)
	for _, v := range copied {
		n := v.Node
		n.In, m.keys[n] = []*ir.Value{m.add(n, onDemand, ir.Slice, n.Attrs, v.Type, merged)}, m.keys[merged.Node]
		n.Op, n.Attrs = ir.Cast, ir.CastAttrs{DType: v.Type.DType}
	}
}

// isSmallShare reports whether so many of a merged matrix's columns cost less to copy than the merge saves.
func isSmallShare(columns, total int64) bool { return 4*columns <= total }

// readInPlace reports whether every reader of v could take it with these strides.
func (m *merger) readInPlace(v *ir.Value, strides []int64) bool {
	for _, n := range m.users[v.ID] {
		for i, operand := range n.In {
			if operand == v && !kernels.CanRead(n, i, strides) {
				return false
			}
		}
		if n.Op.Class == ir.View && m.untouched(n) {
			if own, _, _ := n.Op.Strides(n, strides); !m.readInPlace(n.Out[0], own) {
				return false
			}
		}
	}
	return true
}

// mergeSum rewrites a·A + b·B + ... as [a b ...]·[A; B; ...]. The other readers of a, b, ... must
// merge too, which those of a linear layer's gradient do: aᵀ·x for the weights, and column sums
// for the bias.
func (m *merger) mergeSum(last *ir.Node) {
	var terms []*ir.Node
	for n := last; m.mergeable(n) && alike(n, last) && !n.Epilogue().Has(ir.AddBias) && m.stackable(n.In[1]); n = n.In[2].Node {
		terms = append(terms, n)
		if !n.Epilogue().Has(ir.AddTensor) || len(m.users[n.In[2].ID]) > 1 {
			break
		}
	}
	if len(terms) < 2 {
		return
	}
	innermost := terms[len(terms)-1]
	slices.SortStableFunc(terms, func(a, b *ir.Node) int { return a.In[1].Base().ID - b.In[1].Base().ID })
	parts := operands(terms, func(n *ir.Node) *ir.Value { return n.In[0] })
	weightGrads, biasGrads, ok := m.otherReaders(terms, width(parts, 1))
	if !ok {
		return
	}
	joined := m.concat(last, 1, parts)
	if len(weightGrads) > 0 {
		n, x := weightGrads[0], weightGrads[0].In[1]
		t := localType(n.Out[0], []int64{joined.Local[1], x.Local[1]})
		attrs := ir.MatMulAttrs{DType: n.Attrs.(ir.MatMulAttrs).DType, Rounding: n.Rounding()}
		m.slice(weightGrads, m.add(n, last.ID, ir.MatMul, attrs, t, m.flip(n, joined), x), 0)
	}
	if len(biasGrads) > 0 {
		n := biasGrads[0]
		m.slice(biasGrads, m.add(n, last.ID, ir.Fold, n.Attrs, localType(n.Out[0], joined.Local[1:]), joined), 0)
	}
	in := []*ir.Value{joined, m.stack(last, operands(terms, func(n *ir.Node) *ir.Value { return n.In[1] }))}
	for _, n := range terms {
		m.keys[n] = n.ID
	}
	last.In = append(in, innermost.In[2:]...)
	last.SetEpilogue(innermost.Epilogue())
}

// otherReaders finds, for each term's left factor, its product with one shared matrix and its column
// sum. It fails if there is any other reader, or if too few of the factors can be written side by side.
func (m *merger) otherReaders(terms []*ir.Node, total int64) (products, sums []*ir.Node, ok bool) {
	ready := 0 // where all the operands exist
	var copied int64
	for _, term := range terms {
		part := term.In[0]
		if !m.untouched(part.Node) || !m.untouched(part.Base().Node) {
			return nil, nil, false
		}
		if _, ok := kernels.CanWrite(part, []int64{total, 1}); !ok {
			copied += part.Local[1]
		}
		if !isSmallShare(copied, total) || part.Local[1]%8 != 0 || part.Base().Node.Section != term.Section {
			return nil, nil, false
		}
		ready = max(ready, part.Base().Node.ID)
		for _, n := range m.readBy[part.Base().ID] {
			// Each term gives one node to a list, and all the nodes of a list are alike.
			comesNext := func(list []*ir.Node) bool {
				return together(n, term) && len(list) == slices.Index(terms, term) && (len(list) == 0 || alike(n, list[0]))
			}
			switch {
			case n == term:
			case m.mergeable(n) && flipped(n.In[0]) == part && !n.Epilogue().Has(ir.AddBias) && comesNext(products) &&
				(len(products) == 0 || n.In[1] == products[0].In[1]):
				products = append(products, n)
			case n.Op == ir.Fold && n.In[0] == part && n.Fold().Reducer == ir.Sum && slices.Equal(n.Fold().Dims, []int{0}) &&
				m.untouched(n) && comesNext(sums):
				sums = append(sums, n)
			default:
				return nil, nil, false
			}
		}
	}
	// No factor may wait for a result that the merged launch gives.
	for _, n := range slices.Concat(products, sums) {
		if readers := m.readBy[n.Out[0].ID]; len(readers) > 0 && readers[0].ID <= ready {
			return nil, nil, false
		}
	}
	return products, sums, len(products)%len(terms) == 0 && len(sums)%len(terms) == 0
}
