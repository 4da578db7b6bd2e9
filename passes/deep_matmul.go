package passes

import "github.com/lockstep-ml/lockstep/internal/ir"

const (
	// deepInner is the least inner dimension that was measured to gain. With the shorter products too, a step gained less.
	deepInner = 8192
	// priceTie is the ratio within which the prices of two matmul kernels do not tell them apart.
	priceTie = 1.01
)

// takeDeepProducts moves long products from cuBLASLt to our own loop, where their tiles fill its waves as well:
//
//	before                  after
//	%y = matmul %x %w       %y = fused_matmul %x %w body={return $0}
//
// A step at the power limit then measures a little faster. Beside collectives the loop gives up some of its speed, so this is for one GPU.
func takeDeepProducts(g *ir.Graph, c *Config) {
	if g.Mesh.Ranks() > 1 {
		return
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		if takesBody(n) && !fixed(n) && n.In[0].Local[1] >= deepInner {
			f := fusionWithoutReader([]*ir.Node{n})
			if readsInPlace(f.node) && hasFastKernel(f.node, c) && c.Pricer.Seconds(f.node) <= priceTie*c.Pricer.Seconds(n) {
				f.commit(e, n)
			}
		}
		return true
	})
}
