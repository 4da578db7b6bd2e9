package nn_test

import (
	"fmt"
	"log"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

func ExampleNet_TrainParts() {
	const microBatches = 8
	job, err := graph.Trace(graph.Mesh{{Name: "pp", Size: 2}}, func(b *graph.Builder) {
		net := nn.NewNet(b, nn.Recipe{Schedule: graph.ZeroBubble})
		first := net.Linear("first", 64, 256, nn.LinearOptions{})
		second := net.Linear("second", 256, 64, nn.LinearOptions{})
		x := b.Input("x", graph.F32, []int{microBatches, 16, 64}, graph.Layout{})

		net.TrainParts(microBatches,
			func(index graph.Value, _ []graph.Value) []graph.Value {
				return []graph.Value{first.Apply(x.Gather(index)).GELU()}
			},
			func(index graph.Value, in []graph.Value) []graph.Value {
				return []graph.Value{second.Apply(in[0]).Sub(x.Gather(index)).SumSquares()}
			})
	})
	if err != nil {
		log.Fatal(err)
	}
	for rank := range 2 {
		_, holds := job.TypeOn(rank, "second.weight")
		fmt.Println(rank, holds)
	}
	// Output:
	// 0 false
	// 1 true
}
