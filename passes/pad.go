package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	// alignedElements of 16 bits make the 16 bytes in which the fast kernels read a row.
	alignedElements = 8
	// lineElements fill a cache line. A row of more than longRow elements is padded to that.
	lineElements, longRow = 64, 512
	// leastPaddedFlops is where a slower kernel begins to cost more than the launches that pad.
	leastPaddedFlops = 1e8
)

// pad rounds up the sizes that would keep a 16-bit product or attention off its fast kernel, such as a head size
// of 100 or a width of 1,001. It fills the operands up with zeros, which add nothing to any sum, and cuts the results
// back with a slice. Lowering has an elementwise kernel, such as a weight's cast, write its padded form directly.
func pad(g *ir.Graph, c *Config) {
	needsPadding := func(n *ir.Node) bool {
		in, _ := alignedDims(n)
		ragged := false
		for i, dims := range in {
			ragged = ragged || !slices.Equal(roundedUp(n, n.In[i].Local, dims), n.In[i].Local)
		}
		return ragged && n.In[0].Type.DType.Size() == 2 && (n.Flops() >= leastPaddedFlops || c.forces("pad"))
	}
	if !slices.ContainsFunc(g.Nodes, needsPadding) {
		return
	}
	p := padder{made: map[paddedValue]*ir.Value{}}
	// Padding the tokens copies less than padding a row for each of their experts.
	users, feedsPadded := g.Users(), make([]bool, len(g.Nodes))
	for _, n := range g.Nodes {
		feedsPadded[n.ID] = n.Op == ir.Dispatch && n.Out[0].Local[1]%alignedElements != 0 && slices.ContainsFunc(users[n.Out[0].ID], needsPadding)
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		p.editor = e
		in, out := alignedDims(n)
		switch {
		case needsPadding(n):
		case feedsPadded[n.ID]:
			in, out = [][]int{nil, nil, {1}}, [][]int{{1}}
		default:
			if in, out = p.followingDims(n); in == nil {
				return true
			}
		}
		p.padNode(n, in, out)
		return false
	})
}

// followingDims is alignedDims for a node that needs no padding, but can work on the padded results of others, which
// spares their copies.
func (p padder) followingDims(n *ir.Node) (in, out [][]int) {
	hasPadded := func(i int) bool {
		return len(n.In[i].Local) == 2 && p.made[paddedValue{unlabelled(n.In[i]), 1, n.Section, n.Stream}] != nil
	}
	switch {
	case n.Op == ir.Add && hasPadded(0) && hasPadded(1) && slices.Equal(n.In[0].Local, n.In[1].Local):
		return [][]int{{1}, {1}}, [][]int{{1}}
	case n.Op == ir.Combine && hasPadded(2):
		return [][]int{nil, nil, {1}}, [][]int{{1}}
	case n.Op == ir.ChoiceDots && hasPadded(1):
		return [][]int{nil, {1}, {1}}, [][]int{nil}
	}
	return nil, nil
}

// alignedDims lists the dimensions of the leading operands, and of each result, that the node's fast kernel needs aligned.
func alignedDims(n *ir.Node) (in, out [][]int) {
	switch n.Op {
	case ir.Attention:
		return [][]int{{4}, {3}, {3}}, [][]int{{4}, nil}
	case ir.AttentionGrad:
		return [][]int{{4}, {3}, {3}, {4}, nil, {4}}, [][]int{{4}, {3}, {3}}
	case ir.GroupedMatMul, ir.GroupedOuter:
		if form := n.GroupedForm(); form.Fuses() {
			return nil, nil
		} else if form.Outer {
			return [][]int{{1}, {1}}, [][]int{{0, 2}}
		}
		return [][]int{{1}, {0, 2}}, [][]int{{1}}
	case ir.MatMul:
		if len(n.In) == 2 && len(n.In[0].Local) == 2 {
			return alignedMatMulDims(flipped(n.In[0]) != nil, flipped(n.In[1]) != nil)
		}
	}
	return nil, nil
}

// alignedMatMulDims picks those of m, n and k along which some matrix is contiguous. The number of tokens never is.
func alignedMatMulDims(aFlipped, bFlipped bool) (in, out [][]int) {
	a, b, result := []int{}, []int{1}, []int{1}
	if aFlipped {
		a, result = append(a, 0), append(result, 0)
	}
	if !aFlipped || bFlipped {
		a, b = append(a, 1), append(b, 0)
	}
	return [][]int{a, b}, [][]int{result}
}

// roundedUp leaves the aligned sizes as they are. A long one goes on to whole cache lines, which costs little more.
func roundedUp(n *ir.Node, shape []int64, dims []int) []int64 {
	shape = slices.Clone(shape)
	aligned := int64(alignedElements)
	if a, attends := n.Attrs.(ir.AttentionAttrs); attends && a.Ragged() {
		aligned *= 2 // as cuDNN's ragged attention needs
	}
	for _, d := range dims {
		grain := aligned
		if shape[d]%aligned != 0 && shape[d] > longRow {
			grain = lineElements
		}
		shape[d] = ir.CeilDiv(shape[d], grain) * grain
	}
	return shape
}

// A padder pads each value once, for all its readers in a section.
type padder struct {
	*editor
	made map[paddedValue]*ir.Value
}

type paddedValue struct {
	value        *ir.Value
	dim, section int
	stream       string
}

func (p padder) padNode(n *ir.Node, in, out [][]int) {
	padded := slices.Clone(n.In)
	for i, dims := range in {
		v := n.In[i]
		padded[i] = p.padded(n, v, roundedUp(n, v.Local, dims))
	}
	types := make([]ir.Type, len(n.Out))
	for i, v := range n.Out {
		types[i] = grown(v, roundedUp(n, v.Local, out[i]))
	}
	wider := ir.NewNode(n.Op, n.Attrs, n.Context, padded, types...)
	p.nodes = append(p.nodes, wider)
	for i, old := range n.Out {
		v := wider.Out[i]
		for _, d := range out[i] {
			if size := old.Local[d]; v.Local[d] != size {
				v = p.add(n, ir.Slice, ir.SliceAttrs{Dim: d, Size: size}, grown(old, resized(v.Local, d, size)), v)
			}
		}
		// Others can read a padded result as it is, because it has zeros there.
		if last := len(v.Local) - 1; v != wider.Out[i] && slices.Equal(v.Local[:last], wider.Out[i].Local[:last]) {
			p.made[paddedValue{unlabelled(v), last, n.Section, n.Stream}] = wider.Out[i]
		}
		p.alias(old, v)
	}
}

// grown is the type of v with another local shape. The dimensions that stay keep their layout, from which
// attention finds its rank's positions.
func grown(v *ir.Value, shape []int64) ir.Type {
	t := v.Type
	for d, size := range shape {
		if size != v.Local[d] {
			t.Varying = t.Varying.Union(ir.AxesOf(t.Dim(d).Parts...))
			t = t.WithDim(d, ir.Dim{}).WithSize(d, size)
		}
	}
	return t
}

// padded is v with zeros up to the given shape. A transposed matrix is padded as it is stored.
func (p padder) padded(reader *ir.Node, v *ir.Value, shape []int64) *ir.Value {
	if slices.Equal(v.Local, shape) {
		return v
	}
	if stored := flipped(v); stored != nil {
		return p.add(reader, ir.Transpose, v.Node.Attrs, grown(v, shape), p.padded(reader, stored, []int64{shape[1], shape[0]}))
	}
	for d, size := range slices.Backward(shape) {
		key := paddedValue{unlabelled(v), d, reader.Section, reader.Stream}
		if size == v.Local[d] {
			continue
		}
		if p.made[key] == nil {
			zero := p.add(reader, ir.Const, ir.ConstAttrs{Values: []float64{0}}, ir.Type{DType: v.Type.DType})
			zeros := p.add(reader, ir.Expand, nil, localType(v, resized(v.Local, d, size-v.Local[d])), zero)
			p.made[key] = p.add(reader, ir.Concat, ir.ConcatAttrs{Dim: d}, grown(v, resized(v.Local, d, size)), v, zeros)
		}
		v = p.made[key]
	}
	return v
}
