package passes

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	// maxOpen bounds how many launches the scheduler chooses among, which keeps it linear.
	maxOpen = 256
	// deferral is how many waits for a collective may pass while work that nothing waits for is held back to fill
	// one. A layer's backward pass has four under tensor parallelism.
	deferral = 4
	// mostSpacing bounds the compute between two waits that is counted, in multiples of a wait. Rarer or shorter waits
	// are not worth the memory that held-back work takes.
	mostSpacing = 16
)

// overlap orders the launches so that compute has work while collectives run. First gathers move ahead of their
// use; see prefetch. Then a list scheduler plays each section on the cost model. It queues a collective as soon
// as that can start, and fills every wait with work that is ready:
//
//	before                          after
//	%p = matmul %x %x               %p = matmul %x %x
//	%r = all_reduce %p              %r = all_reduce %p
//	%a = matmul %r %r               %b = matmul %p %x     runs beside the all-reduce
//	%b = matmul %p %x               %a = matmul %r %r
//
// All ranks of a program get the same order, and effects keep theirs, so the result is valid on
// every rank if the traced order was.
func overlap(g *ir.Graph, c *Config) {
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op.Class == ir.Collective || fixed(n) }) {
		return
	}
	keys := make([]int, len(g.Nodes))
	for i, n := range g.Nodes {
		keys[i] = onDemand
		if n.Op.Class == ir.Leaf {
			keys[i] = 0
		}
	}
	for i, t := range schedule(g, c) {
		keys[t.node.ID] = 1 + i
	}
	reorder(g, keys)
}

// schedule returns the graph's launches in the order that overlap gives them. It leaves the graph as it is.
func schedule(g *ir.Graph, c *Config) []*task {
	tasks := newTaskGraph(g)
	for _, t := range tasks.order {
		t.seconds = c.Pricer.Seconds(t.node)
	}
	tasks.prefetch(c.Ceiling)
	order := make([]*task, 0, len(tasks.order))
	for _, section := range tasks.sections() {
		s := newScheduler(section, len(tasks.streams), c.Ceiling)
		order = s.run(order)
	}
	return order
}

// progress is the part of a task that the scheduler keeps.
type progress struct {
	planned   float64 // the compute time before it in the given order
	tail      float64 // the longest path from its start to the section's end
	feedsWork bool    // something heavy depends on it
	prepares  bool    // it is light work on the way to a prefetched collective, such as a weight's cast
	users     []*task
	followers []*task // launched after it, though they need not wait for its end

	blockers int     // tasks that must be launched first
	open     bool    // the scheduler may choose it once it has no blockers
	inFlight bool    // it was launched on a side stream, and still holds its operands
	readyAt  float64 // when its operands exist
	awaits   *task   // the one that ends then
	exposed  float64 // how long compute waits for it
}

// A scheduler orders the tasks of one section.
type scheduler struct {
	ceiling       int64
	window, reach float64 // how far compute may be reordered: by choice, and to fill a wait

	// Tasks pass from waiting to open, and are launched from there. The open ones that nothing blocks are also
	// in one of the two ready lists. All four lists keep the given order.
	waiting, open           []*task
	readyCompute, readySide []*task

	now, computed float64   // the compute stream's clock, and how much of that was work
	lastStart     float64   // collectives start in launch order, whatever their streams
	streamFree    []float64 // by stream
	frontier      int       // the furthest position that compute has reached

	live     int64
	highest  int64     // the most memory that the given order uses in this section
	inFlight [][]*task // by stream
}

func newScheduler(tasks []*task, streams int, ceiling int64) *scheduler {
	s := &scheduler{
		ceiling: ceiling, waiting: tasks, live: tasks[0].live - tasks[0].allocates,
		streamFree: make([]float64, streams), inFlight: make([][]*task, streams),
	}
	linkTasks(tasks, streams)
	planned := 0.0
	for _, t := range tasks {
		t.planned, s.highest = planned, max(s.highest, t.live)
		if t.stream == computeStream {
			planned += t.seconds
		} else {
			s.reach = max(s.reach, t.seconds)
		}
	}
	var waits, longestWait float64 // for collectives that real work needs, and that cannot start early
	for _, t := range slices.Backward(tasks) {
		for _, u := range t.users {
			t.tail, t.feedsWork = max(t.tail, u.tail), t.feedsWork || u.feedsWork || u.heavy
			t.prepares = t.prepares || !t.heavy && (u.prefetched || u.prepares)
		}
		t.tail += t.seconds
		if t.stream != computeStream && t.feedsWork && !t.prefetched {
			waits, longestWait = waits+t.seconds, max(longestWait, t.seconds)
		}
	}
	if waits > 0 {
		s.window = deferral * longestWait * min(max(planned/waits, 1), mostSpacing)
	}
	s.reach += s.window
	return s
}

// linkTasks records which of a section's tasks must be launched before which.
func linkTasks(tasks []*task, streams int) {
	var lists slab[*task]
	var lastEffect *task
	lastPinned, end := make([]*task, streams), tasks[len(tasks)-1].position
	follow := func(t, earlier *task) {
		if earlier != nil {
			earlier.followers = append(earlier.followers, t)
			t.blockers++
		}
	}
	for _, t := range tasks {
		t.users = lists.take(2)[:0] // few results have more readers
		for _, b := range t.reads {
			if b.maker.section == t.section {
				b.maker.users = append(b.maker.users, t)
				t.blockers++
			}
			if b.dies <= end {
				b.unread++
			}
		}
		if t.node.Effect {
			follow(t, lastEffect)
			lastEffect = t
		}
		if t.node.Stream != "" {
			follow(t, lastPinned[t.stream])
			lastPinned[t.stream] = t
		}
	}
}

// run appends the tasks to order as it launches them.
func (s *scheduler) run(order []*task) []*task {
	for len(s.waiting)+len(s.open) > 0 {
		s.admit()
		if work := s.chooseWork(); work != nil {
			// What can start before this ends goes first. Anything later would hold up the collectives
			// of other streams behind it.
			s.frontier = max(s.frontier, work.position)
			for t := s.soonest(s.readySide, nil); t != nil && s.startOf(t) < s.now+work.seconds; t = s.soonest(s.readySide, nil) {
				order = s.launch(order, t)
			}
			order = s.launch(order, work)
			continue
		}
		next := s.soonest(s.readyCompute, s.soonest(s.readySide, nil))
		if next.stream != computeStream {
			order = s.launch(order, next)
		} else {
			next.awaits.exposed += next.readyAt - s.now
			s.now = next.readyAt
		}
	}
	return order
}

// admit opens the tasks that have come within reach.
func (s *scheduler) admit() {
	for len(s.waiting) > 0 && len(s.open) < maxOpen && (len(s.open) == 0 || s.waiting[0].planned <= s.computed+s.reach) {
		t := s.waiting[0]
		s.waiting, s.open, t.open = s.waiting[1:], append(s.open, t), true
		s.offer(t)
	}
	if i := slices.IndexFunc(s.open, func(t *task) bool { return t.stream == computeStream }); i >= 0 {
		s.frontier = max(s.frontier, s.open[i].position)
	}
}

func (s *scheduler) readyList(t *task) *[]*task {
	if t.stream == computeStream {
		return &s.readyCompute
	}
	return &s.readySide
}

// offer puts a task on its ready list if it belongs there now.
func (s *scheduler) offer(t *task) {
	if t.open && t.blockers == 0 {
		ready := s.readyList(t)
		*ready = slices.Insert(*ready, indexIn(*ready, t), t)
	}
}

// indexIn is where a task stands, or would stand, in a list that keeps the given order.
func indexIn(tasks []*task, t *task) int {
	i, _ := slices.BinarySearchFunc(tasks, t.position, func(u *task, position int) int { return u.position - position })
	return i
}

// mayLaunch reports whether memory allows a ready task to go next. The first open task always may. Another may only
// if memory stays under the ceiling until its turn would have come.
func (s *scheduler) mayLaunch(t *task) bool {
	first := s.open[0]
	if t == first {
		return true
	}
	spare := s.ceiling - s.live - t.allocates
	allowed := first.live - first.allocates + spare // the most that the given order may use on the way to t
	if spare < 0 || s.highest <= allowed {
		return spare >= 0
	}
	return !slices.ContainsFunc(s.open[:indexIn(s.open, t)], func(u *task) bool { return u.live > allowed })
}

// chooseWork picks among the compute whose operands exist. Within the window it takes the most urgent,
// which leaves the rest, such as weight gradients, for when there is a wait to fill.
func (s *scheduler) chooseWork() *task {
	var oldest, best *task
	for _, t := range s.readyCompute {
		switch {
		case oldest != nil && t.planned > oldest.planned+s.window:
			return best
		case t.readyAt > s.now:
		case t.prepares && (best == nil || !best.feedsWork) && s.mayLaunch(t):
			return t // Its path is short, but prefetch has chosen its place.
		case best != nil && t.tail <= best.tail || !s.mayLaunch(t):
		case oldest == nil:
			oldest, best = t, t
		default:
			best = t
		}
	}
	if best == nil || best.feedsWork {
		return best
	}
	return s.bestCover(best)
}

// bestCover picks the work to run while more urgent work waits for a collective: the shortest that outlasts the
// wait, or else the longest. So a long weight gradient is not spent on a short wait.
func (s *scheduler) bestCover(best *task) *task {
	wait := math.Inf(1)
	for _, t := range s.readyCompute {
		if t.readyAt > s.now && t.feedsWork {
			wait = min(wait, t.readyAt-s.now)
		}
	}
	for _, t := range s.readyCompute {
		if t.readyAt <= s.now && t.seconds >= wait && (t.seconds < best.seconds || best.seconds < wait) && s.mayLaunch(t) {
			best = t
		}
	}
	return best
}

// soonest is the task that can start first, and of those the most urgent, among best and a ready list.
func (s *scheduler) soonest(ready []*task, best *task) *task {
	start := math.Inf(1)
	if best != nil {
		start = s.startOf(best)
	}
	for _, t := range ready {
		if t.prefetched && t.position >= s.frontier && t != s.open[0] {
			continue // Its place has not been reached.
		}
		own := s.startOf(t)
		better := best == nil || own < start || own == start && (t.tail > best.tail || t.tail == best.tail && t.position < best.position)
		if better && s.mayLaunch(t) {
			best, start = t, own
		}
	}
	return best
}

func (s *scheduler) startOf(t *task) float64 {
	start := later(s.now, t.readyAt)
	if t.stream == computeStream {
		return start
	}
	return later(start, later(s.streamFree[t.stream], s.lastStart))
}

// later is max for times, which are never NaN. The built-in allows for that, and is several times slower.
func later(a, b float64) float64 {
	if a > b {
		return a
	}
	return b
}

// launch plays a task, and appends it to order.
func (s *scheduler) launch(order []*task, t *task) []*task {
	start := s.startOf(t)
	end := start + t.seconds
	s.live += t.allocates
	if t.stream == computeStream {
		s.now, s.computed = end, s.computed+t.seconds
		s.finish(t)
	} else {
		s.lastStart, s.streamFree[t.stream] = start, end
		s.inFlight[t.stream], t.inFlight = append(s.inFlight[t.stream], t), true
	}
	ready := s.readyList(t)
	*ready, s.open = without(*ready, t), without(s.open, t)
	for _, u := range t.users {
		if end > u.readyAt {
			u.readyAt, u.awaits = end, t
		}
		u.blockers--
		s.offer(u)
	}
	for _, u := range t.followers {
		u.blockers--
		s.offer(u)
	}
	return append(order, t)
}

// without removes a task from a list. The task is usually near the front, so that is the part to move.
func without(tasks []*task, t *task) []*task {
	copy(tasks[1:], tasks[:slices.Index(tasks, t)])
	return tasks[1:]
}

// finish frees the operands that t was the last to need. The side launches that t has waited for are finished
// too, and so are those before them on their streams: lowering will free memory in the same way.
func (s *scheduler) finish(t *task) {
	for _, b := range t.reads {
		if b.unread == 1 {
			s.live -= b.bytes
		}
		b.unread = max(b.unread-1, 0)
		for side := b.maker; side.inFlight && side.section == t.section; {
			done := s.inFlight[side.stream][0]
			s.inFlight[side.stream], done.inFlight = s.inFlight[side.stream][1:], false
			s.finish(done)
		}
	}
}
