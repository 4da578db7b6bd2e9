package graph_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
)

// Layouts propagate from the inputs and states, and bring their collectives with them.
func ExampleTrace() {
	_, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 2}, {Name: "tp", Size: 4}}, func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{16, 8}, graph.Sharded("dp"))
		w := b.State("w", graph.F32, []int{8, 32}, graph.Sharded("", "tp"), graph.Normal(0, 0.1))
		y := x.MatMul(w)
		fmt.Println(y)

		gradient := b.Grad(y.Mean(), w)[0]
		fmt.Println(gradient)
		b.Update(w, w.Sub(gradient)) // all-reduces over dp
	})
	if err != nil {
		log.Fatal(err)
	}
	// Output:
	// f32[16@dp, 32@tp]
	// f32[8, 32@tp] partial(dp)
}

// The first mistake ends the trace, and is returned with its line.
func ExampleTrace_mistake() {
	_, err := graph.Trace(nil, func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{16, 8}, graph.Layout{})
		x.MatMul(x)
	})
	_, mistake, _ := strings.Cut(err.Error(), ": ") // after the file and line
	fmt.Println(mistake)
	// Output:
	// matmul: dimension 0 of operand 2 is 16 where 8 is needed (got f32[16, 8]; f32[16, 8])
}
