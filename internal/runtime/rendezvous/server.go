package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

const acceptRetryDelay = 50 * time.Millisecond

// Server holds the keys and values in memory.
type Server struct {
	store      *store
	stop       func() error
	goroutines sync.WaitGroup

	mu          sync.Mutex
	connections int           // those that greeted properly and are still open
	vacant      chan struct{} // closed while there are no connections
}

// Serve serves in the background, and owns the listener from now on.
func Serve(listener net.Listener) *Server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{store: newStore(), vacant: make(chan struct{})}
	close(s.vacant)
	s.stop = sync.OnceValue(func() error {
		cancel()
		return listener.Close()
	})
	s.goroutines.Go(func() { s.accept(ctx, listener) })
	return s
}

// Close drops all clients and returns when the server's goroutines have ended.
func (s *Server) Close() error {
	err := s.stop()
	s.goroutines.Wait()
	return err
}

// Shutdown waits until every client that has dialled has closed, or until ctx
// ends, and then closes the server. It cannot know of clients yet to dial.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	vacant := s.vacant
	s.mu.Unlock()
	select {
	case <-vacant:
		return s.Close()
	case <-ctx.Done():
		return errors.Join(fmt.Errorf("rendezvous: waiting for clients to leave: %w", context.Cause(ctx)), s.Close())
	}
}

func (s *Server) accept(ctx context.Context, listener net.Listener) {
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			s.goroutines.Go(func() { s.serve(ctx, conn) })
		case errors.Is(err, net.ErrClosed):
			return
		default: // such as a passing shortage of file descriptors
			time.Sleep(acceptRetryDelay)
		}
	}
}

// serve drops the connection on any error: the client is the one to report it.
func (s *Server) serve(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s.goroutines.Go(func() {
		<-ctx.Done()
		_ = conn.Close()
	})
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetKeepAliveConfig(keepAlive) // the system's defaults are only slower
	}
	if conn.SetDeadline(time.Now().Add(greetingTimeout)) != nil {
		return
	}
	version, err := readGreeting(conn)
	if err != nil {
		return
	}
	// Counted before the answer, so that Shutdown sees whoever has dialled.
	s.enter()
	defer s.leave()
	if writeGreeting(conn) != nil || version != protocolVersion || conn.SetDeadline(time.Time{}) != nil {
		return
	}
	requests := make(chan frame)
	s.goroutines.Go(func() { readRequests(ctx, conn, requests) })
	for request := range requests {
		if !s.answer(conn, request, requests) {
			return
		}
	}
}

func (s *Server) enter() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.connections++; s.connections == 1 {
		s.vacant = make(chan struct{})
	}
}

func (s *Server) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.connections--; s.connections == 0 {
		close(s.vacant)
	}
}

// readRequests runs apart from the answers to notice a client that leaves
// while it waits for a key.
func readRequests(ctx context.Context, conn net.Conn, requests chan<- frame) {
	defer close(requests)
	for {
		request, err := readFrame(conn)
		if err != nil {
			return
		}
		select {
		case requests <- request:
		case <-ctx.Done():
			return
		}
	}
}

// answer serves one request and reports whether the connection is still good.
func (s *Server) answer(conn net.Conn, request frame, next <-chan frame) bool {
	reply := func(value []byte) bool { return writeFrame(conn, frame{op: opReply, value: value}) == nil }
	switch request.op {
	case opSet:
		s.store.set(request.key, request.value)
		return reply(nil)
	case opGet:
		value, found := s.await(request, next)
		return found && reply(value)
	case opTake:
		value, found := s.await(request, next)
		if !found {
			return false
		}
		if reply(value) && (<-next).op == opReceived {
			return true
		}
		s.store.restore(request.key, value)
	}
	return false
}

// await waits for the key, unless the client leaves or speaks out of turn.
func (s *Server) await(request frame, next <-chan frame) ([]byte, bool) {
	for {
		value, found, changed := s.store.lookup(request.key, request.op == opTake)
		if found {
			return value, true
		}
		select {
		case <-changed:
		case <-next:
			return nil, false
		}
	}
}
