package captured

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A play runs all captured ranks on one clock. A call starts when its captured peers have arrived, and
// ranks that were not captured are taken to keep pace. Collectives share links and cards, and kernels
// share the GPU and slow down beside collectives, by the cost model's rules.
type play struct {
	gpu    *cost.GPU // nil if no task takes time
	actors []*actor
	now    float64
	ready  []*task
	// unmatched are calls whose partners lie past the end of the capture.
	unmatched []*call
	// met hears of each meeting that is complete. An error ends the play.
	met func(*meeting) error
}

// A timeSplit divides a step: a kernel runs, or else a collective does, or else one waits for its peers,
// or else the GPU waits for the host.
type timeSplit struct{ compute, exposed, bubble, host float64 }

func (s timeSplit) total() float64 { return s.compute + s.exposed + s.bubble + s.host }

// newPlay takes each rank's durations, or none.
func (j *Job) newPlay(durations [][]duration, splitPairs bool) *play {
	p := &play{}
	for i, r := range j.Ranks {
		var d []duration
		if durations != nil {
			d = durations[i]
		}
		a := newActor(r, d, splitPairs)
		p.actors, p.ready = append(p.actors, a), append(p.ready, a.tasks[0])
	}
	p.unmatched = j.arrange(p.actors)
	return p
}

// run goes on until every task is done or stuck.
func (p *play) run() error {
	for {
		for i := 0; i < len(p.ready); i++ {
			if err := p.arrive(p.ready[i]); err != nil {
				return err
			}
		}
		p.ready = p.ready[:0]
		var next *actor
		for _, a := range p.actors {
			if len(a.running) > 0 && (next == nil || a.nextEnd < next.nextEnd) {
				next = a
			}
		}
		if next == nil {
			return nil
		}
		p.now = next.nextEnd
		first := slices.MinFunc(next.running, func(t, u *task) int { return cmp.Compare(t.left*t.stretch, u.left*u.stretch) })
		next.catchUp(p.now)
		next.running = slices.DeleteFunc(next.running, func(t *task) bool { return t == first })
		p.finish(first)
		p.share(next)
	}
}

func (p *play) arrive(t *task) error {
	a := t.lane.actor
	t.state, t.arrival, t.absent = arrived, p.now, len(t.meetings)
	if t.absent == 0 {
		p.begin(t)
		return nil
	}
	a.catchUp(p.now)
	a.waiting++
	for _, m := range t.meetings {
		m.arrived++
		if m.arrived < len(m.parties)+len(m.missing) {
			continue
		}
		if p.met != nil {
			if err := p.met(m); err != nil {
				return err
			}
		}
		for _, party := range m.parties {
			party.task.absent--
			if party.task.absent == 0 {
				party.task.lane.actor.catchUp(p.now)
				party.task.lane.actor.waiting--
				p.begin(party.task)
			}
		}
	}
	return nil
}

func (p *play) begin(t *task) {
	a := t.lane.actor
	a.catchUp(p.now)
	t.state, t.start = running, p.now
	if !(t.left > 0) {
		p.finish(t)
		return
	}
	a.running = append(a.running, t)
	p.share(a)
}

func (p *play) finish(t *task) {
	t.state, t.end = done, p.now
	if a := t.lane.actor; t.endsStep {
		a.spent = append(a.spent, timeSplit{})
	}
	for _, follower := range t.followers {
		follower.blockers--
		if follower.blockers == 0 {
			p.ready = append(p.ready, follower)
		}
	}
}

// share sets how much longer each running task takes in its present company.
func (p *play) share(a *actor) {
	var kernels, collectives int
	var demand perf.Use
	for _, t := range a.running {
		if t.lane.kind == streamLane {
			kernels++
		} else if t.lane.onGPU {
			collectives, demand.Link, demand.Card = collectives+1, demand.Link+t.use.Link, demand.Card+t.use.Card
		}
	}
	a.nextEnd = math.Inf(1)
	for _, t := range a.running {
		t.stretch = t.use.Stretch(demand)
		if t.lane.kind == streamLane {
			t.stretch = float64(kernels) * p.gpu.Slowdown(collectives)
		}
		a.nextEnd = min(a.nextEnd, a.now+t.left*t.stretch)
	}
}

// catchUp moves an actor's own clock to the play's.
func (a *actor) catchUp(now float64) {
	elapsed := now - a.now
	if !(elapsed > 0) {
		return
	}
	a.now = now
	var kernel, collective *task
	for _, t := range a.running {
		t.left = max(t.left-elapsed/t.stretch, 0)
		if t.lane.kind == streamLane {
			kernel = t
		} else if t.lane.kind == communicatorLane && collective == nil {
			collective = t
		}
	}
	switch spent := &a.spent[len(a.spent)-1]; {
	case kernel != nil:
		spent.compute += elapsed
	case collective != nil:
		spent.exposed, collective.exposed = spent.exposed+elapsed, collective.exposed+elapsed
	case a.waiting > 0:
		spent.bubble += elapsed
	default:
		spent.host += elapsed
	}
}
