package nccl

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"
)

// ErrClosed matches the error of using a communicator after Close or Abort.
var ErrClosed = errors.New("NCCL communicator is closed")

const (
	defaultTimeout = 10 * time.Minute
	// Enqueueing takes microseconds and connecting takes seconds, so a wait
	// first spins and then sleeps.
	spinPeriod   = time.Millisecond
	pollInterval = 100 * time.Microsecond
)

// Comm is one rank's end of a communicator. Err and Abort may be called from
// any goroutine at any time; other methods, by one goroutine at a time.
type Comm struct {
	size    int
	timeout time.Duration
	inGroup bool

	// openGroup keeps Abort from freeing a handle that a group refers to.
	openGroup sync.Mutex

	mu      sync.Mutex // held during calls into NCCL, which do not block
	handle  uintptr    // zero once closed
	failure error      // why a wait was abandoned
}

// Connect joins the communicator that id names as one of size ranks, on the
// calling thread's current CUDA context. It returns when all ranks have joined
// or ctx ends; ctx has no effect afterwards.
func Connect(ctx context.Context, id UniqueID, size, rank int) (*Comm, error) {
	if rank < 0 || rank >= size {
		return nil, fmt.Errorf("NCCL rank %d is not among %d ranks", rank, size)
	}
	version, err := LibraryVersion()
	if err != nil {
		return nil, err
	}
	if oldest := parseVersion(configVersion); version.before(oldest) {
		return nil, fmt.Errorf("NCCL %v is too old: %v or later is needed", version, oldest)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	const name = "ncclCommInitRankConfig"
	c := &Comm{size: size}
	err = check(name, ncclCommInitRankConfig(&c.handle, int32(size), idByValue{id}, int32(rank), nonBlockingConfig()))
	if err == nil {
		err = c.await(ctx, name)
	}
	if err != nil {
		return nil, errors.Join(err, c.Abort())
	}
	c.timeout = defaultTimeout
	return c, nil
}

// SetTimeout bounds how long a call waits for NCCL to accept it, which includes
// connecting to peers on first use, but not the work on the GPU. The default is
// ten minutes, and zero means no bound. A call that times out returns an error
// matching context.DeadlineExceeded, and leaves the communicator failed.
func (c *Comm) SetTimeout(timeout time.Duration) { c.timeout = timeout }

// Err returns the communicator's failure, such as a lost peer, or nil. A failed
// communicator can only be aborted or closed.
func (c *Comm) Err() error {
	_, err := c.poll("ncclCommGetAsyncError")
	return err
}

// Close waits for the communicator's work and releases it, or aborts it if it
// has failed. Destroy the CUDA graphs that captured it first: NCCL waits for
// them. After Close or Abort it does nothing.
func (c *Comm) Close() error {
	if c.inGroup {
		return errors.New("cannot close an NCCL communicator inside its group")
	}
	if c.Err() != nil {
		return c.Abort()
	}
	if err := c.issue("ncclCommFinalize", ncclCommFinalize); err != nil {
		return errors.Join(err, c.Abort())
	}
	return c.release("ncclCommDestroy", ncclCommDestroy)
}

// Abort stops the communicator's work, which frees the streams stuck on it, and
// releases it. Calls that are waiting return ErrClosed. As with Close, NCCL
// waits for CUDA graphs that captured the communicator. Abort must not be
// called by the function given to Group.
func (c *Comm) Abort() error {
	return c.release("ncclCommAbort", ncclCommAbort)
}

func (c *Comm) release(name string, free func(handle uintptr) result) error {
	// Freeing waits for CUDA graphs, whose owner may be waiting for the locks.
	if handle := c.takeHandle(); handle != 0 {
		return check(name, free(handle))
	}
	return nil
}

func (c *Comm) takeHandle() uintptr {
	c.openGroup.Lock()
	defer c.openGroup.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	handle := c.handle
	c.handle = 0
	return handle
}

// call runs f with the handle, unless the communicator is closed or failed.
func (c *Comm) call(name string, f func(handle uintptr) result) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.handle == 0:
		return fmt.Errorf("%s: %w", name, ErrClosed)
	case c.failure != nil:
		return c.failure
	}
	return check(name, f(c.handle))
}

// issue makes a call and, outside a group, waits until NCCL has carried it out.
func (c *Comm) issue(name string, f func(handle uintptr) result) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := c.call(name, f); err != nil || c.inGroup {
		return err
	}
	return c.await(context.Background(), name)
}

func (c *Comm) poll(name string) (busy bool, err error) {
	var state result
	err = c.call(name, func(handle uintptr) result {
		if code := ncclCommGetAsyncError(handle, &state); code != success {
			return code
		}
		return state
	})
	return state == inProgress, err
}

func (c *Comm) await(ctx context.Context, name string) error {
	start := time.Now()
	for {
		if busy, err := c.poll(name); err != nil || !busy {
			return err
		}
		switch waited := time.Since(start); {
		case ctx.Err() != nil:
			return c.fail(fmt.Errorf("%s: waiting for other ranks: %w", name, context.Cause(ctx)))
		case c.timeout > 0 && waited > c.timeout:
			return c.fail(fmt.Errorf("%s: still in progress after %v: %w", name, c.timeout, context.DeadlineExceeded))
		case waited < spinPeriod:
			runtime.Gosched()
		default:
			time.Sleep(pollInterval)
		}
	}
}

func (c *Comm) fail(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failure = err
	return err
}
