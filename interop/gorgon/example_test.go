package gorgon_test

import (
	"context"
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Two ranks fit the slope of a line.
func ExampleModel() {
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]float64{1, 2, 3, 4})), gorgonia.WithName("x"))
	y := gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking([]float64{3, 6, 9, 12})), gorgonia.WithName("y"))
	slope := gorgonia.NodeFromAny(g, 0.0, gorgonia.WithName("slope"))
	miss := gorgonia.Must(gorgonia.Sub(gorgonia.Must(gorgonia.Mul(x, slope)), y))
	loss := gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Square(miss))))

	ctx := context.Background()
	model := gorgon.Model{Loss: loss, Learnables: gorgonia.Nodes{slope}, Batch: gorgonia.Nodes{x, y}}
	job, err := model.Trace(graph.Mesh{{Name: "dp", Size: 2}})
	check(err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	check(err)
	session, err := model.Open(ctx, program, lockstep.RunOptions{})
	check(err)
	defer session.Close()
	check(session.SetFloat(gorgon.LearningRate, 0.05))
	for range 20 {
		check(session.Step(ctx))
	}
	check(gorgon.Store(session, slope))
	fmt.Printf("%.3f\n", slope.Value().Data())
	// Output: 3.000
}

// A graph with no values is given a 2D layout and momentum, and is priced.
func ExampleImporter() {
	g := gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(4096, 1024), gorgonia.WithName("x"))
	w := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(1024, 8192), gorgonia.WithName("w"))
	loss := gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Tanh(gorgonia.Must(gorgonia.Mul(x, w))))))

	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 4}, {Name: "tp", Size: 2}}, func(b *graph.Builder) {
		im, columns := gorgon.NewImporter(b), graph.Sharded("", "tp")
		im.Input(x, graph.Sharded("dp"))
		weight := im.State(w, columns)
		velocity := b.State("velocity", graph.F32, weight.Shape(), columns, graph.Init{})
		next := velocity.Scale(0.9).Add(b.Grad(im.Value(loss), weight)[0].Reshard(columns))
		b.Update(velocity, next)
		b.Update(weight, weight.Sub(next.Scale(0.01)))
	})
	check(err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	check(err)
	for _, traffic := range program.Estimate().Collectives {
		fmt.Println(traffic.Op, "on", traffic.Axis, "of", traffic.Bytes>>20, "MiB")
	}
	// Output: all_reduce on dp of 16 MiB
}

func ExampleAllGather() {
	x := gorgonia.NewMatrix(gorgonia.NewGraph(), tensor.Float32, gorgonia.WithShape(2, 3))
	all := gorgonia.Must(gorgon.AllGather(x, graph.Axis{Name: "dp", Size: 4}, 0))
	gradients, err := gorgonia.Grad(gorgonia.Must(gorgonia.Sum(all)), x)
	check(err)
	fmt.Println(all.Shape(), gradients[0].Op(), gradients[0].Shape())
	// Output: (8, 3) ReduceScatter{dp=4} (2, 3)
}
