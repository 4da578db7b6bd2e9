package optest

import (
	"context"
	"flag"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/runtime/host"
)

var seeds = flag.Uint64("seeds", 12, "how many random layouts to try for each case")

var meshes = []ir.Mesh{
	{{Name: "a", Size: 2}, {Name: "b", Size: 3}},
	{{Name: "a", Size: 4}},
	{{Name: "a", Size: 2}},
	{{Name: "a", Size: 2}, {Name: "b", Size: 4}},
	{{Name: "a", Size: 6}},
}

// Seeds take turns at these, so that a fault in an op is not hidden, or a fault in a pass missed.
var compileOptions = []compile.Options{
	{},
	{Disable: []string{"simplify", "cse", "fuse", "bucket", "overlap"}},
	{Force: []string{"split-matmul", "bucket"}},
}

func TestMain(m *testing.M) {
	debug.SetGCPercent(800) // thousands of tiny jobs otherwise spend a third of their time collecting
	goleak.VerifyTestMain(m)
}

func runOnHost(t require.TestingT, c Case, s Setup) {
	trial, err := c.Trial(s)
	require.NoError(t, err, "%+v", s)
	plan, err := compile.Job(trial.Job, compileOptions[s.Seed%uint64(len(compileOptions))])
	require.NoError(t, err, "%v", trial)
	ranks, err := host.Open(plan, host.Options{})
	require.NoError(t, err, "%v", trial)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	require.NoError(t, trial.Run(ctx, plan, ranks))
}

func forEachCase(t *testing.T, test func(t *testing.T, c Case)) {
	for _, c := range Cases() {
		t.Run(c.Name, func(t *testing.T) {
			t.Parallel()
			test(t, c)
		})
	}
}

func TestEveryDType(t *testing.T) {
	forEachCase(t, func(t *testing.T, c Case) {
		for i, d := range anyDType {
			if !slices.Contains(c.DTypes, d) {
				_, err := c.Trial(Setup{DType: d})
				assert.ErrorAs(t, err, new(*ir.Error), "the case can be traced in %v, and does not list it", d)
				continue
			}
			runOnHost(t, c, Setup{DType: d, Seed: uint64(i), Grad: true})
			if c.Mesh == nil {
				runOnHost(t, c, Setup{DType: d, Seed: uint64(i), Mesh: meshes[i%len(meshes)], Sharded: true, Grad: i%2 == 0})
			}
		}
	})
}

func TestRandomLayouts(t *testing.T) {
	forEachCase(t, func(t *testing.T, c Case) {
		setup, count := Setup{DType: c.DTypes[0], Sharded: true, Grad: true}, *seeds
		if slices.Contains(c.DTypes, ir.F64) {
			setup.DType = ir.F64
		}
		if c.whole || c.perRank { // only the data and the loss can change
			count /= 6
		}
		for seed := range count {
			setup.Mesh, setup.Seed = meshes[seed%uint64(len(meshes))], 100+seed
			runOnHost(t, c, setup)
		}
	})
}

func TestTableCoversEveryOpAndGradient(t *testing.T) {
	reached, differentiated := map[*ir.Op]bool{}, map[*ir.Op]bool{}
	for _, op := range ir.Ops() {
		if grad := op.Grad; grad != nil {
			t.Cleanup(func() { op.Grad = grad })
			op.Grad = func(b *ir.Builder, n *ir.Node, dOut []*ir.Value, wanted []bool) []*ir.Value {
				differentiated[op] = true
				return grad(b, n, dOut, wanted)
			}
		}
	}
	for _, c := range Cases() {
		// TestRandomLayouts runs these very layouts.
		trial, err := c.Trial(Setup{Mesh: meshes[0], DType: c.DTypes[0], Seed: 100, Sharded: true, Grad: true})
		require.NoError(t, err, c.Name)
		for _, g := range trial.Job.Programs {
			for _, n := range g.Nodes {
				reached[n.Op] = true
			}
		}
	}
	for _, op := range ir.Ops() {
		assert.True(t, reached[op], "no case reaches %s", op.Name)
		assert.True(t, op.Grad == nil || differentiated[op], "no case takes the gradient of %s", op.Name)
	}
}
