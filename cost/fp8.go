package cost

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// exactSumsYield is the share of its rate that a product in 8 bits keeps when it moves its sums out of the tensor
// cores as it goes, as those of gradients do.
const exactSumsYield = 0.93

// formatSpeedup is how many times as fast the tensor cores work on the node's factors as on bf16.
func (g *GPU) formatSpeedup(n *ir.Node) float64 {
	if n.Op != ir.ScaledMatMul && n.Op != ir.GroupedMatMul || !n.In[0].Type.DType.IsFloat8() {
		return 1
	}
	speedup := cmp.Or(g.FP8Speedup, perf.AssumedFP8Speedup)
	if n.Op == ir.ScaledMatMul && (n.In[0].Type.DType == ir.E5M2 || n.In[1].Type.DType == ir.E5M2) {
		return speedup * exactSumsYield
	}
	return speedup
}

// FP8Assumptions adds to Assumptions for a job that multiplies in 8 bits.
func (p Profile) FP8Assumptions() []string {
	if p.FP8Speedup > 0 && !strings.HasPrefix(p.Sources["fp8_speedup"], assumed) {
		return nil
	}
	return []string{fmt.Sprintf("%s multiplies %.3g times as fast in fp8 as in bf16, which is not measured on it; lockstep calibrate measures that",
		p.Name, cmp.Or(p.FP8Speedup, perf.AssumedFP8Speedup))}
}
