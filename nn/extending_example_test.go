package nn_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strings"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// Lion moves each weight by the sign of its momentum (Chen et al., 2023).
type Lion struct{ Beta1, Beta2 float64 }

func (l Lion) Step(u *nn.Update) error {
	for _, p := range u.Params {
		grad, momentum, weight := p.Grad(), p.State("lion.momentum"), p.Weight
		if p.Decays {
			weight = weight.Sub(weight.Mul(u.Rate.Mul(u.Decay)))
		}
		direction := sign(momentum.Scale(l.Beta1).Add(grad.Scale(1 - l.Beta1)))
		u.Set(p.Weight, weight.Sub(direction.Mul(u.Rate)))
		u.Set(momentum, momentum.Scale(l.Beta2).Add(grad.Scale(1-l.Beta2)))
	}
	return nil
}

func sign(x graph.Value) graph.Value {
	zero := x.Builder().Scalar(graph.F32, 0)
	return x.Greater(zero).Cast(graph.F32).Sub(x.Less(zero).Cast(graph.F32))
}

// centred subtracts the batch's mean in training, and otherwise a running mean.
func centred(net *nn.Net, name string, width int) nn.Layer {
	running, means := net.Buffer(name, []int{width}, graph.Init{}), net.Tally(graph.F32, width)
	net.UpdateBuffer(running, func() graph.Value { return running.Scale(0.9).Add(means.Mean().Scale(0.1)) })
	return nn.LayerFunc(func(x graph.Value) graph.Value {
		if !net.Training() {
			return x.Sub(running.Cast(x.DType()))
		}
		means.Add(x.Mean(0))
		return x.Sub(x.Mean(0))
	})
}

// A built-in model in a pipeline, with an optimizer, a layer, a loss and a metric of your own.
func ExampleModel_Extended() {
	model, err := nn.Open("tiny")
	exitOn(err)
	model = model.Extended(func(s *nn.Sequences, d *nn.Decoder) {
		d.Norm = nn.Chain{d.Norm, centred(s.Net, "final_mean", 128)}
		plain := s.Metric("cross_entropy")
		d.Loss = func(logits, targets graph.Value) graph.Value {
			losses := logits.CrossEntropyByRow(targets, graph.IgnoredTarget)
			plain.Add(losses.Mean())
			return losses.Add(logits.Cast(graph.F32).SumSquares(1).Scale(1e-4))
		}
	})
	groups := nn.Groups{
		{Match: func(name string, _ []int) bool { return strings.HasPrefix(name, "model.embed") }, RateInput: "embedding_rate"},
		{Optimizer: Lion{0.9, 0.99}},
	}
	job, err := model.Trace(nn.Step{Mesh: graph.Mesh{{Name: "pp", Size: 2}}, Batch: 2, Seq: 4, Recipe: nn.Recipe{Optimizer: groups}})
	exitOn(err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	exitOn(err)
	s, err := program.Open(context.Background(), lockstep.RunOptions{})
	exitOn(err)
	defer s.Close()

	ids := func(ids ...int32) tensor.Tensor {
		return tensor.New(tensor.WithShape(2, 1, 4), tensor.WithBacking(ids))
	}
	exitOn(errors.Join(
		s.Set(nn.Tokens, ids(0, 1, 2, 3, 4, 5, 6, 7)), s.Set(nn.Targets, ids(1, 2, 3, 4, 5, 6, 7, 8)),
		s.SetFloat("embedding_rate", 1e-2), s.SetFloat(nn.LearningRate, 3e-3), s.SetFloat(nn.WeightDecay, 0.1), s.SetFloat(nn.Clip, 1),
	))
	entropies := make([]float64, 5)
	for i := range entropies {
		exitOn(s.Step(context.Background()))
		entropies[i], err = s.GetFloat("cross_entropy")
		exitOn(err)
	}
	fmt.Println("the cross-entropy has fallen:", entropies[4] < entropies[0]-1)
	// Output: the cross-entropy has fallen: true
}

func exitOn(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
