package passes

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Mode says what a layer makes again in the backward pass instead of keeping.
type Mode uint8

// The modes. From None to Full, each keeps less than the one before.
const (
	None      Mode = iota
	Light          // all but matmuls, attention and reductions between ranks
	Selective      // every second matmul too
	Full           // all but the layer's inputs
	Attention      // attention's core, and nothing else
)

func (m Mode) String() string {
	return [...]string{"none", "light", "selective", "full", "attention"}[m]
}

// A Recompute gives Mode to each layer but the last Spared, which get the mode before it. The
// last layers' activations are the first to be freed.
type Recompute struct {
	Mode   Mode
	Spared int
}

// modeOf is the mode of the layer with the given index, among so many.
func (r Recompute) modeOf(layer, layers int) Mode {
	if layer >= layers-r.Spared {
		return r.Mode - 1
	}
	return r.Mode
}

// recompute trades time for memory. The forward values that a layer's mode does not keep are freed after their
// last forward use, and the backward pass reads fresh copies of them. In the mode Light, for example:
//
//	before                          after
//	%h = matmul %x %w               %h = matmul %x %w
//	%a = tanh %h                    %a = tanh %h
//	...                             ...
//	                                %a2 = tanh %h           phase recompute
//	%dv = matmul %a %dy             %dv = matmul %a2 %dy    phase backward
func recompute(g *ir.Graph, c *Config) {
	drops := findDrops(g, c)
	dropped := func(v *ir.Value) bool {
		mode := c.Recompute.Mode
		if layer := drops.layerOf[v.ID]; layer != outsideLayers {
			mode = c.Recompute.modeOf(int(layer), drops.layers)
		}
		return drops.in[v.ID].has(mode)
	}
	copies := make([]*ir.Value, g.Values)
	var remake func(e *editor, user *ir.Node, v *ir.Value) *ir.Value
	remake = func(e *editor, user *ir.Node, v *ir.Value) *ir.Value {
		base := v.Base()
		if !dropped(base) || base.Node.Section != user.Section && !g.Carries(v, user.Section) || base.Node.Trip != user.Trip {
			return v
		}
		if copies[v.ID] == nil {
			n := v.Node.Copy()
			n.Phase, n.Section = ir.Recompute, user.Section
			for i, operand := range n.In {
				n.In[i] = remake(e, user, operand)
			}
			for i, old := range v.Node.Out {
				copies[old.ID] = n.Out[i]
			}
			e.nodes = append(e.nodes, n)
		}
		return copies[v.ID]
	}
	edit(g, func(e *editor, user *ir.Node) bool {
		if user.Phase == ir.Backward && user.Op.Class != ir.View {
			for i, v := range user.In {
				user.In[i] = remake(e, user, v)
			}
		}
		return true
	})
	dropDead(g)
}

// A modeSet has one bit for each Mode.
type modeSet uint8

const allModes modeSet = 1<<(Attention+1) - 1

func (s modeSet) has(m Mode) bool { return s>>m&1 != 0 }

// outsideLayers is the layer index of a value that no layer makes.
const outsideLayers = -1

// drops says, for all the modes at once, which forward values are not kept for the backward pass.
type drops struct {
	layers  int
	in      []modeSet // by value ID: the modes that drop it
	layerOf []int32   // by value ID, counted in the order in which the layers begin
}

// A valueUse sums up the nodes that read a value's memory.
type valueUse struct {
	leavesLayer bool // a forward node of another layer reads it
	backward    bool // the backward pass reads it
	unfusable   bool // a backward node that is not elementwise reads it
	exact       bool // the backward pass needs the very same numbers; see seeksExtremum
}

func findDrops(g *ir.Graph, c *Config) drops {
	uses, lastLayered := surveyUses(g)
	fuses := !c.disables("fuse")
	derived := derivedValues(g, uses)
	d := drops{in: make([]modeSet, g.Values), layerOf: slices.Repeat([]int32{outsideLayers}, g.Values)}
	indexes := map[ir.Layer]int32{ir.NoLayer: outsideLayers}
	layer, index, matMuls := ir.NoLayer, int32(outsideLayers), 0
	for _, n := range g.Nodes {
		if n.Phase != ir.Forward || !n.Launches() || n.Effect || n.Accumulates() || readsRunningSum(g, n) {
			continue
		}
		if n.Layer != layer {
			if _, known := indexes[n.Layer]; !known {
				indexes[n.Layer] = int32(d.layers)
				d.layers++
			}
			layer, index, matMuls = n.Layer, indexes[n.Layer], 0
		}
		core := n.Op == ir.Attention || n.AttentionCore
		if multiplies(n) && !core {
			matMuls++
		}
		var modes modeSet
		for mode := range Attention + 1 {
			if (layer != ir.NoLayer || mode == Attention) && mode.drops(n, core, matMuls) {
				modes |= 1 << mode
			}
		}
		for _, v := range n.Out {
			d.layerOf[v.ID] = index
			switch {
			case n.Transient:
				// After the last layer, the backward pass needs it again at once, unless in a pipeline.
				if last, layered := lastLayered[n.Trip]; !layered || n.ID <= last || g.Pipeline.Has(n.Section) {
					d.in[v.ID] = allModes
				}
			case uses[v.ID].exact:
			case fuses && (freeToRemake(n, uses) || derived[v.ID]):
				d.in[v.ID] = allModes
			case !uses[v.ID].leavesLayer:
				d.in[v.ID] = modes
			}
		}
	}
	return d
}

// surveyUses gives the use of each base value, by ID, and the last forward node that is in a layer, by trip.
func surveyUses(g *ir.Graph) (uses []valueUse, lastLayered map[int]int) {
	uses, lastLayered = make([]valueUse, g.Values), map[int]int{}
	for _, n := range g.Nodes {
		if n.Phase == ir.Forward && n.Layer != ir.NoLayer {
			lastLayered[n.Trip] = n.ID
		}
		if n.Op.Class == ir.View {
			continue
		}
		for _, v := range n.In {
			base := v.Base()
			use := &uses[base.ID]
			switch n.Phase {
			case ir.Forward:
				use.leavesLayer = use.leavesLayer || n.Layer != base.Node.Layer
				// Choices that were made again could round another way, and overflow an exchange unseen.
				use.exact = use.exact || n.Op == ir.AssignSlots
			case ir.Backward:
				use.backward = true
				use.unfusable = use.unfusable || n.Op.Scalar == nil
				use.exact = use.exact || seeksExtremum(n)
			}
		}
	}
	return uses, lastLayered
}

// seeksExtremum reports whether a node looks for a max or min among the terms. They must be the very numbers
// that the forward pass had, and a copy may be fused with other work and so rounded differently.
func seeksExtremum(n *ir.Node) bool {
	return n.Op == ir.Equal && n.Phase == ir.Backward && n.In[0].Type.DType.IsFloat() && n.In[1].Base().Node.Op != ir.Const
}

func multiplies(n *ir.Node) bool { return n.Op == ir.MatMul || n.Op == ir.GroupedMatMul }

// readsRunningSum reports whether a node reads a pipeline's sum, which has moved on by the backward pass.
func readsRunningSum(g *ir.Graph, n *ir.Node) bool {
	return g.Pipeline.Has(n.Section) && slices.ContainsFunc(n.In, func(v *ir.Value) bool {
		return v.Base().Node.Accumulates() && v.Base().Node.Section == n.Section
	})
}

// drops reports whether the mode makes a node again. matMuls counts those of its layer so far.
func (m Mode) drops(n *ir.Node, core bool, matMuls int) bool {
	switch {
	case m == None || m == Full:
		return m == Full
	case m == Attention || core:
		return m == Attention && core
	case multiplies(n):
		return m == Selective && matMuls%2 == 0
	}
	return !heavy(n) && (n.Op.Class != ir.Collective || n.Op == ir.AllGather)
}

// freeToRemake reports whether an elementwise node would fuse into its backward readers, and read
// nothing there that is not kept anyway.
func freeToRemake(n *ir.Node, uses []valueUse) bool {
	costsMemory := func(v *ir.Value) bool { return v.Base().Node.Op != ir.Const && !uses[v.Base().ID].backward }
	return n.Op.Scalar != nil && n.Stream == "" && !uses[n.Out[0].ID].unfusable && !slices.ContainsFunc(n.In, costsMemory)
}

// derivedValues marks, by ID, the steps of elementwise functions of one tensor whose gradients read more bytes than that
// tensor has. So a clamped activation keeps its input, and not its masks and intermediate results.
func derivedValues(g *ir.Graph, uses []valueUse) []bool {
	inputOf, keptBytes := make([]*ir.Value, g.Values), make([]int64, g.Values)
	for _, n := range g.Nodes {
		if n.Phase != ir.Forward || n.Op.Scalar == nil || n.Stream != "" {
			continue
		}
		var inputs []*ir.Value
		for _, v := range n.In {
			if input := cmp.Or(inputOf[v.ID], v); v.Base().Node.Op != ir.Const && !slices.Contains(inputs, input) {
				inputs = append(inputs, input)
			}
		}
		out, use := n.Out[0], uses[n.Out[0].ID]
		if len(inputs) != 1 || use.unfusable || use.exact || inputs[0].Base().Node.Transient || inputs[0].Node.Layer != n.Layer {
			continue
		}
		if inputOf[out.ID] = inputs[0]; use.backward {
			keptBytes[inputs[0].ID] += out.Bytes()
		}
	}
	derived := make([]bool, g.Values)
	for id, input := range inputOf {
		derived[id] = input != nil && keptBytes[input.ID] > input.Base().Bytes()
	}
	return derived
}
