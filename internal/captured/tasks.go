package captured

import (
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A task is something that takes its turn on a lane.
type task struct {
	lane *lane
	// run is the index of the op or call, or -1 for a task that only marks a point.
	run      int
	call     *call
	endsStep bool
	after    []*task // on other lanes
	meetings []*meeting

	followers []*task
	blockers  int     // tasks that must end first, the one before it on its lane included
	previous  *task   // on its lane
	absent    int     // meetings that still lack someone
	left      float64 // seconds, if it ran alone
	use       perf.Use
	stretch   float64
	state     taskState

	arrival, start, end float64
	exposed             float64 // seconds in which it ran and no kernel did
}

type taskState uint8

const (
	queued  taskState = iota
	arrived           // it waits only for its peers
	running
	done
)

type laneKind uint8

const (
	hostLane laneKind = iota
	streamLane
	communicatorLane
)

// A lane runs its tasks one at a time, in order.
type lane struct {
	actor   *actor
	kind    laneKind
	name    string
	index   int
	onGPU   bool
	last    *task
	pending []*task // what its next task must wait for
}

// A laneKey names a stream, or the queue of a communicator.
type laneKey struct {
	stream    int
	group     *group
	peer, tag int
	receives  bool
}

// An actor is one captured rank in a play.
type actor struct {
	rank  *Rank
	host  *lane
	lanes []*lane
	tasks []*task // in launch order
	byKey map[laneKey]*lane
	// splitPairs lets sends to a peer pass receives from it, as they do on gloo.
	splitPairs bool

	now, nextEnd float64
	running      []*task
	waiting      int // tasks that have arrived
	// spent says where the time went, by step.
	spent []timeSplit
}

// A duration is what an op or a call takes on the host, and then on the GPU.
type duration struct {
	host, device float64
	use          perf.Use
}

// newActor makes a rank's actions into tasks. Durations are by run.
func newActor(r *Rank, durations []duration, splitPairs bool) *actor {
	a := &actor{rank: r, byKey: map[laneKey]*lane{}, splitPairs: splitPairs, spent: []timeSplit{{}}}
	a.host = a.newLane(hostLane, "host", false)
	a.stream(0)
	a.add(a.host, -1, 0)
	events := make([]*task, 0, r.events)
	for _, x := range r.actions {
		switch x.kind {
		case launch:
			var d duration
			if durations != nil {
				d = durations[x.index]
			}
			if t := a.launch(x.index, d); t != nil {
				events = append(events, t)
			}
		case recordEvent:
			events = append(events, a.add(a.stream(x.stream), -1, 0))
		case waitEvent:
			s := a.stream(x.stream)
			s.pending = append(s.pending, events[x.index])
		case syncEvent:
			a.host.pending = append(a.host.pending, events[x.index])
			a.add(a.host, -1, 0)
		case syncDevice:
			a.drain()
		case endStep:
			a.add(a.stream(x.stream), -1, 0).endsStep = true
		}
	}
	return a
}

// launch adds the tasks of a run, and returns that of a call.
func (a *actor) launch(index int, d duration) *task {
	x := &a.rank.runs[index]
	if d.host > 0 {
		a.add(a.host, index, d.host)
	}
	if x.call == nil {
		if !a.rank.ops[x.op].View {
			a.add(a.stream(x.stream), index, d.device)
		}
		return nil
	}
	l := a.communicator(x.call)
	if x.call.onGPU() {
		l.pending = append(l.pending, a.add(a.stream(x.stream), -1, 0))
	}
	t := a.add(l, index, d.device)
	t.call, t.use = x.call, d.use
	return t
}

func (c *call) onGPU() bool {
	read, written := c.buffers()
	return c.group.nccl() || len(read) > 0 && read[0].Storage != onHost || len(written) > 0 && written[0].Storage != onHost
}

func (a *actor) drain() {
	for _, l := range a.lanes {
		if l.onGPU {
			a.host.pending = append(a.host.pending, a.add(l, -1, 0))
		}
	}
	a.add(a.host, -1, 0)
}

// add queues a task. Nothing runs before the host has come far enough to launch it.
func (a *actor) add(l *lane, run int, seconds float64) *task {
	t := &task{lane: l, run: run, left: seconds, previous: l.last, after: l.pending}
	if l != a.host {
		t.after = append(t.after, a.host.last)
	}
	for _, before := range t.after {
		before.followers = append(before.followers, t)
	}
	t.blockers = len(t.after)
	if t.previous != nil {
		t.previous.followers = append(t.previous.followers, t)
		t.blockers++
	}
	l.last, l.pending, a.tasks = t, nil, append(a.tasks, t)
	return t
}

func (a *actor) newLane(kind laneKind, name string, onGPU bool) *lane {
	l := &lane{actor: a, kind: kind, name: name, index: len(a.lanes), onGPU: onGPU}
	a.lanes = append(a.lanes, l)
	return l
}

func (a *actor) stream(number int) *lane {
	key := laneKey{stream: number}
	if a.byKey[key] == nil {
		name := "compute"
		if number != 0 {
			name = fmt.Sprint("stream ", len(a.lanes))
		}
		a.byKey[key] = a.newLane(streamLane, name, true)
	}
	return a.byKey[key]
}

// communicator finds a call's lane. ProcessGroupNCCL has one for a group's collectives and batches, and one
// for the single transfers with each peer. On gloo, transfers wait only for others with the same tag.
func (a *actor) communicator(c *call) *lane {
	key, name := laneKey{group: c.group, peer: anyRank - 1}, "comm "+c.group.name()
	if c.Op == send || c.Op == recv {
		t := c.Transfers[0]
		key.peer, key.receives, name = t.Peer, c.Op == recv && a.splitPairs, fmt.Sprintf("comm [%d]", t.Peer)
		if !c.group.nccl() {
			key.tag, key.receives = t.Tag, c.Op == recv
		}
	}
	if a.byKey[key] == nil {
		a.byKey[key] = a.newLane(communicatorLane, name, c.group.nccl())
	}
	return a.byKey[key]
}
