package passes

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func TestPadRoundsUpTheWidthsOfAProductButNotItsTokens(t *testing.T) {
	padded := func(dtype string, tokens, in, out int) [][]int64 {
		n := parse(t, fmt.Sprintf(`
			%%x: %s[%d, %d] = input name="x"
			%%w: %[1]s[%[4]d, %[3]d] = input name="w"
			%%flipped = transpose %%w dims=[1, 0]
			%%y = matmul %%x %%flipped
			output %%y name="y"
		`, dtype, tokens, in, out)).apply("pad").all(ir.MatMul)[0]
		return [][]int64{n.In[0].Local, n.Out[0].Local}
	}
	require.Equal(t, [][]int64{{4001, 1024}, {4001, 104}}, padded("bf16", 4001, 1001, 100))
	require.Equal(t, [][]int64{{4001, 1000}, {4001, 96}}, padded("bf16", 4001, 1000, 96), "it is aligned")
	require.Equal(t, [][]int64{{4001, 1001}, {4001, 100}}, padded("f32", 4001, 1001, 100), "f32 needs no alignment")
	require.Equal(t, [][]int64{{9, 11}, {9, 13}}, padded("bf16", 9, 11, 13), "it is too small to gain")
}

func TestBothPassesOfAttentionShareTheirPaddedHeads(t *testing.T) {
	g := parse(t, `
		%q: bf16[2, 2000, 4, 2, 100] = input name="q"
		%k: bf16[2, 2000, 4, 100] = input name="k"
		%v: bf16[2, 2000, 4, 100] = input name="v"
		%do: bf16[2, 2000, 4, 2, 100] = input name="do"
		%o, %stats = attention %q %k %v scale=0.1 causal
		%dq, %dk, %dv = attention_grad %q %k %v %o %stats %do scale=0.1 causal
		output %dq name="dq"
	`).apply("pad")
	require.Equal(t, "concat concat concat attention concat attention_grad", g.ops())
	require.EqualValues(t, 104, g.all(ir.AttentionGrad)[0].Out[0].Local[4])
}

func TestExpertsOfAnOddWidthPadTheirTokensAndNotTheirRows(t *testing.T) {
	g := parse(t, `
		%x: bf16[512, 1001] = input name="x"
		%w: bf16[1001, 4, 1001] = input name="w"
		%places: i32[512, 2] = input name="places"
		%tokens: i32[1024] = input name="tokens"
		%ends: i32[4] = input name="ends"
		%rows = dispatch %places %tokens %x
		%a = grouped_matmul %rows %w %ends size=1024
		%b = grouped_matmul %a %w %ends size=1024
		%sum = add %a %b
		%y = combine %places %tokens %sum
		output %y name="y"
	`).apply("pad")
	require.Equal(t, "concat dispatch concat concat grouped_matmul grouped_matmul add combine", g.ops())
	require.Equal(t, []int64{512, 1024}, g.all(ir.Combine)[0].Out[0].Local)
}
