// Desync answers: what happens if one of my ranks calls the wrong collective?
//
// On a cluster the job would hang. Here it is refused when it is compiled, with no device.
// desync.graph is the same program in the text form, for `lockstep check`.
package main

import (
	"errors"
	"fmt"
	"log"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func step(b *graph.Builder) {
	gradient := b.Input("gradient", graph.F32, []int{1024}, graph.PerRank("dp"))
	if b.Rank() == 4 {
		b.Output("sum", gradient.Broadcast(graph.Over("dp"), 0))
	} else {
		b.Output("sum", gradient.AllReduce(graph.Over("dp"), graph.Sum))
	}
}

func main() {
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 6}}, step)
	if err != nil {
		log.Fatal(err)
	}
	_, err = lockstep.Compile(job, lockstep.Options{})
	refusal, ok := errors.AsType[*lockstep.CheckError](err)
	if !ok {
		log.Fatal("expected a refusal, and got: ", err)
	}
	fmt.Println(refusal.Report)
	fmt.Println("at fault:", refusal.Ranks)
}
