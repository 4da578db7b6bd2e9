package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

// Rounds are named for what the ranks do in them. These end a rank's steps.
const (
	// Finish is the round in which the ranks close a session.
	Finish = "finish"
	// CompareErrors is the round in which they learn why the steps have ended.
	CompareErrors = "compare errors"
	leave         = "leave"
)

// A round gathers a contribution from every rank.
type round struct {
	opener int // the first to come
	contribution
	data    []json.RawMessage // by rank; nil while no round is open
	arrived int
}

// A gathering is the hub's side of a Lane.
type gathering struct {
	round    round
	gathered chan []json.RawMessage // each round's contributions, for rank 0 to decide on
}

func (h *hub) lane(number int) *gathering {
	if h.lanes[number] == nil {
		h.lanes[number] = &gathering{gathered: make(chan []json.RawMessage, 1)}
	}
	return h.lanes[number]
}

func (h *hub) contribute(rank int, c contribution) {
	lane := h.lane(c.Lane)
	r := &lane.round
	if r.data == nil {
		*r = round{opener: rank, contribution: c, data: make([]json.RawMessage, len(h.peers))}
	}
	if c.Round != r.Round || c.Steps != r.Steps {
		h.fail(h.outOfStep(r.opener, r.contribution, rank, c))
		return
	}
	r.data[rank] = c.Data
	if r.arrived++; r.arrived < len(h.peers) || h.failure != nil {
		return
	}
	if r.Round == leave {
		h.over = true
		h.broadcast(wire.Frame{Kind: kindOver})
	} else {
		select {
		case lane.gathered <- r.data:
		default: // rank 0 has abandoned the round before, and so has failed
		}
	}
	*r = round{}
}

// outOfStep blames the one of two ranks that stopped sooner. An empty Round is a step.
func (h *hub) outOfStep(rank int, c contribution, other int, d contribution) *Failure {
	ends := func(c contribution) bool { return c.Round == Finish || c.Round == CompareErrors || c.Round == leave }
	if d.Steps < c.Steps || d.Steps == c.Steps && (ends(d) || !ends(c) && other > rank) {
		rank, c, other, d = other, d, rank, c
	}
	did, does := "stopped to "+c.Round, "waits to "+d.Round
	if ends(c) {
		did = "has finished"
	}
	if d.Steps > c.Steps {
		does = "has begun another"
	}
	return blame(rank, h.peers[rank].Host, "%s after %d steps, but rank %d %s", did, c.Steps, other, does)
}

// Agree holds a round, which every rank must enter after the same steps and rounds. Rank 0 calls decide
// with all contributions, and every rank gets the outcome. An error fails the job, and a *Failure from
// decide says whose fault that is. The name follows "waits to".
func Agree[In, Out any](ctx context.Context, m *Member, name string, mine In, decide func([]In) (Out, error)) (Out, error) {
	return AgreeIn(ctx, m.main, name, mine, decide)
}

// AgreeIn is Agree in any lane.
func AgreeIn[In, Out any](ctx context.Context, l *Lane, name string, mine In, decide func([]In) (Out, error)) (out Out, err error) {
	m := l.member
	data, err := json.Marshal(mine)
	if err != nil {
		return out, m.Fail(err)
	}
	l.rounds++
	tag := fmt.Sprintf("round %d of lane %d", l.rounds, l.number)
	// A rank that only waits is no excuse for another that is late.
	var task string
	l.move(func(s *Status) { task, s.Task, s.Awaits = s.Task, "", name })
	defer l.move(func(s *Status) { s.Task, s.Awaits = task, "" })
	l.enter(name, data)
	if m.hub != nil {
		if err := decideRound(ctx, l, tag, task, decide); err != nil {
			return out, m.Fail(err)
		}
	}
	if data, err = m.take(ctx, slot{fromHub, tag}); err == nil {
		err = json.Unmarshal(data, &out)
	}
	return out, m.Fail(err)
}

func (l *Lane) enter(round string, data []byte) {
	m, c := l.member, contribution{Round: round, Data: data, Lane: l.number}
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.number == mainLane {
		c.Steps = m.status.Steps
	}
	m.out.post(message(kindRound, c))
}

func decideRound[In, Out any](ctx context.Context, l *Lane, tag, task string, decide func([]In) (Out, error)) error {
	m := l.member
	m.hub.mu.Lock()
	lane := m.hub.lane(l.number)
	m.hub.mu.Unlock()
	gathered, err := await(ctx, m, lane.gathered)
	if err != nil {
		return err
	}
	l.Work(task)
	all := make([]In, len(gathered))
	for rank, data := range gathered {
		if err := json.Unmarshal(data, &all[rank]); err != nil {
			return blame(rank, "", "sent what this version cannot read: %v", err)
		}
	}
	out, err := decide(all)
	if err != nil {
		return err
	}
	data, err := json.Marshal(out)
	if err != nil || len(data) > maxControl {
		return errors.Join(err, fmt.Errorf("the outcome of a round must be JSON of at most %d bytes", maxControl))
	}
	m.hub.mu.Lock()
	defer m.hub.mu.Unlock()
	m.hub.broadcast(wire.Frame{Kind: kindValue, Tag: tag, Body: data})
	return nil
}

// Barrier is a round that decides nothing.
func (m *Member) Barrier(ctx context.Context, name string) error {
	_, err := Agree(ctx, m, name, true, func([]bool) (bool, error) { return true, nil })
	return err
}
