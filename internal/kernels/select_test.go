package kernels

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

func TestEveryOpEndsInAKernelThatRunsAnywhere(t *testing.T) {
	for _, op := range ir.Ops() {
		if op.Class != ir.Kernel && op.Class != ir.Elementwise {
			assert.Empty(t, rowsOf(op), op.Name)
			continue
		}
		rows := rowsOf(op)
		require.NotEmpty(t, rows, op.Name)
		last := rows[len(rows)-1]
		assert.True(t, last.RunsOn == nil && last.Refuses == nil && last.Alignment == 0 && last.Library == 0, last.Name)
		assert.True(t, last.Generate != nil || op == ir.Concat, last.Name)
	}
}

func attentionNode(t *testing.T, dtype string, seq, headSize int) *ir.Node {
	job, err := ir.ParseJob("test", fmt.Appendf(nil, `lockstep graph 2
		%%q: %[1]s[1, %[2]d, 2, 1, %[3]d] = input name="q"
		%%k: %[1]s[1, %[2]d, 2, %[3]d] = input name="k"
		attention %%q %%k %%k scale=1 causal`, dtype, seq, headSize))
	require.NoError(t, err)
	return job.Programs[0].Nodes[2]
}

func TestSelectionSaysWhyItFallsBack(t *testing.T) {
	for _, c := range []struct {
		dtype       string
		headSize    int
		gpu         Capability
		kernel, why string
	}{
		{"bf16", 64, Hopper, "cudnn_attention", ""},
		{"bf16", 264, Hopper, "plain_attention", "head size"},
		{"f32", 64, Hopper, "plain_attention", "only bf16 and f16"},
		{"f16", 64, 75, "plain_attention", "compute capability 7.5"},
	} {
		n := attentionNode(t, c.dtype, 128, c.headSize)
		kernel := Select(n, c.gpu)
		assert.Equal(t, c.kernel, kernel.Name)
		assert.Equal(t, c.why != "", kernel.Fallback)
		assert.Contains(t, kernel.WhyNotBetter(n, c.gpu), c.why)
	}
}

func TestAMisalignedLaunchFindsASubstitute(t *testing.T) {
	n, target := attentionNode(t, "bf16", 128, 64), Target{Capability: Hopper}
	kernel := Select(n, Hopper)
	in := &lir.Instr{Kernel: kernel.ID, Node: n, In: []lir.Operand{{Offset: 256}}, Scratch: lir.Span{Bytes: kernel.WorkspaceBytes(n)}}
	require.Same(t, kernel, Of(in))
	require.Empty(t, kernel.Obstacle(in, target))
	in.In[0].Offset += 2
	require.Contains(t, kernel.Obstacle(in, target), "multiples of 16")
	require.Equal(t, "plain_attention", kernel.Substitute(in, target).Name)
}

func TestCuDNNTakesOnlyTheFeaturesThatOurGraphsExpress(t *testing.T) {
	for _, c := range []struct {
		size, valueSize int
		gpu             Capability
		attributes, why string
	}{
		{192, 128, Hopper, "", ""}, {256, 256, Hopper, "soft_cap=50", ""}, {256, 128, Hopper, "", "unequal sizes"},
		{128, 128, Hopper, "chunk=100", ""}, {128, 128, Ampere, "chunk=100", "uneven chunks"}, {72, 72, Hopper, "chunk=100", "multiples of 16"},
	} {
		job, err := ir.ParseJob("test", fmt.Appendf(nil, `lockstep graph 2
			%%q: bf16[1, 256, 2, 1, %[1]d] = input name="q"
			%%k: bf16[1, 256, 2, %[1]d] = input name="k"
			%%v: bf16[1, 256, 2, %[2]d] = input name="v"
			attention %%q %%k %%v scale=1 causal %[3]s`, c.size, c.valueSize, c.attributes))
		require.NoError(t, err)
		n := job.Programs[0].Nodes[3]
		kernel := Select(n, c.gpu)
		assert.Equal(t, c.why != "", kernel.Fallback, c)
		assert.Contains(t, kernel.WhyNotBetter(n, c.gpu), c.why)
	}
}
