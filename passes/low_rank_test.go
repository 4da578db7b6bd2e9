package passes

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// adapted is a linear layer with an adapter of rank 8, and a residual.
const adapted = `
	%skip: bf16[64, 48] = input name="skip"
	%x: bf16[64, 32] = input name="x"
	%w: bf16[32, 48] = state name="w"
	%a: bf16[32, 8] = state name="a"
	%b: bf16[8, 48] = state name="b"
	%full = matmul %x %w
	%t = matmul %x %a
	%low = matmul %t %b
	%y = add %full %low
	%z = add %skip %y
	output %z name="z"
`

// products lists the operands of each matmul.
func (g *trial) products() string {
	var all []string
	for _, n := range g.all(ir.MatMul) {
		all = append(all, strings.Join(g.operandNames(n), " "))
	}
	return strings.Join(all, "; ")
}

func TestALowRankTermComesFirstAndTakesTheResidual(t *testing.T) {
	g := parse(t, adapted).apply("fuse")
	require.Equal(t, "matmul matmul matmul", g.ops())
	require.Equal(t, "x a; t b skip; x w low", g.products())
}

func TestATermThatOthersReadStaysAsItIs(t *testing.T) {
	g := parse(t, adapted+`output %full name="full"`).apply("fuse")
	require.Equal(t, "x w; x a; t b full", g.products())
}
