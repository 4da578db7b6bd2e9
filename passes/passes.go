// Package passes rewrites graphs. Each pass has a file that opens with an example, and one table orders them.
//
// They run in three stretches. The first tidies the graph as it was traced. The second begins with the choice of what
// to recompute, and settles which values must be in memory at once: it fuses kernels, merges matmuls and shortens
// lifetimes. The third spends the memory that is left on speed, by making communication overlap with compute.
//
// Apply runs them on a job, and Rewrite runs a pass of your own:
//
//	fused, err := passes.Apply(job, passes.Options{Target: target, Until: "fuse"})
//
// Passes keep every value's local shape right, and the types that kernels read rank windows from.
// They do not keep global types consistent from one node to the next.
package passes

import (
	"fmt"
	"slices"
	"testing"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Config is all that passes know beyond the graph. They never look at the machine they run on.
// It serves Run and Ladder, which take the compiler's own graph. From another program, call Apply.
type Config struct {
	Pricer    *cost.Pricer
	Recompute Recompute
	// Ceiling is the live memory that passes may reach by moving work. They cannot go below what
	// the order they are given needs.
	Ceiling int64
	// Disable and Force name passes to skip, and passes to apply wherever they are legal.
	Disable, Force []string
}

type pass struct {
	name     string
	run      func(*ir.Graph, *Config)
	required bool
}

var table = []pass{
	{name: "simplify", run: simplify},
	{name: "cse", run: mergeCommon},
	{name: "dce", run: func(g *ir.Graph, _ *Config) { dropDead(g) }},
	{name: "recompute", run: recompute},
	{name: "pad", run: pad},
	{name: "fuse", run: fuse},
	{name: "merge-matmul", run: mergeMatMuls},
	{name: "fuse-experts", run: fuseExperts},
	{name: "sum-in-place", run: sumInPlace},
	{name: "quantize", run: quantize, required: true},
	{name: "order", run: order},
	{name: "hoist", run: hoist},
	{name: "split-matmul", run: splitMatMuls},
	{name: "fuse-matmul", run: fuseMatMuls},
	{name: "bucket", run: bucket},
	{name: "copies", run: insertCopies, required: true},
	{name: "overlap", run: overlap},
	{name: "streams", run: assignStreams, required: true},
}

// constraints say why the table is in its order. A test holds it to them.
var constraints = []struct{ earlier, later, because string }{
	{"cse", "recompute", "it would merge the repeats back"},
	{"dce", "recompute", "dead gradients would keep activations"},
	{"recompute", "fuse", "what is kept decides what can fuse"},
	{"recompute", "pad", "the backward pass shares the padded copies of what is kept"},
	{"pad", "fuse", "a product with an epilogue is left as it is"},
	{"merge-matmul", "fuse-experts", "a gated activation needs both its projections in one product"},
	{"fuse", "merge-matmul", "it looks for sums of products in addends"},
	{"merge-matmul", "sum-in-place", "a product that keeps a running sum cannot be merged"},
	{"sum-in-place", "quantize", "the passes that join products know only those in 16 bits"},
	{"quantize", "order", "it decides what is gathered, and what is kept"},
	{"fuse", "split-matmul", "splits are priced on the real kernels"},
	{"order", "hoist", "it measures the compute between a collective and the edge of its section"},
	{"hoist", "split-matmul", "a collective that leaves its loop needs no pieces"},
	{"split-matmul", "fuse-matmul", "a product with a body cannot be split"},
	{"fuse-matmul", "copies", "its kernel takes fewer strides than an elementwise one"},
	{"order", "bucket", "buckets are made of neighbours"},
	{"split-matmul", "copies", "its slices may need copies"},
	{"copies", "overlap", "the schedule must see every launch"},
	{"overlap", "streams", "it takes a named stream for the user's choice"},
}

// Names lists the passes in order.
func Names() []string {
	names := make([]string, len(table))
	for i, p := range table {
		names[i] = p.name
	}
	return names
}

// index is a pass's position in Names.
func index(name string) (int, error) {
	i := slices.Index(Names(), name)
	if i < 0 {
		return 0, fmt.Errorf("there is no pass %q; the passes are %v", name, Names())
	}
	return i, nil
}

// Validate refuses names that are not passes, and choices that cannot be kept.
func (c *Config) Validate() error {
	for _, name := range slices.Concat(c.Disable, c.Force) {
		i, err := index(name)
		switch {
		case err != nil:
			return err
		case c.disables(name) && table[i].required:
			return fmt.Errorf("pass %s cannot be disabled: lowering needs it", name)
		case c.disables(name) && c.forces(name):
			return fmt.Errorf("pass %s is both disabled and forced", name)
		}
	}
	return nil
}

func (c *Config) disables(name string) bool { return slices.Contains(c.Disable, name) }
func (c *Config) forces(name string) bool   { return slices.Contains(c.Force, name) }

// Run applies passes from up to, but not including, to. Under test it verifies the graph after each.
func Run(g *ir.Graph, c *Config, from, to int) {
	for _, p := range table[from:max(from, to)] {
		if c.disables(p.name) {
			continue
		}
		p.run(g, c)
		if testing.Testing() {
			if err := g.Verify(); err != nil {
				panic(fmt.Sprintf("after %s: %v", p.name, err))
			}
		}
	}
}
