package main

import (
	"context"
	"errors"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// A feed runs a model's steps on its data.
type feed struct {
	session         *lockstep.Session
	data            *tokens.Data
	order           tokens.Order
	shape           []int
	inputs, targets []int32
	position        int64 // the tokens of the run so far
}

// newFeed readies a training.
func newFeed(session *lockstep.Session, data *tokens.Data, step nn.Step, rate, decay, clip float64) (*feed, error) {
	f, err := feedTokens(session, data, step)
	return f, errors.Join(err,
		session.SetFloat(nn.LearningRate, rate), session.SetFloat(nn.WeightDecay, decay), session.SetFloat(nn.Clip, clip))
}

// feedTokens readies a session that has no other inputs.
func feedTokens(session *lockstep.Session, data *tokens.Data, step nn.Step) (*feed, error) {
	shape, err := step.InputShape()
	count := step.Batch * step.Seq
	return &feed{
		session: session, data: data, order: tokens.Order{Seq: step.Seq}, shape: shape,
		inputs: make([]int32, count), targets: make([]int32, count),
	}, err
}

// run runs the next step. An error in the data is the user's; any other is the job's.
func (f *feed) run(ctx context.Context) error {
	if err := f.data.Batch(f.order, f.position, f.inputs, f.targets); err != nil {
		return err
	}
	set := func(name string, ids []int32) error {
		return f.session.Set(name, tensor.New(tensor.WithShape(f.shape...), tensor.WithBacking(ids)))
	}
	if err := errors.Join(set(nn.Tokens, f.inputs), set(nn.Targets, f.targets)); err != nil {
		return failed(err)
	}
	if err := f.session.Step(ctx); err != nil {
		return failed(err)
	}
	f.position += int64(len(f.inputs))
	return nil
}

func (f *feed) read(name string) (float64, error) {
	x, err := f.session.GetFloat(name)
	return x, failed(err)
}
