package passes

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOurLoopTakesDeepProductsThatFillItsWaves(t *testing.T) {
	for _, c := range []struct {
		name, dtype string
		m, k, n     int
		want        string
	}{
		{"deep", "bf16", 16384, 16384, 2048, "fused_matmul"},
		{"shallow", "bf16", 16384, 2048, 2048, "matmul"},
		{"few tiles", "bf16", 768, 32768, 768, "matmul"},
		{"an odd depth", "bf16", 16384, 16385, 2048, "matmul"},
		{"no tensor cores", "f32", 16384, 16384, 2048, "matmul"},
	} {
		g := parse(t, fmt.Sprintf(`
			%%x: %[1]s[%[2]d, %[3]d] = input name="x"
			%%w: %[1]s[%[3]d, %[4]d] = input name="w"
			%%y = matmul %%x %%w
			output %%y name="y"
		`, c.dtype, c.m, c.k, c.n))
		require.Equal(t, "matmul", g.apply("fuse-matmul").ops(), "on several GPUs")
		g.Mesh = nil
		require.Equal(t, c.want, g.apply("fuse-matmul").ops(), c.name)
	}
}
