package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/examples"
	"github.com/lockstep-ml/lockstep/internal/machine"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// The defaults of an update.
const (
	defaultRate  = 3e-4
	defaultDecay = 0.1
	defaultClip  = 1
)

// defaultMaxSkipped outlasts a stretch of bad batches, and wastes little on a run that has diverged.
const defaultMaxSkipped = 20

// maxEpochs keeps the count of steps quick to find.
const maxEpochs = 100_000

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
	exportDType, logDir        string
	merge                      bool
	epochs                     int64
	endOfText                  int32
	profile, checkpoint        string
	steps, checkpointEvery     int64
	checkpointKeep             int
	checkpointMemory           string
	maxSkipped                 int64
	seed                       uint64
	rate                       rateFlags
	decay, clip                float64
	validation                 validation
	shuffle, shareGPU, asJSON  bool
	timeout                    time.Duration

	job
	program       *lockstep.Program
	data          dataset
	weights       *nn.Weights
	adapter       *nn.Weights
	adapterOrigin int64 // as origin, for the adapter
	digests       digests
	origin        int64 // the digest of the weights that the training began from, perhaps before its checkpoint
	saved         int64 // the step that the checkpoint folder has, or -1
	lastSave      int64 // the step of the last save that was tried, or -1
	backend       lockstep.Backend
	local         lockstep.Hardware
	gpus          int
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
	t := &training{process: process{cmd: cmd}, args: args, saved: -1, lastSave: -1, flags: addJobFlags(cmd)}
	f := cmd.Flags()
	f.StringVar(&t.dataSource, "data", "",
		"a text file (a token for each byte), a .bin of token ids, a .jsonl or .parquet of examples, a folder or a quoted glob, or random")
	f.Int32Var(&t.endOfText, "end-of-text", noToken, "the token id that ends a document; no token then attends to another document")
	f.BoolVar(&t.shuffle, "shuffle", false, "take the sequences in a random order, anew in each epoch")
	f.Int64Var(&t.steps, "steps", 0, "the step to stop before")
	f.Int64Var(&t.epochs, "epochs", 0, "the passes over the data, in place of --steps")
	f.Uint64Var(&t.seed, "seed", 0, "the seed of initial weights, dropout, the shuffle and random data")
	t.rate.add(f)
	f.Float64Var(&t.decay, "weight-decay", defaultDecay, "the decay of matrices")
	f.Float64Var(&t.clip, "clip", defaultClip, "the greatest global norm of a gradient; 0 for none")
	f.Int64Var(&t.maxSkipped, "max-skipped", defaultMaxSkipped, "fail after so many steps in a row whose loss or gradient is not finite; 0 for never")
	t.validation.add(f)
	f.StringVar(&t.device, "device", "", "cpu or cuda (default cuda if there is one)")
	f.BoolVar(&t.shareGPU, "share-gpu", false, "let several ranks use one GPU, for testing")
	f.StringVar(&t.export, "export", "", "a folder for config.json and safetensors that transformers loads, or for a PEFT adapter")
	f.StringVar(&t.exportDType, "export-dtype", "f32", "the type of the exported weights, f32 or bf16")
	f.BoolVar(&t.merge, "merge", false, "export the whole model with its adapters added in")
	f.StringVar(&t.logDir, "log-dir", "", "a folder for TensorBoard's event files")
	f.StringVar(&t.checkpoint, "checkpoint", "", "a folder to resume from, and to save all state to: at the end, on a signal and after an error")
	f.Int64Var(&t.checkpointEvery, "checkpoint-every", 0, "save after every so many steps too")
	f.IntVar(&t.checkpointKeep, "checkpoint-keep", 1, "how many of the latest checkpoints stay")
	f.StringVar(&t.checkpointMemory, "checkpoint-memory", "",
		"the host memory that each machine may use to write checkpoints in the background, such as 64GiB, or 0 (default half of what is available)")
	f.StringVar(&t.profile, "profile", "", "time each kernel of one more step on the GPU: print a table, and write this Perfetto trace")
	f.DurationVar(&t.timeout, "timeout", 10*time.Minute, "how long a collective, or start-up, may wait for a rank; 0 is forever")
	f.BoolVar(&t.asJSON, "json", false, "print a line of JSON as each step ends")
	rememberRepeats(f)
	cmd.RunE = func(*cobra.Command, []string) error { return t.run() }
	return cmd
}

func (t *training) validate() error {
	given := t.cmd.Flags().Changed
	switch {
	case !(t.decay >= 0 && t.decay <= math.MaxFloat32):
		return fmt.Errorf("--weight-decay is %v; it must be a finite f32, and not negative", t.decay)
	case !(t.clip >= 0):
		return fmt.Errorf("--clip is %v; it must be a number, and not negative", t.clip)
	case t.dataSource == "":
		return errors.New("--data is needed: a text file, a .bin of token ids, a .jsonl or .parquet of examples, or random")
	case given("epochs") && (given("steps") || t.epochs < 1 || t.epochs > maxEpochs):
		return fmt.Errorf("--epochs takes the place of --steps, and must be from 1 to %d", maxEpochs)
	case t.steps < 0 || !given("steps") && !given("epochs"):
		return errors.New("--steps is needed, and must not be negative; or give --epochs")
	case t.maxSkipped < 0:
		return errors.New("--max-skipped must not be negative")
	case t.timeout < 0:
		return errors.New("--timeout must not be negative")
	}
	return cmp.Or(t.rate.settle(t.steps), t.validation.check(t.cmd.Flags()), t.validateCheckpoint(), t.validateExport())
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
	if t.profile != "" && (t.backend != lockstep.CUDA || t.steps+t.epochs == 0) {
		return errors.New("--profile needs a GPU and at least one step")
	}
	if err := checkOutput("profile", t.profile, append(t.flags.files(nil), t.dataSource, t.validation.source)); err != nil {
		return err
	}
	t.flags.packed = t.packs(t.dataSource)
	tracing := t.task("Tracing")
	t.job, err = t.flags.trace(nil, defaultDTypes[t.backend], nn.Open)
	tracing.end()
	if err != nil {
		return err
	}
	if ranks := t.step.Mesh.Ranks(); world > 0 && world != ranks {
		return fmt.Errorf("--mesh has %s, but the launcher started %d", counted(ranks, "rank"), world)
	}
	if t.cmd.Flags().Changed("end-of-text") && (t.endOfText < 0 || int(t.endOfText) >= t.model.Vocabulary()) {
		return fmt.Errorf("--end-of-text is %d, which is outside the model's vocabulary of %d", t.endOfText, t.model.Vocabulary())
	}
	return t.openInputs()
}

// packs reports whether the steps that read a source have borders within their sequences.
func (t *training) packs(source string) bool {
	return examples.Matches(source) || t.endOfText != noToken || t.flags.packed && t.cmd.Flags().Changed("packed")
}

func (t *training) compile() (err error) {
	defer t.task("Compiling").end()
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
		KeepCheckpoints: t.checkpointKeep, Unsaved: t.model.Frozen(), Provenance: map[string]string{},
		Settings: map[string]string{
			"--lr": fmt.Sprint(t.rate.Peak), "--warmup": fmt.Sprint(t.rate.Warmup), "--min-lr": fmt.Sprint(t.rate.Min),
			"the end of --lr-schedule": fmt.Sprint(t.rate.End), "--shuffle": fmt.Sprint(t.shuffle),
			"--weight-decay": fmt.Sprint(t.decay), "--clip": fmt.Sprint(t.clip),
			"--seed": fmt.Sprint(t.seed), "--checkpoint-every": fmt.Sprint(t.checkpointEvery),
			"--max-skipped": fmt.Sprint(t.maxSkipped), "--merge": fmt.Sprint(t.merge), "--end-of-text": fmt.Sprint(t.endOfText),
			"--lr-schedule": strings.ToLower(t.rate.schedule), "--lr-decay": fmt.Sprint(t.rate.Decay),
			"--data": t.data.describe(t.digests.data), "weights": describeWeights(t.digests.weights),
		},
	}
	if t.adapter != nil {
		o.Settings["--adapter"] = describeWeights(t.digests.adapter)
	}
	// Paths may differ between machines.
	for name, given := range map[string]bool{
		"--checkpoint": t.checkpoint != "", "--export": t.export != "", "--profile": t.profile != "",
	} {
		if given {
			o.Settings[name] = "given"
		}
	}
	if v := t.validation; v.source != "" {
		o.Settings["--val-data"] = v.data.describe(t.digests.validation)
		o.Settings["--val-every"], o.Settings["--val-steps"] = fmt.Sprint(v.every), fmt.Sprint(v.steps)
		o.Settings["--steps"] = fmt.Sprint(t.steps) // a validation follows the last
	}
	jobOnly := &cobra.Command{}
	addJobFlags(jobOnly)
	jobOnly.Flags().VisitAll(func(f *pflag.Flag) { o.Provenance["--"+f.Name] = t.cmd.Flag(f.Name).Value.String() })
	o.Provenance["--dtype"], o.Provenance["--mesh"] = computeTypeName(t.step.Recipe), t.step.Mesh.String()
	return o
}

func (t *training) train(ctx context.Context) (err error) {
	unlock, err := t.lockCheckpoint()
	if err != nil {
		return err
	}
	defer unlock()
	if err := t.compile(); err != nil {
		return err
	}
	parameters, err := t.model.Parameters()
	if err != nil {
		return err
	}
	trained, err := t.model.TrainedParameters()
	if err != nil {
		return err
	}
	t.say("Training %s parameters in %v on %s (%s), %s each, fingerprint %s",
		parameterCount(trained, parameters), computeTypeName(t.step.Recipe), counted(t.step.Mesh.Ranks(), "rank"), deviceNames[t.backend],
		units.Bytes(t.peakMemory()), t.program.Fingerprint())
	t.flags.warn(t.say, t.job)
	t.warnOfEmptyPaths()
	t.sayOfData()
	if err := t.digestInputs(); err != nil {
		return err
	}
	session, err := t.openSession(ctx)
	if err != nil {
		return failed(err)
	}
	defer t.closeSession(session, &err)
	warnings := session.Warnings()
	if t.backend == lockstep.CUDA && t.speaks() {
		warnings = append(warnings, slowKernelWarnings(t.program.Estimate())...)
	}
	for _, warning := range warnings {
		t.say("warning: %s", warning)
	}
	feed, err := newFeed(session, t.data, t.job, t.fedRank(), t.rate.Peak, t.decay, t.clip)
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
	if t.checkpoint != "" || t.export != "" {
		t.graceful.Store(new(func() {
			session.Stop()
			if v := t.validation.feed; v != nil {
				v.session.Stop()
			}
		}))
	}
	loop := newLoop(t, feed)
	if err := loop.progress.openLog(session.Steps()); err != nil {
		return err
	}
	defer loop.progress.closeLog()
	return loop.run(ctx)
}

func (t *training) openSession(ctx context.Context) (*lockstep.Session, error) {
	defer t.task("Preparing the kernels and the state").end()
	return t.program.Open(ctx, t.runOptions())
}

// warnOfEmptyPaths catches a shell variable that was not set, as in --checkpoint "$STATE".
func (t *training) warnOfEmptyPaths() {
	for _, name := range []string{"checkpoint", "export", "val-data", "profile", "log-dir"} {
		if f := t.cmd.Flag(name); f.Changed && f.Value.String() == "" {
			t.say("warning: --%s is empty, so it has no effect", name)
		}
	}
}
