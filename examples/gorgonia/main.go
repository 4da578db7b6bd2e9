// Gorgonia answers: I have a Gorgonia model; how do I train it on several ranks, and what would that cost?
//
// The model is plain Gorgonia. It learns whether two numbers have the same sign.
package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

const batch, hidden = 64, 16

func main() {
	random := rand.New(rand.NewPCG(1, 2))
	normal := func(_ tensor.Dtype, shape ...int) any {
		values := make([]float32, tensor.Shape(shape).TotalSize())
		for i := range values {
			values[i] = float32(random.NormFloat64())
		}
		return values
	}

	g := G.NewGraph()
	x := G.NewMatrix(g, G.Float32, G.WithShape(batch, 2), G.WithName("x"))
	y := G.NewVector(g, G.Float32, G.WithShape(batch), G.WithName("y"))
	w1 := G.NewMatrix(g, G.Float32, G.WithShape(2, hidden), G.WithName("w1"), G.WithInit(normal))
	w2 := G.NewVector(g, G.Float32, G.WithShape(hidden), G.WithName("w2"), G.WithInit(G.Zeroes()))
	chance := G.Must(G.Sigmoid(G.Must(G.Mul(G.Must(G.Rectify(G.Must(G.Mul(x, w1)))), w2))))
	loss := G.Must(G.Mean(G.Must(G.Square(G.Must(G.Sub(chance, y))))))

	// These lines take the place of G.Grad, the tape machine and the solver.
	ctx := context.Background()
	model := gorgon.Model{Loss: loss, Learnables: G.Nodes{w1, w2}, Batch: G.Nodes{x, y}}
	job, err := model.Trace(graph.Mesh{{Name: "dp", Size: 4}})
	check(err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	check(err)
	estimate := program.Estimate()
	fmt.Printf("a step on 4 GPUs (%s) would take %.0f µs\n", estimate.GPU, estimate.StepSeconds*1e6)
	session, err := model.Open(ctx, program, lockstep.RunOptions{})
	check(err)
	defer session.Close()
	check(session.SetFloat(gorgon.LearningRate, 1))

	for step := range 201 {
		points, labels := normal(G.Float32, batch, 2).([]float32), make([]float32, batch)
		for i := range labels {
			if points[2*i]*points[2*i+1] > 0 {
				labels[i] = 1
			}
		}
		check(G.Let(x, tensor.New(tensor.WithShape(batch, 2), tensor.WithBacking(points))))
		check(G.Let(y, tensor.New(tensor.WithBacking(labels))))
		check(gorgon.Load(session, x, y))
		check(session.Step(ctx))
		if step%100 == 0 {
			check(gorgon.Store(session, loss))
			fmt.Printf("step %d: loss %.2f\n", step, loss.Value().Data())
		}
	}
	check(gorgon.Store(session, w1, w2)) // the Gorgonia graph now holds the trained weights
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
