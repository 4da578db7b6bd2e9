package passes

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const sumOperands = `
	%a: f32[8, 4] = input name="a"
	%b: f32[4, 4] = input name="b"
	%sum: f32[8, 4] = input name="sum"
	%top = slice %sum size=6
	%bottom = slice %sum start=6 size=2
`

func TestAProductJoinsItsSum(t *testing.T) {
	for about, c := range map[string]struct{ text, want string }{
		"whole": {`repeat 3 {
			%p = matmul %a %b
			%total = accumulate %sum %p
		}
		output %total name="total"`, "p"},

		"in rows": {`repeat 3 {
			%p = matmul %a %b
			%p1 = slice %p size=6
			%p2 = slice %p start=6 size=2
			%t1 = accumulate %top %p1
			%t2 = accumulate %bottom %p2
		}
		output %t1 name="t1"
		output %t2 name="t2"`, "p"},

		"not where the rows differ": {`repeat 3 {
			%p = matmul %a %b
			%p1 = slice %p start=2 size=6
			%total = accumulate %top %p1
		}
		output %total name="total"`, "p total"},

		"not where the product is read": {`repeat 3 {
			%p = matmul %a %b
			%q = exp %p
			%t1 = accumulate %sum %p
			%t2 = accumulate %sum %q
		}
		output %t1 name="t1"
		output %t2 name="t2"`, "p q t1 t2"},
	} {
		g := parse(t, sumOperands+c.text).apply("sum-in-place")
		require.Equal(t, c.want, g.names(), about)
		require.Equal(t, c.want == "p", g.all(ir.MatMul)[0].Accumulates(), about)
	}
}

func TestTheExpertsGradientJoinsItsSum(t *testing.T) {
	g := parse(t, `
		%dy: f32[6, 8] = input name="dy"
		%x: f32[6, 4] = input name="x"
		%ends: i32[2] = input name="ends"
		%sum: f32[8, 2, 4] = input name="sum"
		repeat 3 {
			%p = grouped_outer %dy %x %ends
			%so_far = accumulate %sum %p
		}
		%last = grouped_outer %dy %x %ends
		%total = add %so_far %last
		output %total name="total"`).apply("sum-in-place")
	require.Equal(t, "p last", g.names())
	require.True(t, g.all(ir.GroupedOuter)[0].Accumulates())
}
