package ir

import (
	"slices"
	"strings"
)

// A purpose is what a layout change serves, such as an op's name. It ends the explanation of each collective
// that the change inserts.
type purpose string

const (
	// handWritten marks a layout change that the user's own collective makes, and so inserts nothing.
	handWritten purpose = ""
	// unstated marks one whose subject says enough.
	unstated purpose = "-"
)

var verbs = map[*Op]string{AllReduce: "sums", ReduceScatter: "sums", AllGather: "gathers", AllToAll: "redistributes"}

// explain says what an inserted collective is for, in the model's own names: for example
// "sums the gradient of layers.*.mlp.up_proj over fsdp".
func (b *Builder) explain(n *Node) string {
	if n.Transfers() {
		return "passes " + string(b.purpose)
	}
	subject := b.subject
	if subject.Value == nil {
		subject.Value = n.In[0]
	}
	text := verbs[n.Op] + " " + b.graph.describe(subject) + " over " + b.mesh.GroupName(n.Collective().Group)
	if b.purpose != unstated {
		text += " for " + string(b.purpose)
	}
	return text
}

// describe names a tensor by the parameter or input that it is, or else by what computes it.
func (g *Graph) describe(s Subject) string {
	if s.Gradient {
		return "the gradient of " + g.describe(Subject{Value: s.Value})
	}
	v := g.original(s.Value)
	if of := g.Gradients[v]; of != nil {
		return g.describe(Subject{of, true})
	}
	n := v.Node
	if n.Name() != "" {
		return anyLayer(n.Name())
	}
	what := "the output of "
	if n.Phase == Backward {
		what = "the gradient through "
	}
	for _, operand := range n.In {
		operand = g.original(operand)
		switch of := g.Gradients[g.lastTerm(operand)]; {
		case operand.Node.Op == State && n.Op.Class == Kernel:
			return what + anyLayer(strings.TrimSuffix(operand.Node.Name(), ".weight"))
		case of != nil && sums(n):
			return g.describe(Subject{of, true})
		}
	}
	if n.Layer != NoLayer {
		return what + n.Op.Name + " in " + anyLayer(n.Layer.String())
	}
	return what + n.Op.Name
}

// sums reports whether a node could be a gradient's sum over uses, or over micro-batches.
func sums(n *Node) bool { return n.Op == Add || n.Op == Accumulate }

// lastTerm follows sums of sums back to what was added last, and stops at a gradient.
func (g *Graph) lastTerm(v *Value) *Value {
	for g.Gradients[v] == nil && sums(v.Node) {
		v = g.original(v.Node.In[len(v.Node.In)-1])
	}
	return v
}

// original follows a value back through the ops that only change its form or its place.
func (g *Graph) original(v *Value) *Value {
	for g.Gradients[v] == nil {
		n := v.Node
		reforms := n.Op.Class == View || n.Op == Cast || n.Op == Shard || n.Inserted && !n.Transfers()
		if !reforms {
			break
		}
		v = n.In[slices.Index(n.Out, v)]
	}
	return v
}

// anyLayer writes * for the numbers in a dotted name, since a report sums over the layers.
func anyLayer(name string) string {
	parts := strings.Split(name, ".")
	for i, part := range parts {
		if part != "" && strings.Trim(part, "0123456789") == "" {
			parts[i] = "*"
		}
	}
	return strings.Join(parts, ".")
}
