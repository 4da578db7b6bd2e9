package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/nn"
)

// The defaults of AdamW.
const (
	defaultRate  = 3e-4
	defaultDecay = 0.1
	defaultClip  = 1
)

// A training is one process's run of the train command.
type training struct {
	cmd   *cobra.Command
	args  []string // the whole command line, for the ranks that it starts
	flags *jobFlags

	dataSource, device, export string
	profile                    string
	steps                      int64
	seed                       uint64
	rate, decay, clip          float64
	shareGPU, asJSON           bool
	timeout                    time.Duration

	job
	program *lockstep.Program
	data    *tokens.Data
	weights *nn.Weights
	cluster *lockstep.Cluster
}

func trainCommand(args []string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "train",
		Short:   "Train a model, starting every rank of its mesh on this machine",
		Example: "  lockstep train --model tiny --mesh fsdp=2,tp=2 --batch 8 --seq 64 --data book.txt --steps 100",
		Args:    cobra.NoArgs,
	}
	t := &training{cmd: cmd, args: args, flags: addJobFlags(cmd)}
	f := cmd.Flags()
	f.StringVar(&t.dataSource, "data", "", "a text file (a token for each byte), a .bin of token ids, or random")
	f.Int64Var(&t.steps, "steps", 0, "the step to stop before")
	f.Uint64Var(&t.seed, "seed", 0, "the seed of initial weights, dropout and random data")
	f.Float64Var(&t.rate, "lr", defaultRate, "AdamW's learning rate")
	f.Float64Var(&t.decay, "weight-decay", defaultDecay, "AdamW's decay of matrices")
	f.Float64Var(&t.clip, "clip", defaultClip, "the greatest global norm of a gradient; 0 for none")
	f.StringVar(&t.device, "device", "", "cpu or cuda (default cuda if there is one)")
	f.BoolVar(&t.shareGPU, "share-gpu", false, "let several ranks use one GPU, for testing")
	f.StringVar(&t.export, "export", "", "a folder for config.json and safetensors that transformers loads")
	f.StringVar(&t.profile, "profile", "", "time each kernel of one more step on the GPU: print a table, and write this Perfetto trace")
	f.DurationVar(&t.timeout, "timeout", 10*time.Minute, "how long a collective, or start-up, may wait for a rank; 0 is forever")
	f.BoolVar(&t.asJSON, "json", false, "print a line of JSON as each step ends")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return t.run(cmd.Context()) }
	return cmd
}

func (t *training) validate() error {
	for flag, x := range map[string]float64{"lr": t.rate, "weight-decay": t.decay, "clip": t.clip} {
		if !(x >= 0) || math.IsInf(x, 0) && flag != "clip" {
			return fmt.Errorf("--%s is %v; it must be a number, and not negative", flag, x)
		}
	}
	switch {
	case t.dataSource == "":
		return errors.New("--data is needed: a text file, a .bin of token ids, or random")
	case t.steps < 0 || !t.cmd.Flags().Changed("steps"):
		return errors.New("--steps is needed, and must not be negative")
	case t.timeout < 0:
		return errors.New("--timeout must not be negative")
	}
	return nil
}

// chooseDevice settles the backend, and describes the GPUs if they are to be used.
func (t *training) chooseDevice() (backend lockstep.Backend, local lockstep.Hardware, gpus int, err error) {
	if t.device != "" {
		backend, err = choose("device", t.device, map[string]lockstep.Backend{"cpu": lockstep.Host, "cuda": lockstep.CUDA})
		if err != nil || backend == lockstep.Host {
			return backend, local, 0, err
		}
	}
	if local, gpus, err = lockstep.LocalHardware(); err != nil && backend == lockstep.Auto {
		return lockstep.Host, local, 0, nil
	}
	return lockstep.CUDA, local, gpus, failed(err)
}

func (t *training) run(ctx context.Context) (err error) {
	if err := t.validate(); err != nil {
		return err
	}
	backend, local, gpus, err := t.chooseDevice()
	if err != nil {
		return err
	}
	if t.profile != "" && (backend != lockstep.CUDA || t.steps == 0) {
		return errors.New("--profile needs a GPU and at least one step")
	}
	if t.job, err = t.flags.trace(nil, map[lockstep.Backend]string{lockstep.Host: "f32", lockstep.CUDA: "bf16"}[backend]); err != nil {
		return err
	}
	if err := t.openInputs(); err != nil {
		return err
	}
	defer t.closeInputs()
	var overflow error
	if t.program, overflow, err = t.flags.compile(t.graph, local); err != nil || overflow != nil {
		return errors.Join(err, overflow)
	}
	if t.cluster, err = lockstep.Join(ctx, t.timeout); err != nil {
		return failed(err)
	}
	if t.cluster != nil {
		defer func() {
			if err == nil {
				err = failed(t.cluster.Close())
			}
		}()
	} else if ranks := t.step.Mesh.Ranks(); backend == lockstep.CUDA && ranks > 1 {
		if ranks > gpus && !t.shareGPU {
			return fmt.Errorf("the mesh has %d ranks and this machine %s; use --share-gpu to test, or --device cpu", ranks, counted(gpus, "GPU"))
		}
		return launch(ctx, t.cmd, t.args, ranks)
	}
	return t.train(ctx, backend)
}

func (t *training) openInputs() (err error) {
	vocabulary := int64(t.model.Vocabulary())
	if strings.EqualFold(t.dataSource, "random") {
		t.data = tokens.Random(vocabulary, t.seed)
	} else if t.data, err = tokens.Open(t.dataSource, vocabulary); err != nil {
		return err
	}
	if t.weights, err = t.model.OpenWeights(); err == nil && t.export != "" {
		err = checkWritable(t.export)
	}
	if err != nil {
		t.closeInputs()
	}
	return err
}

func (t *training) closeInputs() {
	t.data.Close()
	if t.weights != nil {
		t.weights.Close()
	}
}

// checkWritable finds out before training, not after, that a folder cannot take the result.
func checkWritable(folder string) error {
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return fmt.Errorf("--export: %w", err)
	}
	probe, err := os.CreateTemp(folder, ".probe")
	if err != nil {
		return fmt.Errorf("--export: %w", err)
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

func (t *training) speaks() bool { return t.cluster == nil || t.cluster.Rank() == 0 }

func (t *training) say(format string, args ...any) {
	if t.speaks() {
		t.cmd.PrintErrf(format+"\n", args...)
	}
}

func (t *training) train(ctx context.Context, backend lockstep.Backend) (err error) {
	parameters, err := t.model.Parameters()
	if err != nil {
		return err
	}
	t.say("Training %s parameters in %v on %s (%s), %s each, fingerprint %s", units.Count(float64(parameters)), t.step.Recipe.DType,
		counted(t.step.Mesh.Ranks(), "rank"), map[lockstep.Backend]string{lockstep.Host: "cpu", lockstep.CUDA: "cuda"}[backend],
		units.Bytes(t.program.PeakMemory()), t.program.Fingerprint())
	if t.weights != nil && t.data.IsText() && t.model.Vocabulary() > 256 {
		t.say("warning: %s is read as a token for each byte, but the loaded weights expect their own tokenizer; "+
			"tokenize it into a .bin file", t.dataSource)
	}
	session, err := t.program.Open(ctx, lockstep.RunOptions{
		Backend: backend, Seed: t.seed, Cluster: t.cluster, GPU: lockstep.GPUOptions{Share: t.shareGPU},
	})
	if err != nil {
		return failed(err)
	}
	defer func() { err = errors.Join(err, failed(session.Close())) }()
	if t.weights != nil {
		if err := t.weights.Load(session.Set); err != nil {
			return err
		}
	}
	feed, err := newFeed(session, t.data, t.step, t.rate, t.decay, t.clip)
	if err != nil {
		return failed(err)
	}
	progress := newProgress(t)
	for step := range t.steps {
		start := time.Now()
		if err := feed.run(ctx, step); err != nil {
			return err
		}
		if t.speaks() {
			if err := progress.report(feed, step, start); err != nil {
				return err
			}
		}
	}
	if err := t.exportWeights(ctx, session); err != nil {
		return failed(err)
	}
	return failed(t.writeProfile(ctx, session))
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
