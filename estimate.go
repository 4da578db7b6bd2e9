package lockstep

import (
	"slices"

	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// An Estimate is a simulated step; docs/costs.md gives the model and its limits.
type Estimate struct {
	// GPU names the profile.
	GPU         string  `json:"gpu"`
	Ranks       int     `json:"ranks"`
	StepSeconds float64 `json:"step_seconds"`
	// MFU is the share of the GPUs' bf16 peak that goes into matmuls and attention, recomputation apart.
	MFU float64 `json:"mfu"`
	// CommSeconds sums the slowest rank's collectives, and ExposedCommSeconds is how long its
	// compute waits for them. BubbleSeconds is how long it waits, beyond that, for ranks that run
	// other programs, such as the other stages of a pipeline.
	CommSeconds        float64 `json:"comm_seconds"`
	ExposedCommSeconds float64 `json:"exposed_comm_seconds"`
	BubbleSeconds      float64 `json:"bubble_seconds"`
	// ComputeSeconds is the rest of its step.
	ComputeSeconds  float64     `json:"compute_seconds"`
	PeakMemoryBytes int64       `json:"peak_memory_bytes"`
	Memory          MemorySplit `json:"memory"`
	// Fits is whether the peak is within the memory limit, and leaves the GPU room for CUDA and NCCL.
	Fits bool `json:"fits"`
	// Recompute says in words what the slowest rank recomputes.
	Recompute string `json:"recompute"`
	// Assumes lists what the figures rest on that was not measured, or that only the data can settle.
	Assumes []string `json:"assumes,omitempty"`
	// Collectives are rank 0's, for one step.
	Collectives []Traffic `json:"collectives"`
	// Exposed are the slowest rank's waits, the longest first.
	Exposed []Exposure `json:"exposed"`
	// SlowKernels are the fallbacks that take a real share of the slowest rank's step.
	SlowKernels []SlowKernel `json:"slow_kernels,omitempty"`
}

// A SlowKernel sums the launches of a kernel that stands in for a much faster one.
type SlowKernel struct {
	Kernel  string  `json:"kernel"`
	Op      string  `json:"op"`
	Source  string  `json:"source"`
	Seconds float64 `json:"seconds"`
	// Why is the reason that the faster kernel cannot be used.
	Why string `json:"why"`
}

// slowKernelShare is the least share of a step that makes a fallback worth a warning.
const slowKernelShare = 0.02

// A MemorySplit divides the peak, in bytes. Tensors are told apart by their place in the graph.
type MemorySplit struct {
	// Parameters are the state that the passes compute with, and its cast and gathered copies.
	Parameters int64 `json:"parameters_bytes"`
	Gradients  int64 `json:"gradients_bytes"`
	// Optimizer is all other state.
	Optimizer int64 `json:"optimizer_bytes"`
	// Activations are what the passes make from the data, and the gradients of that.
	Activations int64 `json:"activations_bytes"`
	// Buffers are inputs, library workspaces, and the gaps that packing leaves.
	Buffers int64 `json:"buffers_bytes"`
}

// A Budget sizes a whole run: its tokens, those of one step, and the price of a GPU-hour.
type Budget struct{ Tokens, StepTokens, Price float64 }

// A Bill is what a run comes to if it never stops. Cost is in the currency of the price.
type Bill struct {
	Days     float64 `json:"days,omitempty"`
	GPUHours float64 `json:"gpu_hours,omitempty"`
	Cost     float64 `json:"cost,omitempty"`
}

// Bill prices a run of such steps. It is the zero Bill unless the budget gives both counts of tokens.
func (e Estimate) Bill(b Budget) Bill {
	if !(b.Tokens > 0 && b.StepTokens > 0) {
		return Bill{}
	}
	hours := b.Tokens / b.StepTokens * e.StepSeconds / 3600
	return Bill{Days: hours / 24, GPUHours: hours * float64(e.Ranks), Cost: hours * float64(e.Ranks) * b.Price}
}

// Traffic sums the collectives of one kind on one group. Bytes counts the larger buffer of each.
type Traffic struct {
	Op    string `json:"op"`
	Axis  string `json:"axis"`
	Count int64  `json:"count"`
	Bytes int64  `json:"bytes"`
}

// An Exposure sums the waits for the collectives that one source line causes.
type Exposure struct {
	Op     string `json:"op"`
	Axis   string `json:"axis"`
	Source string `json:"source"`
	// Stage is forward, backward or recompute.
	Stage   string  `json:"stage"`
	Count   int64   `json:"count"`
	Seconds float64 `json:"seconds"`
	// Why is the reason that the collective exists, and WhyExposed the reason that it is not hidden.
	Why        string `json:"why"`
	WhyExposed string `json:"why_exposed"`
}

// Estimate simulates a step of the very program that would run.
func (p *Program) Estimate() Estimate {
	job := p.result.Job
	e := Estimate{GPU: p.target.GPU.Name, PeakMemoryBytes: p.PeakMemory(), Collectives: []Traffic{}, Exposed: []Exposure{}}
	e.Fits = p.result.Overflow() == nil && e.PeakMemoryBytes+p.reserve <= p.target.GPU.MemoryBytes
	e.Assumes = append(p.profile.Assumptions(job.Mesh.Ranks() > 1), p.kernelAssumptions()...)
	if job.NeedsFP8() {
		e.Assumes = append(e.Assumes, p.profile.FP8Assumptions()...)
	}
	e.Assumes = append(e.Assumes, p.routingAssumptions()...)
	if slices.ContainsFunc(job.Programs, packs) {
		e.Assumes = append(e.Assumes, "attention on packed rows costs as much as on one long sequence; short examples cost less")
	}
	var slowest perf.Step
	var flops float64
	steps := simulate.Plan(p.result.Plan, p.target)
	for i, ranks := range job.Ranks() {
		step := steps[i]
		if flops += step.Flops * float64(len(ranks)); i == 0 || step.BubbleSeconds <= slowest.BubbleSeconds {
			slowest, e.Recompute = step, p.result.Recomputed(i)
		}
		for _, t := range step.Traffic {
			if ranks[0] == 0 {
				e.Collectives = append(e.Collectives, Traffic{t.Op, t.Group, t.Count, t.Bytes})
			}
		}
	}
	e.StepSeconds, e.CommSeconds, e.ExposedCommSeconds = slowest.Seconds, slowest.CommSeconds, slowest.ExposedSeconds
	e.BubbleSeconds = slowest.BubbleSeconds
	e.ComputeSeconds = max(e.StepSeconds-e.ExposedCommSeconds-e.BubbleSeconds, 0)
	e.Ranks, e.Memory = job.Mesh.Ranks(), p.memorySplit()
	if flops > 0 {
		e.MFU = flops / (e.StepSeconds * p.target.GPU.BF16Flops * float64(job.Mesh.Ranks()))
	}
	for _, f := range slowest.Fallbacks {
		if f.Seconds >= slowKernelShare*e.StepSeconds {
			e.SlowKernels = append(e.SlowKernels, SlowKernel{Kernel: f.Kernel, Op: f.Node.Op.Name, Source: f.Node.Pos, Seconds: f.Seconds, Why: f.Why})
		}
	}
	for _, x := range slowest.Exposures {
		e.Exposed = append(e.Exposed, Exposure{
			Op: x.Node.Op.Name, Axis: x.Group, Source: x.Node.Pos, Stage: phaseOf(x.Node).String(), Count: x.Count, Seconds: x.Seconds,
			Why: x.Why(), WhyExposed: x.Because,
		})
	}
	return e
}

func (p *Program) memorySplit() MemorySplit {
	peak := p.PeakMemory()
	i := slices.IndexFunc(p.result.Programs, func(program *lir.Program) bool { return program.ArenaBytes == peak })
	split := p.result.Programs[i].Split(p.result.Job.Programs[i])
	return MemorySplit{
		split[lir.Parameter], split[lir.Gradient], split[lir.Optimizer], split[lir.Activation], split[lir.Buffer],
	}
}

func packs(g *ir.Graph) bool {
	return slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.Attention && n.Attrs.(ir.AttentionAttrs).Segmented })
}

// phaseOf counts the reduction of a summed gradient with the backward pass, although it is traced after it.
func phaseOf(collective *ir.Node) ir.Phase {
	if collective.Phase == ir.Forward && len(collective.In) > 0 && collective.In[0].Base().Node.Phase == ir.Backward {
		return ir.Backward
	}
	return collective.Phase
}
