package plan

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/nn"
)

// A search that takes ep to divide all weights, or its exchange to be free, spends its samples on fine splits, and
// ends with a layout of a large mixture that is several times too slow.
func TestOutlineOfAMixture(t *testing.T) {
	model, err := nn.OpenShapes("deepseek-v3")
	require.NoError(t, err)
	gpu, err := cost.Find("h100-80gb")
	require.NoError(t, err)
	p := &Problem{Batch: 64, Seq: 4096, Layers: deep, Target: gpu.Target()}
	p.Trace = func(l Layout, batch, layers int) (*ir.Job, error) {
		step := nn.Step{Batch: batch, Seq: p.Seq, Recipe: nn.Recipe{DType: graph.BF16}}
		for axis, size := range l.Mesh {
			step.Mesh = append(step.Mesh, graph.Axis{Name: Axes[axis], Size: size})
		}
		job, err := model.TraceLayers(step, layers)
		if err != nil {
			return nil, err
		}
		return ir.Deref(ir.JobRef(*job)), nil
	}
	s, err := p.start()
	require.NoError(t, err)

	// A block has 256 routed experts of 3 × 7168 × 2048 weights, and 233 M other weights.
	const experts, others = 256 * 3 * 7168 * 2048.0, 233e6
	assert.InEpsilon(t, experts/(experts+others), s.expertShare(), 0.002)
	assert.InEpsilon(t, (experts/64+others)/(experts+others), s.outline(split{64, 1, 1}).share, 0.01)
	inOneNode, acrossNodes := s.outline(split{8, 1, 1}), s.outline(split{8, 4, 1})
	assert.Greater(t, acrossNodes.exchange, inOneNode.exchange, "a quarter of the tokens, but over the network")
	assert.InEpsilon(t, s.outline(split{1, 128, 1}).exchange, s.outline(split{1, 2048, 1}).exchange, 1e-9, "the same keys are gathered")
	assert.Error(t, s.outline(split{7, 1, 2}).refusal)
}
