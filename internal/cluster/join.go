package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/lockstep-ml/lockstep/internal/cluster/rendezvous"
	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

const (
	// addressKey holds the hub's name and address in a Store. The value of an earlier run is harmless:
	// no hub answers to that name, and all else that ranks share lives and dies with the hub.
	addressKey = "lockstep/hub"

	attemptTimeout                  = 5 * time.Second
	firstRetryDelay, lastRetryDelay = 10 * time.Millisecond, 250 * time.Millisecond
)

// Options say how a process joins its job.
type Options struct {
	rendezvous.Place
	Token string
	// Timeout is how long a rank may keep the others waiting; 0 is forever. Rank 0's holds for the job.
	Timeout time.Duration
}

// Join returns when every rank has joined. Its error is a *Failure. If ctx ends first, the ranks that
// have come are told its cause.
func Join(ctx context.Context, o Options) (*Member, error) {
	m := newMember(o)
	connect := m.findHub
	if o.Rank == 0 {
		connect = m.hostHub
	}
	conn, answer, err := connect(ctx)
	if err == nil {
		err = m.start(conn, answer)
	}
	if err != nil {
		m.conclude(ownFailure(o.Rank, m.host, err))
	} else if _, err = await(ctx, m, m.ready); err == nil {
		return m, nil
	}
	err = m.Fail(err)
	m.release()
	return nil, err
}

func newMember(o Options) *Member {
	m := &Member{
		options: o, out: newOutbox(), inbox: inbox{slots: map[slot]chan []byte{}}, links: make([]*link, o.Size),
		ready: make(chan struct{}), stopKnown: make(chan struct{}), status: Status{Task: "starting"},
	}
	m.main = &Lane{member: m, number: mainLane}
	m.host, _ = os.Hostname() // it only adorns messages
	m.life, m.end = context.WithCancelCause(context.Background())
	return m
}

func (m *Member) hostHub(ctx context.Context) (_ net.Conn, answer wire.Frame, err error) {
	o := m.options
	host, port, _ := net.SplitHostPort(o.Address)
	if o.Store != nil {
		port = "0"
	}
	listener, err := listen(host, port)
	if err != nil {
		return nil, answer, fmt.Errorf("%w; if another job has the port, choose another with MASTER_PORT", err)
	}
	if host == "" {
		host = m.host
	}
	m.address = net.JoinHostPort(host, fmt.Sprint(listener.Addr().(*net.TCPAddr).Port))
	m.hub = newHub(listener, o, m.serveLink)
	ours, theirs := net.Pipe()
	m.hub.goroutines.Go(func() {
		defer theirs.Close()
		m.hub.serve(theirs, hello{Size: o.Size, Host: m.host})
	})
	if answer, err = wire.Read(ours, maxControl); err == nil && o.Store != nil {
		ctx, cancel := m.limit(ctx)
		defer cancel()
		err = o.Store.Set(ctx, addressKey, []byte(m.hub.job+" "+m.address))
	}
	if err != nil {
		ours.Close()
	}
	return ours, answer, err
}

func (m *Member) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	if m.options.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, m.options.Timeout)
}

// findHub tries until rank 0 is up, since ranks start in any order.
func (m *Member) findHub(ctx context.Context) (net.Conn, wire.Frame, error) {
	limited, cancel := m.limit(ctx)
	defer cancel()
	var last error
	for delay := firstRetryDelay; ; delay = min(2*delay, lastRetryDelay) {
		conn, answer, err := m.tryHub(limited)
		hopeless := errors.Is(err, wire.ErrIncompatible) || errors.Is(err, wire.ErrToken) || errors.Is(err, errRefused)
		switch {
		case err == nil:
			return conn, answer, nil
		case hopeless && m.options.Store == nil: // a store may yet give a better address
			return nil, answer, fmt.Errorf("joining the job at %s: %w", m.address, err)
		case last == nil || limited.Err() == nil:
			last = err
		}
		select {
		case <-time.After(delay):
		case <-limited.Done():
			if ctx.Err() != nil {
				return nil, answer, context.Cause(ctx)
			}
			return nil, answer, blame(0, "", "did not appear within %v: %v", m.options.Timeout, last).transient()
		}
	}
}

var errRefused = errors.New("refused")

func (m *Member) tryHub(ctx context.Context) (net.Conn, wire.Frame, error) {
	o := m.options
	who := hello{Rank: o.Rank, Size: o.Size, Host: m.host}
	if m.address = o.Address; o.Store != nil {
		value, err := o.Store.Get(ctx, addressKey)
		if err != nil {
			return nil, wire.Frame{}, err
		}
		var found bool
		if who.Job, m.address, found = strings.Cut(string(value), " "); !found {
			return nil, wire.Frame{}, errors.New("it has not put its address in the store")
		}
	}
	// Abandoning a hello that the hub has read would look like a death, so only the limit on the
	// attempt ends it.
	attempt, cancel := context.WithTimeout(context.WithoutCancel(ctx), attemptTimeout)
	defer cancel()
	conn, answer, err := dial(attempt, m.address, o.Token, message(kindJoin, who), maxControl)
	if err == nil && answer.Kind == kindRefused {
		conn.Close()
		err = fmt.Errorf("%w: %.200s", errRefused, answer.Body)
	}
	return conn, answer, err
}

// start takes the hub's first answer, and owns the connection.
func (m *Member) start(conn net.Conn, answer wire.Frame) error {
	context.AfterFunc(m.life, func() { conn.Close() })
	if answer.Kind != kindWelcome {
		if err := m.receive(answer); err != nil {
			return err
		}
		return errors.New("rank 0 did not answer with a welcome")
	}
	var w welcome
	if err := json.Unmarshal(answer.Body, &w); err != nil {
		return err
	}
	watchLink(conn)
	m.mu.Lock()
	m.job, m.pace, m.local = w.Job, paceOf(w.Timeout), conn.LocalAddr()
	m.mu.Unlock()
	m.goroutines.Go(func() { m.conclude(lost(0, "", m.out.converse(m.life, conn, m.receive))) })
	m.goroutines.Go(m.beat)
	return nil
}
