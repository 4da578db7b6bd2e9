package passes

import (
	"math"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// order shortens lives. A parameter is cast and gathered just before its first use, and a gradient
// is reduced and summed as soon as it exists, wherever the program happened to ask for these.
func order(g *ir.Graph, _ *Config) {
	readBy, fromLeaves := readers(g), madeFromLeaves(g)
	keys := make([]int, len(g.Nodes))
	for _, n := range g.Nodes {
		keys[n.ID] = n.ID
		var anchor *ir.Node // the last to run of those that n waits for
		var freed int64
		for _, v := range n.In {
			from := v.Base().Node
			if from.Op.Class != ir.Leaf && len(readBy[v.Base().ID]) == 1 {
				freed += v.Base().Bytes()
			}
			if !fromLeaves[from.ID] && (anchor == nil || keys[from.ID] > keys[anchor.ID]) {
				anchor = from
			}
		}
		switch {
		case n.Op.Class == ir.Leaf:
			keys[n.ID] = -1
		case fromLeaves[n.ID] || n.Op.Class == ir.View:
			keys[n.ID] = math.MaxInt // reorder pulls it in when it is needed
		case fixed(n) || heavy(n) || n.Op.Class == ir.Sink || n.Stage != ir.Forward:
		case anchor == nil || anchor.Stage != ir.Backward || anchor.Section != n.Section:
		// Widening to f32 on the way to a reduction doubles a gradient for a moment.
		case bytesOf(n.Out) <= 2*freed || n.Op == ir.Fold:
			keys[n.ID], n.Stage = keys[anchor.ID], ir.Backward
		}
	}
	reorder(g, keys)
}
