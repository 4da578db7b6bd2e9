package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/cluster/rendezvous"
	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

// verdictTimeout is how long a failed rank waits to hear the hub's view.
const verdictTimeout = settling + 2*time.Second

var (
	// ErrLeft is the error of using a member that has left its job in good order.
	ErrLeft = errors.New("this process has left the cluster")
	// ErrStopped is the error of beginning a step that the ranks have agreed not to take.
	ErrStopped = errors.New("the job was asked to stop")
)

// A Member is one rank's end of the job. Rounds and steps belong to one goroutine; the other methods
// are safe for concurrent use.
type Member struct {
	options       Options
	host, address string // this machine's name, and the hub's address
	job           string
	pace          pace
	local         net.Addr // of the control connection
	hub           *hub     // on rank 0

	life       context.Context
	end        context.CancelCauseFunc
	concluding sync.Once
	goroutines sync.WaitGroup

	out              *outbox
	inbox            inbox
	ready, stopKnown chan struct{}
	silent, requests atomic.Int64 // ticks since the hub was heard; calls of Get
	unechoed         atomic.Bool
	own              atomic.Pointer[Failure] // the first that this rank reported
	main             *Lane
	lanes            int // the others that were opened
	listening        sync.Once

	mu       sync.Mutex
	status   Status
	attended *Lane // whose status stands for the rank's, if any
	observed backend.Observable
	links    []*link
	stopping bool
	stopAt   int64 // in Status.Steps; set before stopKnown is closed
}

// Place is where this process stands.
func (m *Member) Place() rendezvous.Place { return m.options.Place }

// Host names this machine.
func (m *Member) Host() string { return m.host }

// Address is the hub's.
func (m *Member) Address() string { return m.address }

// OneMachine reports whether the job is confined to loopback.
func (m *Member) OneMachine() bool {
	host, _, _ := net.SplitHostPort(m.address)
	return rendezvous.IsLoopback(host)
}

// Life ends with a *Failure when the job fails, and with ErrLeft when it is over.
func (m *Member) Life() context.Context { return m.life }

func (m *Member) receive(f wire.Frame) error {
	m.silent.Store(0)
	switch f.Kind {
	case kindReady:
		return closeOnce(m.ready)
	case kindBeat:
		m.unechoed.Store(false)
	case kindValue:
		m.inbox.put(slot{fromHub, f.Tag}, f.Body)
	case kindStop:
		m.mu.Lock()
		defer m.mu.Unlock()
		m.stopping = true
		m.out.post(message(kindSteps, m.status.Steps))
	case kindSteps:
		return errors.Join(json.Unmarshal(f.Body, &m.stopAt), closeOnce(m.stopKnown))
	case kindOver:
		m.concluding.Do(func() { m.end(ErrLeft) })
	case kindFailure:
		var failure Failure
		if err := json.Unmarshal(f.Body, &failure); err != nil {
			return err
		}
		m.conclude(&failure)
	default:
		return fmt.Errorf("it sent a message of unknown kind %d", f.Kind)
	}
	return nil
}

func closeOnce(c chan struct{}) error {
	select {
	case <-c:
		return errors.New("it repeated a message")
	default:
		close(c)
		return nil
	}
}

// beat keeps one heartbeat in flight, so that a frozen hub's buffers never fill.
func (m *Member) beat() {
	ticker := time.NewTicker(m.pace.tick)
	defer ticker.Stop()
	for {
		if !m.unechoed.Swap(true) {
			m.out.post(message(kindBeat, m.snapshot()))
		}
		select {
		case <-m.life.Done():
			return
		case <-ticker.C:
		}
		if ticks := m.silent.Add(1); m.hub == nil && m.pace.frozen(int(ticks)) {
			m.conclude(frozen(0, "", time.Duration(ticks)*m.pace.tick))
		}
	}
}

func (m *Member) snapshot() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.status
	if m.observed != nil {
		s.Progress = m.observed.Progress()
	}
	return s
}

// conclude ends this rank's part in the job, unless it has ended.
func (m *Member) conclude(f *Failure) {
	m.concluding.Do(func() {
		if s := m.snapshot(); f.Rank != m.options.Rank && s.Moves+s.Steps > 0 {
			f.Here = fmt.Sprintf("rank %d was %s", m.options.Rank, s.where())
		}
		if own := m.own.Load(); own != nil && own.Reason == f.Reason {
			f.cause = own.cause
		}
		report(f)
		m.end(f)
	})
}

// Fail ends the job for an error of this rank's that would happen again, and returns the job's first
// cause, which may be another's. A nil error does nothing.
func (m *Member) Fail(err error) error {
	if err == nil || errors.Is(context.Cause(m.life), ErrLeft) {
		return err
	}
	return m.fail(kindFailure, ownFailure(m.options.Rank, m.host, err))
}

// Suspect is Fail for an error that may only be the echo of another rank's, as any in communication may.
func (m *Member) Suspect(err error) error {
	return m.fail(kindSuspect, ownFailure(m.options.Rank, m.host, err).transient())
}

func (m *Member) fail(kind byte, f *Failure) error {
	m.own.CompareAndSwap(nil, f)
	m.out.post(message(kind, f))
	select {
	case <-m.life.Done():
	case <-time.After(verdictTimeout):
		m.conclude(f)
	}
	return context.Cause(m.life)
}

// await receives from c. What has arrived wins over a failure that came after it.
func await[T any](ctx context.Context, m *Member, c <-chan T) (value T, err error) {
	select {
	case value = <-c:
		return value, nil
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-m.life.Done():
		err = context.Cause(m.life)
	}
	select {
	case value = <-c:
		return value, nil
	default:
		return value, err
	}
}

func (m *Member) take(ctx context.Context, s slot) ([]byte, error) {
	defer m.inbox.remove(s)
	return await(ctx, m, m.inbox.at(s))
}

// Set gives a key a small value for the rest of the job.
func (m *Member) Set(_ context.Context, key string, value []byte) error {
	m.out.post(wire.Frame{Kind: kindSet, Tag: key, Body: value})
	return context.Cause(m.life)
}

// Get waits until the key is set.
func (m *Member) Get(ctx context.Context, key string) ([]byte, error) {
	tag := strconv.FormatInt(m.requests.Add(1), 10)
	m.out.post(wire.Frame{Kind: kindGet, Tag: tag, Body: []byte(key)})
	return m.take(ctx, slot{fromHub, tag})
}

func (m *Member) move(change func(*Status)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.status.Moves++
	change(&m.status)
}

// Work notes progress at a slow task, which lasts until another is named or a step begins.
func (m *Member) Work(task string) { m.move(func(s *Status) { s.Task = task }) }

// Await notes that the rank waits for the others to do something, until done is called.
func (m *Member) Await(what string) (done func()) {
	m.move(func(s *Status) { s.Awaits = what })
	return func() { m.move(func(s *Status) { s.Awaits = "" }) }
}

// Observe has heartbeats carry a backend's progress. After Observe(nil) it is asked no more.
func (m *Member) Observe(rank backend.Observable) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.observed = rank
}

// Stop asks all ranks to stop before the same step.
func (m *Member) Stop() { m.out.post(wire.Frame{Kind: kindStop}) }

// BeginStep counts a step, or returns ErrStopped. It costs no message until a stop is asked for.
func (m *Member) BeginStep(ctx context.Context, step int64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stopping {
		m.mu.Unlock()
		_, err := await(ctx, m, m.stopKnown)
		if m.mu.Lock(); err != nil {
			return err
		}
		if m.status.Steps >= m.stopAt {
			return ErrStopped
		}
	}
	m.status.Step, m.status.Steps, m.status.Task = step, m.status.Steps+1, ""
	return context.Cause(m.life)
}

// Leave waits for all ranks to leave, or for the job to fail, and releases everything.
func (m *Member) Leave() error {
	m.Work("")
	m.Await(leave)
	m.main.enter(leave, nil)
	<-m.life.Done()
	m.release()
	if err := context.Cause(m.life); !errors.Is(err, ErrLeft) {
		return err
	}
	return nil
}

func (m *Member) release() {
	if m.hub != nil {
		m.hub.close()
	}
	m.goroutines.Wait()
}
