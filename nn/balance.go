package nn

import "github.com/lockstep-ml/lockstep/graph"

// balance evens out a router's experts without an auxiliary loss (Wang et al., "Auxiliary-Loss-Free Load Balancing
// Strategy for Mixture-of-Experts", 2024). After each step, the choice bias rises for each expert that got fewer
// tokens than the mean, and falls for each that got more. The tokens are counted in integers over the whole step,
// so the result depends on neither the mesh nor the micro-batches.
func (n *Net) balance(bias graph.Value) (load *Tally) {
	n.balancesRouters, load = true, n.Tally(graph.I64, bias.Shape()...)
	n.UpdateBuffer(bias, func() graph.Value {
		tokens := load.Sum()
		own, even := tokens.Scale(float64(tokens.Shape()[0])), tokens.Sum()
		direction := own.Less(even).Cast(graph.F32).Sub(own.Greater(even).Cast(graph.F32))
		return bias.Add(direction.Scale(n.RouterBiasRate))
	})
	return load
}

// recordLoad counts the choices [rows, k] that the router has made. A choice of -1 counts for no expert.
func (n *Net) recordLoad(r *router, choices graph.Value) {
	if r.load != nil && n.Training() {
		r.load.Add(oneHot(choices, r.experts).Cast(graph.I32).Sum(0, 1))
	}
}
