package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

// ErrServerLost matches the error of a request whose server has gone.
var ErrServerLost = errors.New("lost the server")

const (
	firstRetryDelay = 10 * time.Millisecond
	lastRetryDelay  = 500 * time.Millisecond
)

// Client is safe for concurrent use. Each request in flight has a connection to
// itself, so neither a wait nor its cancellation disturbs another.
type Client struct {
	address string

	// presence carries no requests. While it is open, each side knows that the
	// other is there.
	presence net.Conn
	watcher  sync.WaitGroup
	life     context.Context
	end      context.CancelCauseFunc

	mu   sync.Mutex
	idle []net.Conn
}

// Dial connects to a server, retrying until it is up or ctx ends. It gives up at
// once on a server that speaks another protocol or version.
func Dial(ctx context.Context, address string) (*Client, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("rendezvous: %w", err)
	}
	for delay := firstRetryDelay; ; delay = min(2*delay, lastRetryDelay) {
		conn, err := connect(ctx, address)
		if err == nil {
			return newClient(address, conn), nil
		}
		if errors.Is(err, errIncompatible) {
			return nil, fmt.Errorf("rendezvous at %s: %w", address, err)
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, fmt.Errorf("rendezvous at %s: no server: %w (last attempt: %w)", address, context.Cause(ctx), err)
		}
	}
}

func newClient(address string, presence net.Conn) *Client {
	c := &Client{address: address, presence: presence}
	c.life, c.end = context.WithCancelCause(context.Background())
	c.watcher.Go(func() {
		_, err := presence.Read(make([]byte, 1))
		c.end(fmt.Errorf("%w: %w", ErrServerLost, err))
	})
	return c
}

func connect(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	dialer := net.Dialer{KeepAliveConfig: keepAlive}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	// Retrying a vacant local port can end with TCP connecting a socket to
	// itself, which would echo the greeting.
	if conn.LocalAddr().String() == conn.RemoteAddr().String() {
		return nil, errors.Join(errors.New("nothing is listening"), conn.Close())
	}
	if open, err := use(ctx, conn, greet); !open {
		return nil, errors.Join(err, ctx.Err())
	}
	return conn, nil
}

func greet(conn net.Conn) error {
	if err := writeGreeting(conn); err != nil {
		return err
	}
	version, err := readGreeting(conn)
	if err == nil && version != protocolVersion {
		return fmt.Errorf("%w: the server speaks version %d, not %d", errIncompatible, version, protocolVersion)
	}
	return err
}

// use runs talk, and closes the connection if talk fails or ctx ends first.
func use(ctx context.Context, conn net.Conn, talk func(net.Conn) error) (open bool, err error) {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = talk(conn)
	if open = stop() && err == nil; !open {
		_ = conn.Close()
	}
	return open, err
}

// Set stores a value of up to MaxValueSize bytes, replacing any earlier one.
func (c *Client) Set(ctx context.Context, key string, value []byte) error {
	_, err := c.request(ctx, "set", frame{opSet, key, value})
	return err
}

// Get waits until the key is set and returns its value.
func (c *Client) Get(ctx context.Context, key string) ([]byte, error) {
	return c.request(ctx, "get", frame{op: opGet, key: key})
}

// Take is Get that also deletes the key, so that one caller alone receives the
// value and the server can free it. A Take that fails leaves the value there.
func (c *Client) Take(ctx context.Context, key string) ([]byte, error) {
	return c.request(ctx, "take", frame{op: opTake, key: key})
}

func (c *Client) request(ctx context.Context, verb string, request frame) (value []byte, err error) {
	err = checkSizes(uint64(len(request.key)), uint64(len(request.value)))
	if err == nil {
		value, err = c.roundTrip(ctx, request)
	}
	if err != nil {
		return nil, fmt.Errorf("rendezvous at %s: %s %.100q: %w", c.address, verb, request.key, err)
	}
	return value, nil
}

func (c *Client) roundTrip(ctx context.Context, request frame) ([]byte, error) {
	if err := cmp.Or(context.Cause(ctx), context.Cause(c.life)); err != nil {
		return nil, err
	}
	// Only cancellation is passed on. Given the deadline, a dial could time out
	// just before ctx does and look like a lost server.
	call, cancel := context.WithCancelCause(c.life)
	defer cancel(nil)
	defer context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })()

	var value []byte
	conn, err := c.acquire(call)
	if err == nil {
		var open bool
		open, err = use(call, conn, func(conn net.Conn) (err error) {
			value, err = exchange(conn, request)
			return err
		})
		if open {
			c.release(conn)
		}
	}
	if err != nil {
		return nil, cmp.Or(context.Cause(call), fmt.Errorf("%w: %w", ErrServerLost, err))
	}
	return value, nil
}

func exchange(conn net.Conn, request frame) ([]byte, error) {
	if err := writeFrame(conn, request); err != nil {
		return nil, err
	}
	reply, err := readFrame(conn)
	switch {
	case err != nil:
		return nil, err
	case reply.op != opReply:
		return nil, fmt.Errorf("opcode %d in place of a reply", reply.op)
	case request.op == opTake:
		err = writeFrame(conn, frame{op: opReceived})
	}
	return reply.value, err
}

func (c *Client) acquire(ctx context.Context) (net.Conn, error) {
	c.mu.Lock()
	if last := len(c.idle) - 1; last >= 0 {
		conn := c.idle[last]
		c.idle = c.idle[:last]
		c.mu.Unlock()
		return conn, nil
	}
	c.mu.Unlock()
	return connect(ctx, c.presence.RemoteAddr().String())
}

func (c *Client) release(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		_ = conn.Close()
		return
	}
	c.idle = append(c.idle, conn)
}

// Close leaves the server. Requests in flight and later ones fail with
// net.ErrClosed. Closing again does nothing.
func (c *Client) Close() error {
	c.end(net.ErrClosed)
	c.mu.Lock()
	defer c.mu.Unlock()
	var failure error
	for _, conn := range append(c.idle, c.presence) {
		if err := conn.Close(); !errors.Is(err, net.ErrClosed) {
			failure = errors.Join(failure, err)
		}
	}
	c.idle = nil
	c.watcher.Wait()
	return failure
}
