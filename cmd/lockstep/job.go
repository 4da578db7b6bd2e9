package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// axisOrder is the order of a mesh's axes, however they were typed. Neighbouring ranks differ in the last.
var axisOrder = []string{"pp", "dp", "fsdp", "ep", "cp", "tp"}

var (
	dtypes       = map[string]graph.DType{"f32": graph.F32, "bf16": graph.BF16}
	computeTypes = map[string]computeType{"f32": {dtype: graph.F32}, "bf16": {dtype: graph.BF16}, "fp8": {graph.BF16, true}}
	attentions   = map[string]bool{"fused": false, "unfused": true}
	schedules    = map[string]graph.Schedule{"gpipe": graph.GPipe, "1f1b": graph.OneForwardOneBackward, "zero-bubble": graph.ZeroBubble}
	recomputes   = map[string]lockstep.Recompute{
		"auto": lockstep.RecomputeAuto, "none": lockstep.RecomputeNone, "attention": lockstep.RecomputeAttention,
		"selective": lockstep.RecomputeSelective, "full": lockstep.RecomputeFull,
	}
)

// A computeType is what a value of --dtype stands for in a recipe.
type computeType struct {
	dtype graph.DType
	fp8   bool
}

func computeTypeName(r nn.Recipe) string {
	if r.FP8 {
		return "fp8"
	}
	return r.DType.String()
}

// jobFlags are the flags that describe a job: those of the model, and those of compiling any graph.
type jobFlags struct {
	all, modelFlags *pflag.FlagSet

	model, mesh, dtype, reduceDType, attention, schedule   string
	batch, seq, microBatch, zero, interleave, expertChunks int
	capacityFactor, routerBiasRate, imbalance              float64
	sequenceParallel                                       bool
	packed                                                 bool
	optimizer                                              optimizerFlags
	tuning                                                 tuningFlags

	recompute, memoryLimit, gpu, network string
	gpusPerNode                          int
	disable, force                       []string
	kernels                              lockstep.Kernels
	torchCuDNN                           bool
	leaveRoomFor                         *lockstep.Program
}

func addJobFlags(cmd *cobra.Command) *jobFlags {
	j := &jobFlags{all: cmd.Flags(), modelFlags: pflag.NewFlagSet("model", pflag.ContinueOnError)}
	f := j.modelFlags
	f.SortFlags, cmd.Flags().SortFlags = false, false
	f.StringVar(&j.model, "model", "", "a config.json, a folder with one and weights, or a preset: "+strings.Join(nn.Presets(), ", "))
	f.StringVar(&j.mesh, "mesh", "", "axis sizes, such as dp=2,fsdp=4,tp=8 (default one rank)")
	f.IntVar(&j.batch, "batch", 0, "sequences in a step, over all ranks")
	f.IntVar(&j.seq, "seq", 0, "tokens in a sequence")
	f.IntVar(&j.microBatch, "micro-batch", 0, "sequences that a data rank takes at a time (default its whole share, or 1 with pp)")
	f.IntVar(&j.zero, "zero", 3, "what fsdp shards: 1 optimizer state, 2 gradients too, 3 parameters too")
	f.BoolVar(&j.sequenceParallel, "sequence-parallel", true, "with tp, shard the sequence between the matmul regions")
	f.StringVar(&j.schedule, "schedule", "1f1b", "with pp, the order of micro-batches: gpipe, 1f1b or zero-bubble")
	f.IntVar(&j.interleave, "interleave", 1, "with pp, the chunks of the model that each stage gets")
	f.Float64Var(&j.capacityFactor, "capacity-factor", 0, "with experts, drop the tokens past this multiple of an even share (default none dropped)")
	f.Float64Var(&j.imbalance, "imbalance", nn.DefaultImbalance,
		"with ep, the multiple of an even share of the tokens that the step is sized and priced for; train redoes a step that needs more")
	f.IntVar(&j.expertChunks, "expert-chunks", 1, "with ep, send the tokens in so many parts, so that one travels while the experts work on another")
	f.Float64Var(&j.routerBiasRate, "router-bias-rate", 0, "balance experts by moving their routers' biases this much a step, such as 0.001 (default kept as loaded)")
	f.StringVar(&j.dtype, "dtype", "", "compute type: f32, bf16, or fp8, which is bf16 with the layers' matmuls in 8 bits (default bf16, or f32 to train on the CPU)")
	f.StringVar(&j.reduceDType, "reduce-dtype", "f32", "type of gradient reductions, f32 or bf16")
	f.StringVar(&j.attention, "attention", "fused", "fused or unfused")
	f.BoolVar(&j.packed, "packed", false, "let a sequence hold several examples, as train does for .jsonl and .parquet data")
	j.optimizer.add(f)
	j.tuning.add(f)
	cmd.Flags().AddFlagSet(f)

	f = cmd.Flags()
	f.StringVar(&j.recompute, "recompute", "auto", "none, attention, selective, full, or auto: the least that fits")
	f.StringVar(&j.memoryLimit, "memory-limit", "", "what a rank must fit in, such as 70GiB (default the device's)")
	f.StringSliceVar(&j.disable, "disable-pass", nil, "skip a pass, other than quantize, copies and streams: "+strings.Join(lockstep.Passes(), ", "))
	f.StringSliceVar(&j.force, "force-pass", nil, "apply pad, hoist, split-matmul, fuse-matmul or bucket wherever it is legal, whatever it costs, as the other passes always are")
	f.StringVar(&j.gpu, "gpu", "", strings.Join(lockstep.GPUs(), ", ")+", or a profile's file (default the GPU in use, or h100-80gb)")
	f.IntVar(&j.gpusPerNode, "gpus-per-node", 8, "GPUs in a node, unless the profile says")
	f.StringVar(&j.network, "network", "400Gb/s", "bandwidth between nodes, for each GPU, unless the profile says")
	rememberRepeats(f)
	return j
}

func choose[T any](flag, word string, choices map[string]T) (T, error) {
	choice, ok := choices[strings.ToLower(strings.TrimSpace(word))]
	if !ok {
		return choice, fmt.Errorf("--%s is %q; choose from %s", flag, word, strings.Join(slices.Sorted(maps.Keys(choices)), ", "))
	}
	return choice, nil
}

func parseMesh(text string) (graph.Mesh, error) {
	mesh, err := graph.ParseMesh(strings.ToLower(text))
	if err != nil {
		return nil, fmt.Errorf("--mesh: %w", err)
	}
	for _, a := range mesh {
		if !slices.Contains(axisOrder, a.Name) {
			return nil, fmt.Errorf("--mesh: there is no axis %q; the axes are %s", a.Name, strings.Join(axisOrder, ", "))
		}
	}
	mesh = slices.DeleteFunc(mesh, func(a graph.Axis) bool { return a.Size == 1 })
	slices.SortFunc(mesh, func(a, b graph.Axis) int { return slices.Index(axisOrder, a.Name) - slices.Index(axisOrder, b.Name) })
	return mesh, nil
}

// A job is what the flags describe, traced. A graph file has no model and no step.
type job struct {
	model *nn.Model
	step  nn.Step
	graph *graph.Job
}

// trace traces the model, or loads the graph file in args.
func (j *jobFlags) trace(args []string, defaultDType string, open func(source string) (*nn.Model, error)) (out job, err error) {
	if len(args) > 0 {
		if err := strayBool(args[0]); err != nil {
			return out, err
		}
		if namesCapture(args) {
			return out, fmt.Errorf("%s is a captured PyTorch job, which only check and estimate take", args[0])
		}
		j.modelFlags.VisitAll(func(f *pflag.Flag) {
			if f.Changed {
				err = fmt.Errorf("--%s does not apply to a graph file", f.Name)
			}
		})
		if err == nil {
			out.graph, err = graph.Load(args[0])
		}
		return out, err
	}
	if j.model == "" {
		return out, errors.New("--model is needed, with --batch and --seq")
	}
	if out.model, err = j.openModel(open); err != nil {
		return out, err
	}
	if out.step, err = j.step(defaultDType); err != nil {
		return out, err
	}
	if err := j.checkShare(out.step); err != nil {
		return out, err
	}
	out.graph, err = out.model.Trace(out.step)
	return out, j.blameFlags(err)
}

// strayBool explains an argument that was meant as the value of a flag.
func strayBool(arg string) error {
	if arg != "true" && arg != "false" {
		return nil
	}
	return fmt.Errorf("unexpected argument %q; a switch takes its value after =, as in --sequence-parallel=%[1]s", arg)
}

// traceAloud is trace for the commands that are one process. It shows progress and warnings.
func (j *jobFlags) traceAloud(cmd *cobra.Command, args []string) (job, error) {
	tracing := startTask(cmd.ErrOrStderr(), "Tracing")
	traced, err := j.trace(args, "bf16", nn.OpenShapes)
	tracing.end()
	if err == nil {
		j.warn(sayOn(cmd), traced)
	}
	return traced, err
}

func (j *jobFlags) step(defaultDType string) (nn.Step, error) {
	s := nn.Step{Batch: j.batch, Seq: j.seq, MicroBatch: j.microBatch, Packed: j.packed, Imbalance: j.imbalance}
	s.Recipe = nn.Recipe{ZeRO: j.zero, NoSequenceParallel: !j.sequenceParallel, Interleave: j.interleave, CapacityFactor: j.capacityFactor,
		RouterBiasRate: j.routerBiasRate, ExpertChunks: j.expertChunks}
	if j.dtype != "" {
		defaultDType = j.dtype
	}
	var errs [6]error
	s.Mesh, errs[0] = parseMesh(j.mesh)
	compute, err := choose("dtype", defaultDType, computeTypes)
	s.Recipe.DType, s.Recipe.FP8, errs[1] = compute.dtype, compute.fp8, err
	s.Recipe.ReduceDType, errs[2] = choose("reduce-dtype", j.reduceDType, dtypes)
	s.Recipe.UnfusedAttention, errs[3] = choose("attention", j.attention, attentions)
	s.Recipe.Schedule, errs[4] = choose("schedule", j.schedule, schedules)
	s.Recipe.Optimizer, errs[5] = j.optimizer.choice()
	switch err := errors.Join(errs[:]...); {
	case err != nil:
		return s, err
	case j.batch < 1 || j.seq < 1:
		return s, errors.New("--batch and --seq are needed, and must be positive")
	case j.zero < 1 || j.zero > 3:
		return s, fmt.Errorf("--zero is %d; choose from 1, 2, 3", j.zero)
	case !(j.capacityFactor >= 0):
		return s, errors.New("--capacity-factor must not be negative")
	case !(j.imbalance >= 1):
		return s, fmt.Errorf("--imbalance is %v; it is a multiple of an even share, and must be at least 1", j.imbalance)
	case j.expertChunks < 1:
		return s, errors.New("--expert-chunks must be positive")
	case j.interleave < 1:
		return s, errors.New("--interleave must be positive")
	case j.microBatch < 1 && j.modelFlags.Changed("micro-batch"):
		return s, errors.New("--micro-batch must be positive")
	}
	return s, j.checkLimits()
}

// options are those of compiling for the given GPU, unless the flags name another.
func (j *jobFlags) options(local lockstep.Hardware) (o lockstep.Options, err error) {
	o = lockstep.Options{Hardware: local, DisablePasses: j.disable, ForcePasses: j.force, LeaveRoomFor: j.leaveRoomFor}
	o.Kernels, o.TorchCuDNN = j.kernels, j.torchCuDNN
	if j.gpu != "" {
		o.Hardware = lockstep.Hardware{GPU: j.gpu}
	}
	if j.gpusPerNode < 1 {
		return o, errors.New("--gpus-per-node must be positive")
	}
	// Unless these are given, the profile's own figures hold.
	if j.all.Changed("gpus-per-node") {
		o.Hardware.GPUsPerNode = j.gpusPerNode
	}
	if j.all.Changed("network") {
		if o.Hardware.Network, err = units.ParseBandwidth(j.network); err != nil {
			return o, fmt.Errorf("--network: %w", err)
		}
	}
	if j.memoryLimit != "" {
		if o.MemoryLimit, err = units.ParseBytes(j.memoryLimit); err != nil {
			return o, fmt.Errorf("--memory-limit: %w", err)
		}
	}
	o.Recompute, err = choose("recompute", j.recompute, recomputes)
	return o, err
}

// compile returns the program even if it does not fit, and then an overflow too.
func (j *jobFlags) compile(g *graph.Job, local lockstep.Hardware) (p *lockstep.Program, overflow, err error) {
	o, err := j.options(local)
	if err != nil {
		return nil, nil, err
	}
	p, err = lockstep.Compile(g, o)
	if tooLarge, ok := errors.AsType[*lockstep.MemoryError](err); ok {
		return tooLarge.Program, failed(err), nil
	}
	if _, ok := errors.AsType[*lockstep.CheckError](err); ok {
		err = failed(err)
	}
	return p, nil, err
}

// compileAloud is compile for the commands that use no device. It shows progress.
func (j *jobFlags) compileAloud(cmd *cobra.Command, g *graph.Job) (p *lockstep.Program, overflow, err error) {
	defer startTask(cmd.ErrOrStderr(), "Compiling and checking").end()
	return j.compile(g, lockstep.Hardware{})
}

// compileOffline is for the commands that need no device and no answer about memory. They refuse a
// job that misses a limit that was asked for, and warn of one that is too large for the GPU.
func (j *jobFlags) compileOffline(cmd *cobra.Command, args []string) (job, *lockstep.Program, error) {
	traced, err := j.traceAloud(cmd, args)
	if err != nil {
		return traced, nil, err
	}
	p, overflow, err := j.compileAloud(cmd, traced.graph)
	if overflow != nil && j.memoryLimit != "" {
		return traced, nil, overflow
	} else if overflow != nil {
		cmd.PrintErrf("warning: a rank needs %s, which does not fit the GPU; see lockstep estimate\n", units.Bytes(p.PeakMemory()))
	}
	return traced, p, err
}
