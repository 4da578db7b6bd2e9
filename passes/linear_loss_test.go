package passes

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

const head = `
	%x: bf16[8192, 2048] = input name="x"
	%w: bf16[128256, 2048] = input name="w"
	%targets: i32[8192] = input name="targets"
	%dLevel: f32[1, 8192] = input name="dLevel"
	%dPicked: f32[8192] = input name="dPicked"
	%flippedW = transpose %w dims=[1, 0]
	%logits = matmul %x %flippedW
	%level, %picked, %d = logit_loss %logits %targets %dLevel %dPicked
	%dx = matmul %d %w
	%flippedD = transpose %d dims=[1, 0]
	%dw = matmul %flippedD %x dtype=f32
	output %level name="level"
	output %dx name="dx"
	output %dw name="dw"
`

func TestALossRunsInItsHead(t *testing.T) {
	g := parse(t, head).apply("fuse-matmul")
	require.Empty(t, g.all(ir.LogitLoss))
	scale := g.all(ir.LinearLoss)[0].Out[3]
	require.Len(t, g.Users()[scale.ID], 2, "both gradients are scaled")
}

func TestALossStaysApartFromAHeadThatItCannotJoin(t *testing.T) {
	for name, text := range map[string]string{
		"nothing reads the gradient":    head[:strings.Index(head, "%dx")],
		"the logits are read again":     head + `output %logits name="logits"`,
		"their gradient is summed":      head + "%dBias = fold %d dims=0\n" + `output %dBias name="dBias"`,
		"the gradient is both factors":  head + "%gram = matmul %d %flippedD\n" + `output %gram name="gram"`,
		"the input's has an addend":     strings.Replace(head, "matmul %d %w", "matmul %d %w %x addend", 1),
		"the scales would leave f16":    strings.ReplaceAll(head, "bf16", "f16"),
		"the logits are wider than x's": strings.NewReplacer("%x %flippedW", "%x %flippedW dtype=f32", "%dx =", "#", "%dw =", "#", "output %d", "#").Replace(head),
	} {
		require.Empty(t, parse(t, text).forcing("fuse-matmul").apply("fuse-matmul").all(ir.LinearLoss), name)
	}

	g := parse(t, head)
	g.Pricer.GPU, _ = cost.Lookup("a100-80gb")
	require.Empty(t, g.apply().all(ir.LinearLoss), "the kernel needs Hopper")
}
