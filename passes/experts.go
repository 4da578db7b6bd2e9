package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fuseExperts has the experts' products gather their own rows and run the elementwise work that follows them.
// For example,
//
//	%rows = dispatch %places %tokens %x
//	%both = grouped_matmul %rows %w %ends
//	%h = fused (slice %both) (slice %both) body={silu $0; mul $2 $1; return $3}
//
// becomes one launch, and the copy of each token for each of its experts is not kept:
//
//	%h = grouped_matmul %x %w %ends %tokens gathered parts=2 body={silu $0; mul $2 $1; return $3}
func fuseExperts(g *ir.Graph, _ *Config) {
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.GroupedMatMul }) {
		return
	}
	absorbDispatches(g)
	absorbActivations(g)
	dropDead(g)
}

// absorbDispatches has the products that read a dispatch gather its rows themselves. The weights' gradient gets
// a dispatch of its own in the backward pass, which measures as fast as gathering inside that product does.
func absorbDispatches(g *ir.Graph) {
	type use struct {
		dispatch *ir.Node
		section  int
	}
	users, repeated := g.Users(), map[use]*ir.Value{}
	absorbed := make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		if n.Op == ir.Dispatch && len(n.In) == 3 && !fixed(n) && !n.In[2].Base().Node.Accumulates() {
			readers := users[n.Out[0].ID]
			gathers := func(m *ir.Node) bool { return m.Op == ir.GroupedMatMul && !m.GroupedForm().Fuses() }
			needsRows := func(m *ir.Node) bool {
				return !gathers(m) && (m.Op != ir.GroupedOuter || m.Phase == n.Phase || fixed(m))
			}
			absorbed[n.ID] = slices.ContainsFunc(readers, gathers) && !slices.ContainsFunc(readers, needsRows)
		}
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		for i, rows := range n.In {
			dispatch := rows.Node
			if !absorbed[dispatch.ID] {
				continue
			}
			if attrs, ok := n.Attrs.(ir.GroupedMatMulAttrs); ok {
				attrs.Gathered = true
				n.Attrs, n.In = attrs, []*ir.Value{dispatch.In[2], n.In[1], n.In[2], dispatch.In[1]}
				break
			}
			key := use{dispatch, n.Section}
			if repeated[key] == nil {
				repeated[key] = e.add(n, ir.Dispatch, nil, rows.Type, slices.Clone(dispatch.In)...)
			}
			n.In[i] = repeated[key]
		}
		return !absorbed[n.ID]
	})
}

// absorbActivations turns an elementwise node into the product that it reads, with itself as the body.
func absorbActivations(g *ir.Graph) {
	users, readBy := g.Users(), readers(g)
	edit(g, func(e *editor, n *ir.Node) bool {
		if n.Op != ir.Fused && n.Op.Scalar == nil {
			return true
		}
		for _, v := range n.In {
			product := v.Base().Node
			if product.Op != ir.GroupedMatMul || product.Attrs.(ir.GroupedMatMulAttrs).Body != nil {
				continue
			}
			if !canMoveDown(product, n, readBy) {
				continue
			}
			if parts := partsOf(product, n.Out[0].Local, users); parts != nil && suitsEpilogue(n, parts) {
				absorbActivation(e, n, product, parts, users)
				break
			}
		}
		return true
	})
}

// canMoveDown reports whether a product can be launched where the node stands: nothing may read it sooner.
func canMoveDown(product, n *ir.Node, readBy [][]*ir.Node) bool {
	return readBy[product.Out[0].ID][0] == n && together(product, n) && (product.Phase == ir.Forward) == (n.Phase == ir.Forward)
}

// partsOf lists the values of the given shape into which a product's columns are cut, or is nil if the product
// has any other use. A product of that very shape is its own one part.
func partsOf(product *ir.Node, shape []int64, users [][]*ir.Node) []*ir.Value {
	whole := product.Out[0]
	if slices.Equal(whole.Local, shape) {
		return []*ir.Value{whole}
	}
	parts := make([]*ir.Value, ir.MaxColumnParts)
	for _, n := range users[whole.ID] {
		slice, ok := n.Attrs.(ir.SliceAttrs)
		if !ok || slice.Dim != 1 || !slices.Equal(n.Out[0].Local, shape) || slice.Size*ir.MaxColumnParts != whole.Local[1] ||
			slice.Start%slice.Size != 0 || parts[slice.Start/slice.Size] != nil {
			return nil
		}
		parts[slice.Start/slice.Size] = n.Out[0]
	}
	if slices.Contains(parts, nil) {
		return nil
	}
	return parts
}

// suitsEpilogue reports whether the node's other operands are whole tensors of its own shape.
func suitsEpilogue(n *ir.Node, parts []*ir.Value) bool {
	return !slices.ContainsFunc(n.In, func(v *ir.Value) bool {
		whole := unlabelled(v) == v.Base() && v.Base() != parts[0].Base() && slices.Equal(v.Local, n.Out[0].Local)
		return !whole && !slices.Contains(parts, v)
	})
}

func absorbActivation(e *editor, n, product *ir.Node, parts []*ir.Value, users [][]*ir.Node) {
	inputs := slices.Clone(parts)
	for _, v := range n.In {
		if !slices.Contains(inputs, v) {
			inputs = append(inputs, v)
		}
	}
	body := renumbered(n.Region(), func(value int) int {
		if value < len(n.In) {
			return slices.Index(inputs, n.In[value])
		}
		return value + len(inputs) - len(n.In)
	})
	// A part that others read too, as the backward pass does, becomes a result of its own.
	for i, part := range parts {
		if slices.ContainsFunc(users[part.ID], func(m *ir.Node) bool { return m != n }) {
			kept := &ir.Value{Node: n, ID: part.ID, Type: part.Type, Local: part.Local}
			n.Out, body.Results = append(n.Out, kept), append(body.Results, i)
			e.replace(part, kept)
		}
	}
	attrs := product.Attrs.(ir.GroupedMatMulAttrs)
	attrs.Body, attrs.Parts = body, len(parts)
	n.Op, n.Attrs, n.In = ir.GroupedMatMul, attrs, slices.Concat(product.In, inputs[len(parts):])
}

// renumbered is a copy of a region whose references to values have new numbers.
func renumbered(r *ir.Region, number func(value int) int) *ir.Region {
	each := func(values []int) []int {
		values = slices.Clone(values)
		for i, value := range values {
			values[i] = number(value)
		}
		return values
	}
	copied := &ir.Region{Steps: slices.Clone(r.Steps), Results: each(r.Results)}
	for i, step := range r.Steps {
		copied.Steps[i].Args = each(step.Args)
	}
	return copied
}
