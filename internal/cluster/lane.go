package cluster

// A Lane is a sequence of rounds, which belongs to one goroutine. The rounds of the main lane fall between the same
// steps on every rank. Those of any other lane run beside the steps, as a background save's do.
type Lane struct {
	member *Member
	number int
	rounds int
	status Status // of the lane's own work; guarded by the member's lock
}

const mainLane = 0

// MainLane is the lane of Agree, and of the member's own rounds.
func (m *Member) MainLane() *Lane { return m.main }

// NewLane opens a lane beside the steps. All ranks must open theirs in the same order.
func (m *Member) NewLane() *Lane {
	m.lanes++
	return &Lane{member: m, number: m.lanes}
}

// move changes the lane's status. That is the rank's status only while the rank attends to the lane.
func (l *Lane) move(change func(*Status)) {
	m := l.member
	if l.number == mainLane {
		m.move(change)
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&l.status)
	if m.attended == l {
		m.status.Task, m.status.Awaits = l.status.Task, l.status.Awaits
		m.status.Moves++
	}
}

// Work is Member.Work for what the lane's goroutine does.
func (l *Lane) Work(task string) { l.move(func(s *Status) { s.Task = task }) }

// Attend notes that the rank waits for this lane's work, until done is called. The watchdog then sees that work as the
// rank's own, and so can tell which rank keeps the others waiting.
func (l *Lane) Attend() (done func()) {
	m := l.member
	m.move(func(s *Status) { m.attended, s.Task, s.Awaits = l, l.status.Task, l.status.Awaits })
	return func() { m.move(func(s *Status) { m.attended, s.Task, s.Awaits = nil, "", "" }) }
}
