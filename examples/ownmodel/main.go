// Ownmodel answers: how do I write a model of my own, learn what it costs, and train it on a 2D mesh?
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

const batch, width, hidden = 64, 8, 128

// model is a perceptron that learns |x|. It names no collective: fsdp and tp get theirs from the layouts.
func model(b *graph.Builder) {
	net := nn.NewNet(b, nn.Recipe{})
	up := net.Linear("up", width, hidden, nn.LinearOptions{Split: nn.SplitOutputs, Bias: true})
	down := net.Linear("down", hidden, width, nn.LinearOptions{Split: nn.SplitInputs})
	x := b.Input("x", graph.F32, []int{batch, width}, net.Batch())
	net.Train(1, func(graph.Value) graph.Value {
		miss := down.Apply(up.Apply(x).GELU()).Sub(x.Abs())
		return miss.Mul(miss).Mean()
	})
}

func main() {
	ctx, mesh := context.Background(), must(graph.ParseMesh("fsdp=2,tp=2"))
	program := must(lockstep.Compile(must(graph.Trace(mesh, model)), lockstep.Options{}))
	cost := program.Estimate()
	fmt.Printf("on four %s: %.2g s a step, %d bytes each\n", cost.GPU, cost.StepSeconds, cost.PeakMemoryBytes)

	s := must(program.Open(ctx, lockstep.RunOptions{Backend: lockstep.Host}))
	defer s.Close()
	check(errors.Join(s.SetFloat(nn.LearningRate, 0.02), s.SetFloat(nn.WeightDecay, 0), s.SetFloat(nn.Clip, 1)))
	for step := range 251 {
		check(s.Set("x", tensor.New(tensor.WithShape(batch, width), tensor.WithBacking(tensor.Random(tensor.Float64, batch*width)))))
		if check(s.Step(ctx)); step%50 == 0 {
			fmt.Printf("step %3d  loss %.4f\n", step, must(s.GetFloat(nn.Loss)))
		}
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
