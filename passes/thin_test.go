package passes

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// adapterGradients is the backward pass of a layer with an adapter, but for the gradient of A.
func adapterGradients(rank int) string {
	return fmt.Sprintf(`
		%%dy: bf16[4096, 4096] = input name="dy"
		%%w: bf16[4096, 4096] = input name="w"
		%%a: bf16[%[1]d, 4096] = input name="a"
		%%b: bf16[4096, %[1]d] = input name="b"
		%%t: bf16[4096, %[1]d] = input name="t"
		%%flipped = transpose %%dy dims=[1, 0]
		%%db = matmul %%flipped %%t
		%%dt = matmul %%dy %%b
		%%full = matmul %%dy %%w
		%%low = matmul %%dt %%a
		%%dx = add %%full %%low
		output %%db name="db"
		output %%dx name="dx"
	`, rank)
}

func TestAnAdaptersBackwardPassReadsItsGradientTwice(t *testing.T) {
	g := parse(t, adapterGradients(16)).apply()
	require.Equal(t, "thin_matmul_grad fused_matmul", g.ops())
	require.Equal(t, 1, g.all(ir.FusedMatMul)[0].Attrs.(ir.FusedMatMulAttrs).MorePairs)
}

func TestARankThatOurKernelsRefuseStaysWithTheLibrary(t *testing.T) {
	g := parse(t, adapterGradients(40)).apply()
	require.Empty(t, g.all(ir.ThinMatMulGrad))
}
