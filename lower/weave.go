package lower

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// holdMargin allows for a moved collective that takes longer than its price, before its memory is used again.
const holdMargin = 1.25

// A weave moves a stage's once-a-step communication into its pipeline. The weights are gathered beside the first
// forward passes, in the order in which those need them, and each gradient is reduced beside the passes that follow
// its last term:
//
//	before:  gather a, gather b, | forward a | forward b | ... | backward b | backward a |, reduce a, reduce b
//	after:   gather a, | gather b, forward a | forward b | ... | backward b | reduce b, backward a |, reduce a
//
// Collectives start in launch order, whatever their communicators, so a run of queued reductions would hold up
// the passes' own collectives until the last of them began. Each is therefore launched where it is expected to
// start. Calls that one runs across are lowered as a single block, so that its events cross them.
type weave struct {
	*timeline
	placed []*outerLaunch // in launch order
	moved  []bool         // by node ID
	// continued marks the calls whose block goes on into the next.
	continued map[int]bool
}

// touches reports whether a call gets a block of its own, or a part of one. Placed must hold nothing from earlier calls.
func (w *weave) touches(call int) bool {
	return w != nil && (w.continued[call-1] || len(w.placed) > 0 && w.placed[0].moment < w.starts[call+1])
}

// A weaver plays the first and last calls on the cost model.
type weaver struct {
	*weave
	clock   *clock
	byDue   []*outerLaunch   // those from before the pipeline
	queues  [][]*outerLaunch // by stream: what is not yet placed, the most urgent first
	running []*outerLaunch   // the placed collectives that still hold their memory
}

// weave returns nil if there is nothing to move.
func (l *lowering) weave() *weave {
	if l.graph.Pipeline == nil || len(l.program.Streams) == 1 {
		return nil
	}
	t := newTimeline(l.memory, l.streamOf)
	outer := l.outerLaunches(t)
	w := &weaver{
		weave:  &weave{timeline: t, moved: make([]bool, len(l.graph.Nodes)), continued: map[int]bool{}},
		clock:  newClock(l.graph, l.streamOf, len(l.program.Streams), l.target.Pricer(0)),
		queues: make([][]*outerLaunch, len(l.program.Streams)),
	}
	t.useBubble(outer)
	slices.SortStableFunc(outer, func(a, b *outerLaunch) int { return cmp.Or(cmp.Compare(a.due, b.due), a.release-b.release) })
	for _, o := range outer {
		if o.due != never {
			w.byDue = append(w.byDue, o)
		}
		if stream := l.streamOf[o.ID]; !o.prepares {
			w.queues[stream] = append(w.queues[stream], o)
		}
	}
	for call := range t.Calls {
		if w.hasWorkBefore(t.starts[call+1]) {
			w.play(call)
		}
	}
	if len(w.placed) == 0 {
		return nil
	}
	return w.weave
}

// useBubble keeps the moved collectives out of the way of other stages. A stage that begins with a receive would wait
// for it anyway, so all that its first call needs is launched ahead of that. A stage that ends with a send has another
// waiting for it, so the gradients that its last pass completes are reduced afterwards.
func (t *timeline) useBubble(outer []*outerLaunch) {
	transfers := func(section int) bool {
		return slices.ContainsFunc(t.launches[t.First+section], (*ir.Node).Transfers)
	}
	last := len(t.Calls) - 1
	waits := transfers(t.Calls[0][0])
	awaited := last > 0 && !slices.ContainsFunc(t.Calls[last], func(section int) bool { return !transfers(section) })
	for _, o := range outer {
		if waits && o.due < t.starts[1] {
			o.due = t.starts[0]
		}
		if awaited && o.release > t.starts[last-1] {
			o.release = t.end()
		}
	}
}

func (w *weaver) hasWorkBefore(moment int) bool {
	return len(w.running) > 0 || len(w.byDue) > 0 ||
		slices.ContainsFunc(w.queues, func(q []*outerLaunch) bool { return len(q) > 0 && q[0].release < moment })
}

// play goes through a call, and puts before each launch what it needs and what can start beside it.
func (w *weaver) play(call int) {
	for moment, n := range w.moments(call) {
		for len(w.byDue) > 0 && (w.byDue[0].placed || w.byDue[0].due <= moment) {
			w.place(w.byDue[0], moment)
			w.byDue = w.byDue[1:]
		}
		for o := w.next(moment, n.Node); o != nil; o = w.next(moment, n.Node) {
			w.place(o, moment)
		}
		w.clock.run(n.Node)
		w.running = slices.DeleteFunc(w.running, func(o *outerLaunch) bool {
			w.last[o.ID] = moment
			return o.end+(holdMargin-1)*w.clock.seconds(o.Node) <= w.clock.now()
		})
	}
	w.continued[call] = len(w.running) > 0
}

// next is a launch that can start by the time that n ends, or by the time that n starts if that is a collective.
// Light work must not make compute wait at all.
func (w *weaver) next(moment int, n *ir.Node) *outerLaunch {
	horizon := w.clock.start(n)
	if n.Op.Class != ir.Collective {
		horizon += w.clock.seconds(n)
	}
	for stream := range w.queues {
		queue := &w.queues[stream]
		for len(*queue) > 0 && (*queue)[0].placed {
			*queue = (*queue)[1:]
		}
		if len(*queue) == 0 || (*queue)[0].release > moment {
			continue
		}
		o := (*queue)[0]
		if start := w.start(o); start <= w.clock.now() || stream != lir.ComputeStream && start <= horizon {
			return o
		}
	}
	return nil
}

func (w *weaver) start(o *outerLaunch) float64 {
	start := w.clock.start(o.Node)
	for _, earlier := range o.after {
		if !earlier.placed && !earlier.prepares {
			return math.Inf(1)
		}
		start = max(start, earlier.end)
	}
	return start
}

// place launches o, after all that must precede it, just before the launch at a moment.
func (w *weaver) place(o *outerLaunch, moment int) {
	if o.placed {
		return
	}
	for _, earlier := range o.after {
		w.place(earlier, moment)
	}
	o.placed, o.moment, o.end = true, moment, w.clock.run(o.Node)
	w.placed, w.moved[o.ID], w.first[o.ID], w.last[o.ID] = append(w.placed, o), true, moment, moment
	if o.Op.Class == ir.Collective {
		w.running = append(w.running, o)
	}
}

// A clock times launches as they are made, each at its price and with its peers always ready.
type clock struct {
	pricer    *cost.Pricer
	streamOf  []int
	prices    []float64 // by node ID; 0 until it is asked for
	madeAt    []float64 // by the ID of a base value
	free      []float64 // by stream
	lastStart float64   // of the latest collective
}

func newClock(g *ir.Graph, streamOf []int, streams int, pricer *cost.Pricer) *clock {
	return &clock{
		pricer: pricer, streamOf: streamOf,
		prices: make([]float64, len(g.Nodes)), madeAt: make([]float64, g.Values), free: make([]float64, streams),
	}
}

func (c *clock) now() float64 { return c.free[lir.ComputeStream] }

func (c *clock) seconds(n *ir.Node) float64 {
	if c.prices[n.ID] == 0 {
		c.prices[n.ID] = c.pricer.Seconds(n)
	}
	return c.prices[n.ID]
}

// start is when n would start if it were launched next.
func (c *clock) start(n *ir.Node) float64 {
	start := c.free[c.streamOf[n.ID]]
	if n.Op.Class == ir.Collective {
		start = max(start, c.lastStart)
	}
	for _, v := range n.In {
		start = max(start, c.madeAt[v.Base().ID])
	}
	return start
}

// run launches n, and returns when it ends.
func (c *clock) run(n *ir.Node) float64 {
	start := c.start(n)
	end := start + c.seconds(n)
	if n.Op.Class == ir.Collective {
		c.lastStart = start
	}
	c.free[c.streamOf[n.ID]] = end
	for _, v := range n.Out {
		c.madeAt[v.ID] = end
	}
	return end
}
