package main

import (
	"context"
	"errors"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/examples"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

// A batch is the rows of a step that this process feeds, from tokens as well as from examples.
type batch = examples.Batch

// everyRank stands for the ranks of a process that holds them all.
const everyRank = -1

// A feed runs a model's steps on its data. It reads only the rows that its process holds.
type feed struct {
	session  *lockstep.Session
	data     dataset
	sizes    nn.Step
	order    tokens.Order
	rank     int
	rows     []int
	inputs   []string     // those that the rank has, since a pipeline's stages differ
	shape    tensor.Shape // of the rows
	position int64        // in the data
}

// newFeed readies a training.
func newFeed(session *lockstep.Session, data dataset, traced job, rank int, rate, decay, clip float64) (*feed, error) {
	f, err := feedTokens(session, data, traced, rank)
	return f, errors.Join(err,
		session.SetFloat(nn.LearningRate, rate), session.SetFloat(nn.WeightDecay, decay), session.SetFloat(nn.Clip, clip))
}

// feedTokens readies a session that has no other inputs.
func feedTokens(session *lockstep.Session, data dataset, traced job, rank int) (f *feed, err error) {
	step := traced.step
	f = &feed{session: session, data: data, sizes: step, order: tokens.Order{Seq: step.Seq}, rank: rank}
	if f.shape, err = step.InputShape(); err != nil {
		return nil, err
	}
	if rank == everyRank {
		f.rows = ir.Iotas(step.Batch)
	} else if f.rows, err = step.RowsOf(rank); err != nil {
		return nil, err
	}
	f.shape[1] = len(f.rows) / f.shape[0]
	for _, name := range []string{nn.Tokens, nn.Targets, nn.Positions} {
		_, held := traced.graph.TypeOn(rank, name)
		if held || rank == everyRank && (name != nn.Positions || step.Packed) {
			f.inputs = append(f.inputs, name)
		}
	}
	return f, nil
}

// fedRank is the rank whose rows this process reads.
func (p *process) fedRank() int {
	if p.cluster == nil {
		return everyRank
	}
	return p.cluster.Rank()
}

func (f *feed) batchAt(position int64) (*batch, error) {
	return f.data.batchAt(f.sizes, f.order, position, f.rows)
}

// set makes a batch the input of the next step.
func (f *feed) set(b *batch) (err error) {
	ids := map[string][]int32{nn.Tokens: b.Inputs, nn.Targets: b.Targets, nn.Positions: b.Positions}
	for _, name := range f.inputs {
		rows := tensor.New(tensor.WithShape(f.shape...), tensor.WithBacking(ids[name]))
		if f.rank == everyRank {
			err = errors.Join(err, f.session.Set(name, rows))
		} else {
			err = errors.Join(err, f.session.SetOn(f.rank, name, rows))
		}
	}
	return err
}

// step runs a step on a batch.
func (f *feed) step(ctx context.Context, b *batch) error {
	if err := f.set(b); err != nil {
		return failed(err)
	}
	return failed(f.session.Step(ctx))
}

// run runs the next step. An error in the data is the user's; any other is the job's.
func (f *feed) run(ctx context.Context) error {
	b, err := f.batchAt(f.position)
	if err != nil {
		return err
	}
	f.position = b.Next
	return f.step(ctx, b)
}

func (f *feed) read(name string) (float64, error) {
	x, err := f.session.GetFloat(name)
	return x, failed(err)
}
