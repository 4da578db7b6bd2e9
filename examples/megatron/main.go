// Megatron answers: how do I write tensor parallelism by hand, with my own collectives?
//
// It trains a two-layer perceptron on a dp × tp mesh, on the CPU. The first matrix is split by
// columns and the second by rows, so the forward pass needs one all-reduce over tp.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

const (
	batch, width, hidden = 32, 8, 64
	learningRate         = 0.5
	steps                = 60
)

func step(b *graph.Builder) {
	up := b.State("up", graph.F32, []int{width, hidden}, graph.Sharded("", "tp"), graph.Normal(0, 0.3))
	down := b.State("down", graph.F32, []int{hidden, width}, graph.Sharded("tp", ""), graph.Normal(0, 0.1))
	x := b.Input("x", graph.F32, []int{batch, width}, graph.Sharded("dp")).Local("dp")

	// Local values are what one rank holds, so nothing is inserted from here on.
	mine := x.MatMul(up.Local("tp")).GELU().MatMul(down.Local("tp"))
	y := mine.AllReduce(graph.Over("tp"), graph.Sum)
	miss := y.Sub(x.Abs())
	loss := miss.Mul(miss).Mean().AllReduce(graph.Over("dp"), graph.Mean)
	b.Output("loss", loss)

	weights := []graph.Value{up, down}
	for i, gradient := range b.Grad(loss, weights...) {
		gradient = gradient.AllReduce(graph.Over("dp"), graph.Sum)
		b.Update(weights[i], weights[i].Sub(gradient.Scale(learningRate)))
	}
}

// train teaches the perceptron |x|, and returns the loss of each step.
func train(ctx context.Context, dp, tp int) (losses []float64, err error) {
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: dp}, {Name: "tp", Size: tp}}, step)
	if err != nil {
		return nil, err
	}
	program, err := lockstep.Compile(job, lockstep.Options{})
	if err != nil {
		return nil, err
	}
	session, err := program.Open(ctx, lockstep.RunOptions{Backend: lockstep.Host})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()

	x := make([]float64, batch*width)
	for i := range x {
		x[i] = math.Sin(float64(i * i))
	}
	if err := session.Set("x", tensor.New(tensor.WithShape(batch, width), tensor.WithBacking(x))); err != nil {
		return nil, err
	}
	losses = make([]float64, steps)
	for i := range losses {
		if err := session.Step(ctx); err != nil {
			return nil, err
		}
		loss, err := session.Get("loss")
		if err != nil {
			return nil, err
		}
		if losses[i], err = loss.Float(); err != nil {
			return nil, err
		}
	}
	return losses, nil
}

func main() {
	losses, err := train(context.Background(), 2, 4)
	if err != nil {
		log.Fatal(err)
	}
	for i := 0; i < steps; i += 10 {
		fmt.Printf("step %2d  loss %.4f\n", i, losses[i])
	}
}
