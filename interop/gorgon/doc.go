// Package gorgon runs Gorgonia graphs on Lockstep.
//
// A Model turns a loss and its learnables into a data-parallel training step:
//
//	model := gorgon.Model{Loss: loss, Learnables: gorgonia.Nodes{w, b}, Batch: gorgonia.Nodes{x, y}}
//	job, err := model.Trace(graph.Mesh{{Name: "dp", Size: 4}})
//	program, err := lockstep.Compile(job, lockstep.Options{})
//	session, err := model.Open(ctx, program, lockstep.RunOptions{})
//
// An Importer brings nodes into a trace of your own, for other layouts and optimizers. Either way a node's
// tensor goes by its Name, and Load and Store move values between nodes and a session.
//
// AllReduce and the other collectives are Gorgonia ops, for graphs that are written from one rank's view.
// docs/gorgonia.md lists the ops that import.
package gorgon
