package main

import (
	"errors"
	"fmt"
	"math"

	"github.com/spf13/pflag"

	"github.com/lockstep-ml/lockstep/nn"
)

const defaultMomentum = 0.9

// optimizerFlags are part of a job, since they change its program and its memory.
type optimizerFlags struct {
	flags *pflag.FlagSet
	name  string
	adamW nn.AdamW
	sgd   nn.SGD
}

func (o *optimizerFlags) add(f *pflag.FlagSet) {
	o.flags = f
	usual := nn.DefaultAdamW()
	f.StringVar(&o.name, "optimizer", "adamw", "adamw or sgd")
	f.Float64Var(&o.adamW.Beta1, "beta1", usual.Beta1, "AdamW's decay of the mean gradient")
	f.Float64Var(&o.adamW.Beta2, "beta2", usual.Beta2, "AdamW's decay of the mean square")
	f.Float64Var(&o.adamW.Eps, "eps", usual.Eps, "what AdamW adds to its denominator")
	f.Float64Var(&o.sgd.Momentum, "momentum", defaultMomentum, "SGD's momentum")
}

func (o *optimizerFlags) choice() (nn.Optimizer, error) {
	chosen, err := choose("optimizer", o.name, map[string]nn.Optimizer{"adamw": o.adamW, "sgd": o.sgd})
	others := []string{"momentum"}
	if _, ok := chosen.(nn.SGD); ok {
		others = []string{"beta1", "beta2", "eps"}
	}
	for _, flag := range others {
		if err == nil && o.flags.Changed(flag) {
			err = fmt.Errorf("--%s does not apply to --optimizer %s", flag, o.name)
		}
	}
	return chosen, err
}

// A rateShape says whether the rate falls after the warm-up, whether in a straight line, and whether only near the end.
type rateShape struct{ falls, linear, waits bool }

var rateShapes = map[string]rateShape{
	"constant": {}, "cosine": {falls: true}, "linear": {falls: true, linear: true}, "wsd": {falls: true, linear: true, waits: true},
}

// rateFlags schedule the learning rate.
type rateFlags struct {
	nn.Rate  // as settled
	given    nn.Rate
	schedule string
}

func (r *rateFlags) add(f *pflag.FlagSet) {
	f.Float64Var(&r.given.Peak, "lr", defaultRate, "the learning rate, or its peak")
	f.Int64Var(&r.given.Warmup, "warmup", 0, "the steps in which the rate rises to --lr")
	f.StringVar(&r.schedule, "lr-schedule", "constant", "the rate after the warm-up: constant, or down to --min-lr by cosine, linear or wsd (constant, then linear)")
	f.Float64Var(&r.given.Min, "min-lr", 0, "the rate at which the schedule ends")
	f.Int64Var(&r.given.End, "lr-end", 0, "the step at which the schedule ends (default --steps)")
	f.Int64Var(&r.given.Decay, "lr-decay", 0, "with wsd, the last steps, in which the rate falls (default a tenth of them)")
}

// settle checks the flags, and ends a schedule with the run unless they say otherwise.
func (r *rateFlags) settle(steps int64) error {
	r.Rate = r.given
	shape, err := choose("lr-schedule", r.schedule, rateShapes)
	switch {
	case err != nil:
		return err
	case !(r.Peak >= 0 && r.Peak <= math.MaxFloat32):
		return fmt.Errorf("--lr is %v; it must be a finite f32, and not negative", r.Peak)
	case !(r.Min >= 0 && r.Min <= r.Peak):
		return fmt.Errorf("--min-lr is %v; it must be from 0 to --lr", r.Min)
	case r.Warmup < 0 || r.End < 0 || r.Decay < 0:
		return errors.New("--warmup, --lr-end and --lr-decay must not be negative")
	case !shape.falls && (r.Min > 0 || r.End > 0):
		return errors.New("--min-lr and --lr-end need --lr-schedule cosine, linear or wsd")
	case !shape.waits && r.Decay > 0:
		return errors.New("--lr-decay needs --lr-schedule wsd")
	case r.End > 0 && r.End < r.Warmup:
		return errors.New("--lr-end must not come before the end of --warmup")
	case shape.falls && r.End == 0:
		r.End = steps
	}
	if shape.waits && r.Decay == 0 {
		r.Decay = (r.End + 9) / 10
	}
	r.Linear = shape.linear
	return nil
}
