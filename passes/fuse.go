package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	// maxFused bounds a region's steps, and with them a kernel's arguments and compile time.
	maxFused = 48
	// siblingReach is how many nodes apart two readers of one tensor may stand and still share a pass over it.
	siblingReach = 16
)

// fuse saves passes over memory: it folds casts and sums into the kernels that make their operands,
// turns what remains of each elementwise chain into one launch, and joins reductions to their neighbours.
// Five launches become two here:
//
//	before                      after
//	%p = matmul %x %w           %h = matmul %x %w %bias     adds the bias as it stores its result
//	%h = add %p %bias           %y = fused %h %up %skip     silu, mul and add in one pass
//	%a = silu %h
//	%m = mul %a %up
//	%y = add %m %skip
func fuse(g *ir.Graph, _ *Config) {
	keepGradientsNarrow(g)
	joinPaddedSums(g)
	widenResults(g)
	absorbSums(g)
	lowRankFirst(g)
	joinLogitPasses(g)
	joinSquares(g)
	fuseElementwise(g)
	absorbFolds(g)
	markFrozenNorms(g)
}

// skipLabels has elementwise nodes, which read no layout, look through mere renamings.
func skipLabels(g *ir.Graph) {
	for _, n := range g.Nodes {
		for i := 0; (n.Op.Scalar != nil || n.Op == ir.Fused) && i < len(n.In); i++ {
			n.In[i] = unlabelled(n.In[i])
		}
	}
	dropDead(g)
}

// A chain is elementwise nodes of one shape. It is launched where its last member stands, so it
// can grow only until something outside it reads a member's result.
type chain struct {
	members []*ir.Node
	closed  bool
}

func (c *chain) last() *ir.Node { return c.members[len(c.members)-1] }

func (c *chain) admits(n *ir.Node) bool {
	last := c.last()
	return !c.closed && together(n, last) && (n.Phase == ir.Forward) == (last.Phase == ir.Forward) &&
		slices.Equal(n.Out[0].Local, last.Out[0].Local)
}

// findChains gives, by node ID, the chain of each elementwise node.
func findChains(g *ir.Graph) []*chain {
	chainOf, lastReadBy := make([]*chain, len(g.Nodes)), make([]*ir.Node, g.Values)
	for _, n := range g.Nodes {
		var own *chain
		if n.Op.Scalar != nil {
			own = &chain{}
			var feeding, siblings []*chain
			for _, v := range n.In {
				if c := chainOf[v.Node.ID]; c != nil {
					feeding = append(feeding, c)
				}
				if m := lastReadBy[v.ID]; m != nil && m != n && n.ID-m.ID <= siblingReach &&
					v.Elements() == n.Out[0].Elements() && v.Elements() > 1 {
					siblings = append(siblings, chainOf[m.ID])
				}
				lastReadBy[v.ID] = n
			}
			for _, c := range slices.Concat(feeding, siblings) {
				if c.admits(n) && len(own.members)+len(c.members) < maxFused {
					own.members, c.closed = append(own.members, c.members...), true
				}
			}
			own.members = append(own.members, n)
			for _, m := range own.members {
				chainOf[m.ID] = own
			}
		}
		for _, v := range n.In {
			if c := chainOf[v.Node.ID]; c != nil && c != own {
				c.closed = true
			}
		}
	}
	return chainOf
}

// putSinksLast moves each sink to the end of its section, so that handing out one result of a chain does not close it.
func putSinksLast(g *ir.Graph) {
	nodes := g.Nodes
	g.Nodes, g.Values = nodes[:0], 0
	var sinks []*ir.Node
	for i, n := range nodes {
		if n.Op.Class == ir.Sink {
			sinks = append(sinks, n)
		} else {
			g.Append(n)
		}
		if i+1 == len(nodes) || nodes[i+1].Section != n.Section {
			for _, sink := range sinks {
				g.Append(sink)
			}
			sinks = nil
		}
	}
}

func fuseElementwise(g *ir.Graph) {
	putSinksLast(g)
	chainOf, escapes := findChains(g), make([]bool, g.Values)
	for _, n := range g.Nodes {
		for _, v := range n.In {
			escapes[v.ID] = escapes[v.ID] || chainOf[v.Node.ID] != chainOf[n.ID]
		}
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		c := chainOf[n.ID]
		if c == nil || len(c.members) == 1 {
			return true
		}
		if n == c.last() {
			e.nodes = append(e.nodes, c.fused(escapes))
		}
		return false
	})
	dropDead(g)
}

// fused is the one node that does a chain's work. It takes over the results that are read elsewhere.
func (c *chain) fused(escapes []bool) *ir.Node {
	members := slices.SortedFunc(slices.Values(c.members), func(a, b *ir.Node) int { return a.ID - b.ID })
	n := &ir.Node{Op: ir.Fused, Context: c.last().Context}
	var inner []*ir.Value // the scalar constants, then the members' results
	// A node needs an operand, so a chain of scalars keeps its first even if that is a constant.
	readsTensor := slices.ContainsFunc(members, func(m *ir.Node) bool {
		return slices.ContainsFunc(m.In, func(v *ir.Value) bool { return len(v.Local) > 0 })
	})
	for _, m := range members {
		for _, v := range m.In {
			switch {
			case slices.Contains(members, v.Node) || slices.Contains(n.In, v) || slices.Contains(inner, v):
			case v.Node.Op == ir.Const && len(v.Local) == 0 && (readsTensor || len(n.In) > 0):
				inner = append(inner, v)
			default:
				n.In = append(n.In, v)
			}
		}
	}
	body := &ir.Region{}
	for _, v := range inner {
		dtype := v.Type.DType
		number := element.Decode[float64](dtype, element.Encode(dtype, v.Node.Constant()))[0]
		body.Steps = append(body.Steps, ir.Step{Op: ir.Const, DType: dtype, Number: number})
	}
	values := slices.Concat(n.In, inner)
	for _, m := range members {
		step := ir.Step{Op: m.Op, DType: m.Out[0].Type.DType}
		for _, v := range m.In {
			arg := slices.Index(values, v)
			// A comparison must see the number that is stored, and not the wider one that the chain carries.
			unrounded := slices.Contains(members, v.Node) && v.Node.Op != ir.Cast
			if d := v.Type.DType; unrounded && d.IsFloat() && ir.Wide(d) != d && !step.DType.IsFloat() {
				body.Steps = append(body.Steps, ir.Step{Op: ir.Cast, DType: d, Args: []int{arg}})
				arg, values = len(values), append(values, nil)
			}
			step.Args = append(step.Args, arg)
		}
		if v := m.Out[0]; escapes[v.ID] {
			v.Node, n.Out, body.Results = n, append(n.Out, v), append(body.Results, len(values))
		}
		body.Steps, values = append(body.Steps, step), append(values, m.Out[0])
	}
	n.Attrs = ir.FusedAttrs{Body: body}
	return n
}
