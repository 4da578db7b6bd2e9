package nn

import "github.com/lockstep-ml/lockstep/graph"

// Evaluate is Train's forward pass alone, with dropout off: it gives Loss and the metrics, and changes nothing.
// Trace it as a job of its own, on the mesh and with the recipe of the training, and open that with
// lockstep.RunOptions.ShareState. The batch may differ.
func (n *Net) Evaluate(microBatches int, loss func(index graph.Value) graph.Value) {
	n.b.Helper()
	n.requireOneStage("EvaluateParts")
	n.beginPasses(microBatches)
	n.b.WithoutDropout(func() {
		sums := n.accumulate(func(index graph.Value) []graph.Value {
			return []graph.Value{shareOf(loss(index), microBatches)}
		})
		n.b.Output(Loss, sums[0].Reshard(graph.Layout{}))
	})
	n.endPasses()
}

// EvaluateParts is Evaluate for the parts that TrainParts takes. A pipeline is cut as it is in training.
func (n *Net) EvaluateParts(microBatches int, parts ...graph.Part) {
	n.b.Helper()
	if parts = n.endingInLoss(parts); n.mesh.Size(pp) == 1 {
		n.Evaluate(microBatches, inSequence(parts))
		return
	}
	n.beginPasses(microBatches)
	pipe := n.pipeline(parts)
	n.b.WithoutDropout(func() {
		n.b.Output(Loss, pipe.Forward().Reshard(graph.Layout{}).AllReduce(graph.Over(pp), graph.Sum))
	})
	n.endPasses()
}
