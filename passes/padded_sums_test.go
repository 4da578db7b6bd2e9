package passes

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPartsThatWerePaddedAndAddedAreJoined(t *testing.T) {
	for second, want := range map[string]string{
		"%zeros %y": "concat",
		"%y %zeros": "concat concat add",
		"%ones %y":  "concat concat add",
	} {
		g := parse(t, `
			%x: f32[2] = input name="x"
			%y: f32[2] = input name="y"
			%zeros: f32[2] = const values=[0, 0]
			%ones: f32[2] = const values=[0, 1]
			%a = concat %x %zeros
			%b = concat `+second+`
			%sum = add %a %b
			output %sum name="sum"
		`)
		require.Equal(t, want, g.apply("fuse").ops(), second)
	}
}
