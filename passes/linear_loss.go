package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fuseLinearLosses takes a cross-entropy into the product that makes its logits. The gradient then comes with a scale
// for each row, which goes on the narrow side of the products that read it:
//
//	before                                 after
//	%logits = matmul %x %w
//	…, %d = logit_loss %logits …           …, %d, %scale = linear_loss %x %w …
//	%dx = matmul %d (transpose %w)         %dx = mul (matmul %d (transpose %w)) %scale
//	%dw = matmul (transpose %d) %x         %dw = matmul (transpose %d) (mul %x %scale)
func fuseLinearLosses(g *ir.Graph, c *Config) {
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.LogitLoss }) {
		return
	}
	users, readBy, scales := g.Users(), readers(g), map[*ir.Node]*ir.Value{}
	for _, loss := range g.Nodes {
		if loss.Op != ir.LogitLoss {
			continue
		}
		logits, gradient := loss.In[0], loss.Out[2]
		product, products := logits.Node, readBy[gradient.ID]
		if !makesOnlyLogits(product, loss, users) || len(products) == 0 ||
			slices.ContainsFunc(products, func(n *ir.Node) bool { return !takesRowScale(n, gradient) }) {
			continue
		}
		scale := &ir.Value{Node: loss, Type: localType(loss.Out[1], []int64{logits.Local[0], 1}), Local: []int64{logits.Local[0], 1}}
		fused := &ir.Node{Op: ir.LinearLoss, In: slices.Concat(product.In, loss.In[1:]), Out: append(slices.Clone(loss.Out), scale)}
		saving := c.Pricer.Seconds(product) + c.Pricer.Seconds(loss) - c.Pricer.Seconds(fused) -
			float64(len(products))*c.Pricer.Seconds(scaledRows(loss, product.In[0], scale))
		if !c.forces("fuse-matmul") && (saving <= leastSaving || !hasFastKernel(fused, c) || !readsInPlace(fused)) {
			continue
		}
		loss.Op, loss.In, loss.Out, loss.Phase = fused.Op, fused.In, fused.Out, product.Phase
		for _, n := range products {
			scales[n] = scale
		}
	}
	if len(scales) > 0 {
		g.Renumber()
		applyRowScales(g, scales)
		dropDead(g)
	}
}

// makesOnlyLogits reports whether a loss can take a product's place. f16 lacks the range for the scales.
func makesOnlyLogits(product, loss *ir.Node, users [][]*ir.Node) bool {
	logits := loss.In[0]
	return isBareProduct(product) && together(product, loss) && len(users[logits.ID]) == 1 &&
		logits.Type.DType == product.In[0].Type.DType && logits.Type.DType != ir.F16
}

// takesRowScale reports whether n multiplies the whole of v, or its transpose, by something else.
func takesRowScale(n *ir.Node, v *ir.Value) bool {
	if n.Op != ir.MatMul || !together(n, v.Node) || slices.ContainsFunc(n.In[1:], func(w *ir.Value) bool { return w.Base() == v }) {
		return false
	}
	if rows := flipped(unlabelled(n.In[0])); rows != nil {
		return unlabelled(rows) == v
	}
	return unlabelled(n.In[0]) == v && len(n.In) == 2
}

func applyRowScales(g *ir.Graph, scales map[*ir.Node]*ir.Value) {
	edit(g, func(e *editor, n *ir.Node) bool {
		scale := scales[n]
		switch {
		case scale == nil:
			return true
		case flipped(unlabelled(n.In[0])) != nil:
			before := scaledRows(n, n.In[1], scale)
			e.nodes, n.In[1] = append(e.nodes, before), before.Out[0]
			return true
		}
		after := scaledRows(n, n.Out[0], scale)
		e.nodes = append(e.nodes, n, after)
		e.replace(n.Out[0], after.Out[0])
		return false
	})
}

// scaledRows is a node that multiplies v by the scale, in the scale's dtype.
func scaledRows(like *ir.Node, v, scale *ir.Value) *ir.Node {
	wide := scale.Type.DType
	body := &ir.Region{Results: []int{4}, Steps: []ir.Step{
		{Op: ir.Cast, DType: wide, Args: []int{0}}, {Op: ir.Mul, DType: wide, Args: []int{2, 1}}, {Op: ir.Cast, DType: v.Type.DType, Args: []int{3}}}}
	return ir.NewNode(ir.Fused, ir.FusedAttrs{Body: body}, like.Context, []*ir.Value{v, scale}, v.Type)
}
