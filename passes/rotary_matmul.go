package passes

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fuseRotaries has the product that makes queries and keys turn them too, and store them apart from the values:
//
//	before                                         after
//	%all = matmul %x %w                            %q, %k, %v = rotary_matmul %x %w %cos %sin turned=2
//	%q = rotary (reshape (slice %all)) %cos %sin
//	%k = rotary (reshape (slice %all)) %cos %sin
//	%v = cast (slice %all)
//
// The product may be the last of a sum with a term of low rank, which then joins it too.
func fuseRotaries(g *ir.Graph, c *Config) {
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.Rotary }) {
		return
	}
	users, changed := g.Users(), false
	for _, product := range g.Nodes {
		sum := bareSum(product, users)
		if sum == nil {
			continue
		}
		parts := columnRuns(product.Out[0], users)
		if len(parts) == 0 || len(parts) > ir.MaxRotaryResults {
			continue
		}
		fused, replaced := rotaryMatMulOf(sum, parts, users)
		if fused == nil || !(&matMulFusion{node: fused}).pays(c, append(replaced, sum...)...) {
			continue
		}
		for _, n := range replaced {
			n.Op, n.Attrs, n.In = ir.Relabel, nil, n.In[:1]
		}
		for i, part := range parts {
			if part.Node == product {
				fused.Out[i] = part
			} else {
				part.Node.Op, part.Node.Attrs, part.Node.In = ir.Relabel, nil, fused.Out[i:i+1:i+1]
			}
			fused.Out[i].Node = product
		}
		product.Op, product.Attrs, product.In, product.Out, changed = fused.Op, fused.Attrs, fused.In, fused.Out, true
	}
	if changed {
		g.Renumber()
		dropDead(g)
	}
}

// bareSum lists the products that end in this one, if one kernel can sum them and nothing else is added.
func bareSum(last *ir.Node, users [][]*ir.Node) []*ir.Node {
	if takesBody(last) && isBareProduct(last) {
		return []*ir.Node{last}
	}
	sum := lowRankSum(last, users)
	if sum == nil || !isBareProduct(sum[0]) || fixed(last) ||
		slices.ContainsFunc(sum, func(n *ir.Node) bool { return n.Epilogue().Has(ir.AddBias) }) {
		return nil
	}
	return sum
}

// columnRuns lists the slices into which a matrix is cut, from left to right. A matrix that has any other use is its own one run.
func columnRuns(whole *ir.Value, users [][]*ir.Node) (runs []*ir.Value) {
	for _, n := range users[whole.ID] {
		if slice, ok := n.Attrs.(ir.SliceAttrs); !ok || slice.Dim != 1 {
			return []*ir.Value{whole}
		}
		runs = append(runs, n.Out[0])
	}
	start := func(v *ir.Value) int64 { return v.Node.Attrs.(ir.SliceAttrs).Start }
	slices.SortFunc(runs, func(v, w *ir.Value) int { return cmp.Compare(start(v), start(w)) })
	for i, run := range runs {
		if start(run) != width(runs[:i], 1) || width(runs, 1) != whole.Local[1] {
			return nil
		}
	}
	return runs
}

// rotaryMatMulOf gives a node that turns the leading parts, if there are any to turn, and the rotaries and copies that it saves.
func rotaryMatMulOf(sum []*ir.Node, parts []*ir.Value, users [][]*ir.Node) (fused *ir.Node, replaced []*ir.Node) {
	product := sum[len(sum)-1]
	var attrs ir.RotaryMatMulAttrs
	var types []ir.Type
	for i, part := range parts {
		attrs.Widths, types = append(attrs.Widths, int(part.Local[1])), append(types, part.Type)
		switch n := soleReader(part, users); {
		case n == nil || !together(n, product) || n.In[0].Base() != product.Out[0]:
		case n.Op == ir.Cast && n.Out[0].Type.DType == part.Type.DType:
			replaced = append(replaced, n)
		case attrs.Turned == i && turnsRows(n, product) && (i == 0 || slices.Equal(n.In[1:], replaced[0].In[1:])):
			replaced, attrs.Turned = append(replaced, n), i+1
		}
	}
	if attrs.Turned == 0 {
		return nil, nil
	}
	var factors []*ir.Value
	for _, n := range slices.Backward(sum) {
		factors = append(factors, n.Factors()...)
	}
	return ir.NewNode(ir.RotaryMatMul, attrs, product.Context, append(factors, replaced[0].In[1:]...), types...), replaced
}

// soleReader is the one node that reads v, looking through reshapes, or nil.
func soleReader(v *ir.Value, users [][]*ir.Node) *ir.Node {
	for len(users[v.ID]) == 1 {
		n := users[v.ID][0]
		if n.Op != ir.Reshape && n.Op != ir.Relabel {
			return n
		}
		v = n.Out[0]
	}
	return nil
}

// turnsRows reports whether n is a rotary whose tokens are the product's rows, and whose angles are known before it.
func turnsRows(n, product *ir.Node) bool {
	return n.Op == ir.Rotary && !n.Attrs.(ir.RotaryAttrs).Inverse && ir.Product(n.In[0].Local[:2]) == product.Out[0].Local[0] &&
		max(n.In[1].Node.ID, n.In[2].Node.ID) < product.ID
}
