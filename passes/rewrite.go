package passes

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Pass is a rewrite of the user's own. It sees each node of each program in turn, and returns nil to keep it.
// For example, this one squares by multiplying:
//
//	func(n passes.Node) *passes.Replacement {
//		if n.Op() != "pow" || !slices.Equal(n.Operands()[1].Constant(), []float64{2}) {
//			return nil
//		}
//		return &passes.Replacement{From: n.Operands()[:1], Formula: func(x []graph.Value) graph.Value { return x[0].Mul(x[0]) }}
//	}
type Pass func(n Node) *Replacement

// A Replacement computes a node's only result in another way.
type Replacement struct {
	// From lists values that are computed before the node, such as its operands or theirs.
	From []Value
	// Formula is traced on what one rank holds of each, padding included, so it cannot communicate. Its
	// result has the dtype and the local shape of the node's. Where the node leaves zeros in padding, so must
	// the formula, since later sums count on them.
	Formula func(from []graph.Value) graph.Value
}

// Rewrite applies a pass of the user's own, drops what that leaves unused, and returns the job that results.
// The built-in passes go on from where the given job stood, which must be before the pass "quantize".
//
// A job from graph.TraceForImbalance has roomier programs for the steps that overflow. They are rewritten too, so own
// is called again when the job is compiled and when it is opened. Such a job must not have been through a built-in pass.
func Rewrite(job *graph.Job, own Pass) (*graph.Job, error) {
	given, err := ir.Given((*ir.JobRef)(job))
	if err != nil {
		return nil, err
	}
	if own == nil {
		return nil, errors.New("the pass is nil")
	}
	return public(rewriteJob(given, own))
}

func rewriteJob(given *ir.Job, own Pass) (*ir.Job, error) {
	next, err := After(given.After)
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(table[:next], func(p pass) bool { return p.required }) {
		return nil, fmt.Errorf("it is too late to rewrite a job after pass %s, which prepares it for lowering", given.After)
	}
	job, err := eachProgram(given, given.After, func(_ int, g *ir.Graph) error { return rewrite(g, own) })
	if err != nil || !given.Routing.CanOverflow() {
		return job, err
	}
	if given.After != "" {
		return nil, fmt.Errorf("the roomier programs that redo this job's overflowing steps have not been through pass %s, so they "+
			"cannot be rewritten alike; rewrite it as it was traced, or trace it for an imbalance of +Inf", given.After)
	}
	job.Routing, err = rewriteRoomier(*given.Routing, own)
	return job, err
}

// rewriteRoomier applies a pass to every job that the routing holds or can trace.
func rewriteRoomier(r ir.Routing, own Pass) (_ *ir.Routing, err error) {
	if retrace := r.Retrace; retrace != nil {
		r.Retrace = func(room ir.Room) (*ir.Job, error) {
			roomier, err := retrace(room)
			if err != nil {
				return nil, err
			}
			return rewriteJob(roomier, own)
		}
	}
	if r.LastResort != nil {
		r.LastResort, err = rewriteJob(r.LastResort, own)
	}
	return &r, err
}

func rewrite(g *ir.Graph, own Pass) (err error) {
	earlier := map[*ir.Node]bool{}
	edit(g, func(e *editor, n *ir.Node) bool {
		first := len(e.nodes)
		var r *Replacement
		if err == nil {
			r = own(Node{n})
		}
		if r != nil {
			if err = e.splice(n, r, earlier); err != nil {
				err = fmt.Errorf("%s: replacing %s: %w", n.Pos, n.Op.Name, err)
			}
		}
		for _, added := range e.nodes[first:] {
			earlier[added] = true
		}
		earlier[n] = r == nil
		return r == nil
	})
	if err != nil {
		return err
	}
	dropDead(g)
	return g.Verify()
}

// splice traces a formula in a graph of its own, and moves its nodes to where n stood.
func (e *editor) splice(n *ir.Node, r *Replacement, earlier map[*ir.Node]bool) error {
	switch {
	case len(n.Out) != 1 || n.Op.Class == ir.Leaf || n.Op.Class == ir.Collective || n.Accumulates():
		return errors.New("only a node that computes one result on its own rank can be replaced")
	case r.Formula == nil:
		return errors.New("the replacement has no formula")
	case slices.ContainsFunc(r.From, func(v Value) bool { return v.value == nil || !earlier[v.value.Node] }):
		return errors.New("the replacement reads a value that is not computed before the node")
	}
	empty := false
	traced, err := graph.Trace(nil, func(b *graph.Builder) {
		from := make([]graph.Value, len(r.From))
		for i, v := range r.From {
			from[i] = b.Input(strconv.Itoa(i), v.DType(), v.LocalShape(), graph.Layout{})
		}
		result := r.Formula(from)
		empty = result == graph.Value{}
		b.Output("result", result)
	})
	if empty {
		return errors.New("the formula returns no value; to keep a node, the pass returns nil")
	}
	if err != nil {
		return err
	}
	formula := ir.Deref(ir.JobRef(*traced)).Programs[0]
	inputs, body, output := formula.Nodes[:len(r.From)], formula.Nodes[len(r.From):len(formula.Nodes)-1], formula.Nodes[len(formula.Nodes)-1]
	result, old := output.In[0], n.Out[0]
	if result.Type.DType != old.Type.DType || !slices.Equal(result.Local, old.Local) {
		return fmt.Errorf("the formula gives %v%v, but the node gave %v%v", result.Type.DType, result.Local, old.Type.DType, old.Local)
	}

	moved := make([]*ir.Value, formula.Values)
	for i, input := range inputs {
		from := r.From[i].value
		moved[input.Out[0].ID] = e.add(n, ir.Relabel, nil, localType(from, from.Local), from)
	}
	for _, m := range body {
		if m.Section != 0 || m.Op.Class == ir.Sink || m.Op.Class == ir.Collective || m.Op.Class == ir.Leaf && m.Op != ir.Const {
			return fmt.Errorf("a formula cannot loop, communicate, draw random numbers or name a tensor, but it uses %s", m.Op.Name)
		}
		for i, v := range m.In {
			m.In[i] = moved[v.ID]
		}
		for _, v := range m.Out {
			moved[v.ID], v.Type.Varying = v, old.Type.Spread()
		}
		m.Context = n.Context
		e.nodes = append(e.nodes, m)
	}
	e.alias(old, moved[result.ID])
	return nil
}
