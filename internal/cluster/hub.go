package cluster

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

const (
	// A failed hub stays until the ranks have hung up, or a reset could discard its last word.
	farewell = time.Second
	// latecomers is how long a hub that fails early stays, to tell the ranks that are still starting.
	latecomers = 3 * time.Second
	// settling is how long a suspect failure waits for the one that explains it.
	settling = 2 * time.Second
)

// A hub is rank 0's service to the job.
type hub struct {
	job      string
	pace     pace
	listener net.Listener
	link     func(net.Conn, wire.Frame) // serves a link to rank 0

	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup
	badTokens  atomic.Int64

	mu           sync.Mutex
	peers        []peer
	joined, open int
	age          int // in ticks
	values       map[string][]byte
	getters      map[string][]getter
	lanes        map[int]*gathering
	stop         stop
	suspect      *Failure
	suspectAge   int
	failure      *Failure
	over         bool
}

// A peer is a rank as the hub knows it.
type peer struct {
	out *outbox // nil until it joins
	Status
	// Ticks since it was heard, since it made progress, and that it has waited without an excuse.
	silent, still, waited int
}

type getter struct {
	rank int
	tag  string
}

// A stop finds the first step that no rank has begun.
type stop struct {
	asked   bool
	answers int
	steps   int64
}

func newHub(listener net.Listener, o Options, link func(net.Conn, wire.Frame)) *hub {
	h := &hub{
		job: rand.Text(), pace: paceOf(o.Timeout), listener: listener, link: link, lanes: map[int]*gathering{},
		peers: make([]peer, o.Size), values: map[string][]byte{}, getters: map[string][]getter{},
	}
	h.ctx, h.cancel = context.WithCancel(context.Background())
	s := server{o.Token, h.handle, func() { h.badTokens.Add(1) }}
	h.goroutines.Go(func() { s.accept(h.ctx, listener, &h.goroutines) })
	h.goroutines.Go(h.watch)
	return h
}

func (h *hub) handle(conn net.Conn, first wire.Frame) {
	switch first.Kind {
	case kindJoin:
		var who hello
		if json.Unmarshal(first.Body, &who) == nil {
			h.serve(conn, who)
		}
	case kindLink:
		h.link(conn, first)
	case kindAsk:
		_ = wire.Write(conn, message(kindValue, h.statuses())) // the asker is the one to report an error
	}
}

func (h *hub) statuses() []Status {
	h.mu.Lock()
	defer h.mu.Unlock()
	all := make([]Status, len(h.peers))
	for rank, p := range h.peers {
		all[rank] = p.Status
		if all[rank].Joined = p.out != nil; p.silent >= suspiciousTicks {
			all[rank].Silent = time.Duration(p.silent) * h.pace.tick
		}
	}
	return all
}

// serve runs a rank's control connection.
func (h *hub) serve(conn net.Conn, who hello) {
	out := newOutbox()
	if refusal, admitted := h.admit(who, out); !admitted {
		_ = wire.Write(conn, refusal)
		return
	}
	watchLink(conn)
	err := out.converse(h.ctx, conn, func(f wire.Frame) error { return h.receive(who.Rank, f) })
	h.mu.Lock()
	defer h.mu.Unlock()
	h.open--
	h.fail(lost(who.Rank, who.Host, err))
}

// admit lets a wrong newcomer fail a job that is still gathering, which could never be complete, but
// not one that runs.
func (h *hub) admit(who hello, out *outbox) (refusal wire.Frame, admitted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch size := len(h.peers); {
	case who.Job != "" && who.Job != h.job || h.joined == size:
		return wire.Frame{Kind: kindRefused, Body: []byte("another job is running there")}, false
	case who.Size != size || who.Rank < 0 || who.Rank >= size:
		h.fail(blame(who.Rank, who.Host, "was started in a world of size %d, but rank 0 in one of %d", who.Size, size))
	case h.peers[who.Rank].out != nil:
		h.fail(blame(who.Rank, who.Host, "was started twice: another process, on %s, has the same number", h.peers[who.Rank].Host))
	default:
		h.peers[who.Rank] = peer{out: out, Status: Status{Host: who.Host}}
		h.joined++
	}
	if h.failure != nil {
		return message(kindFailure, h.failure), false
	}
	h.open++
	if out.post(message(kindWelcome, welcome{h.job, h.pace.timeout})); h.joined == len(h.peers) {
		h.broadcast(wire.Frame{Kind: kindReady})
	}
	return wire.Frame{}, true
}

func (h *hub) receive(rank int, f wire.Frame) (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	p := &h.peers[rank]
	p.silent = 0
	switch f.Kind {
	case kindBeat:
		var s Status
		err = json.Unmarshal(f.Body, &s)
		h.update(rank, s)
		p.out.post(wire.Frame{Kind: kindBeat})
	case kindSet:
		h.values[f.Tag] = f.Body
		h.answer(f.Tag)
	case kindGet:
		key := string(f.Body)
		h.getters[key] = append(h.getters[key], getter{rank, f.Tag})
		h.answer(key)
	case kindRound:
		var c contribution
		if err = json.Unmarshal(f.Body, &c); err == nil {
			h.contribute(rank, c)
		}
	case kindStop:
		if !h.stop.asked && h.joined == len(h.peers) {
			h.stop.asked = true
			h.broadcast(f)
		}
	case kindSteps:
		var steps int64
		err = json.Unmarshal(f.Body, &steps)
		h.stop.steps = max(h.stop.steps, steps)
		if h.stop.answers++; h.stop.answers == len(h.peers) {
			h.broadcast(message(kindSteps, h.stop.steps))
		}
	case kindFailure, kindSuspect:
		var failure Failure
		if err = json.Unmarshal(f.Body, &failure); err == nil && f.Kind == kindFailure {
			h.fail(&failure)
		} else if err == nil && h.suspect == nil {
			h.suspect = &failure
		}
	default:
		err = fmt.Errorf("it sent a message of unknown kind %d", f.Kind)
	}
	return err
}

func (h *hub) answer(key string) {
	if value, ok := h.values[key]; ok {
		for _, g := range h.getters[key] {
			h.peers[g.rank].out.post(wire.Frame{Kind: kindValue, Tag: g.tag, Body: value})
		}
		delete(h.getters, key)
	}
}

func (h *hub) broadcast(f wire.Frame) {
	for _, p := range h.peers {
		if p.out != nil {
			p.out.post(f)
		}
	}
}

// fail tells every rank of the first failure, and ignores later ones.
func (h *hub) fail(f *Failure) {
	if f == nil || h.failure != nil || h.over {
		return
	}
	h.failure = f
	h.broadcast(message(kindFailure, f))
	if h.joined == len(h.peers) {
		h.listener.Close() // restarted ranks must not find this job
	}
}

func (h *hub) close() {
	for start := time.Now(); h.needed(time.Since(start)); {
		time.Sleep(5 * time.Millisecond)
	}
	h.cancel()
	h.goroutines.Wait()
}

func (h *hub) needed(closing time.Duration) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	expected := h.joined < len(h.peers) && !h.pace.exceeded(h.age) && time.Duration(h.age)*h.pace.tick < latecomers
	return h.open > 0 && closing < farewell || expected
}
