// Twomachines answers: how do I run my own program on two machines?
//
// Build it, copy it to both, set the same secret in LOCKSTEP_TOKEN on each, and run:
//
//	first$  lockstep run -n 1 --nodes 2 --node-rank 0 --master first:29500 -- ./twomachines
//	second$ lockstep run -n 1 --nodes 2 --node-rank 1 --master first:29500 -- ./twomachines
//
// torchrun, srun and mpirun serve as well. Each process is one rank, on its GPU if it has one. With no
// launcher the program runs alone, and prints the same loss.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"math"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

const batch, width, steps = 48, 4, 20

// step fits a linear model to the sum of each row. dp splits the batch, so the gradient is all-reduced.
func step(b *graph.Builder) {
	w := b.State("w", graph.F32, []int{width, 1}, graph.Layout{}, graph.Normal(0, 1))
	x := b.Input("x", graph.F32, []int{batch, width}, graph.Sharded("dp"))
	miss := x.MatMul(w).Reshape(batch).Sub(x.Sum(1))
	loss := miss.Mul(miss).Mean()
	b.Output("loss", loss)
	b.Update(w, w.Sub(b.Grad(loss, w)[0].Scale(0.1)))
}

// train runs this process's rank, and returns the last loss.
func train(ctx context.Context, cluster *lockstep.Cluster) (loss float64, err error) {
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: cluster.Size()}}, step)
	if err != nil {
		return 0, err
	}
	program, err := lockstep.Compile(job, lockstep.Options{})
	if err != nil {
		return 0, err
	}
	session, err := program.Open(ctx, lockstep.RunOptions{Cluster: cluster})
	if err != nil {
		return 0, err
	}
	// Fail comes before Close, so that the other machine hears the cause.
	defer func() { err = cmp.Or(cluster.Fail(err), session.Close()) }()

	x := make([]float64, batch*width)
	for i := range x {
		x[i] = math.Sin(float64(i * i))
	}
	// Every process gives the whole batch, and keeps its share.
	err = session.Set("x", tensor.New(tensor.WithShape(batch, width), tensor.WithBacking(x)))
	for err == nil && session.Steps() < steps {
		err = session.Step(ctx)
	}
	if err != nil {
		return 0, err
	}
	return session.GetFloat("loss")
}

func main() {
	ctx := context.Background()
	cluster, err := lockstep.Join(ctx, lockstep.ClusterOptions{})
	if err != nil {
		log.Fatal(err)
	}
	loss, err := train(ctx, cluster)
	if err := cmp.Or(cluster.Fail(err), cluster.Close()); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("rank %d of %d: loss %g\n", cluster.Rank(), cluster.Size(), loss)
}
