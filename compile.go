package lockstep

import (
	"errors"
	"fmt"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/pricing"
	"github.com/lockstep-ml/lockstep/lower"
	"github.com/lockstep-ml/lockstep/runtime"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/compile"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/passes"
)

// Recompute says what each graph.Builder.Layer makes again in the backward pass instead of keeping.
type Recompute uint8

// The choices.
const (
	// RecomputeAuto is the least that fits the memory limit, chosen layer by layer.
	RecomputeAuto Recompute = iota
	RecomputeNone
	// RecomputeAttention is attention's core only.
	RecomputeAttention
	// RecomputeSelective is all but attention and every second matmul.
	RecomputeSelective
	// RecomputeFull keeps only each layer's inputs.
	RecomputeFull
)

var recomputeModes = [...]passes.Mode{
	RecomputeAttention: passes.Attention, RecomputeSelective: passes.Selective, RecomputeFull: passes.Full,
}

// Options steer Compile. The zero value suits most jobs.
type Options struct {
	Hardware Hardware
	// MemoryLimit bounds the bytes that any rank needs, library workspaces included. 0 is the GPU's
	// memory, less room for the CUDA context and NCCL.
	MemoryLimit int64
	Recompute   Recompute
	// DisablePasses are skipped. ForcePasses apply wherever they are legal, whatever they cost.
	DisablePasses, ForcePasses []string
	// Kernels other than Lockstep's make a program that can only be estimated.
	Kernels Kernels
	// TorchCuDNN gives PyTorch cuDNN's attention in place of FlashAttention-2.
	TorchCuDNN bool
	// Backend, if set, must have a kernel for every op. Otherwise Program.Open is the first to ask.
	Backend Backend
	// LeaveRoomFor is a program that will share this one's state. Its WorkingMemory comes off the limit.
	LeaveRoomFor *Program
}

// Passes names the compiler's passes in order.
func Passes() []string { return passes.Names() }

// A Program is a compiled job: the same on every machine that compiles it. It is safe for concurrent use.
type Program struct {
	given       *ir.Job
	result      *compile.Result
	target      cost.Target
	profile     cost.Profile
	reserve     int64 // the GPU's memory that CUDA and NCCL take
	fingerprint func() string
}

// A CheckError is the report on a job whose ranks disagree, can deadlock, or race.
type CheckError struct {
	// Ranks are at fault: the odd ones, or all the parties where none is in the minority.
	Ranks  []int
	Report string
}

func (e *CheckError) Error() string { return e.Report }

// A MemoryError says that a job cannot meet its memory limit, and lists what is live at the peak.
type MemoryError struct {
	// Program is the job as it would run with more memory. It can be estimated, but not opened.
	Program *Program
	report  string
}

func (e *MemoryError) Error() string { return e.report }

// Compile proves that the job's ranks agree and cannot deadlock, optimises and schedules it, and
// lays out its memory. It needs no device. A refusal is a *CheckError or a *MemoryError.
func Compile(job *graph.Job, o Options) (*Program, error) {
	profile, target, err := o.Hardware.resolve()
	switch {
	case err != nil:
		return nil, err
	case job == nil || internalJob(job) == nil:
		return nil, errors.New("there is no job to compile")
	case int(o.Recompute) >= len(recomputeModes):
		return nil, fmt.Errorf("there is no recomputation mode %d", o.Recompute)
	case !o.Kernels.prices(internalJob(job)):
		return nil, errUnpricedFP8
	case o.MemoryLimit < 0:
		return nil, errors.New("the memory limit is negative")
	}
	if o, target, err = o.withKernels(target); err != nil {
		return nil, err
	}
	p := &Program{given: internalJob(job), target: target, profile: profile}
	p.reserve = target.Reserve() + pricing.CommunicatorBytes(internalJob(job), target)
	if o.LeaveRoomFor != nil { // each has its own communicators
		p.reserve += pricing.CommunicatorBytes(o.LeaveRoomFor.result.Job, target)
	}
	if o.MemoryLimit == 0 {
		o.MemoryLimit = max(target.GPU.MemoryBytes-p.reserve, 1)
	}
	if other := o.LeaveRoomFor; other != nil {
		o.MemoryLimit = max(o.MemoryLimit-other.WorkingMemory(), 1)
	}
	p.result, err = compile.Fit(internalJob(job), compile.Options{
		Target: target, MemoryLimit: o.MemoryLimit, Recompute: recomputeModes[o.Recompute], Auto: o.Recompute == RecomputeAuto,
		Disable: o.DisablePasses, Force: o.ForcePasses,
	})
	if report, ok := errors.AsType[*fault.Report](err); ok {
		return nil, &CheckError{Ranks: report.Ranks, Report: report.Error()}
	} else if err != nil {
		return nil, err
	}
	if err := runtime.Backend(o.Backend).Supports(p.Lowered()); err != nil {
		return nil, err
	}
	p.fingerprint = sync.OnceValue(p.result.Fingerprint)
	if err := p.result.Overflow(); err != nil {
		return nil, &MemoryError{Program: p, report: err.Error()}
	}
	return p, nil
}

func internalJob(job *graph.Job) *ir.Job { return ir.Deref(ir.JobRef(*job)) }

func publicJob(job *ir.Job) *graph.Job {
	public := graph.Job(ir.Ref(job))
	return &public
}

// Fingerprint identifies all that the job's ranks do.
func (p *Program) Fingerprint() string { return p.fingerprint() }

// Mesh is the mesh that the program runs on.
func (p *Program) Mesh() graph.Mesh { return publicJob(p.result.Job).Mesh() }

// PeakMemory is the bytes that the fullest rank allocates: its arena, which holds library workspaces too.
func (p *Program) PeakMemory() (bytes int64) { return p.result.PeakBytes() }

// WorkingMemory is the bytes that the fullest rank needs beside its states: all that the program
// allocates when it takes them from another session. See RunOptions.ShareState.
func (p *Program) WorkingMemory() (bytes int64) { return p.result.WorkingBytes() }

// Lowered is the program as the stages take it, to walk its launches, check it or open it.
func (p *Program) Lowered() *lower.Program { return new(lower.Program(lir.Ref(p.result.Plan))) }

// After is the job as it stood after one of Passes, or as it was given if pass is empty. Compiling it resumes
// from there. Its text names the GPU kernel of each node.
func (p *Program) After(pass string) (*graph.Job, error) {
	job := new(*p.given)
	job.Routing = p.result.Job.Routing
	if pass != "" {
		var err error
		if job, err = p.result.After(pass); err != nil {
			return nil, err
		}
	}
	job.Comment = func(n *ir.Node) string {
		if n.Op.Class != ir.Kernel {
			return ""
		}
		return "kernel " + kernels.Select(n, p.target.GPU.Capability()).Name
	}
	return publicJob(job), nil
}
