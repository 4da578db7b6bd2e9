package lockstep

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/torchcost"
)

// Kernels says whose kernels run a model; docs/pytorch-costs.md says how PyTorch's are priced.
type Kernels uint8

// The choices. A program that is compiled for PyTorch's kernels can be estimated, but not opened.
const (
	LockstepKernels Kernels = iota
	// TorchEager is PyTorch without torch.compile, and TorchCompile is PyTorch with it.
	TorchEager
	TorchCompile
)

// withKernels puts the chosen kernels in the target, and disables the passes whose work they would not do.
func (o Options) withKernels(target cost.Target) (Options, cost.Target, error) {
	switch {
	case o.Kernels == LockstepKernels && o.TorchCuDNN:
		return o, target, errors.New("PyTorch's attention can be chosen only with PyTorch's kernels")
	case o.Kernels == LockstepKernels:
		return o, target, nil
	case o.Kernels > TorchCompile:
		return o, target, fmt.Errorf("there is no choice of kernels %d", o.Kernels)
	}
	torch := torchcost.NewFramework(target.GPU, o.Kernels == TorchCompile, o.TorchCuDNN)
	target.Framework = torch
	for _, pass := range Passes() {
		if !torch.Lacks(pass) || slices.Contains(o.DisablePasses, pass) {
			continue
		}
		if slices.Contains(o.ForcePasses, pass) {
			return o, target, fmt.Errorf("pass %s cannot be forced: PyTorch's kernels do nothing like it", pass)
		}
		o.DisablePasses = append(slices.Clip(o.DisablePasses), pass)
	}
	return o, target, nil
}

// kernelAssumptions says what an estimate with PyTorch's kernels rests on.
func (p *Program) kernelAssumptions() []string {
	torch, ok := p.target.Framework.(*torchcost.Framework)
	if !ok {
		return nil
	}
	return torch.Assumptions(p.result.Job)
}

var errUnpricedFP8 = errors.New("PyTorch's kernels are not priced in fp8; use bf16, or Lockstep's kernels")

func (k Kernels) prices(job *ir.Job) bool { return k == LockstepKernels || !job.NeedsFP8() }
