package lockstep_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

var twoRanks = graph.Mesh{{Name: "dp", Size: 2}}

// descent moves four weights, two on each rank, towards the input "goal".
func descent(b *graph.Builder) {
	w := b.State("w", graph.F32, []int{4}, graph.Sharded("dp"), graph.Init{})
	miss := w.Sub(b.Input("goal", graph.F32, nil, graph.Layout{}))
	loss := miss.Mul(miss).Mean()
	b.Output("loss", loss)
	b.Update(w, w.Sub(b.Grad(loss, w)[0]))
}

func Example() {
	ctx := context.Background()
	program := must(lockstep.Compile(must(graph.Trace(twoRanks, descent)), lockstep.Options{}))
	session := must(program.Open(ctx, lockstep.RunOptions{Backend: lockstep.Host}))
	defer session.Close()

	check(session.SetFloat("goal", 8))
	for range 3 {
		check(session.Step(ctx))
		fmt.Println(must(session.GetFloat("loss")))
	}
	// Output:
	// 64
	// 16
	// 4
}

func ExampleProgram_Estimate() {
	options := lockstep.Options{Hardware: lockstep.Hardware{GPU: "a100-40gb"}}
	estimate := must(lockstep.Compile(must(graph.Trace(twoRanks, descent)), options)).Estimate()
	fmt.Println("fits:", estimate.Fits)
	for _, c := range estimate.Collectives {
		fmt.Println(c.Count, c.Op, "over", c.Axis)
	}
	// Output:
	// fits: true
	// 1 all_reduce over dp
}

// A second program looks at the weights while the first trains them.
func ExampleRunOptions_shareState() {
	ctx := context.Background()
	open := func(step func(*graph.Builder), o lockstep.RunOptions) *lockstep.Session {
		return must(must(lockstep.Compile(must(graph.Trace(twoRanks, step)), lockstep.Options{})).Open(ctx, o))
	}
	training := open(descent, lockstep.RunOptions{Backend: lockstep.Host})
	defer training.Close()
	evaluation := open(func(b *graph.Builder) {
		b.Output("mean", b.State("w", graph.F32, []int{4}, graph.Sharded("dp"), graph.Init{}).Mean())
	}, lockstep.RunOptions{ShareState: training})
	defer evaluation.Close()

	check(training.SetFloat("goal", 8))
	for range 2 {
		check(training.Step(ctx))
		check(evaluation.Step(ctx))
		fmt.Println(must(evaluation.GetFloat("mean")))
	}
	// Output:
	// 4
	// 6
}
