package calibrate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
	"github.com/lockstep-ml/lockstep/lower"
	"github.com/lockstep-ml/lockstep/runtime"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/compile"
)

const (
	maxLogBytes     = 64 << 20
	leastProbeSteps = 10
	// The largest collective that is timed, in bytes.
	hostProbeBytes, gpuProbeBytes = 1 << 20, 256 << 20
)

// Options are those of lockstep.Calibrate, which describes them.
type Options struct {
	Hardware compile.Hardware
	NCCLLogs []string
	Cluster  *runtime.Cluster
	Backend  runtime.Backend
	GPU      runtime.GPUOptions
	Progress func(done, total int, name string)
}

// A Calibration is a hardware profile's text, and the timings behind it.
type Calibration struct {
	Profile   []byte
	Base      string
	Changes   []Change
	Timings   []Measurement
	MeanError float64
	Warnings  []string
}

// A Change is what calibration made of one figure of a profile.
type Change struct {
	Key    string
	Before float64
	After  float64
}

// A Measurement is the seconds that something took, and its price under the new profile.
type Measurement struct {
	Name     string
	Measured float64
	Fitted   float64
}

// Run fits a profile to logs or to a cluster's own collectives, if there are any, and otherwise to the GPU's kernels.
func Run(ctx context.Context, o Options) (*Calibration, error) {
	if _, _, err := o.Hardware.Resolve(); err != nil {
		return nil, err
	}
	switch {
	case len(o.NCCLLogs) > 0:
		return o.fitLogs()
	case o.Cluster.Size() > 1:
		return o.timeCollectives(ctx)
	}
	return o.timeKernels(ctx)
}

// A fitting is a calibration under way.
type fitting struct {
	// profile is as fitted so far, and target is the cluster as it was at the start.
	profile  cost.Profile
	target   cost.Target
	warnings []string
}

func (f *fitting) warn(format string, args ...any) {
	f.warnings = append(f.warnings, fmt.Sprintf(format, args...))
}

// start finds the profile to start from, given the one that matches the device, if one does.
func (o *Options) start(matching string) (*fitting, error) {
	o.Hardware.GPU = cmp.Or(o.Hardware.GPU, matching)
	profile, target, err := o.Hardware.Resolve()
	profile.GPUsPerNode, profile.Network = cmp.Or(o.Hardware.GPUsPerNode, profile.GPUsPerNode), cmp.Or(o.Hardware.Network, profile.Network)
	return &fitting{profile: profile, target: target}, err
}

func (o *Options) timeKernels(ctx context.Context) (*Calibration, error) {
	devices, err := runtime.Devices()
	if err != nil || o.GPU.Device < 0 || o.GPU.Device >= len(devices) {
		return nil, fmt.Errorf("there is no GPU to measure, and no nccl-tests log to fit: %w",
			cmp.Or(err, fmt.Errorf("GPU %d is not visible", o.GPU.Device)))
	}
	device := devices[o.GPU.Device]
	matching, known := cost.Match(device.Name, device.MemoryBytes)
	known = known || o.Hardware.GPU != ""
	f, err := o.start(matching.Name)
	if err != nil {
		return nil, err
	}
	// The probe with a collective is sized for the default cluster.
	usual := compile.DefaultTarget()
	o.Backend, o.Cluster, o.Hardware = runtime.CUDA, nil, compile.Hardware{GPU: o.Hardware.GPU, GPUsPerNode: usual.GPUsPerNode, Network: usual.Network}
	probes := KernelProbes()
	if kernels.Capability(device.Capability) >= kernels.Ada && f.profile.Capability() >= kernels.Ada {
		probes, f.profile.FP8Speedup = append(probes, FP8Probes()...), cmp.Or(f.profile.FP8Speedup, perf.AssumedFP8Speedup)
	}
	samples, err := o.timeAll(ctx, probes, device.MemoryBytes/3)
	if err != nil {
		return nil, err
	}
	for i, s := range samples {
		samples[i].Price = func(t cost.Target) float64 {
			t.GPUsPerNode, t.Network = usual.GPUsPerNode, usual.Network
			return s.Price(t)
		}
	}
	if !known {
		f.warn("%s has no built-in profile, so its peaks are inferred, and its links are assumed to be those of %s; "+
			"fit them with --nccl-log", device.Name, f.profile.Name)
		f.profile = Adapt(f.profile, f.target, device.Name, device.MemoryBytes, device.Multiprocessors, samples)
	}
	f.profile.ComputeCapability, f.profile.Sources["compute_capability"] = device.Capability, "measured: the driver's figure"
	f.profile = Fit(f.profile, f.target, KernelFigures, samples, "measured by lockstep calibrate on an "+device.Name)
	return f.result(samples)
}

// timeAll opens probes until they fill room bytes, and then runs them with no pause in which the GPU could rest.
func (o *Options) timeAll(ctx context.Context, probes []Probe, room int64) (samples []Sample, err error) {
	var open []loaded
	closeAll := func() (err error) {
		for _, session := range open {
			err = errors.Join(err, session.Close())
		}
		open = nil
		return err
	}
	defer func() { err = errors.Join(o.Cluster.Fail(err), closeAll()) }()
	for len(samples) < len(probes) {
		for left := room; left >= 0 && len(samples)+len(open) < len(probes); {
			session, err := o.open(ctx, probes[len(samples)+len(open)])
			if err != nil {
				return nil, err
			}
			open, left = append(open, session), left-session.plan.PeakBytes()
		}
		for _, session := range open {
			probe := probes[len(samples)]
			if o.Progress != nil {
				o.Progress(len(samples), len(probes), probe.Name)
			}
			seconds, err := o.time(ctx, session.Session, probe.Duration)
			if err != nil {
				return nil, fmt.Errorf("timing %s: %w", probe.Name, err)
			}
			samples = append(samples, probe.Sample(session.plan, seconds))
		}
		if err := closeAll(); err != nil {
			return nil, err
		}
	}
	return samples, nil
}

// A loaded probe is ready to be timed.
type loaded struct {
	*runtime.Session
	plan *lir.Plan
}

func (o *Options) open(ctx context.Context, probe Probe) (loaded, error) {
	job, errTrace := probe.Trace()
	_, target, errHardware := o.Hardware.Resolve()
	if err := cmp.Or(errTrace, errHardware); err != nil {
		return loaded{}, err
	}
	plan, err := compile.Job(ir.Deref(ir.JobRef(*job)), compile.Options{Target: target, Disable: probe.Disable})
	if err != nil {
		return loaded{}, err
	}
	run := runtime.Options{Backend: o.Backend, Cluster: o.Cluster, GPU: o.GPU, Target: target}
	if probe.Rehearsed {
		run.Backend = runtime.Rehearsal
	}
	session, err := runtime.Open(ctx, new(lower.Program(lir.Ref(plan))), run)
	return loaded{session, plan}, err
}

// time returns the median of the later half of some steps, when the clock has settled.
func (o *Options) time(ctx context.Context, session *runtime.Session, duration time.Duration) (float64, error) {
	var seconds []float64
	for began := time.Now(); len(seconds) < leastProbeSteps || time.Since(began) < duration; {
		start := time.Now()
		if err := cmp.Or(session.SetFloat(Input, 1), session.Step(ctx)); err != nil {
			return 0, err
		}
		if _, err := session.GetOn(o.Cluster.Rank(), Output); err != nil {
			return 0, err
		}
		seconds = append(seconds, time.Since(start).Seconds())
	}
	settled := slices.Sorted(slices.Values(seconds[len(seconds)/2:]))
	return settled[len(settled)/2], nil
}

// result compares the fitted profile with the start, and prices the samples with it.
func (f *fitting) result(samples []Sample) (*Calibration, error) {
	text, err := json.MarshalIndent(f.profile, "", "  ")
	c := &Calibration{Profile: append(text, '\n'), Base: f.target.GPU.Name, Changes: []Change{}, Warnings: f.warnings}
	before := f.target.GPU.Figures()
	for i, figure := range f.profile.Figures() {
		if figure.Value != before[i].Value {
			c.Changes = append(c.Changes, Change{figure.Key, before[i].Value, figure.Value})
		}
	}
	after := f.target
	after.GPU, after.Network = f.profile.GPU, cmp.Or(f.profile.Network, f.target.Network)
	if after.Network != f.target.Network {
		c.Changes = append(c.Changes, Change{"network_bandwidth", f.target.Network, after.Network})
	}
	for _, s := range samples {
		price := s.Price(after)
		c.Timings = append(c.Timings, Measurement{s.Name, s.Seconds, price})
		c.MeanError += math.Abs(price/s.Seconds-1) / float64(len(samples))
	}
	return c, err
}
