package main

import (
	"fmt"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

func Example() {
	main()
	// Output:
	// disagreement: rank 4 differs from the rest of the group in the kind of collective
	//   rank 4: broadcast of 1024 f32 with root 0 on dp at desync/main.go:19
	//   ranks 0-3,5: all_reduce (sum) of 1024 f32 on dp at desync/main.go:21
	// at fault: [4]
}

func Example_file() {
	job, err := graph.Load("desync.graph")
	if err == nil {
		_, err = lockstep.Compile(job, lockstep.Options{})
	}
	fmt.Println(err)
	// Output:
	// disagreement: rank 4 differs from the rest of the group in the kind of collective
	//   rank 4: broadcast of 1024 f32 with root 0 on dp at desync.graph:13
	//   ranks 0-3,5: all_reduce (sum) of 1024 f32 on dp at desync.graph:7
}
