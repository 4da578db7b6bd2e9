package lockstep

import (
	"context"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/runtime"
)

// This file and cluster.go only forward to package runtime, which describes each call in full. The types are
// defined here, and not aliases, because programs written for the first release know them by this package.

// ErrStopped is the error of beginning a step after Session.Stop.
var ErrStopped = runtime.ErrStopped

// ErrNoData is matched by the error of asking a tensor from the Fake backend for its data.
var ErrNoData = runtime.ErrNoData

// A Backend is what a program runs on; see [runtime.Backend].
type Backend runtime.Backend

// The backends.
const (
	// Auto is CUDA if there is a GPU and this process is one rank, and otherwise Host.
	Auto = Backend(runtime.Auto)
	// Host runs on the CPU.
	Host = Backend(runtime.Host)
	// CUDA runs one rank on a GPU. A job of several ranks needs a process for each; see Join.
	CUDA = Backend(runtime.CUDA)
	// Fake runs nothing and holds no data, at any size.
	Fake = Backend(runtime.Fake)
	// Rehearsal runs RunOptions.Rank alone on a GPU, with timed stand-ins for its collectives.
	Rehearsal = Backend(runtime.Rehearsal)
)

// RunOptions steer Program.Open. The fields are those of [runtime.Options].
type RunOptions struct {
	Backend              Backend
	Seed                 uint64
	Cluster              *Cluster
	Settings, Provenance map[string]string
	KeepCheckpoints      int
	Unsaved              []string
	Rank                 int
	GPU                  GPUOptions
	ShareState           *Session
}

// GPUOptions say which GPU to use, and what the caller brings; see [runtime.GPUOptions].
type GPUOptions runtime.GPUOptions

// A Session is a program loaded on a backend, with its state; see [runtime.Session].
type Session runtime.Session

func (s *Session) runtime() *runtime.Session { return (*runtime.Session)(s) }

// Open allocates the program's memory, readies its kernels and draws its initial state. Close the session when done.
func (p *Program) Open(ctx context.Context, o RunOptions) (*Session, error) {
	if err := p.result.Overflow(); err != nil {
		return nil, o.Cluster.Fail(&MemoryError{Program: p, report: err.Error()})
	}
	s, err := runtime.Open(ctx, p.Lowered(), runtime.Options{
		Backend: runtime.Backend(o.Backend), Seed: o.Seed, Cluster: o.Cluster.runtime(), Settings: o.Settings, Provenance: o.Provenance,
		KeepCheckpoints: o.KeepCheckpoints, Unsaved: o.Unsaved,
		Rank: o.Rank, Target: p.target, GPU: runtime.GPUOptions(o.GPU), ShareState: o.ShareState.runtime(),
	})
	return (*Session)(s), public(err)
}

// Warnings say what on this machine makes the session slower than its estimate, or the estimate unsure.
func (s *Session) Warnings() []string { return s.runtime().Warnings() }

// Steps counts the steps begun, those before a Restore included.
func (s *Session) Steps() int64 { return s.runtime().Steps() }

// Step runs one step on the inputs last set, and waits for it.
func (s *Session) Step(ctx context.Context) error { return public(s.runtime().Step(ctx)) }

// Enqueue begins a step and returns without waiting for it.
func (s *Session) Enqueue(ctx context.Context) error { return public(s.runtime().Enqueue(ctx)) }

// Wait returns when every step that was begun has ended.
func (s *Session) Wait(ctx context.Context) error { return public(s.runtime().Wait(ctx)) }

// Stop makes the steps that have not begun return ErrStopped. It alone is safe for concurrent use.
func (s *Session) Stop() { s.runtime().Stop() }

// LastStep is Step and then Stop, with no step of another process in between.
func (s *Session) LastStep(ctx context.Context) error { return public(s.runtime().LastStep(ctx)) }

// Probe runs a step that Steps does not count, on inputs that leave the state unchanged.
func (s *Session) Probe(ctx context.Context) error { return public(s.runtime().Probe(ctx)) }

// FirstError gives every process of a Cluster the error of the lowest rank that passes one.
func (s *Session) FirstError(ctx context.Context, err error) error {
	return public(s.runtime().FirstError(ctx, err))
}

// Close waits for a save that is in flight, stops whatever runs and releases the memory.
func (s *Session) Close() (err error) { return public(s.runtime().Close()) }

// A Tensor is a copy of a named tensor, or of one rank's share of it; see [runtime.Tensor].
type Tensor runtime.Tensor

// Data gives the elements. The 16-bit floats come as float32.
func (t *Tensor) Data() (*tensor.Dense, error) { return (*runtime.Tensor)(t).Data() }

// Float gives the element of a tensor that has only one.
func (t *Tensor) Float() (float64, error) { return (*runtime.Tensor)(t).Float() }

func publicTensor(t *runtime.Tensor, err error) (*Tensor, error) { return (*Tensor)(t), public(err) }

// Set gives an input or a state a new value, of which each rank of this process takes its share.
func (s *Session) Set(name string, t tensor.Tensor) error { return public(s.runtime().Set(name, t)) }

// SetOn is Set for what one rank holds.
func (s *Session) SetOn(rank int, name string, t tensor.Tensor) error {
	return public(s.runtime().SetOn(rank, name, t))
}

// SetFloat is Set for a scalar.
func (s *Session) SetFloat(name string, x float64) error {
	return public(s.runtime().SetFloat(name, x))
}

// Get copies a whole input, state or output, all of which this process must hold.
func (s *Session) Get(name string) (*Tensor, error) { return publicTensor(s.runtime().Get(name)) }

// GetOn copies what one rank holds of a tensor.
func (s *Session) GetOn(rank int, name string) (*Tensor, error) {
	return publicTensor(s.runtime().GetOn(rank, name))
}

// GetFloat is Get for a tensor of one element, such as a loss.
func (s *Session) GetFloat(name string) (float64, error) {
	x, err := s.runtime().GetFloat(name)
	return x, public(err)
}

// Collect is Get across a Cluster: every process calls it, and rank 0 gets the tensor.
func (s *Session) Collect(ctx context.Context, name string) (*Tensor, error) {
	return publicTensor(s.runtime().Collect(ctx, name))
}

// Notes are what the caller keeps in a checkpoint; see [runtime.Notes].
type Notes runtime.Notes

// Save writes all state and the count of Steps to a folder.
func (s *Session) Save(ctx context.Context, folder string, notes Notes) error {
	return public(s.runtime().Save(ctx, folder, runtime.Notes(notes)))
}

// BeginSave is Save in the background: it returns once the state is copied to host memory.
func (s *Session) BeginSave(ctx context.Context, folder string, notes Notes) error {
	return public(s.runtime().BeginSave(ctx, folder, runtime.Notes(notes)))
}

// WaitSave returns once no save is in flight, with the error of one that failed.
func (s *Session) WaitSave(ctx context.Context) error { return public(s.runtime().WaitSave(ctx)) }

// ReserveSaveMemory sets host memory aside for BeginSave, within a limit for each machine.
func (s *Session) ReserveSaveMemory(ctx context.Context, limit int64) (granted, needed int64, err error) {
	granted, needed, err = s.runtime().ReserveSaveMemory(ctx, limit)
	return granted, needed, public(err)
}

// Restore loads what Save wrote, on any mesh, and returns its notes, or nil if the folder is empty or absent.
func (s *Session) Restore(ctx context.Context, folder, model string) (*Notes, error) {
	notes, err := s.runtime().Restore(ctx, folder, model)
	return (*Notes)(notes), public(err)
}

// A Timing is what one launch of a step took on the GPU; see [runtime.Timing].
type Timing runtime.Timing

// Profile is Step with a timer on each launch.
func (s *Session) Profile(ctx context.Context) ([]Timing, error) {
	timings, err := s.runtime().Profile(ctx)
	if err != nil {
		return nil, public(err)
	}
	return each(timings, func(t runtime.Timing) Timing { return Timing(t) }), nil
}
