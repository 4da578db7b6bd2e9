package nn

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
)

// AdamW is Adam with decoupled weight decay, as in PyTorch. Give every field.
type AdamW struct{ Beta1, Beta2, Eps float64 }

// DefaultAdamW is how large language models are usually trained: betas 0.9 and 0.95, and eps 1e-8.
func DefaultAdamW() AdamW { return AdamW{0.9, 0.95, 1e-8} }

func isFraction(x float64) bool { return x >= 0 && float32(x) < 1 }

func (a AdamW) validate() error {
	if !isFraction(a.Beta1) || !isFraction(a.Beta2) {
		return fmt.Errorf("AdamW's betas are %v and %v; each must be at least 0 and below 1", a.Beta1, a.Beta2)
	}
	if !(float32(a.Eps) > 0 && a.Eps < math.MaxFloat32) {
		return fmt.Errorf("AdamW's eps is %v; it must be a positive f32", a.Eps)
	}
	return nil
}

// Step traces the update. Its states are "adamw.updates", and "adamw.mean" and "adamw.square" for each parameter.
func (a AdamW) Step(u *Update) error {
	if err := a.validate(); err != nil {
		return err
	}
	number := func(x float64) graph.Value { return u.Builder.Scalar(graph.F32, x) }
	t := u.Count("adamw.updates")
	kept := number(1).Sub(u.Rate.Mul(u.Decay))
	stepSize := u.Rate.Div(number(1).Sub(number(a.Beta1).Pow(t)))
	spread := number(1).Div(number(1).Sub(number(a.Beta2).Pow(t)).Sqrt())
	u.Elementwise([]string{"adamw.mean", "adamw.square"}, func(e *Element) {
		mean := e.State[0].Scale(a.Beta1).Add(e.Grad.Scale(complement(a.Beta1)))
		square := e.State[1].Scale(a.Beta2).Add(e.Grad.Mul(e.Grad).Scale(complement(a.Beta2)))
		if e.Decays {
			e.Weight = e.Weight.Mul(kept)
		}
		e.Weight = e.Weight.Sub(mean.Mul(stepSize).Div(square.Sqrt().Mul(spread).Shift(a.Eps)))
		e.State[0], e.State[1] = mean, square
	})
	return nil
}

// complement is 1-x as it would be in decimal, so that a graph's text says 0.1 and not 0.09999999999999998.
func complement(x float64) float64 { return math.Round((1-x)*1e15) / 1e15 }

// SGD is gradient descent as in PyTorch: weight decay is added to the clipped gradient, and with
// Momentum the step follows velocity = Momentum × velocity + gradient. Without, it keeps no state.
type SGD struct{ Momentum float64 }

func (s SGD) validate() error {
	if !isFraction(s.Momentum) {
		return fmt.Errorf("SGD's momentum is %v; it must be at least 0 and below 1", s.Momentum)
	}
	return nil
}

// Step traces the update. With Momentum, each parameter has the state "sgd.velocity".
func (s SGD) Step(u *Update) error {
	if err := s.validate(); err != nil {
		return err
	}
	var kinds []string
	if s.Momentum != 0 {
		kinds = []string{"sgd.velocity"}
	}
	u.Elementwise(kinds, func(e *Element) {
		direction := e.Grad
		if e.Decays {
			direction = direction.Add(e.Weight.Mul(u.Decay))
		}
		if s.Momentum != 0 {
			direction = e.State[0].Scale(s.Momentum).Add(direction)
			e.State[0] = direction
		}
		e.Weight = e.Weight.Sub(direction.Mul(u.Rate))
	})
	return nil
}
