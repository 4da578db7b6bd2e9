// Package compile takes a traced job through the check, the passes and lowering, and repeats the last two until the
// job fits its memory limit.
//
// Take a model of 80 layers that would need 120 GiB, on a GPU of 80. A forecast of each layer's activations says that
// light recomputation in 50 layers should do. The passes apply that, and lowering gives the size of the arena. If it is
// too large, the program is scheduled again with less memory for overlap, and then with more recomputation.
package compile

import (
	"fmt"
	"math"
	"runtime"
	"sync"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/passes"
)

// Options steer a compile. The zero value compiles for DefaultTarget with no limit on memory.
type Options struct {
	Target cost.Target
	// MemoryLimit bounds each rank's arena; 0 is no bound.
	MemoryLimit int64
	// Recompute applies to every layer, unless Auto asks for the least that fits.
	Recompute      passes.Mode
	Auto           bool
	Disable, Force []string
}

// A Result is a plan and how it came about.
type Result struct {
	*lir.Plan
	builds     []*build // by program
	given      *ir.Job
	lastResort *Result
}

// Job is Fit for callers that need a plan within the limit.
func Job(job *ir.Job, o Options) (*lir.Plan, error) {
	r, err := Fit(job, o)
	if err != nil {
		return nil, err
	}
	return r.Plan, r.Overflow()
}

// Fit compiles a job, which it leaves unchanged. One that cannot meet the limit still gets a plan,
// and then Overflow says why.
func Fit(job *ir.Job, o Options) (*Result, error) {
	r, err := FitFirst(job, o)
	if err != nil {
		return r, err
	}
	return r, r.AddRoomier()
}

// FitFirst is Fit without the roomier programs that a job with experts may need. It serves to rank layouts, since
// the step that is priced is the same.
func FitFirst(job *ir.Job, o Options) (*Result, error) { return fitWithin(job, o, nil) }

// CheckGPU refuses a job that the target's GPU cannot run in any layout.
func CheckGPU(job *ir.Job, target cost.Target) error {
	if gpu := target.GPU; gpu.Capability() < kernels.Ada && job.NeedsFP8() {
		return kernels.NoFP8(gpu.Name, kernels.Capability(gpu.ComputeCapability))
	}
	return nil
}

// fitWithin gives each program a limit of its own, unless limits is nil.
func fitWithin(job *ir.Job, o Options, limits []int64) (*Result, error) {
	if o.Target.GPU.Name == "" {
		o.Target = DefaultTarget()
	}
	if o.MemoryLimit == 0 {
		o.MemoryLimit = math.MaxInt64 / 2
	}
	config := passes.Config{Disable: o.Disable, Force: o.Force}
	if err := config.Validate(); err != nil {
		return nil, err
	}
	from, err := passes.After(job.After)
	if err != nil {
		return nil, err
	}
	if err := CheckGPU(job, o.Target); err != nil {
		return nil, err
	}
	if err := check.Job(job); err != nil {
		return nil, err
	}
	scheduled := &ir.Job{Mesh: job.Mesh, Assignment: job.Assignment, After: passes.Names()[allPasses-1], Routing: job.Routing}
	r := &Result{Plan: &lir.Plan{Job: scheduled, Foreign: o.Target.Framework != nil}, given: job}
	ranks, transfers := job.Ranks(), job.TransferGroup()
	for i, g := range job.Programs {
		if limits != nil {
			o.MemoryLimit = limits[i]
		}
		r.builds = append(r.builds, &build{Options: o, traced: g, from: from, rank: ranks[i][0], transfers: transfers})
	}
	if err := fitAll(r.builds, config); err != nil {
		return nil, err
	}
	for _, b := range r.builds {
		r.Programs, scheduled.Programs = append(r.Programs, b.best.program), append(scheduled.Programs, b.best.graph)
	}
	err = verify(r.Plan)
	r.Checked = err == nil
	return r, err
}

// fitAll compiles programs side by side. It fails, or panics, as the first program that does, whatever
// the timing.
func fitAll(builds []*build, config passes.Config) error {
	if len(builds) == 1 {
		return builds[0].compile(config)
	}
	var running sync.WaitGroup
	cores := make(chan struct{}, runtime.GOMAXPROCS(0))
	errs, panics := make([]error, len(builds)), make([]any, len(builds))
	for i, b := range builds {
		cores <- struct{}{}
		running.Go(func() {
			defer func() { panics[i], _ = recover(), <-cores }()
			errs[i] = b.compile(config)
		})
	}
	running.Wait()
	for i, err := range errs {
		if panics[i] != nil {
			panic(panics[i])
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (b *build) compile(config passes.Config) error {
	config.Pricer = b.Target.Pricer(b.rank)
	return b.fit(config)
}

// verify checks the finished plan. The two checks only read it, so they run side by side.
func verify(plan *lir.Plan) error {
	broken := make(chan error, 1)
	go func() {
		var err error
		for i := 0; err == nil && i < len(plan.Programs); i++ {
			err = plan.Job.Programs[i].Verify()
		}
		broken <- err
	}()
	refusal := check.Plan(plan)
	if err := <-broken; err != nil {
		return fmt.Errorf("the passes left a broken graph, which is a bug in Lockstep: %w", err)
	}
	return refusal
}

// After is the job as it stood after the named pass, on the way to this plan.
func (r *Result) After(pass string) (*ir.Job, error) {
	next, err := passes.After(pass)
	if err != nil {
		return nil, err
	}
	job := &ir.Job{Mesh: r.Job.Mesh, Assignment: r.Job.Assignment, After: pass, Routing: r.Job.Routing}
	for _, b := range r.builds {
		if next < b.from {
			return nil, fmt.Errorf("the graph was saved after pass %s", passes.Names()[b.from-1])
		}
		g := b.traced.Clone()
		passes.Run(g, &b.best.config, b.from, next)
		job.Programs = append(job.Programs, g)
	}
	return job, nil
}

// Recomputed says in words what a program recomputes.
func (r *Result) Recomputed(program int) string {
	b := r.builds[program]
	choice := b.best.config.Recompute
	if choice.Spared == 0 {
		return choice.Mode.String()
	}
	return fmt.Sprintf("%v in %d layers, %v in %d", choice.Mode, b.layers-choice.Spared, choice.Mode-1, choice.Spared)
}
