package compile

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/lower"
	"github.com/lockstep-ml/lockstep/passes"
)

// The passes run in three stretches: those that no choice affects, those that settle what must be
// live, and those that spend spare memory on speed.
var (
	recomputePass = slices.Index(passes.Names(), "recompute")
	spendingPass  = slices.Index(passes.Names(), "hoist")
	allPasses     = len(passes.Names())
)

const (
	// An arena is usually larger than the live memory by one part in usualOverhead, and seldom by one in
	// largeOverhead.
	usualOverhead, largeOverhead = 50, 16
	// maxSqueezes is how often the ceiling is lowered before the last resort.
	maxSqueezes = 4
)

// A build finds the fastest form of one program that fits.
type build struct {
	Options
	traced    *ir.Graph
	from      int // the first pass still to run
	rank      int
	transfers ir.Group

	layers int
	// clean and settled are the graph after the first and the second stretch of passes, or nil.
	clean, settled *ir.Graph
	settledFor     passes.Recompute
	retrying       bool

	best *attempt
}

// An attempt is a program that has been through all the passes and lowering.
type attempt struct {
	config  passes.Config
	graph   *ir.Graph
	program *lir.Program
}

func (b *build) fits(a *attempt) bool { return a.program.ArenaBytes <= b.MemoryLimit }

// fit sets best to the attempt with the least recomputation that fits, or else to the one with the most.
func (b *build) fit(config passes.Config) error {
	defer func() { b.clean, b.settled = nil, nil }()
	b.clean = b.run(b.traced.Clone(), &config, 0, recomputePass)
	c := newClimb(b.ladder(config), b.MemoryLimit)
	b.layers = layersOf(c.ladder)
	for next, rung := c.next(); next != stop; next, rung = c.next() {
		config.Recompute = c.ladder[rung].Recompute
		if next == probe {
			c.probed(rung, passes.LivePeak(b.settle(&config)))
			continue
		}
		chosen := config
		if rung > 0 && b.traced.Pipeline == nil {
			// A loop gains little from hoisting, and one that must recompute has a better use for the memory.
			chosen = without(config, "hoist")
		}
		a, err := b.attempt(chosen, c.live[rung], rung == c.top())
		if err != nil {
			return err
		}
		if b.fits(a) || rung == c.top() {
			b.best = a
		}
		if b.fits(a) {
			c.fitted(rung, a.program.ArenaBytes)
		} else {
			c.missed(rung, a.program.ArenaBytes)
		}
	}
	return nil
}

// ladder lists the choices of recomputation, of which there is only one unless the options ask for a search.
func (b *build) ladder(config passes.Config) []passes.Rung {
	if !b.Auto || b.from > recomputePass || slices.Contains(b.Disable, "recompute") {
		return []passes.Rung{{Recompute: passes.Recompute{Mode: b.Recompute}}}
	}
	return passes.Ladder(b.clean, &config)
}

// attempt schedules and lowers one rung under ever lower ceilings, until the arena fits. Below the top of the
// ladder it gives up early, since one more layer's recomputation costs far less than lost overlap. At the top, its
// last resort is to move nothing, and to leave out the passes that take memory.
func (b *build) attempt(config passes.Config, live int64, top bool) (*attempt, error) {
	spare := b.MemoryLimit - live
	if spare < 0 { // It is hopeless, so answer for a device that is large enough.
		config.Ceiling = 2 * live
		return b.lower(config)
	}
	// The passes may well use all that they are allowed, so the arena's overhead comes off first.
	config.Ceiling = b.MemoryLimit - min(b.MemoryLimit/largeOverhead, spare/4)
	for tries := 0; ; tries++ {
		a, err := b.lower(config)
		if err != nil || b.fits(a) || config.Ceiling == 0 || len(a.program.Groups) == 0 {
			return a, err
		}
		excess := max(a.program.ArenaBytes-b.MemoryLimit, spare/8)
		config.Ceiling = min(config.Ceiling, passes.LivePeak(a.graph)) - excess<<tries
		if !top && tries > 0 {
			return a, nil
		}
		if tries == maxSqueezes || config.Ceiling <= 0 {
			config = without(config, "split-matmul", "bucket")
			config.Ceiling = 0
		}
	}
}

// without disables passes, unless they are forced.
func without(config passes.Config, names ...string) passes.Config {
	config.Disable = slices.DeleteFunc(slices.Concat(config.Disable, names), func(name string) bool { return slices.Contains(config.Force, name) })
	return config
}

func (b *build) lower(config passes.Config) (*attempt, error) {
	b.settle(&config)
	g := b.run(b.take(&b.settled), &config, spendingPass, allPasses)
	program, err := lower.Graph(g, b.transfers, b.Target)
	return &attempt{config, g, program}, err
}

// settle returns the graph after the second stretch of passes, with the config's choice of recomputation.
func (b *build) settle(config *passes.Config) *ir.Graph {
	if b.settled != nil && b.settledFor == config.Recompute {
		return b.settled
	}
	b.settled = nil
	if b.clean == nil {
		b.clean, b.retrying = b.run(b.traced.Clone(), config, 0, recomputePass), true
	}
	b.settled, b.settledFor = b.run(b.take(&b.clean), config, recomputePass, spendingPass), config.Recompute
	return b.settled
}

// take gives a kept graph for passes to change. Most jobs fit at the first attempt, so that one uses the graph
// up, and only later ones work on copies.
func (b *build) take(kept **ir.Graph) *ir.Graph {
	if b.retrying {
		return (*kept).Clone()
	}
	g := *kept
	*kept = nil
	return g
}

func (b *build) run(g *ir.Graph, config *passes.Config, from, to int) *ir.Graph {
	passes.Run(g, config, max(from, b.from), to)
	return g
}
