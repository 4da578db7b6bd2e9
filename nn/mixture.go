package nn

import (
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// A mixture is gated MLPs, of which a router picks some for each token. Each kind of matrix is one
// parameter [out, experts, in]: ep splits the experts, and tp the width inside each.
type mixture struct {
	net *Net
	hfconfig.Mixture
	activation     hfconfig.Activation
	router         *Linear
	gate, up, down *Param
}

func newMixture(n *Net, block string, c hfconfig.Config) *mixture {
	name, matrices := block+"mlp.", [3]string{"gate_proj", "up_proj", "down_proj"}
	if c.ModelType == "mixtral" {
		name, matrices = block+"block_sparse_moe.", [3]string{"w1", "w3", "w2"}
	}
	hidden, ffn, experts := int(c.Hidden), int(c.Mixture.FFN), int(c.Mixture.Experts)
	stack := func(matrix string, out, in int, rows, columns graph.Dim) *Param {
		n.b.Helper()
		return n.param(name+"experts."+matrix+".weight", []int{out, experts, in}, graph.Normal(0, c.InitStd),
			rows, graph.Dim{Axes: n.axes(ep)}, columns)
	}
	return &mixture{
		net: n, Mixture: c.Mixture, activation: c.Activation,
		router: n.Linear(name+"gate", hidden, experts, LinearOptions{Std: c.InitStd}),
		gate:   stack(matrices[0], ffn, hidden, n.features(0), graph.Dim{}),
		up:     stack(matrices[1], ffn, hidden, n.features(0), graph.Dim{}),
		down:   stack(matrices[2], hidden, ffn, graph.Dim{}, n.features(0)),
	}
}

// apply also adds the router's choices to a.routing, if the model has an auxiliary loss.
func (m *mixture) apply(s sequences, x graph.Value, a *activations) graph.Value {
	n := m.net
	// One rank chooses for each token: ranks of tp that rounded differently would split its experts.
	chances := m.router.Apply(x.Reshard(n.ownRows())).Cast(graph.F32).Softmax(1)
	weights, choices := chances.TopK(int(m.PerToken))
	if m.Normalized {
		weights = weights.Div(weights.Sum(1).Reshape(-1, 1))
	}
	if choices = s.orFiller(choices, -1); m.BalanceLoss > 0 {
		chosen := choices.Reshape(-1, int(m.PerToken), 1).Equal(n.b.Iota(graph.I32, []int{int(m.Experts)}, graph.Layout{}, 0))
		sums := chosen.Cast(graph.F32).Sum(0, 1).Reshape(1, -1).Concat(0, s.orFiller(chances, 0).Sum(0).Reshape(1, -1)).Reshard(graph.Layout{})
		for _, earlier := range a.routing {
			sums = sums.Add(earlier)
		}
		a.routing = []graph.Value{sums}
	}

	options := graph.RouteOptions{Experts: int(m.Experts), CapacityFactor: n.CapacityFactor}
	if n.mesh.Size(ep) > 1 {
		options.Axis = ep
	}
	results := x.Reshard(n.rows()).Route(choices, options, func(rows graph.Value, project func(_, _ graph.Value) graph.Value) graph.Value {
		gate := project(rows, m.gate.Value())
		up := project(rows, m.up.Value())
		return project(activate(gate, m.activation).Mul(up), m.down.Value())
	})
	weights = weights.Cast(x.DType()).Reshard(n.rows()).Reshape(-1, int(m.PerToken), 1)
	return results.Mul(weights).Sum(1).Reshard(n.residual())
}

// balanceLoss is the auxiliary loss of Fedus et al. ("Switch Transformers", 2021) as transformers takes
// it, over all layers at once: from how often each expert was chosen, and the sum of its chances.
func balanceLoss(m hfconfig.Mixture, sums graph.Value) graph.Value {
	counts, chances := sums.Slice(0, 0, 1).Detach(), sums.Slice(0, 1, 2)
	tokens := counts.Sum().Scale(1 / float64(m.PerToken))
	return counts.Mul(chances).Sum().Div(tokens.Mul(tokens)).Scale(m.BalanceLoss * float64(m.Experts))
}
