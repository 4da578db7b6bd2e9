package passes

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// shardedLoop is a loop over eight layers. Each gathers its weight, and reduces and sums a product of the same size.
// The first weight is gathered again at the end, as it would be for a backward pass.
func shardedLoop(t *testing.T) *trial {
	const count = 8
	var before, body, after strings.Builder
	before.WriteString("%h0: bf16[16384, 8192] varying(dp) = input name=\"x\"\n")
	for i := range count {
		fmt.Fprintf(&before, "%%w%d: bf16[8192@dp, 8192] = state name=\"w%[1]d\"\n", i)
		fmt.Fprintf(&before, "%%zero%d: bf16[2048, 8192] varying(dp) = input name=\"zero%[1]d\"\n", i)
		fmt.Fprintf(&body, `
			%%g%[1]d = all_gather %%w%[1]d group=dp
			%%h%[2]d = matmul %%h%[1]d %%g%[1]d
			%%t%[1]d = transpose %%h%[2]d dims=[1, 0]`, i, i+1)
		if i == count-1 {
			body.WriteString("\n%again = all_gather %w0 group=dp\n%last = matmul %h0 %again")
		}
		fmt.Fprintf(&body, `
			%%d%[1]d = matmul %%t%[1]d %[2]s
			%%r%[1]d = reduce_scatter %%d%[1]d group=dp
			%%sum%[1]d = accumulate %%zero%[1]d %%r%[1]d`, i, map[bool]string{false: "%h0", true: "%last"}[i == count-1])
		fmt.Fprintf(&after, "output %%sum%d name=\"sum%[1]d\"\n", i)
	}
	g := parse(t, before.String()+"repeat 4 {"+body.String()+"\n}\n"+after.String())
	for _, n := range g.Nodes {
		n.Inserted = n.Op.Class == ir.Collective
	}
	return g
}

func (g *trial) collectivesIn(section int) string {
	return g.launches(func(n *ir.Node) string {
		return map[bool]string{true: g.nameOf(n)}[n.Section == section && n.Op.Class == ir.Collective]
	})
}

func TestHoistTakesOnlyTheEdgesOutOfALoop(t *testing.T) {
	g := shardedLoop(t).apply("hoist")
	require.Equal(t, "g0", g.collectivesIn(0))
	require.Equal(t, "r0 g1 r1 g2 r2 g3 r3 g4 r4 g5 r5 g6 r6 g7", g.collectivesIn(1), "and the first weight is not gathered again")
	require.Equal(t, "r7", g.collectivesIn(2))
	require.True(t, g.all(ir.ReduceScatter)[7].In[0].Base().Node.Accumulates(), "the loop sums the whole gradient")
}

func TestForcedHoistEmptiesALoop(t *testing.T) {
	g := shardedLoop(t).forcing("hoist").apply("hoist")
	require.Empty(t, g.collectivesIn(1))
	require.Len(t, g.all(ir.AllGather), 8)
}

func TestHoistStaysUnderTheCeiling(t *testing.T) {
	const weight = 8192 * 8192 * 2
	for spare, hoisted := range map[int64]int{0: 0, spareShare * weight: 1, 2 * spareShare * weight: 2} {
		g := shardedLoop(t)
		g.Ceiling = LivePeak(g.Graph) + spare
		g.apply("hoist")
		require.Len(t, strings.Fields(g.collectivesIn(0)+" "+g.collectivesIn(2)), hoisted)
		require.LessOrEqual(t, LivePeak(g.Graph), g.Ceiling)
	}
}

func TestHoistLeavesWhatTheUserWrote(t *testing.T) {
	g := shardedLoop(t).forcing("hoist")
	for _, n := range g.Nodes {
		n.Inserted = false
	}
	written := g.collectivesIn(1)
	require.Equal(t, written, g.apply("hoist").collectivesIn(1))
}
