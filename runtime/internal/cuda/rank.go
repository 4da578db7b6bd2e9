// Package cuda runs one rank's Program on an NVIDIA GPU.
//
// Every address is known once the arena is allocated, so Open binds each instruction to a finished
// launch and captures each block of the step as a CUDA graph, or the first as two. A step then costs the
// host one call for each.
package cuda

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// abortTimeout bounds Close, since an aborted NCCL can stay stuck when much work was queued.
const abortTimeout = 10 * time.Second

var errClosed = errors.New("the rank is closed")

// An action puts one instruction's work on a stream.
type action func(driver.Stream) error

func (a action) then(next action) action {
	return func(s driver.Stream) error {
		if err := a(s); err != nil {
			return err
		}
		return next(s)
	}
}

// A Rank is a backend.Rank on a GPU.
type Rank struct {
	gpu
	options Options
	program *lir.Program

	memory   memory
	streams  []driver.Stream // indexed like Program.Streams
	setup    driver.Stream   // for the work of Open, which must stay off the caller's streams
	events   []driver.Event
	clocks   []driver.Event       // for Profile: a start and an end for each instruction of a block
	actions  [][]action           // by block and instruction
	graphs   [][]driver.GraphExec // by block; none for one that is launched directly
	network  network
	progress progress

	enqueuing sync.WaitGroup // see watched
	owned     resources
	failure   error // the first; nothing runs after it
}

var _ backend.Rank = (*Rank)(nil)

// resources are released in the reverse of the order in which they were made.
type resources struct {
	mu       sync.Mutex
	releases []func() error
}

func (r *resources) add(release func() error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.releases = append(r.releases, release)
}

func (r *resources) release() (err error) {
	for _, release := range slices.Backward(r.releases) {
		err = errors.Join(err, release())
	}
	r.releases = nil
	return err
}

func (r *Rank) compute() driver.Stream { return r.streams[lir.ComputeStream] }

// run calls f on the device. If it fails, so does the rank.
func (r *Rank) run(f func() error) error {
	if r.failure != nil {
		return r.failure
	}
	if err := r.do(f); err != nil {
		r.failure = fmt.Errorf("rank %d: %w", r.options.Rank, err)
		r.network.abort(r.gpu)
	}
	return r.failure
}

// Start enqueues the calls. They follow the compute stream's earlier work and precede its later work.
func (r *Rank) Start(ctx context.Context, calls []lir.Call) error {
	return r.run(func() error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		r.progress.expect(calls...)
		return r.watched(ctx, func(ctx context.Context) error {
			for _, call := range calls {
				for range call.Times {
					if err := errors.Join(context.Cause(ctx), r.call(call.Block)); err != nil {
						return err
					}
				}
			}
			return nil
		})
	})
}

func (r *Rank) call(block int) error {
	if r.graphs[block] == nil {
		return r.enqueue(r.program.Blocks[block].Instrs, r.streams, r.actions[block])
	}
	for _, graph := range r.graphs[block] {
		if err := graph.Launch(r.compute()); err != nil {
			return err
		}
	}
	return nil
}

func (r *Rank) enqueue(instrs []lir.Instr, streams []driver.Stream, actions []action) error {
	for i, act := range actions {
		in := &instrs[i]
		if err := act(streams[in.Stream]); err != nil {
			return blame(in, err)
		}
	}
	return nil
}

// blame names the instruction that an error came from.
func blame(in *lir.Instr, err error) error {
	if err == nil || in.Node == nil {
		return err
	}
	return fmt.Errorf("%s: %w", describe(in), err)
}

// Close stops the collectives that still run, and releases everything but the caller's own.
func (r *Rank) Close() error {
	if errors.Is(r.failure, errClosed) {
		return nil
	}
	failed := r.failure != nil || r.options.Job != nil && r.options.Job.Err() != nil
	r.failure = errClosed
	var expired <-chan time.Time
	if len(r.network.comms) > 0 && (failed || r.progress.pending() != nil) {
		r.network.abort(r.gpu)
		expired = time.After(abortTimeout)
	}
	result := make(chan error, 1)
	go func() { result <- r.do(r.release) }()
	select {
	case <-expired:
		return fmt.Errorf("rank %d: NCCL did not stop within %v; the GPU stays in use until the process ends",
			r.options.Rank, abortTimeout)
	case err := <-result:
		if failed { // after a fault every call repeats the error, which has been reported
			return nil
		}
		return err
	}
}

func (r *Rank) release() (err error) {
	r.enqueuing.Wait()
	// An abort frees the streams at once, but like a close it ends only when the graphs are gone.
	for _, graph := range slices.Concat(r.graphs...) {
		err = errors.Join(err, graph.Destroy())
	}
	err = errors.Join(err, r.network.close())
	for _, stream := range r.streams {
		err = errors.Join(err, stream.Synchronize())
	}
	r.capturing.Lock()
	defer r.capturing.Unlock()
	return errors.Join(err, r.owned.release())
}
