package nn

import (
	"cmp"

	"github.com/lockstep-ml/lockstep/graph"
)

// A Mixture is a set of gated MLPs, the experts, of which a router picks some for each token. Each kind of
// matrix is one parameter [out, experts, in]: ep splits the experts, and tp the width inside each.
type Mixture struct {
	sequences      *Sequences
	options        MixtureOptions
	router         *router
	gate, up, down expertMatrix
	// The biases of gate and up are [out, experts, 1], and that of down is [experts, out].
	gateBias, upBias, downBias *Param
}

// MixtureOptions size and vary a Mixture.
type MixtureOptions struct {
	// Experts is how many there are, PerToken how many each token goes to, and Inner the width inside one.
	Experts, PerToken, Inner int
	// Activation is applied to the gate; nil stands for SiLU. UpActivation, unless nil, is applied to the other factor.
	Activation, UpActivation Layer
	// Bias gives each of an expert's matrices a bias, such as "name.experts.up_proj.bias". All experts' biases of
	// one kind make a matrix, so they decay.
	Bias bool
	// Router varies how the experts are picked and weighed.
	Router RouterOptions
	// WeighInputs multiplies what goes into an expert by its weight, and not what comes out, as Llama 4 does.
	WeighInputs bool
	// Normalized scales the weights of a token's experts to sum to 1.
	Normalized bool
	// BalanceLoss weighs the auxiliary loss that Sequences.Parts adds to spread tokens evenly over the experts.
	// That loss is taken over all mixtures at once, so those that have it must agree on it, Experts and PerToken.
	BalanceLoss float64
	// Std is the deviation of the initial weights; 0 stands for 0.02.
	Std float64
	// Matrices names the gate, up and down matrices. The default names are gate_proj, up_proj and down_proj.
	Matrices [3]string
}

// Mixture declares a router, "name.gate.weight", and the experts' matrices, such as "name.experts.up_proj.weight".
// Its rows have width features.
func (s *Sequences) Mixture(name string, width int, o MixtureOptions) *Mixture {
	s.b.Helper()
	if o.Activation == nil {
		o.Activation = LayerFunc(graph.Value.SiLU)
	}
	matrices := cmp.Or(o.Matrices, [3]string{"gate_proj", "up_proj", "down_proj"})
	stack := func(matrix string, out, in int, rows, columns graph.Dim) expertMatrix {
		s.b.Helper()
		return s.expertMatrix(s.param(name+".experts."+matrix+".weight", []int{out, o.Experts, in}, graph.Normal(0, cmp.Or(o.Std, defaultStd)),
			rows, graph.Dim{Axes: s.axes(ep)}, columns))
	}
	m := &Mixture{
		sequences: s, options: o,
		router: s.router(name, width, o),
		gate:   stack(matrices[0], o.Inner, width, s.features(0), graph.Dim{}),
		up:     stack(matrices[1], o.Inner, width, s.features(0), graph.Dim{}),
		down:   stack(matrices[2], width, o.Inner, graph.Dim{}, s.features(0)),
	}
	if o.Bias {
		bias := func(matrix string) string { return name + ".experts." + matrix + ".bias" }
		inner := []graph.Dim{s.features(0), {Axes: s.axes(ep)}, {}}
		m.gateBias = s.param(bias(matrices[0]), []int{o.Inner, o.Experts, 1}, graph.Init{}, inner...)
		m.upBias = s.param(bias(matrices[1]), []int{o.Inner, o.Experts, 1}, graph.Init{}, inner...)
		m.downBias = s.Param(bias(matrices[2]), []int{o.Experts, width}, graph.Init{})
	}
	if o.BalanceLoss > 0 {
		s.balanced = cmp.Or(s.balanced, m)
		if first := s.balanced.options; first.BalanceLoss != o.BalanceLoss || first.Experts != o.Experts || first.PerToken != o.PerToken {
			s.b.Fail("mixture %q differs from an earlier one in its BalanceLoss, Experts or PerToken, so they cannot share that loss", name)
		}
	}
	return m
}

// Apply applies the layer to a row for each token of the Sequences.
func (m *Mixture) Apply(x graph.Value) graph.Value {
	s, o := m.sequences, m.options
	// One rank chooses for each token. If each rank of tp chose, rounding could make them pick different experts.
	chances, weights, choices := m.router.choose(x.Reshard(s.ownRows()))
	choices = s.orFiller(choices, -1)
	s.recordLoad(m.router, choices)
	if o.BalanceLoss > 0 {
		m.recordRouting(chances, choices)
	}

	route := graph.RouteOptions{Experts: o.Experts, CapacityFactor: s.CapacityFactor, Chunks: s.ExpertChunks}
	if s.mesh.Size(ep) > 1 {
		route.Axis = ep
	}
	weights = weights.Cast(x.DType())
	rows, rowWeights := x.Reshard(s.rows()), weights.Reshard(s.rows())
	var y graph.Value
	if o.WeighInputs {
		width := x.Shape()[1]
		weighed := rows.Reshape(-1, 1, width).Mul(rowWeights.Reshape(-1, o.PerToken, 1)).Reshape(-1, width)
		y = weighed.Route(choices.Reshard(s.rows()).Reshape(-1, 1), route, m.expert).Reshape(-1, o.PerToken, width).Sum(1)
	} else {
		y = rows.Mix(choices, rowWeights, route, m.expert)
	}
	y = y.Reshard(s.residual())
	if o.Bias {
		y = y.Add(m.lastBiases(weights, choices))
	}
	return y
}

// expert is all of an expert but its last bias.
func (m *Mixture) expert(rows graph.Value, project func(rows, weights graph.Value) graph.Value) graph.Value {
	gate := m.gate.apply(project, rows)
	up := m.up.apply(project, rows)
	if m.options.Bias {
		// A bias is the weight of a constant feature. Tensor cores take features in eights.
		const features = 8
		ones := m.sequences.b.Scalar(rows.DType(), 1).Expand(rows.Shape()[0], features)
		gate = gate.Add(project(ones, m.gateBias.Value().Pad(2, 0, features-1, 0)))
		up = up.Add(project(ones, m.upBias.Value().Pad(2, 0, features-1, 0)))
	}
	if m.options.UpActivation != nil {
		up = m.options.UpActivation.Apply(up)
	}
	return m.down.apply(project, m.options.Activation.Apply(gate).Mul(up))
}

// lastBiases mixes the last biases of each token's experts. They are added apart, since under tp an expert's own
// result is only a partial sum. So a token gets its bias even from an expert that has dropped it.
func (m *Mixture) lastBiases(weights, choices graph.Value) graph.Value {
	s, o := m.sequences, m.options
	shares := oneHot(choices, o.Experts).Cast(weights.DType())
	if !o.WeighInputs {
		shares = shares.Mul(weights.Reshape(-1, o.PerToken, 1))
	}
	return shares.Sum(1).Reshard(s.residual()).MatMul(m.downBias.Value())
}

// recordRouting adds to two rows of sums: how often each expert was chosen, and the chances that the router gave it.
func (m *Mixture) recordRouting(chances, choices graph.Value) {
	s, o := m.sequences, m.options
	chosen := oneHot(choices, o.Experts)
	sums := chosen.Cast(graph.F32).Sum(0, 1).Reshape(1, -1).Concat(0, s.orFiller(chances, 0).Sum(0).Reshape(1, -1)).Reshard(graph.Layout{})
	for _, earlier := range s.routing {
		sums = sums.Add(earlier)
	}
	s.routing = []graph.Value{sums}
}

// balanceLoss is the auxiliary loss of Fedus et al. ("Switch Transformers", 2021), from the sums of recordRouting.
// As in transformers, it is taken over all layers at once.
func (m *Mixture) balanceLoss(sums graph.Value) graph.Value {
	counts, chances := sums.Slice(0, 0, 1).Detach(), sums.Slice(0, 1, 2)
	tokens := counts.Sum().Scale(1 / float64(m.options.PerToken))
	if s := m.sequences; s.packing != nil { // A micro-batch may be all padding.
		tokens = tokens.Maximum(s.b.Scalar(graph.F32, 1))
	}
	return counts.Mul(chances).Sum().Div(tokens.Mul(tokens)).Scale(m.options.BalanceLoss * float64(m.options.Experts))
}
