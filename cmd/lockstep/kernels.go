package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep-ml/lockstep"
)

// kernelsFlag is --kernels. Only the commands that run nothing have it.
type kernelsFlag lockstep.Kernels

var kernelsNames = []string{
	lockstep.LockstepKernels: "lockstep", lockstep.TorchEager: "torch-eager", lockstep.TorchCompile: "torch-compile",
}

func (j *jobFlags) addKernelsFlags(cmd *cobra.Command) {
	cmd.Flags().Var((*kernelsFlag)(&j.kernels), "kernels", "whose kernels run the model: "+strings.Join(kernelsNames, ", "))
	cmd.Flags().BoolVar(&j.torchCuDNN, "torch-cudnn", false, "with PyTorch's kernels, take cuDNN's attention in place of FlashAttention-2")
}

func (k *kernelsFlag) String() string { return kernelsNames[*k] }
func (k *kernelsFlag) Type() string   { return "string" }

func (k *kernelsFlag) Set(name string) error {
	i := slices.Index(kernelsNames, name)
	if i < 0 {
		return fmt.Errorf("choose from %s", strings.Join(kernelsNames, ", "))
	}
	*k = kernelsFlag(i)
	return nil
}

func slowKernelWarnings(e lockstep.Estimate) (warnings []string) {
	for _, k := range e.SlowKernels {
		warnings = append(warnings, fmt.Sprintf("%s runs on the slow kernel %s, which takes %s of the step, because %s",
			k.Op, k.Kernel, percent(k.Seconds, e.StepSeconds), k.Why))
	}
	return warnings
}
