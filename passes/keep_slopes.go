package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// keepSlopes has a fused matmul keep an activation's slope in place of its operand, where that is all that the backward
// pass wants of it. The two share most of their arithmetic, for which an epilogue has few warps. For example,
//
//	%a, %h = fused_matmul %x %w body={gelu $0; return $0 $1}
//	%da = fused_matmul %dy %v %a body={gelu_slope $1; mul $0 $2; return $3}
//
// becomes
//
//	%slope, %h = fused_matmul %x %w body={gelu $0; gelu_slope $0; return $2 $1}
//	%da = fused_matmul %dy %v %slope body={mul $0 $1; return $2}
func keepSlopes(g *ir.Graph) {
	users := g.Users()
	for _, reader := range g.Nodes {
		if reader.Op != ir.FusedMatMul {
			continue
		}
		factors := reader.Attrs.(ir.FusedMatMulAttrs).Factors()
		for i, kept := range reader.In[factors:] {
			if kept.Node.Op == ir.FusedMatMul && len(kept.Local) == 2 && len(users[kept.ID]) == 1 && !slices.Contains(reader.In[:factors], kept) {
				moveSoleStep(reader, i)
			}
		}
	}
}

// moveSoleStep hands the one step that reads a further operand, if it reads nothing else, to that operand's maker.
func moveSoleStep(reader *ir.Node, further int) {
	attrs := reader.Attrs.(ir.FusedMatMulAttrs)
	kept := reader.In[attrs.Factors()+further]
	operand, steps := attrs.Parts+further, attrs.Body.Steps
	reads := func(s ir.Step) bool { return slices.Contains(s.Args, operand) }
	at := slices.IndexFunc(steps, reads)
	if at < 0 || len(steps[at].Args) != 1 || steps[at].DType != kept.Type.DType || slices.ContainsFunc(steps[at+1:], reads) ||
		slices.Contains(attrs.Body.Results, operand) {
		return
	}
	moved, value := steps[at], firstStep(reader)+at
	attrs.Body = renumbered(attrs.Body, func(v int) int {
		switch {
		case v == value:
			return operand
		case v > value:
			return v - 1
		}
		return v
	})
	attrs.Body.Steps = slices.Delete(attrs.Body.Steps, at, at+1)
	reader.Attrs = attrs

	maker := kept.Node
	attrs = maker.Attrs.(ir.FusedMatMulAttrs)
	result, results := slices.Index(maker.Out, kept), slices.Clone(attrs.Body.Results)
	moved.Args, results[result] = []int{results[result]}, firstStep(maker)+len(attrs.Body.Steps)
	attrs.Body = &ir.Region{Steps: append(slices.Clone(attrs.Body.Steps), moved), Results: results}
	maker.Attrs = attrs
}

// firstStep is the number of the first value in a fused matmul's body that is not an operand.
func firstStep(n *ir.Node) int {
	attrs := n.Attrs.(ir.FusedMatMulAttrs)
	return attrs.Parts + len(n.In) - attrs.Factors()
}
