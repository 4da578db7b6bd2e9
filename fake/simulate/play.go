package simulate

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A launch is a kernel or a collective in a block.
type launch struct {
	instr      *lir.Instr
	after      []int    // the launches on other streams that it waits for
	previous   int      // the launch before it on its stream, or -1
	turn       int      // for a collective, the one launched before it, or -1
	left       float64  // seconds, if it ran alone
	use        perf.Use // as shares of its duration
	stretch    float64  // how much longer it takes in its present company
	start, end float64
	started    bool
	done       bool
	exposed    float64
}

// A play is one run of a block. Collectives start in launch order, as NCCL has them, and share
// links and cards. Kernels share the GPU with one another, and slow down beside collectives.
type play struct {
	gpu      cost.GPU
	streams  []string
	launches []launch
	queues   [][]int // by stream: the launches still to end
	final    []int   // what the block's end waits for
	now      float64
}

func newPlay(p *lir.Program, instrs []lir.Instr, pricer *cost.Pricer) *play {
	s := &play{gpu: pricer.GPU, streams: p.Streams, queues: make([][]int, len(p.Streams)), launches: make([]launch, 0, len(instrs))}
	pending, marks := make([][]int, len(p.Streams)), map[int]int{}
	last, turn := slices.Repeat([]int{-1}, len(p.Streams)), -1
	for i := range instrs {
		switch in := &instrs[i]; in.Kind {
		case lir.Record:
			marks[in.Event] = last[in.Stream]
		case lir.Wait:
			if marks[in.Event] >= 0 {
				pending[in.Stream] = append(pending[in.Stream], marks[in.Event])
			}
		default:
			l := launch{instr: in, after: pending[in.Stream], previous: last[in.Stream], turn: -1, left: pricer.InstrSeconds(in)}
			if last[in.Stream], pending[in.Stream] = len(s.launches), nil; in.Kind == lir.Communicate {
				l.turn, turn, l.use = turn, len(s.launches), pricer.Shares(in.Node, l.left)
			}
			s.queues[in.Stream], s.launches = append(s.queues[in.Stream], len(s.launches)), append(s.launches, l)
		}
	}
	s.final = pending[lir.ComputeStream]
	if pricer.Framework == nil {
		s.joinBatches(instrs)
	}
	return s
}

// joinBatches charges one launch for the kernels that the GPU launches as one.
func (s *play) joinBatches(instrs []lir.Instr) {
	next := 0
	for _, batch := range lir.Batches(instrs) {
		if kind := batch[0].Kind; kind == lir.Record || kind == lir.Wait {
			continue
		}
		for i := 1; i < len(batch); i++ {
			s.launches[next+i].left -= s.gpu.KernelLatency
		}
		next += len(batch)
	}
}

// run returns the block's duration.
func (s *play) run() float64 {
	var running []*launch
	for {
		for changed := true; changed; {
			changed = false
			for _, queue := range s.queues {
				if len(queue) > 0 && s.mayStart(&s.launches[queue[0]]) {
					l := &s.launches[queue[0]]
					l.started, l.start, running, changed = true, s.now, append(running, l), true
				}
			}
		}
		if len(running) == 0 {
			return s.now
		}
		s.advance(running)
		running = slices.DeleteFunc(running, func(l *launch) bool { return l.done })
	}
}

func (s *play) mayStart(l *launch) bool {
	return !l.started && (l.turn < 0 || s.launches[l.turn].started) && s.unfinished(l.after) < 0
}

func (s *play) unfinished(launches []int) int {
	if i := slices.IndexFunc(launches, func(i int) bool { return !s.launches[i].done }); i >= 0 {
		return launches[i]
	}
	return -1
}

// advance moves to the moment when the next running launch ends.
func (s *play) advance(running []*launch) {
	var collectives int
	var demand perf.Use
	for _, l := range running {
		if l.instr.Kind == lir.Communicate {
			collectives, demand.Link, demand.Card = collectives+1, demand.Link+l.use.Link, demand.Card+l.use.Card
		}
	}
	kernels := len(running) - collectives
	elapsed := math.Inf(1)
	for _, l := range running {
		if l.stretch = l.use.Stretch(demand); l.instr.Kind == lir.Launch {
			l.stretch = float64(kernels) * s.gpu.Slowdown(collectives)
		}
		elapsed = min(elapsed, l.left*l.stretch)
	}
	if kernels == 0 {
		s.awaited(running).exposed += elapsed
	}
	s.now += elapsed
	for _, l := range running {
		if l.left*l.stretch <= elapsed {
			l.done, l.end, s.queues[l.instr.Stream] = true, s.now, s.queues[l.instr.Stream][1:]
		}
		l.left -= elapsed / l.stretch
	}
}

// awaited is the collective that idle compute is waiting for, whether or not it has started.
func (s *play) awaited(running []*launch) *launch {
	after := s.final
	if queue := s.queues[lir.ComputeStream]; len(queue) > 0 {
		next := &s.launches[queue[0]]
		if after = next.after; next.instr.Kind == lir.Communicate {
			return next
		}
	}
	if i := s.unfinished(after); i >= 0 && s.launches[i].instr.Kind == lir.Communicate {
		return &s.launches[i]
	}
	return running[0]
}

// whyExposed says, after the run, what kept a collective from being hidden.
func (s *play) whyExposed(i int) string {
	l := &s.launches[i]
	isWork := func(other launch) bool { return other.instr.Node.Flops() > 0 }
	switch {
	case l.instr.Stream == lir.ComputeStream:
		return "it runs on the compute stream: overlap is off, or it is pinned there"
	case l.instr.Node.Transfers() && l.instr.Node.Trip > 0 && !slices.ContainsFunc(s.launches[:i], isWork):
		return "the schedule has no other work for the stage until this has arrived or left"
	case !slices.ContainsFunc(s.launches[:i], isWork):
		return "no matmul comes before it to run beside"
	case !slices.ContainsFunc(s.launches[i:], func(o launch) bool { return isWork(o) && o.start >= l.end }):
		return "no matmul is left to run beside it"
	case l.previous >= 0 && s.launches[l.previous].end == l.start:
		return "it queues behind other collectives on stream \"" + s.streams[l.instr.Stream] + "\""
	case l.turn >= 0 && s.launches[l.turn].start == l.start:
		return "it waits its turn in the launch order of another communicator"
	}
	for _, j := range l.after {
		if from := &s.launches[j]; from.end == l.start && (!feeds(from.instr, l.instr) || readsOnlyState(from.instr.Node)) {
			return "memory allows it to start no earlier"
		}
	}
	return "its operand is ready only just before its result is needed, with too little independent work between"
}

func feeds(from, to *lir.Instr) bool {
	return slices.ContainsFunc(from.Out, func(o lir.Operand) bool {
		written := o.Span()
		return slices.ContainsFunc(to.In, func(o lir.Operand) bool { return o.Offset < written.End() && written.Offset < o.Span().End() })
	})
}

func readsOnlyState(n *ir.Node) bool {
	return !slices.ContainsFunc(n.In, func(v *ir.Value) bool { return v.Base().Node.Op != ir.State })
}
