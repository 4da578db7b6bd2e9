package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/runtime/machine"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// The defaults of an update.
const (
	defaultRate  = 3e-4
	defaultDecay = 0.1
	defaultClip  = 1
)

var (
	devices       = map[string]lockstep.Backend{"cpu": lockstep.Host, "cuda": lockstep.CUDA}
	deviceNames   = map[lockstep.Backend]string{lockstep.Host: "cpu", lockstep.CUDA: "cuda"}
	defaultDTypes = map[lockstep.Backend]string{lockstep.Host: "f32", lockstep.CUDA: "bf16"}
)

// A training is one process's run of the train command.
type training struct {
	process
	args  []string // the whole command line, for the ranks that it starts
	flags *jobFlags

	dataSource, device, export string
	profile, checkpoint        string
	steps, checkpointEvery     int64
	seed                       uint64
	rate                       rateFlags
	decay, clip                float64
	validation                 validation
	shuffle, shareGPU, asJSON  bool
	timeout                    time.Duration

	job
	program *lockstep.Program
	data    *tokens.Data
	weights *nn.Weights
	saved   int64 // the step that the checkpoint folder has, or -1
	backend lockstep.Backend
	local   lockstep.Hardware
	gpus    int
}

func trainCommand(args []string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "train",
		Short:   "Train a model, starting every rank of its mesh on this machine",
		Example: "  lockstep train --model tiny --mesh fsdp=2,tp=2 --batch 8 --seq 64 --data book.txt --steps 100",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return cmp.Or(strayBool(args[0]),
					fmt.Errorf("unexpected argument %q; quote a glob, or the shell expands it: --data 'shards/*.bin'", args[0]))
			}
			return nil
		},
	}
	t := &training{process: process{cmd: cmd}, args: args, saved: -1, flags: addJobFlags(cmd)}
	f := cmd.Flags()
	f.StringVar(&t.dataSource, "data", "", "a text file (a token for each byte), a .bin of token ids, a folder or a quoted glob of them, or random")
	f.BoolVar(&t.shuffle, "shuffle", false, "take the sequences in a random order, anew in each epoch")
	f.Int64Var(&t.steps, "steps", 0, "the step to stop before")
	f.Uint64Var(&t.seed, "seed", 0, "the seed of initial weights, dropout, the shuffle and random data")
	t.rate.add(f)
	f.Float64Var(&t.decay, "weight-decay", defaultDecay, "the decay of matrices")
	f.Float64Var(&t.clip, "clip", defaultClip, "the greatest global norm of a gradient; 0 for none")
	t.validation.add(f)
	f.StringVar(&t.device, "device", "", "cpu or cuda (default cuda if there is one)")
	f.BoolVar(&t.shareGPU, "share-gpu", false, "let several ranks use one GPU, for testing")
	f.StringVar(&t.export, "export", "", "a folder for config.json and safetensors that transformers loads")
	f.StringVar(&t.checkpoint, "checkpoint", "", "a folder to resume from, and to save all state to: at the end, and on SIGTERM")
	f.Int64Var(&t.checkpointEvery, "checkpoint-every", 0, "save after every so many steps too")
	f.StringVar(&t.profile, "profile", "", "time each kernel of one more step on the GPU: print a table, and write this Perfetto trace")
	f.DurationVar(&t.timeout, "timeout", 10*time.Minute, "how long a collective, or start-up, may wait for a rank; 0 is forever")
	f.BoolVar(&t.asJSON, "json", false, "print a line of JSON as each step ends")
	cmd.RunE = func(*cobra.Command, []string) error { return t.run() }
	return cmd
}

func (t *training) validate() error {
	switch {
	case !(t.decay >= 0 && t.decay <= math.MaxFloat32):
		return fmt.Errorf("--weight-decay is %v; it must be a finite f32, and not negative", t.decay)
	case !(t.clip >= 0):
		return fmt.Errorf("--clip is %v; it must be a number, and not negative", t.clip)
	case t.dataSource == "":
		return errors.New("--data is needed: a text file, a .bin of token ids, or random")
	case t.steps < 0 || !t.cmd.Flags().Changed("steps"):
		return errors.New("--steps is needed, and must not be negative")
	case t.timeout < 0:
		return errors.New("--timeout must not be negative")
	}
	return cmp.Or(t.rate.settle(t.steps), t.validation.check(t.cmd.Flags()), t.validateCheckpoint())
}

// chooseDevice settles the backend, and describes the GPUs if they are to be used.
func (t *training) chooseDevice() (backend lockstep.Backend, local lockstep.Hardware, gpus int, err error) {
	if t.device != "" {
		backend, err = choose("device", t.device, devices)
		if err != nil || backend == lockstep.Host {
			return backend, local, 0, err
		}
	}
	if local, gpus, err = lockstep.LocalHardware(); err != nil && backend == lockstep.Auto {
		return lockstep.Host, local, 0, nil
	}
	return lockstep.CUDA, local, gpus, failed(err)
}

func (t *training) run() error {
	place, err := environment.Place()
	if err != nil {
		return err
	}
	unfit := t.prepare(place.Size)
	if unfit == nil {
		defer t.closeInputs()
	}
	if unfit == nil && place.Size == 0 {
		if started, err := t.startRanks(); started || err != nil {
			return err
		}
	}
	return t.process.run(t.timeout, unfit, t.train)
}

// prepare does all that is quick and may be wrong with the input. The world is 0 without a launcher.
func (t *training) prepare(world int) (err error) {
	if err := t.validate(); err != nil {
		return err
	}
	if t.backend, t.local, t.gpus, err = t.chooseDevice(); err != nil {
		return err
	}
	if t.profile != "" && (t.backend != lockstep.CUDA || t.steps == 0) {
		return errors.New("--profile needs a GPU and at least one step")
	}
	if err := checkOutput("profile", t.profile, append(t.flags.files(nil), t.dataSource, t.validation.source)); err != nil {
		return err
	}
	if t.job, err = t.flags.trace(nil, defaultDTypes[t.backend]); err != nil {
		return err
	}
	if ranks := t.step.Mesh.Ranks(); world > 0 && world != ranks {
		return fmt.Errorf("--mesh has %s, but the launcher started %d", counted(ranks, "rank"), world)
	}
	return t.openInputs()
}

func (t *training) compile() (err error) {
	if err := t.compileValidation(); err != nil {
		return err
	}
	var overflow error
	t.program, overflow, err = t.flags.compile(t.graph, t.local)
	if overflow != nil && t.validation.program != nil {
		overflow = fmt.Errorf("with %s set aside for --val-data, %w", units.Bytes(t.validation.program.WorkingMemory()), overflow)
	}
	return errors.Join(err, overflow)
}

// startRanks runs the job as a process for each rank, unless this process can hold them all.
func (t *training) startRanks() (started bool, err error) {
	nodes, err := environment.Nodes()
	ranks := t.step.Mesh.Ranks()
	if err != nil || nodes.Count == 1 && (t.backend == lockstep.Host || ranks == 1) {
		return false, err
	}
	switch nodes.PerNode = ranks / nodes.Count; {
	case ranks%nodes.Count != 0:
		return false, fmt.Errorf("the mesh's %s cannot be shared among %d machines", counted(ranks, "rank"), nodes.Count)
	case t.backend == lockstep.CUDA && nodes.PerNode > t.gpus && !t.shareGPU:
		return false, fmt.Errorf("this machine has %s to run and %s, and %s; use --share-gpu to test, or --device cpu",
			counted(nodes.PerNode, "rank"), counted(t.gpus, "GPU"), machine.Visible())
	}
	if err := t.compile(); err != nil { // so that a refusal is reported once
		return false, err
	}
	return true, launchSelf(t.cmd, t.args, nodes)
}

// runOptions have the ranks compare the flags that would make them drift apart in silence.
func (t *training) runOptions() lockstep.RunOptions {
	o := lockstep.RunOptions{
		Backend: t.backend, Seed: t.seed, Cluster: t.cluster, GPU: lockstep.GPUOptions{Share: t.shareGPU},
		Provenance: map[string]string{},
		Settings: map[string]string{
			"--lr": fmt.Sprint(t.rate.Peak), "--warmup": fmt.Sprint(t.rate.Warmup), "--min-lr": fmt.Sprint(t.rate.Min),
			"the end of --lr-schedule": fmt.Sprint(t.rate.End), "--shuffle": fmt.Sprint(t.shuffle),
			"--weight-decay": fmt.Sprint(t.decay), "--clip": fmt.Sprint(t.clip),
			"--seed": fmt.Sprint(t.seed), "--checkpoint-every": fmt.Sprint(t.checkpointEvery),
			"--data": describeData(t.dataSource, t.data),
		},
	}
	// Paths may differ between machines.
	for name, given := range map[string]bool{
		"--checkpoint": t.checkpoint != "", "--export": t.export != "", "--profile": t.profile != "",
		"the model's weights": t.weights != nil,
	} {
		if given {
			o.Settings[name] = "given"
		}
	}
	if v := t.validation; v.source != "" {
		o.Settings["--val-data"] = describeData(v.source, v.data)
		o.Settings["--val-every"], o.Settings["--val-steps"] = fmt.Sprint(v.every), fmt.Sprint(v.steps)
		o.Settings["--steps"] = fmt.Sprint(t.steps) // a validation follows the last
	}
	jobOnly := &cobra.Command{}
	addJobFlags(jobOnly)
	jobOnly.Flags().VisitAll(func(f *pflag.Flag) { o.Provenance["--"+f.Name] = t.cmd.Flag(f.Name).Value.String() })
	o.Provenance["--dtype"], o.Provenance["--mesh"] = t.step.Recipe.DType.String(), t.step.Mesh.String()
	return o
}

func (t *training) train(ctx context.Context) (err error) {
	if err := t.compile(); err != nil {
		return err
	}
	parameters, err := t.model.Parameters()
	if err != nil {
		return err
	}
	t.say("Training %s parameters in %v on %s (%s), %s each, fingerprint %s",
		units.Count(float64(parameters)), t.step.Recipe.DType, counted(t.step.Mesh.Ranks(), "rank"), deviceNames[t.backend],
		units.Bytes(t.peakMemory()), t.program.Fingerprint())
	t.flags.warnOfIdle(t.say, t.step.Mesh)
	if t.weights != nil && t.data.IsText() && t.model.Vocabulary() > 256 {
		t.say("warning: %s is read as a token for each byte, but the loaded weights expect their own tokenizer; "+
			"tokenize it into a .bin file", t.dataSource)
	}
	session, err := t.program.Open(ctx, t.runOptions())
	if err != nil {
		return failed(err)
	}
	defer t.closeSession(session, &err)
	feed, err := newFeed(session, t.data, t.step, t.rate.Peak, t.decay, t.clip)
	if err != nil {
		return failed(err)
	}
	feed.order.Shuffle, feed.order.Seed = t.shuffle, t.seed
	if feed.position, err = t.resume(ctx, session); err != nil {
		return err
	}
	if v := &t.validation; v.source != "" {
		if err := t.openValidation(ctx, session); err != nil {
			return failed(err)
		}
		defer t.closeSession(v.feed.session, &err)
	}
	if stop := session.Stop; t.checkpoint != "" {
		t.graceful.Store(&stop)
	}
	err = t.runSteps(ctx, feed)
	stopped := errors.Is(err, lockstep.ErrStopped)
	if err == nil || stopped {
		err = t.save(ctx, feed)
	}
	if err != nil {
		return err
	}
	if stopped {
		t.say("Stopped by a signal before step %d, and saved to %s", session.Steps(), t.checkpoint)
		return nil
	}
	if err := t.exportWeights(ctx, session); err != nil {
		return failed(err)
	}
	return failed(t.writeProfile(ctx, session))
}

func (t *training) runSteps(ctx context.Context, f *feed) (err error) {
	progress := newProgress(t)
	for step := f.session.Steps(); step < t.steps && err == nil; step++ {
		err = t.runStep(ctx, f, progress)
		if err == nil && t.checkpointEvery > 0 && (step+1)%t.checkpointEvery == 0 {
			err = t.save(ctx, f)
		}
	}
	return err
}

// runStep reports a step that has ended even if its validation does not.
func (t *training) runStep(ctx context.Context, f *feed, p *progress) error {
	start, r := time.Now(), stepResult{Step: f.session.Steps()}
	r.Rate = t.rate.At(r.Step)
	if err := f.session.SetFloat(nn.LearningRate, r.Rate); err != nil {
		return failed(err)
	}
	err := f.run(ctx)
	if err == nil && t.speaks() {
		err = r.read(f)
	}
	if err != nil {
		return err
	}
	if r.Seconds = time.Since(start).Seconds(); t.validation.isDue(r.Step+1, t.steps) {
		r.ValLoss, err = t.validation.measure(ctx)
	}
	if t.speaks() {
		err = cmp.Or(p.report(r), err)
	}
	return err
}

func (t *training) exportWeights(ctx context.Context, session *lockstep.Session) error {
	switch {
	case t.export == "":
		return nil
	case t.speaks():
		return t.model.Export(t.export, func(name string) (*tensor.Dense, error) {
			whole, err := session.Collect(ctx, name)
			if err != nil {
				return nil, err
			}
			return whole.Data()
		})
	}
	names, err := t.model.ExportOrder()
	for i := 0; err == nil && i < len(names); i++ {
		_, err = session.Collect(ctx, names[i])
	}
	return err
}
