package plan

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/passes"
)

// Limits on a problem.
const (
	MaxRanks  = 1 << 17
	MaxLayers = 1 << 10
	MaxBatch  = 1 << 30
	// maxCandidates bounds the layouts that are scored, schedules apart.
	maxCandidates = 1 << 20
)

const (
	// sampleBudget bounds the work of sampling. Work is counted in traced nodes, never by a clock, so that the
	// answer is the same everywhere.
	sampleBudget = 120_000
	// shortlisted is how many candidates are wanted for the finals.
	shortlisted = 16
	// maxFailures is how often a split may fail to trace before it is given up.
	maxFailures = 3
	// halvingCost is what halving a layer's work is taken to cost until a sample tells, so that coarse splits are
	// tried first.
	halvingCost = 0.02
)

// A Problem is a model, a batch and a kind of cluster.
type Problem struct {
	Batch, Seq, Layers int
	// WeightBytes and GradientBytes are the widths of an element as it travels.
	WeightBytes, GradientBytes float64

	Target         cost.Target
	MemoryLimit    int64
	Disable, Force []string

	// Held fixes each of its sizes that is not 0. Its recomputation is the one to begin with.
	Held                        Layout
	HoldSchedule, HoldRecompute bool
	// Allow, unless nil, rules layouts out before any is compiled.
	Allow func(Layout) bool
	// OnlyThisSize spares the search for a cluster that is large enough, when nothing fits.
	OnlyThisSize bool

	// Trace traces the model with a batch and a depth that may not be the problem's.
	Trace func(l Layout, batch, layers int) (*ir.Job, error)
	// Judge compiles and simulates a whole job. Calls may overlap.
	Judge    func(Layout, *ir.Job) (Outcome, error)
	Progress func(string)
}

// A candidate is the layouts that differ only in their pipeline's schedule, and so share their samples.
type candidate struct {
	Layout
	sampled []*sample // by rung, or nil until it has one
	best    prediction
	order   int // breaks ties
}

type splitRung struct {
	split
	rung int
}

type search struct {
	*Problem
	// ladder is the modes of recomputation to choose from, the fastest first. A rung is an index into it.
	ladder      []passes.Mode
	one         map[passes.Mode]sample // one sequence on one rank
	placements  map[[2]int]cost.Placement
	assignments map[[2]int]assignment
	outlines    map[split]outline
	// pipelineRefusal says why the model cannot be a pipeline. One that can may be as long a one as its layers allow.
	pipelineRefusal func() error

	ranks int
	// slowdown is, for each split that was sampled, the least ratio of its time to the guess.
	slowdown map[split]float64
	kept     map[splitRung]float64 // what a layer keeps for each sequence
	failures map[split]int
	refusal  error // the first
}

// oneRank is the layout from whose samples all the guesses are scaled.
var oneRank = Layout{Mesh: Mesh{1, 1, 1, 1, 1, 1}, MicroBatch: 1, ZeRO: 3, Interleave: 1}

func (p *Problem) start() (*search, error) {
	switch {
	case p.Batch < 1 || p.Batch > MaxBatch || p.Seq < 1:
		return nil, fmt.Errorf("the batch (%d) must be from 1 to %d, and the sequence length (%d) positive", p.Batch, MaxBatch, p.Seq)
	case p.Layers < 1 || p.Layers > MaxLayers:
		return nil, fmt.Errorf("the model must have from 1 to %d layers, not %d", MaxLayers, p.Layers)
	}
	if err := (&passes.Config{Disable: p.Disable, Force: p.Force}).Validate(); err != nil {
		return nil, err
	}
	s := &search{
		Problem: p, ladder: []passes.Mode{p.Held.Recompute}, one: map[passes.Mode]sample{},
		placements: map[[2]int]cost.Placement{}, assignments: map[[2]int]assignment{}, outlines: map[split]outline{},
	}
	s.pipelineRefusal = sync.OnceValue(func() error {
		l := oneRank
		l.Mesh[pp] = 2
		_, err := p.Trace(l, 2, min(2, p.Layers))
		return err
	})
	if p.Held.Auto {
		s.ladder = []passes.Mode{passes.None, passes.Light, passes.Selective, passes.Full}
	}
	for _, mode := range slices.Compact(append(slices.Clone(s.ladder), passes.Full)) {
		one, _, err := p.sample(oneRank, 1, mode)
		if err != nil {
			return nil, err
		}
		s.one[mode] = one
	}
	return s, nil
}

// Best ranks layouts that fit on so many ranks. If it finds none, it returns a number of ranks
// that is enough, or 0.
func (p *Problem) Best(ctx context.Context, ranks int) (ranked []Outcome, enough int, err error) {
	if ranks < 1 || ranks > MaxRanks {
		return nil, 0, fmt.Errorf("the number of GPUs must be from 1 to %d, not %d", MaxRanks, ranks)
	}
	s, err := p.start()
	if err != nil {
		return nil, 0, err
	}
	// If the model refuses all that might fit, the want of memory may still be the cause.
	ranked, err = s.run(ctx, ranks, false)
	if len(ranked) > 0 || p.OnlyThisSize || err != nil && !errors.Is(err, s.refusal) {
		return withoutVainRecomputation(ranked), 0, err
	}
	for _, more := range larger(ranks) {
		ranked, err := s.run(ctx, more, true)
		if len(ranked) > 0 {
			return nil, more, nil
		} else if _, ok := errors.AsType[impossible](err); err != nil && !ok {
			return nil, 0, err
		}
	}
	return nil, 0, err
}

// withoutVainRecomputation drops a layout that was tried again with more recomputation, unless that made it faster.
// It may be the very program that auto chose.
func withoutVainRecomputation(ranked []Outcome) []Outcome {
	listed := map[Layout]bool{}
	return slices.DeleteFunc(ranked, func(o Outcome) bool {
		l := o.Layout
		l.Auto, l.Recompute = false, passes.None
		vain := listed[l] && !o.Auto
		listed[l] = true
		return vain
	})
}

// larger lists the doublings of a cluster, and the powers of two between them.
func larger(ranks int) (sizes []int) {
	for power := 1; power <= MaxRanks; power *= 2 {
		sizes = append(sizes, power, power*ranks)
	}
	slices.Sort(sizes)
	return slices.DeleteFunc(slices.Compact(sizes), func(size int) bool { return size <= ranks || size > MaxRanks })
}

// impossible says that no layout exists, whatever the memory.
type impossible struct{ error }

func (i impossible) Unwrap() error { return i.error }

func (s *search) unsuited() error {
	return impossible{fmt.Errorf("no layout of %d GPUs that might fit suits the model; for one, %w", s.ranks, s.refusal)}
}

// run searches one size of cluster. In a hurry it is content with any layout that fits.
func (s *search) run(ctx context.Context, ranks int, hurry bool) ([]Outcome, error) {
	s.ranks, s.refusal = ranks, nil
	s.slowdown, s.kept, s.failures = map[split]float64{}, map[splitRung]float64{}, map[split]int{}
	open, err := s.candidates(ctx)
	if err != nil {
		return nil, err
	}
	wanted, budget := shortlisted, sampleBudget
	if hurry {
		wanted, budget = wanted/4, budget/4
	}
	shortlist, err := s.shortlist(ctx, open, wanted, budget)
	if err != nil {
		return nil, err
	}
	if s.refusal != nil && len(s.slowdown) == 0 {
		return nil, s.unsuited()
	}
	return s.runFinals(ctx, shortlist, hurry)
}

// candidates is the first level of the search. It queues the layouts that might fit, each by a bound on its step.
func (s *search) candidates(ctx context.Context) (open queue, err error) {
	exist, scored := false, 0
	for _, mesh := range s.meshes(s.ranks) {
		layouts := s.unscheduled(mesh)
		if len(layouts) == 0 {
			continue
		}
		exist = true
		if refusal := s.refuses(mesh); refusal != nil {
			if s.refusal == nil && slices.ContainsFunc(layouts, func(l Layout) bool { return !math.IsInf(s.bound(l), 1) }) {
				s.refusal = refusal
			}
			continue
		}
		for _, l := range layouts {
			scored++
			if bound := s.bound(l); !math.IsInf(bound, 1) {
				open = append(open, &candidate{Layout: l, best: prediction{seconds: bound}, order: scored})
			}
		}
		if scored > maxCandidates {
			return nil, impossible{fmt.Errorf("there are over %d layouts of %d GPUs; fix some of the mesh", maxCandidates, s.ranks)}
		}
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
	if !exist {
		return nil, impossible{fmt.Errorf("no layout of %d GPUs divides a batch of %d and keeps to what is fixed", s.ranks, s.Batch)}
	}
	s.Progress(fmt.Sprintf("%d GPUs: the weights fit in %d of %d layouts, schedules apart", s.ranks, len(open), scored))
	return open, nil
}

// expectedSlowdown is how much longer than the guess a split's layer takes. A finer split costs no less than one
// that divides it.
func (s *search) expectedSlowdown(own split) float64 {
	if slowdown, sampled := s.slowdown[own]; sampled {
		return slowdown
	}
	slowdown := 1 + halvingCost*math.Log2(float64(own[0]*own[1]*own[2]))
	for other, theirs := range s.slowdown {
		if other.divides(own) {
			slowdown = max(slowdown, theirs)
		}
	}
	return slowdown
}

// rungs are a candidate's samples, with guesses for those not taken.
func (s *search) rungs(c *candidate) []sample {
	rungs, slowdown := make([]sample, len(s.ladder)), s.expectedSlowdown(c.split())
	guess := s.guesser(c.Layout, s.outline(c.split()))
	for i, mode := range s.ladder {
		rungs[i] = guess(mode)
		rungs[i].layer.seconds *= slowdown
		if kept, known := s.kept[splitRung{c.split(), i}]; known {
			rungs[i].layer.kept = kept * float64(c.MicroBatch)
		}
	}
	if c.sampled == nil {
		return rungs
	}
	// A rung with no sample differs from the nearest that has one by as much as their guesses do.
	guesses, nearest := slices.Clone(rungs), slices.IndexFunc(c.sampled, func(s *sample) bool { return s != nil })
	for i := range rungs {
		if c.sampled[i] != nil {
			nearest = i
		}
		rungs[i].layer = c.sampled[nearest].layer.plus(1, guesses[i].layer.plus(-1, guesses[nearest].layer))
		rungs[i].ends = c.sampled[nearest].ends
	}
	return rungs
}

// bound is a step that no schedule of a layout beats: that with no bubble and the least recomputation.
// It is infinite if a stage's share of the weights alone is too large.
func (s *search) bound(l Layout) float64 {
	guess := s.guesser(l, s.roughOutline(l.Mesh))
	g, layers, stages := guess(s.ladder[0]), float64(s.Layers), float64(l.Mesh[pp])
	if (layers*g.layer.static+g.ends.static)/stages > float64(s.MemoryLimit) {
		return math.Inf(1)
	}
	return (layers*g.layer.seconds + g.ends.seconds) / stages
}

// score finds a candidate's best schedule by what is known so far.
func (s *search) score(c *candidate) {
	rungs := s.rungs(c)
	c.best = prediction{seconds: math.Inf(1)}
	for _, l := range s.schedules(c.Layout) {
		if p := s.predict(l, rungs, 1); p.seconds < c.best.seconds {
			c.best = p
		}
	}
}

// unsampled is a rung that a candidate's prediction needs a sample of, or -1.
func (s *search) unsampled(c *candidate) int {
	for rung := c.best.highest; rung >= c.best.lowest; rung-- {
		if _, known := s.kept[splitRung{c.split(), rung}]; !known || rung == c.best.highest && (c.sampled == nil || c.sampled[rung] == nil) {
			return rung
		}
	}
	return -1
}

// shortlist is the second level of the search. It samples whichever candidate looks best, until enough of those
// that look best rest on samples alone.
func (s *search) shortlist(ctx context.Context, open queue, wanted, budget int) (list []*candidate, err error) {
	heap.Init(&open)
	taken, spent := 0, 0
	for len(open) > 0 && len(list) < wanted && spent < budget && ctx.Err() == nil {
		c := open[0]
		before := c.best.seconds
		s.score(c)
		hopeless := s.failures[c.split()] >= maxFailures && s.slowdown[c.split()] == 0
		if hopeless || math.IsInf(c.best.seconds, 1) {
			heap.Pop(&open)
			continue
		}
		if c.best.seconds > before {
			heap.Fix(&open, 0)
			continue
		}
		rung := s.unsampled(c)
		if rung < 0 {
			list = append(list, heap.Pop(&open).(*candidate))
			continue
		}
		nodes, err := s.takeSample(c, rung)
		spent += nodes
		if err != nil {
			s.failures[c.split()]++
			s.refusal = cmp.Or(s.refusal, err)
			heap.Pop(&open)
			continue
		}
		taken++
		if taken%8 == 0 {
			s.Progress(fmt.Sprintf("compiled %d samples of a few layers", taken))
		}
	}
	for _, c := range open {
		if c.sampled != nil {
			list = append(list, c)
		}
	}
	// If the budget went on candidates that turned out not to fit, the next best still get their chance.
	for len(list) < wanted && len(open) > 0 && spent >= budget {
		c := heap.Pop(&open).(*candidate)
		if c.sampled == nil && s.slowdown[c.split()] > 0 {
			list = append(list, c)
		}
	}
	return list, ctx.Err()
}

// takeSample samples one rung of a candidate, and learns from that about all the others with its split.
func (s *search) takeSample(c *candidate, rung int) (nodes int, err error) {
	got, nodes, err := s.sample(c.Layout, s.Batch, s.ladder[rung])
	if err != nil {
		return nodes, err
	}
	if c.sampled == nil {
		c.sampled = make([]*sample, len(s.ladder))
	}
	c.sampled[rung] = &got
	guess := s.guesser(c.Layout, s.outline(c.split()))
	slowdown := got.layer.seconds / guess(s.ladder[rung]).layer.seconds
	s.slowdown[c.split()] = min(slowdown, cmp.Or(s.slowdown[c.split()], slowdown))
	s.kept[splitRung{c.split(), rung}] = got.layer.kept / float64(c.MicroBatch)
	return nodes, nil
}

// A queue is a heap of candidates, the fastest first.
type queue []*candidate

func (q queue) Len() int      { return len(q) }
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q queue) Less(i, j int) bool {
	a, b := q[i], q[j]
	return a.best.seconds < b.best.seconds || a.best.seconds == b.best.seconds && a.order < b.order
}
func (q *queue) Push(c any) { *q = append(*q, c.(*candidate)) }
func (q *queue) Pop() any {
	c := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return c
}
