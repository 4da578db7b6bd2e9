package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// leastSaving is the seconds that a fusion must save to be worth compiling its kernel.
const leastSaving = 5e-6

// fuseMatMuls runs the elementwise work that follows a matmul in the matmul's own kernel, where the GPU has such a
// kernel and it is priced below the two launches. For example,
//
//	%both = matmul %x %w
//	%h = fused (slice %both) (slice %both) body={silu $0; mul $2 $1; return $3}
//
// becomes one launch, which also stores the two slices if the backward pass reads them:
//
//	%h = fused_matmul %x %w parts=2 body={silu $0; mul $2 $1; return $3}
//
// A sum of products with a term of low rank, as LoRA makes, runs in one kernel too, and so do
// a head with its cross-entropy, and a projection with its rotary embedding.
func fuseMatMuls(g *ir.Graph, c *Config) {
	if c.Pricer.GPU.Capability() != kernels.Hopper && !c.forces("fuse-matmul") {
		return
	}
	fuseLinearLosses(g, c)
	fuseRotaries(g, c)
	fuseReaders(g, c)
	fuseLowRankSums(g, c)
	takeDeepProducts(g, c)
}

func fuseReaders(g *ir.Graph, c *Config) {
	users, readBy, changed := g.Users(), readers(g), false
	edit(g, func(e *editor, n *ir.Node) bool {
		if !suitsMatMul(n) {
			return true
		}
		for _, v := range n.In {
			product := v.Base().Node
			if !takesBody(product) || !canMoveDown(product, n, readBy) {
				continue
			}
			parts := partsOf(product, n.Domain(), users)
			if parts == nil || viewedBefore(n, parts, users) {
				continue
			}
			shared := slices.DeleteFunc(slices.Clone(parts), func(part *ir.Value) bool {
				return !slices.ContainsFunc(users[part.ID], func(m *ir.Node) bool { return m != n })
			})
			for _, sum := range [][]*ir.Node{lowRankSum(product, users), {product}} {
				if sum == nil {
					continue
				}
				if f := newMatMulFusion(sum, n, parts, shared); f.pays(c, append(sum, n)...) {
					f.commit(e, n)
					changed = true
					return true
				}
			}
		}
		return true
	})
	if changed {
		dropDead(g)
		keepSlopes(g)
	}
}

// fuseLowRankSums takes the sums that no reader has joined.
func fuseLowRankSums(g *ir.Graph, c *Config) {
	if !slices.ContainsFunc(g.Nodes, isLowRank) {
		return
	}
	users := g.Users()
	edit(g, func(e *editor, n *ir.Node) bool {
		if sum := lowRankSum(n, users); sum != nil && !continues(n, users) {
			if f := fusionWithoutReader(sum); f.pays(c, sum...) {
				f.commit(e, n)
			}
		}
		return true
	})
	dropDead(g)
}

// lowRankSum lists the products that end in this one, if the first is of low rank and one kernel can sum them.
// Other sums are left alone, since their terms may lie far apart.
func lowRankSum(last *ir.Node, users [][]*ir.Node) []*ir.Node {
	if !takesBody(last) || addendOf(last) == nil {
		return nil
	}
	terms := termsBefore(last, users)
	if len(terms) < 2 || len(terms) > ir.MaxPairs || !isLowRank(terms[0]) || slices.ContainsFunc(terms, func(n *ir.Node) bool {
		return !takesBody(n) || n.In[0].Type.DType != last.In[0].Type.DType
	}) {
		return nil
	}
	return terms
}

// suitsMatMul reports whether the node is elementwise work on a matrix, with at most a sum of its rows after it.
func suitsMatMul(n *ir.Node) bool {
	if n.Op == ir.FusedFold {
		fold := n.Fold()
		return fold.Reducer == ir.Sum && slices.Equal(fold.Dims, []int{0}) && n.Out[len(n.Out)-1].Type.DType == ir.F32 && len(n.Domain()) == 2
	}
	return (n.Op == ir.Fused || n.Op.Scalar != nil) && len(n.Out[0].Local) == 2
}

func takesBody(n *ir.Node) bool {
	return n.Op == ir.MatMul && !n.Accumulates() && len(n.Out[0].Local) == 2 && n.Out[0].Type.DType.Size() == 2
}

// viewedBefore reports whether a view of some part is taken ahead of the node, which would keep the product alive.
func viewedBefore(n *ir.Node, parts []*ir.Value, users [][]*ir.Node) bool {
	return slices.ContainsFunc(parts, func(part *ir.Value) bool { return users[part.ID][0] != n })
}

// A matMulFusion is a node that could do the work of a product and of its reader. It is not in the graph yet.
type matMulFusion struct {
	node  *ir.Node
	views []*ir.Node // that it needs
	// kept gives the node's result for each part that others read too, as the backward pass does.
	kept map[*ir.Value]*ir.Value
}

// newMatMulFusion takes products of which each is the addend of the next. It stores the shared parts.
func newMatMulFusion(sum []*ir.Node, reader *ir.Node, parts, shared []*ir.Value) *matMulFusion {
	f := &matMulFusion{kept: map[*ir.Value]*ir.Value{}}
	// The body's operands are the bare parts, the parts of the bias and the addend, and the reader's own.
	inputs := slices.Clone(parts)
	var factors []*ir.Value
	for _, product := range slices.Backward(sum) {
		factors = append(factors, product.In[:2]...)
		for _, term := range product.In[2:] {
			if !slices.Contains(sum, term.Node) {
				inputs = append(inputs, f.cut(sum[len(sum)-1], term, len(parts))...)
			}
		}
	}
	terms := len(inputs)
	for _, v := range reader.In {
		if !slices.Contains(inputs, v) {
			inputs = append(inputs, v)
		}
	}

	var additions []ir.Step
	whole := ir.Iotas(len(parts)) // the value that is each part with its terms added
	for term := len(parts); term < terms; term++ {
		part := term % len(parts)
		additions = append(additions, ir.Step{Op: ir.Add, DType: parts[0].Type.DType, Args: []int{whole[part], term}})
		whole[part] = len(inputs) + len(additions) - 1
	}
	body := renumbered(reader.Region(), func(value int) int {
		if value >= len(reader.In) {
			return value - len(reader.In) + len(inputs) + len(additions)
		}
		if part := slices.Index(parts, reader.In[value]); part >= 0 {
			return whole[part]
		}
		return slices.Index(inputs, reader.In[value])
	})
	body.Steps = append(additions, body.Steps...)

	f.node = &ir.Node{Op: ir.FusedMatMul, In: slices.Concat(factors, inputs[len(parts):]), Out: slices.Clone(reader.Out),
		Attrs: ir.FusedMatMulAttrs{Body: body, Parts: len(parts), Totals: reader.Op == ir.FusedFold, MorePairs: len(sum) - 1}}
	for i, part := range slices.Backward(parts) {
		if slices.Contains(shared, part) {
			f.kept[part] = &ir.Value{Node: reader, ID: part.ID, Type: part.Type, Local: part.Local}
			f.node.Out, body.Results = slices.Insert(f.node.Out, 0, f.kept[part]), slices.Insert(body.Results, 0, whole[i])
		}
	}
	return f
}

// fusionWithoutReader only stores the sum.
func fusionWithoutReader(sum []*ir.Node) *matMulFusion {
	out := sum[len(sum)-1].Out
	return newMatMulFusion(sum, &ir.Node{Op: ir.Fused, Attrs: ir.FusedAttrs{Body: &ir.Region{Results: []int{0}}}, In: out, Out: out}, out, nil)
}

// cut gives so many equal slices of a value's last dimension.
func (f *matMulFusion) cut(like *ir.Node, v *ir.Value, count int) []*ir.Value {
	if count == 1 {
		return []*ir.Value{v}
	}
	var slicer editor
	pieces := make([]*ir.Value, count)
	for i := range pieces {
		pieces[i] = slicer.piece(like, v, len(v.Local)-1, int64(i), int64(count))
	}
	f.views = append(f.views, slicer.nodes...)
	return pieces
}

// pays reports whether the node can stand in for these, and is priced below them.
func (f *matMulFusion) pays(c *Config, replaced ...*ir.Node) bool {
	if !readsInPlace(f.node) {
		return false
	}
	saving := -c.Pricer.Seconds(f.node)
	for _, n := range replaced {
		saving += c.Pricer.Seconds(n)
	}
	return saving > leastSaving && hasFastKernel(f.node, c) || c.forces("fuse-matmul")
}

func hasFastKernel(n *ir.Node, c *Config) bool {
	return !kernels.Select(n, c.Pricer.GPU.Capability()).Fallback
}

// readsInPlace reports whether the fast kernel takes every operand as it lies.
func readsInPlace(n *ir.Node) bool {
	for i, v := range n.In {
		strides, offset, ok := v.InBase()
		if !ok || offset*v.Type.DType.Size()%16 != 0 || !kernels.CanRead(n, i, strides) {
			return false
		}
	}
	return true
}

// commit turns the reader into the fused node.
func (f *matMulFusion) commit(e *editor, reader *ir.Node) {
	e.nodes = append(e.nodes, f.views...)
	reader.Op, reader.Attrs, reader.In, reader.Out = f.node.Op, f.node.Attrs, f.node.In, f.node.Out
	for part, kept := range f.kept {
		e.replace(part, kept)
	}
}
