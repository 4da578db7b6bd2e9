package calibrate

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

func compiled(t *testing.T, p Probe) *lir.Plan {
	job, err := p.Trace()
	require.NoError(t, err, p.Name)
	plan, err := compile.Job(ir.Deref(ir.JobRef(*job)), compile.Options{Disable: p.Disable})
	require.NoError(t, err, p.Name)
	return plan
}

func TestKernelProbesAreSmallAndTheirCollectiveIsHidden(t *testing.T) {
	for _, p := range append(KernelProbes(), FP8Probes()...) {
		plan := compiled(t, p)
		step := simulate.Plan(plan, compile.DefaultTarget())[0]
		assert.Less(t, plan.Programs[0].ArenaBytes, int64(4<<30), p.Name)
		assert.Equal(t, p.Rehearsed, step.CommSeconds > step.Seconds/2, p.Name)
		assert.Zero(t, step.ExposedSeconds, p.Name)
	}
}

func TestCollectiveProbesKeepTheirChains(t *testing.T) {
	probes := CollectiveProbes(16, 8, 1<<20)
	require.Len(t, probes, 12)
	for _, p := range probes {
		traffic := simulate.Plan(compiled(t, p), compile.DefaultTarget())[0].Traffic
		require.NotEmpty(t, traffic, p.Name)
		for _, kind := range traffic {
			assert.EqualValues(t, 8, kind.Count, p.Name)
		}
	}
}
