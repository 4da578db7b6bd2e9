package main

import (
	"context"
	"errors"
	"math"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// A feed runs a model's steps on its data.
type feed struct {
	session  *lockstep.Session
	data     *tokens.Data
	shape    []int
	window   []int32 // a step's tokens, and the one after
	position int64   // of the next step's first token
}

func newFeed(session *lockstep.Session, data *tokens.Data, step nn.Step, rate, decay, clip float64) (*feed, error) {
	if clip == 0 {
		clip = math.Inf(1)
	}
	shape, err := step.InputShape()
	return &feed{session: session, data: data, shape: shape, window: make([]int32, step.Batch*step.Seq+1)}, errors.Join(err,
		session.SetFloat(nn.LearningRate, rate), session.SetFloat(nn.WeightDecay, decay), session.SetFloat(nn.Clip, clip))
}

// run runs the next step. An error in the data is the user's; any other is the job's.
func (f *feed) run(ctx context.Context) error {
	count := len(f.window) - 1
	if err := f.data.Window(f.position, f.window); err != nil {
		return err
	}
	set := func(name string, ids []int32) error {
		return f.session.Set(name, tensor.New(tensor.WithShape(f.shape...), tensor.WithBacking(ids)))
	}
	if err := errors.Join(set(nn.Tokens, f.window[:count]), set(nn.Targets, f.window[1:])); err != nil {
		return failed(err)
	}
	if err := f.session.Step(ctx); err != nil {
		return failed(err)
	}
	f.position += int64(count)
	return nil
}

func (f *feed) read(name string) (float64, error) {
	t, err := f.session.Get(name)
	if err != nil {
		return 0, failed(err)
	}
	return t.Float()
}
