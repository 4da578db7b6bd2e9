package compile_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/nn"
)

// stagedLlama compiles two stages of Llama-3.2-1B for an H100, with four micro-batches.
func stagedLlama(t *testing.T, data string, recipe nn.Recipe, o compile.Options) *lir.Plan {
	model, err := nn.Open("llama-3.2-1b")
	require.NoError(t, err)
	recipe.DType = graph.BF16
	job, err := model.Trace(nn.Step{
		Mesh: graph.Mesh{{Name: "pp", Size: 2}, {Name: data, Size: 4}, {Name: "tp", Size: 2}}, Batch: 16, Seq: 8192, Recipe: recipe,
	})
	require.NoError(t, err)
	_, o.Target, err = compile.Hardware{}.Resolve()
	require.NoError(t, err)
	plan, err := compile.Job(ir.Deref(ir.JobRef(*job)), o)
	require.NoError(t, err)
	require.NoError(t, check.Plan(plan))
	require.NoError(t, check.Plan(asBound(plan)))
	return plan
}

// wovenShare is the part of an op's bytes, among those that stand outside the pipeline, that is launched in a block
// with some matmul still to come.
func wovenShare(plan *lir.Plan, stage int, op *ir.Op) float64 {
	var woven, all int64
	for _, block := range plan.Programs[stage].Blocks {
		workFollows := false
		for _, in := range slices.Backward(block.Instrs) {
			switch n := in.Node; {
			case n == nil:
			case n.Op == ir.MatMul:
				workFollows = true
			case n.Op == op && !plan.Job.Programs[stage].Pipeline.Has(n.Section):
				all += n.Volume()
				if workFollows {
					woven += n.Volume()
				}
			}
		}
	}
	return float64(woven) / float64(all)
}

func TestAStageGathersAndReducesBesideItsPasses(t *testing.T) {
	for _, schedule := range []graph.Schedule{graph.OneForwardOneBackward, graph.GPipe, graph.ZeroBubble} {
		t.Run(fmt.Sprint(schedule), func(t *testing.T) {
			plan := stagedLlama(t, "fsdp", nn.Recipe{ZeRO: 1, Interleave: 4, Schedule: schedule}, compile.Options{})
			for stage := range 2 {
				require.Greater(t, wovenShare(plan, stage, ir.AllGather), 0.4)
				require.Greater(t, wovenShare(plan, stage, ir.ReduceScatter), 0.4)
			}
		})
	}
}

func TestReplicasReduceBesideTheirPasses(t *testing.T) {
	recipe := nn.Recipe{Interleave: 4}
	require.Greater(t, wovenShare(stagedLlama(t, "dp", recipe, compile.Options{}), 0, ir.AllReduce), 0.4)
	require.Zero(t, wovenShare(stagedLlama(t, "dp", recipe, compile.Options{Disable: []string{"overlap"}}), 0, ir.AllReduce))
}

func TestAWovenStageKeepsToItsMemory(t *testing.T) {
	for _, zero := range []int{1, 3} {
		recipe := nn.Recipe{ZeRO: zero, Interleave: 2}
		limit := stagedLlama(t, "fsdp", recipe, compile.Options{}).Programs[0].ArenaBytes * 9 / 10
		for _, p := range stagedLlama(t, "fsdp", recipe, compile.Options{MemoryLimit: limit, Auto: true}).Programs {
			require.LessOrEqual(t, p.ArenaBytes, limit)
		}
	}
}
