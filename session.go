package lockstep

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lockstep-ml/lockstep/internal/fake"
	"github.com/lockstep-ml/lockstep/internal/lower"
	"github.com/lockstep-ml/lockstep/internal/runtime/backend"
	"github.com/lockstep-ml/lockstep/internal/runtime/cuda"
	"github.com/lockstep-ml/lockstep/internal/runtime/host"
	"github.com/lockstep-ml/lockstep/internal/runtime/session"
)

// A Backend is what a program runs on.
type Backend uint8

// The backends.
const (
	// Auto is CUDA if there is a GPU and this process is one rank, and otherwise Host.
	Auto Backend = iota
	// Host runs all ranks on this process's CPU.
	Host
	// CUDA runs one rank on a GPU. A job of several ranks needs a process for each; see Join.
	CUDA
	// Fake runs nothing and holds no data, at any size. A training loop needs no change for it.
	Fake
	// Rehearsal runs RunOptions.Rank alone on a GPU, with real kernels, memory, streams and events.
	// Each collective is a stand-in that takes its modelled time, so values mean nothing.
	Rehearsal
)

// RunOptions steer Program.Open.
type RunOptions struct {
	Backend Backend
	// Seed sets the initial state and all random numbers.
	Seed uint64
	// Cluster is the job's other processes, if it has any.
	Cluster *Cluster
	// Rank is the rank that a Rehearsal runs.
	Rank int
	GPU  GPUOptions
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

// A Session is a program loaded on a backend, with its state. It is not safe for concurrent use.
type Session struct {
	program *Program
	inner   *session.Session
	cluster *Cluster
	prefix  string // of its keys in the cluster's store
	fake    bool
	gpu     *cuda.Rank // nil on other backends
	// collected counts the calls of Collect, to keep their keys apart.
	collected int
}

// Open allocates the program's memory, readies its kernels and draws its initial state. It refuses
// an op that has no kernel for the backend. Close the session when done.
func (p *Program) Open(ctx context.Context, o RunOptions) (*Session, error) {
	if err := p.result.Overflow(); err != nil {
		return nil, &MemoryError{Program: p, report: err.Error()}
	}
	s := &Session{program: p, cluster: o.Cluster, fake: o.Backend == Fake}
	if o.Cluster != nil {
		if ranks := p.Mesh().Ranks(); o.Cluster.Size() != ranks {
			return nil, fmt.Errorf("the mesh has %d ranks, but %d processes were started", ranks, o.Cluster.Size())
		}
		s.prefix = o.Cluster.newPrefix(p.Fingerprint())
	}
	ranks, err := s.openRanks(ctx, o)
	if err != nil {
		return nil, err
	}
	if s.inner, err = session.Start(ctx, p.result.Plan, ranks, o.Seed); err != nil {
		return nil, err
	}
	for name := range o.GPU.Memory {
		s.inner.MarkSet(s.inner.Ranks()[0], name)
	}
	return s, nil
}

func (s *Session) openRanks(ctx context.Context, o RunOptions) (map[int]backend.Rank, error) {
	plan := s.program.result.Plan
	size := plan.Job.Mesh.Ranks()
	borrows := o.GPU.Context != 0 || len(o.GPU.Streams)+len(o.GPU.Memory) > 0
	if o.Backend == Auto {
		o.Backend = Host
		if _, _, err := LocalHardware(); borrows || err == nil && (size == 1 || o.Cluster != nil) {
			o.Backend = CUDA
		}
	}
	switch o.Backend {
	case Fake:
		ranks := map[int]backend.Rank{}
		for rank := range size {
			ranks[rank] = fake.Rank{}
		}
		return ranks, nil
	case Host:
		if borrows || o.Cluster != nil && size > 1 {
			return nil, errors.New("the host backend runs all ranks in one process, and takes no CUDA context, stream or memory")
		}
		return host.Open(plan, host.Options{})
	case CUDA, Rehearsal:
		options, err := s.cudaOptions(o)
		if err != nil {
			return nil, err
		}
		s.gpu, err = cuda.Open(ctx, plan, options)
		return map[int]backend.Rank{options.Rank: s.gpu}, err
	}
	return nil, fmt.Errorf("there is no backend %d", o.Backend)
}

func (s *Session) cudaOptions(o RunOptions) (cuda.Options, error) {
	options := cuda.Options{Device: o.GPU.Device, ShareGPU: o.GPU.Share, Context: o.GPU.Context, Streams: o.GPU.Streams, Memory: o.GPU.Memory}
	switch size := s.program.Mesh().Ranks(); {
	case o.Backend == Rehearsal:
		if o.Rank < 0 || o.Rank >= size {
			return options, fmt.Errorf("there is no rank %d among %d", o.Rank, size)
		}
		pricer := s.program.target.Pricer(o.Rank)
		options.Rank, options.StandInMultiprocessors = o.Rank, pricer.GPU.CommMultiprocessors
		options.StandIn = func(in *lower.Instr) time.Duration {
			return time.Duration(pricer.Seconds(in.Node) * float64(time.Second))
		}
	case o.Cluster != nil:
		options.Rank, options.Store, options.Timeout = o.Cluster.Rank(), prefixed{o.Cluster.store, s.prefix}, o.Cluster.timeout
		if !o.GPU.Share {
			options.Device += o.Cluster.LocalRank()
		}
	case size > 1:
		return options, fmt.Errorf("CUDA runs one rank in a process: start %d, and give each its Cluster from Join", size)
	}
	return options, cuda.Supports(s.program.result.ProgramOf(options.Rank))
}

// Step runs one step on the inputs last set, and waits for it. After an error the session can only be closed.
func (s *Session) Step(ctx context.Context) error { return s.inner.Step(ctx) }

// Enqueue begins a step and returns without waiting for it. On CUDA, work that the caller then puts
// on the compute stream follows the step.
func (s *Session) Enqueue(ctx context.Context) error { return s.inner.Enqueue(ctx) }

// Wait returns when every step that was begun has ended.
func (s *Session) Wait(ctx context.Context) error { return s.inner.Wait(ctx) }

// Close stops whatever runs and releases the memory. Closing again does nothing.
func (s *Session) Close() error { return s.inner.Close() }
