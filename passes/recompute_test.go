package passes

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func TestRecompute(t *testing.T) {
	for mode, want := range map[Mode]string{
		None: "weight", Attention: "weight core", Light: "weight act", Selective: "weight act second", Full: "weight first act core second",
	} {
		g := parse(t, `
			%x: f32[8, 8] = input name="x"
			%w: f32[8@dp, 8] = state name="w"
			context layer="block" transient
			%weight = all_gather %w group=dp
			context layer="block"
			%first = matmul %x %weight
			%heard: f32[8, 8] = recv from=dp-1
			%act = tanh %first
			context layer="block" attention_core
			%core = matmul %act %act
			context layer="block"
			%second = matmul %core %heard
			%result = matmul %second %second
			context
			%loss = exp %result
			context layer="block" stage=backward
			%all = concat %weight %heard %first %act %core %second %result %loss
			output %all name="all"
		`)
		g.Recompute.Mode = mode
		again := g.apply("recompute").launches(func(n *ir.Node) string { return map[ir.Phase]string{ir.Recompute: g.nameOf(n)}[n.Phase] })
		require.Equal(t, want, again, mode)
	}
}

func TestAnActivationKeepsItsInputIfThatIsLessThanItsSteps(t *testing.T) {
	for gradient, want := range map[string]string{"mul %inner %outer": "inner outer", "mul %outer %outer": ""} {
		g := parse(t, `
			%x: f32[8, 8] = input name="x"
			context layer="block"
			%h = matmul %x %x
			%inner = tanh %h
			%outer = exp %inner
			%y = matmul %outer %x
			output %y name="y"
			context layer="block" stage=backward
			%dx = `+gradient+`
			output %dx name="dx"
		`)
		again := g.apply("recompute").launches(func(n *ir.Node) string { return map[ir.Phase]string{ir.Recompute: g.nameOf(n)}[n.Phase] })
		require.Equal(t, want, again, gradient)
	}
}
