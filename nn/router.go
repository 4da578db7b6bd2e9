package nn

import (
	"cmp"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
)

// RouterOptions vary how a Mixture picks and weighs a token's experts. By default each expert's score is a
// softmax of the router's results, the best scores win, and they are also the weights.
type RouterOptions struct {
	// Name is the router's name within the mixture; "" stands for "gate".
	Name string
	// Bias gives the router's linear layer a bias.
	Bias bool
	// Sigmoid scores each expert on its own, in place of the softmax.
	Sigmoid bool
	// ChoiceBias, if set, names a Buffer within the mixture, with a number for each expert. It is added to the
	// scores to pick the experts, but not to weigh them. See Recipe.RouterBiasRate.
	ChoiceBias string
	// Groups, if set, cuts the experts into so many equal groups. A token picks only from the GroupsPerToken
	// groups whose two best scores have the greatest sum.
	Groups, GroupsPerToken int
	// Scale, if set, multiplies the weights, after any normalization.
	Scale float64
}

type router struct {
	RouterOptions
	experts, perToken int
	normalized        bool
	linear            *Linear
	choiceBias        graph.Value
	load              *Tally // nil unless the recipe balances the choice bias
}

func (s *Sequences) router(mixture string, width int, o MixtureOptions) *router {
	s.b.Helper()
	r := &router{RouterOptions: o.Router, experts: o.Experts, perToken: o.PerToken, normalized: o.Normalized}
	if r.limitsGroups() && (r.GroupsPerToken < 1 || o.Experts%r.Groups != 0 || o.Experts/r.Groups < 2 || r.GroupsPerToken*(o.Experts/r.Groups) < o.PerToken) {
		s.b.Fail("mixture %q cannot pick %d of %d experts from %d of %d equal groups of at least two", mixture, o.PerToken, o.Experts, r.GroupsPerToken, r.Groups)
	}
	r.linear = s.Linear(mixture+"."+cmp.Or(r.Name, "gate"), width, o.Experts, LinearOptions{Std: o.Std, Bias: r.Bias, NoFP8: true})
	r.linear.weight.routes = true
	if r.ChoiceBias != "" {
		r.choiceBias = s.Buffer(mixture+"."+r.ChoiceBias, []int{o.Experts}, graph.Init{})
		if frozen := s.frozen != nil && s.frozen(mixture+"."+r.ChoiceBias); s.RouterBiasRate > 0 && !frozen {
			r.load = s.balance(r.choiceBias)
		}
	}
	return r
}

func (r *router) limitsGroups() bool { return r.Groups > 1 && r.GroupsPerToken < r.Groups }

// choose gives each row's f32 scores [rows, experts], and the weights and numbers of its experts [rows, perToken].
func (r *router) choose(x graph.Value) (scores, weights, choices graph.Value) {
	logits := r.linear.Apply(x).Cast(graph.F32)
	if r.Sigmoid {
		scores = logits.Sigmoid()
	} else {
		scores = logits.Softmax(1)
	}
	switch {
	case r.ChoiceBias != "":
		weights, choices = r.pick(scores, scores.Add(r.choiceBias))
	case r.limitsGroups():
		weights, choices = r.pick(scores, scores)
	case r.Sigmoid: // The sigmoids of large logits would tie.
		weights, choices = logits.TopK(r.perToken)
		weights = weights.Sigmoid()
	default:
		weights, choices = scores.TopK(r.perToken)
	}
	if r.normalized {
		total := weights.Sum(1).Reshape(-1, 1)
		if r.Sigmoid {
			total = total.Shift(1e-20) // Every sigmoid may be zero.
		}
		weights = weights.Div(total)
	}
	if cmp.Or(r.Scale, 1) != 1 {
		weights = weights.Scale(r.Scale)
	}
	return scores, weights, choices
}

// pick chooses by rank, within the best groups, and weighs by score.
func (r *router) pick(scores, rank graph.Value) (weights, choices graph.Value) {
	b, rank := scores.Builder(), rank.Detach()
	if r.limitsGroups() {
		size := r.experts / r.Groups
		bestTwo, _ := rank.Reshape(-1, size).TopK(2)
		_, groups := bestTwo.Sum(1).Reshape(-1, r.Groups).TopK(r.GroupsPerToken)
		open := oneHot(groups, r.Groups).Cast(graph.F32).Sum(1).Cast(graph.Bool).Reshape(-1, r.Groups, 1)
		rank = open.Select(rank.Reshape(-1, r.Groups, size), b.Scalar(graph.F32, math.Inf(-1))).Reshape(-1, r.experts)
	}
	_, choices = rank.TopK(r.perToken)
	return oneHot(choices, r.experts).Select(scores.Reshape(-1, 1, r.experts), b.Scalar(graph.F32, 0)).Sum(2), choices
}

// oneHot turns numbers [rows, k] into bools [rows, k, n], each true at its number.
func oneHot(numbers graph.Value, n int) graph.Value {
	return numbers.Reshape(-1, numbers.Shape()[1], 1).Equal(numbers.Builder().Iota(graph.I32, []int{n}, graph.Layout{}, 0))
}
