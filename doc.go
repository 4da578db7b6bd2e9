// Package lockstep compiles a distributed training step ahead of time. The program that is checked,
// the program that is priced and the program that runs are one object, so a laptop can tell that a
// job will not deadlock, that it will fit, and how long it will take.
//
// Trace a step with package graph, or take a model from package nn. Then:
//
//	program, err := lockstep.Compile(job, lockstep.Options{})
//	fmt.Println(program.Estimate().StepSeconds)
//	session, err := program.Open(ctx, lockstep.RunOptions{})
//	defer session.Close()
//	err = session.Set("x", batch)
//	err = session.Step(ctx)
//	loss, err := session.GetFloat("loss")
//
// [Plan] searches for the fastest layout on a number of GPUs. To run on several GPUs or machines, start
// a process for each rank and have it [Join] the others. [Session.Save] writes checkpoints that load
// on any mesh.
package lockstep
