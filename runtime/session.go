package runtime

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/lower"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/cluster"
	"github.com/lockstep-ml/lockstep/runtime/internal/cuda"
	"github.com/lockstep-ml/lockstep/runtime/internal/session"
)

// ErrStopped is the error of beginning a step after Session.Stop. The session stays fit to be saved.
var ErrStopped = cluster.ErrStopped

// A Backend is what a program runs on.
type Backend uint8

// The backends.
const (
	// Auto is CUDA if there is a GPU and this process is one rank, and otherwise Host.
	Auto Backend = iota
	// Host runs on the CPU: all ranks in this process or, in a Cluster, one.
	Host
	// CUDA runs one rank on a GPU. A job of several ranks needs a process for each; see Join.
	CUDA
	// Fake runs nothing and holds no data, at any size. A training loop needs no change for it.
	Fake
	// Rehearsal runs Options.Rank alone on a GPU, with real kernels, memory, streams and events.
	// Each collective is a stand-in that takes its modelled time, so values mean nothing.
	Rehearsal
)

// Options steer Open.
type Options struct {
	Backend Backend
	// Seed sets the initial state and all random numbers.
	Seed uint64
	// Cluster is the job's other processes, if it has any.
	Cluster *Cluster
	// Settings are what else must be the same on all of a Cluster's ranks, beside the program, the seed and
	// the libraries. Provenance is what the program was made from, to name the cause if programs differ.
	Settings, Provenance map[string]string
	// KeepCheckpoints is how many checkpoints Session.Save leaves in its folder. 0 means one.
	KeepCheckpoints int
	// Unsaved names states that Save and Restore leave out, such as frozen weights that are loaded from elsewhere.
	Unsaved []string
	// Rank is the rank that a Rehearsal runs.
	Rank int
	// Target is what the program was compiled for. A Rehearsal needs it, to time its stand-ins. On CUDA it
	// serves the warnings and the advice on memory.
	Target cost.Target
	GPU    GPUOptions
	// ShareState is an open session on the same mesh, such as a training beside which an evaluation runs.
	// Each state that it has under the same name is then one piece of memory for both, which is neither
	// copied nor drawn again; the types must match. The backend, the Cluster and the GPU are that session's.
	//
	// Use the two from one goroutine: each first waits for the other's steps. Either may be closed first,
	// and that session's memory is released when both are.
	ShareState *Session
}

// GPUOptions say which GPU to use, and what the caller brings. Handles and addresses are plain
// integers, so any CUDA binding serves; package interop/cu makes them from gorgonia.org/cu's.
type GPUOptions struct {
	// Device is the GPU's ordinal. In a Cluster it is added to the local rank.
	Device int
	// Share puts all of a Cluster's ranks on Device, where they take turns: for tests, never for speed.
	Share bool
	// Context is the caller's CUcontext; 0 takes the device's primary context.
	Context uintptr
	// Streams are the caller's CUstreams. A step follows the earlier work of "compute" and precedes its
	// later work. Other names are those of graph.Builder.OnStream; giving any turns off CUDA graphs,
	// which would choose their own streams.
	Streams map[string]uintptr
	// Memory is the caller's device memory, aligned to 16 bytes, for named tensors: dense, of this
	// rank's shape, and used in place. State is drawn into it when it starts as other than zero.
	Memory map[string]uintptr
}

// A Session is a program loaded on a backend, with its state. Only Stop is safe for concurrent use.
type Session struct {
	plan    *lir.Plan
	roomier []*lir.Plan          // linked into plan
	options Options              // with the backend settled
	hosts   map[int]backend.Rank // nil on other backends
	inner   *session.Session
	fake    bool
	// pretends says that the state means nothing, as on Fake and Rehearsal.
	pretends bool
	gpu      *cuda.Rank        // nil on other backends
	explain  func(error) error // adds to the GPU's errors
	warnings []string
	stopped  atomic.Bool
	closed   bool
	saves    saves

	member    *cluster.Member // nil outside a Cluster
	channel   channel
	observed  backend.Observable
	collected int // the calls of Collect, to keep their messages apart
}

// Open allocates the program's memory, readies its kernels and draws its initial state. It refuses a program
// that fails fake.Check, and an op that has no kernel for the backend. In a Cluster every process calls it, and
// they first compare their programs, settings, GPUs and libraries. Close the session when done.
func Open(ctx context.Context, p *lower.Program, o Options) (*Session, error) {
	if err := fake.Check(p); err != nil {
		return nil, o.Cluster.Fail(err)
	}
	plan := lir.Deref(lir.PlanRef(*p))
	if plan.Foreign {
		return nil, o.Cluster.Fail(errors.New("a program that is compiled for PyTorch's kernels can be estimated, but not opened"))
	}
	if lender := o.ShareState; lender != nil {
		var err error
		if o, err = lender.beside(ctx, plan, o); err != nil {
			return nil, lender.options.Cluster.Fail(err)
		}
	}
	o.Backend = o.backend(plan.Job.Mesh.Ranks())
	s := &Session{plan: plan, fake: o.Backend == Fake, pretends: o.Backend == Fake || o.Backend == Rehearsal}
	if s.pretends {
		o.Cluster = nil
	}
	s.options = o
	if c := o.Cluster; c != nil {
		c.sessions++
		s.member, s.channel = c.member, channel{c.member, fmt.Sprint(c.sessions, "/")}
		s.saves.lane = s.member.NewLane()
		s.member.Work("preparing its kernels and its state")
	}
	if err := s.open(ctx, o); err != nil {
		return nil, o.Cluster.Fail(err)
	}
	return s, nil
}

func (s *Session) open(ctx context.Context, o Options) error {
	if ranks := s.plan.Job.Mesh.Ranks(); o.Cluster != nil && o.Cluster.Size() != ranks {
		return fmt.Errorf("the mesh has %d ranks, but %d processes were started", ranks, o.Cluster.Size())
	}
	if !s.pretends {
		linked, roomier, err := s.plan.Link()
		if err != nil {
			return err
		}
		s.plan, s.roomier = linked, roomier
	}
	ranks, err := s.openRanks(ctx, o)
	if err != nil {
		return err
	}
	start := session.Start
	if o.ShareState != nil {
		start = o.ShareState.inner.StartBeside
	}
	if s.inner, err = start(ctx, s.plan, ranks, o.Seed); err != nil {
		return err
	}
	if !s.pretends {
		s.inner.WatchRouting(s.roomier)
	}
	for name := range o.GPU.Memory {
		s.inner.MarkCallers(s.inner.Ranks()[0], name)
	}
	return nil
}

// Steps counts the steps begun, those before a Restore included. It is the number of the next.
func (s *Session) Steps() int64 { return s.inner.Steps() }

// Step runs one step on the inputs last set, and waits for it. After an error in the step itself, or
// the end of ctx, the state may be partly updated and the session can only be closed. Stop is the way
// to end between steps.
func (s *Session) Step(ctx context.Context) error {
	if err := s.Enqueue(ctx); err != nil {
		return err
	}
	return s.Wait(ctx)
}

// Enqueue begins a step and returns without waiting for it. On CUDA, work that the caller then puts
// on the compute stream follows the step. A job from graph.TraceForImbalance does wait, since it may have to
// redo the step on the same inputs.
func (s *Session) Enqueue(ctx context.Context) error {
	if err := s.beginStep(ctx); err != nil {
		return err
	}
	return s.inner.Enqueue(ctx)
}

// beginStep finds out whether the next step may run, and tells the Cluster of it.
func (s *Session) beginStep(ctx context.Context) error {
	if err := s.inner.Ready(); err != nil {
		return err
	}
	if s.stopped.Load() {
		return ErrStopped
	}
	if s.member != nil {
		s.member.Observe(s.observed)
		if err := s.member.BeginStep(ctx, s.Steps()); errors.Is(err, ErrStopped) {
			return err
		} else if err != nil {
			return public(s.member.Fail(err))
		}
	}
	return nil
}

// LastStep is Step and then Stop, except that no process of a Cluster can begin another step in between.
// It is for a process that finds that it has no input for the step after this one. The others call Step.
func (s *Session) LastStep(ctx context.Context) error {
	if err := s.beginStep(ctx); err != nil {
		return err
	}
	s.Stop()
	if s.member != nil {
		if err := s.member.AwaitStop(ctx); err != nil {
			return public(s.member.Fail(err))
		}
	}
	return s.inner.Step(ctx)
}

// Probe runs a step that Steps does not count, even after Stop, to see what the state gives for some
// inputs. Those must be inputs that leave the state unchanged, as a learning rate of NaN does in a
// training from package nn. In a Cluster every process calls it.
func (s *Session) Probe(ctx context.Context) error {
	if s.member != nil {
		s.member.Observe(s.observed)
		s.member.Work("")
	}
	defer s.inner.Resume(s.Steps())
	defer s.inner.Resize(s.inner.Sizing())
	return s.inner.Step(ctx)
}

// FirstError returns, on every process of a Cluster, the error of the lowest rank that passes one; or nil.
// Every process calls it. Unlike Cluster.Fail it leaves the job running, so that all can save first.
func (s *Session) FirstError(ctx context.Context, err error) error {
	if s.member == nil {
		return err
	}
	return public(s.member.FirstError(ctx, cluster.CompareErrors, err))
}

// Wait returns when every step that was begun has ended.
func (s *Session) Wait(ctx context.Context) error { return s.inner.Wait(ctx) }

// Stop makes a step that is soon to begin, and all after it, return ErrStopped. In a Cluster one process
// may call it for all, and all stop before the same step.
func (s *Session) Stop() {
	if s.member != nil {
		s.member.Stop()
	} else {
		s.stopped.Store(true)
	}
}

// Close waits for a save that is in flight, stops whatever runs and releases the memory. In a Cluster it first waits for
// the other processes to close too, and fails the job if one has gone on instead. Closing again, or closing nil, does nothing.
func (s *Session) Close() (err error) {
	if s == nil {
		return nil
	}
	unsaved := s.WaitSave(context.Background())
	if s.member != nil && !s.closed {
		err = public(s.member.Barrier(context.Background(), cluster.Finish))
		s.member.Observe(nil)
		s.member.Work("closing its session")
	}
	s.closed, s.saves.buffer = true, nil
	return cmp.Or(err, unsaved, s.inner.Close())
}
