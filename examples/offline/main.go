// Offline answers: what will my model do on 512 GPUs, when all that I have is a laptop?
//
// It traces a perceptron on an fsdp × tp mesh, and prints one rank's graph and the estimate of a step.
// Nothing is allocated, and no device or other process is needed.
package main

import (
	"fmt"
	"io"
	"log"
	"os"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

const batch, width, hidden = 1 << 20, 8192, 32768

// step places the weights and the batch. Every collective follows from that.
func step(b *graph.Builder) {
	up := b.State("up", graph.BF16, []int{width, hidden}, graph.Sharded("fsdp", "tp"), graph.Normal(0, 0.01))
	down := b.State("down", graph.BF16, []int{hidden, width}, graph.Sharded("tp", "fsdp"), graph.Normal(0, 0.01))
	x := b.Input("x", graph.BF16, []int{batch, width}, graph.Sharded("fsdp"))

	miss := x.MatMul(up).GELU().MatMul(down).Sub(x)
	loss := miss.Mul(miss).Mean()
	b.Output("loss", loss)

	weights := []graph.Value{up, down}
	for i, gradient := range b.Grad(loss, weights...) {
		b.Update(weights[i], weights[i].Sub(gradient.Scale(0.1)))
	}
}

func describe(w io.Writer) error {
	job, err := graph.Trace(graph.Mesh{{Name: "fsdp", Size: 64}, {Name: "tp", Size: 8}}, step)
	if err != nil {
		return err
	}
	if err := job.WriteProgram(w, 0); err != nil {
		return err
	}
	program, err := lockstep.Compile(job, lockstep.Options{Hardware: lockstep.Hardware{GPU: "h100-80gb"}})
	if err != nil {
		return err
	}
	e := program.Estimate()
	report := fmt.Sprintf("\n%.1f ms a step, of which %.1f ms wait for communication; %.1f GiB on each GPU\n",
		1e3*e.StepSeconds, 1e3*e.ExposedCommSeconds, float64(e.PeakMemoryBytes)/(1<<30))
	for _, c := range e.Collectives {
		report += fmt.Sprintf("%d × %s over %s, %d bytes\n", c.Count, c.Op, c.Axis, c.Bytes)
	}
	_, err = io.WriteString(w, report)
	return err
}

func main() {
	if err := describe(os.Stdout); err != nil {
		log.Fatal(err)
	}
}
