package captured

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/perf"
	"github.com/lockstep-ml/lockstep/internal/torchcost"
)

// A Simulation is the last whole step of a job. The steps before it are played too, so that the host
// is as far ahead, and a pipeline as full, as in a steady run.
type Simulation struct {
	Seconds float64
	Ranks   []*Step
	// Assumes lists what the figures rest on, each as a clause.
	Assumes []string
}

// A Step is one captured rank's part in the simulated step.
type Step struct {
	Rank int
	// These four add up to the rank's step. HostSeconds is the time in which the GPU waits for launches.
	ComputeSeconds, ExposedSeconds, BubbleSeconds, HostSeconds float64
	// CommSeconds sums the collectives' durations.
	CommSeconds, Flops float64
	// Parameters counts what the rank's optimizers train. A DTensor counts whole.
	Parameters int64
	// ReserveBytes is what CUDA and NCCL take beside the peak.
	ReserveBytes int64
	Peak         Peak
	Traffic      []perf.Traffic
	// These three are sorted, the longest first.
	Exposures []Exposure
	Classes   []Total
	Guessed   []Total

	actor      *actor
	segments   []segment
	index      int // of the priced segment
	start, end float64
}

// An Exposure sums the waits for the calls that one line makes.
type Exposure struct {
	Op, Group, Source string
	// Via is the library function that made the calls.
	Via     string
	Phase   ir.Phase
	Because string // why they are not hidden
	Count   int64
	Seconds float64
}

// A Total sums the kernels of one class, or of one op.
type Total struct {
	Name    string
	Count   int64
	Seconds float64
}

// Simulate checks the job, and then prices it. A refusal is a *fault.Report.
func (j *Job) Simulate(target cost.Target) (*Simulation, error) {
	proof, err := j.Check()
	if err != nil {
		return nil, err
	}
	sim, durations := &Simulation{Assumes: j.assumptions()}, make([][]duration, len(j.Ranks))
	for i, r := range j.Ranks {
		s := &Step{Rank: r.Number, index: max(min(j.Steps(), len(r.steps))-1, 0), ReserveBytes: target.Reserve(r.communicators(target)...)}
		s.segments, durations[i] = r.price(target)
		sim.Ranks = append(sim.Ranks, s)
	}
	p := j.newPlay(durations, proof.splitPairs)
	p.gpu = &target.GPU
	if err := p.run(); err != nil {
		return nil, err
	}
	for i, s := range sim.Ranks {
		s.actor = p.actors[i]
		s.summarize()
		if len(s.actor.rank.steps) > 0 || j.Steps() == 0 {
			sim.Seconds = max(sim.Seconds, s.end-s.start)
		}
	}
	return sim, nil
}

func (j *Job) assumptions() (clauses []string) {
	steps, first := j.Steps(), j.Ranks[0]
	switch {
	case steps == 0:
		clauses = append(clauses, "the whole run is one step, since no optimizer stepped")
	case steps == 1:
		clauses = append(clauses, "the first step, with the script's set-up, is like the others, since no other was captured")
	case len(first.steps) > 0 && first.steps[0].By != "optimizer":
		clauses = append(clauses, "a step is one backward pass, since the script has no torch.optim optimizer")
	}
	if len(j.Ranks) < j.World {
		clauses = append(clauses, fmt.Sprintf("the ranks that were not captured keep pace with %s", fault.RankNames(j.Numbers())))
	}
	if !slices.ContainsFunc(j.Ranks, func(r *Rank) bool { return len(r.storages) > 0 }) {
		clauses = append(clauses, "work on the CPU takes no time, and this script put nothing on the GPU")
	}
	if slices.ContainsFunc(j.Ranks, func(r *Rank) bool { return slices.ContainsFunc(r.groups, func(g *group) bool { return !g.nccl() }) }) {
		clauses = append(clauses, "gloo's calls are as fast as NCCL's")
	}
	if lines := j.guessedAt(sizedBy); len(lines) > 0 {
		clauses = append(clauses, "guessed values gave the true sizes at "+joinLines(lines))
	}
	if clause := j.unevenSteps(); clause != "" {
		clauses = append(clauses, clause)
	}
	for _, note := range j.notes() {
		clauses = append(clauses, "this makes no difference: "+note)
	}
	return append(clauses, "loading data, and the script's own Python, never hold up the GPU")
}

// unevenSteps tells of a priced step whose ops differ in number, by over a tenth, from those of the step before.
// The first step holds the set-up, so it is never compared.
func (j *Job) unevenSteps() string {
	for _, r := range j.Ranks {
		steps, bounds := min(j.Steps(), len(r.steps)), r.bounds()
		if steps < 3 {
			continue
		}
		last, before := bounds[steps]-bounds[steps-1], bounds[steps-1]-bounds[steps-2]
		if 10*max(last, before) > 11*min(last, before) {
			return fmt.Sprintf("step %d is typical, though rank %d runs %d ops in it and %d in the one before; "+
				"if it evaluates or saves, capture with other --steps", steps, r.Number, last, before)
		}
	}
	return ""
}

// priced reports whether a task is an op or a call of the priced step.
func (s *Step) priced(t *task) bool {
	segment := s.segments[s.index]
	return t.run >= segment.first && t.run < segment.first+len(segment.Prices)
}

func (s *Step) price(t *task) torchcost.Price {
	segment := s.segments[s.index]
	return segment.Prices[t.run-segment.first]
}

func (s *Step) summarize() {
	r, spent := s.actor.rank, s.actor.spent[s.index]
	s.ComputeSeconds, s.ExposedSeconds, s.BubbleSeconds, s.HostSeconds = spent.compute, spent.exposed, spent.bubble, spent.host
	for _, earlier := range s.actor.spent[:s.index] {
		s.start += earlier.total()
	}
	s.end, s.Peak = s.start+spent.total(), r.peak(s.segments)
	if len(r.steps) > 0 {
		s.Parameters = r.steps[s.index].Parameters
	}
	classes, guessed, exposures := map[string]*Total{}, map[string]*Total{}, map[Exposure]*Exposure{}
	add := func(totals map[string]*Total, name string, seconds float64) {
		totals[name] = cmp.Or(totals[name], &Total{Name: name})
		totals[name].Count++
		totals[name].Seconds += seconds
	}
	for _, t := range s.actor.tasks {
		switch {
		case !s.priced(t) || t.lane.kind == hostLane:
		case t.call != nil:
			s.count(t.call)
			s.CommSeconds += t.end - t.start
			if t.exposed > 0 {
				key := t.exposure()
				exposures[key] = cmp.Or(exposures[key], new(key))
				exposures[key].Count++
				exposures[key].Seconds += t.exposed
			}
		default:
			price := s.price(t)
			s.Flops += price.Flops
			if price.Seconds > 0 {
				add(classes, cmp.Or(string(price.Class), "other"), price.Seconds)
			}
			if price.Guessed {
				add(guessed, r.ops[r.runs[t.run].op].Name, price.Seconds)
			}
		}
	}
	longest := func(a, b Total) int { return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(a.Name, b.Name)) }
	s.Classes, s.Guessed = sortedValues(classes, longest), sortedValues(guessed, longest)
	s.Exposures = sortedValues(exposures, func(a, b Exposure) int {
		return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(fmt.Sprint(a), fmt.Sprint(b)))
	})
}

func sortedValues[K comparable, V any](m map[K]*V, compare func(a, b V) int) (values []V) {
	for _, v := range m {
		values = append(values, *v)
	}
	slices.SortFunc(values, compare)
	return values
}

func (s *Step) count(c *call) {
	add := func(op callOp, group string, bytes int64) {
		i := slices.IndexFunc(s.Traffic, func(t perf.Traffic) bool { return t.Op == string(op) && t.Group == group })
		if i < 0 {
			i, s.Traffic = len(s.Traffic), append(s.Traffic, perf.Traffic{Op: string(op), Group: group})
		}
		s.Traffic[i].Count++
		s.Traffic[i].Bytes += bytes
	}
	switch {
	case c.Op == barrier: // which NCCL runs as an all-reduce
		add(allReduce, c.group.name(), 0)
	case !c.Op.transfers():
		add(c.Op, c.group.name(), c.volume())
	}
	for _, t := range c.Transfers {
		op := recv
		if t.Send {
			op = send
		}
		add(op, fmt.Sprintf("[%d]", t.Peer), t.bytes())
	}
}

func (t *task) exposure() Exposure {
	c := t.call
	e := Exposure{Op: string(c.Op), Group: c.group.name(), Source: c.place().line(), Via: c.place().Via}
	if c.Backward {
		e.Phase = ir.Backward
	}
	switch {
	case t.previous != nil && t.previous.call != nil && t.previous.end == t.arrival:
		e.Because = "it queues behind the group's earlier calls"
	case t.exposed < 0.9*(t.end-t.start):
		e.Because = "it takes longer than the kernels that run beside it"
	default:
		e.Because = "no kernel is launched between the call and the wait for it"
	}
	return e
}
