// Cost answers: what will my own model cost, and which layout should I use?
//
// It describes a stack of wide perceptrons, searches the layouts of 16 GPUs, and prices a run. It needs no GPU.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

const (
	depth, width, hidden = 12, 8192, 32768
	batch, seq           = 128, 2048
)

// trace traces a step on the layout that the planner asks for. To save time, it often asks for a few layers only.
func trace(step nn.Step, layers int) (*graph.Job, error) {
	shape, err := step.InputShape()
	if err != nil {
		return nil, err
	}
	microBatches, rows := shape[0], shape[1]*shape[2]
	return graph.Trace(step.Mesh, func(b *graph.Builder) {
		net := nn.NewNet(b, step.Recipe)
		layout := graph.Layout{Dims: append([]graph.Dim{{}}, net.Batch().Dims...)}
		data := b.Input("x", graph.BF16, []int{microBatches, rows, width}, layout)
		parts := []graph.Part{func(index graph.Value, _ []graph.Value) []graph.Value { return []graph.Value{data.Gather(index)} }}
		for i := range layers {
			name := fmt.Sprint("layer.", i)
			up := net.Linear(name+".up", width, hidden, nn.LinearOptions{Split: nn.SplitOutputs})
			down := net.Linear(name+".down", hidden, width, nn.LinearOptions{Split: nn.SplitInputs})
			parts = append(parts, func(_ graph.Value, in []graph.Value) (out []graph.Value) {
				b.Layer(name, func() { out = []graph.Value{in[0].Add(down.Apply(up.Apply(in[0]).GELU()))} })
				return out
			})
		}
		net.TrainParts(microBatches, append(parts, func(index graph.Value, in []graph.Value) []graph.Value {
			return []graph.Value{in[0].Sub(data.Gather(index)).SumSquares()}
		})...)
	})
}

func advise(ctx context.Context, w io.Writer) ([]lockstep.Choice, error) {
	choices, err := lockstep.Plan(ctx, lockstep.Search{
		GPUs: 16, Layers: depth, Trace: trace,
		Step: nn.Step{
			Batch: batch, Seq: seq, Recipe: nn.Recipe{DType: graph.BF16},
			Mesh: graph.Mesh{{Name: "ep", Size: 1}, {Name: "cp", Size: 1}}, // it has no experts and no attention
		},
	})
	for _, c := range choices {
		e := c.Estimate
		bill := e.Bill(lockstep.Budget{Tokens: 100e9, StepTokens: batch * seq, Price: 2.5})
		fmt.Fprintf(w, "%.2f s a step, %4.1f GiB, %.1f days, $%.0f: %v, micro-batch %d, ZeRO-%d\n",
			e.StepSeconds, float64(e.PeakMemoryBytes)/(1<<30), bill.Days, bill.Cost,
			c.Step.Mesh, c.Step.MicroBatch, c.Step.Recipe.ZeRO)
	}
	return choices, err
}

func main() {
	if _, err := advise(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}
