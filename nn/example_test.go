package nn_test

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

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func ExampleModel_Trace() {
	model := must(nn.Open("gpt2"))
	job := must(model.Trace(nn.Step{
		Mesh: must(graph.ParseMesh("fsdp=4,tp=2")), Batch: 32, Seq: 1024, Recipe: nn.Recipe{DType: graph.BF16},
	}))
	fmt.Println(must(model.Parameters()), "parameters")
	fmt.Println("fits:", must(lockstep.Compile(job, lockstep.Options{})).Estimate().Fits)
	// Output:
	// 124439808 parameters
	// fits: true
}

// One function declares the model for both jobs, so their parameters have the same names and types.
func ExampleNet_Evaluate() {
	ctx := context.Background()
	open := func(run func(*nn.Net, int, func(graph.Value) graph.Value), o lockstep.RunOptions) *lockstep.Session {
		job := must(graph.Trace(graph.Mesh{{Name: "fsdp", Size: 2}}, func(b *graph.Builder) {
			net := nn.NewNet(b, nn.Recipe{Optimizer: nn.SGD{}})
			w := net.Param("w", []int{2}, graph.Init{})
			x := b.Input("x", graph.F32, []int{2, 2}, net.Batch())
			run(net, 1, func(graph.Value) graph.Value {
				miss := x.Sub(w.Value())
				return miss.Mul(miss).Mean()
			})
		}))
		return must(must(lockstep.Compile(job, lockstep.Options{})).Open(ctx, o))
	}
	training := open((*nn.Net).Train, lockstep.RunOptions{Backend: lockstep.Host})
	defer training.Close()
	evaluation := open((*nn.Net).Evaluate, lockstep.RunOptions{ShareState: training})
	defer evaluation.Close()

	rows := func(x ...float32) tensor.Tensor { return tensor.New(tensor.WithShape(2, 2), tensor.WithBacking(x)) }
	check(errors.Join(
		training.SetFloat(nn.LearningRate, 0.5), training.SetFloat(nn.WeightDecay, 0), training.SetFloat(nn.Clip, 100),
		training.Set("x", rows(7, 7, 9, 9)), evaluation.Set("x", rows(8, 8, 8, 8)),
	))
	for range 3 {
		check(training.Step(ctx))
		check(evaluation.Step(ctx))
		fmt.Println(must(evaluation.GetFloat(nn.Loss)))
	}
	// Output:
	// 16
	// 4
	// 1
}

func ExampleRate() {
	rate := nn.Rate{Peak: 1e-3, Min: 1e-4, Warmup: 100, End: 1100}
	for _, step := range []int64{0, 99, 600, 1100} {
		fmt.Printf("%d: %.2g\n", step, rate.At(step)) // for session.SetFloat(nn.LearningRate, ...)
	}
	// Output:
	// 0: 1e-05
	// 99: 0.001
	// 600: 0.00055
	// 1100: 0.0001
}
