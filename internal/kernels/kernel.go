// Package kernels is the table of GPU kernels, and their sources. It needs no GPU.
//
// A row of the table says which ops a kernel covers, which GPUs, dtypes, sizes and strides it takes, how
// much workspace it needs, what it costs and how it is launched. Lowering calls Select and names the row in
// the Program, the simulator prices that row, and the CUDA backend launches it. For example, attention in
// bf16 with heads of 128 selects cudnn_attention. With heads of 512, which cuDNN refuses, it selects
// plain_attention, and the estimate shows what that costs.
//
// Wherever a generator takes a lir.Operand or a lir.Span, its Offset is a device address.
package kernels

import (
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A Kernel is one row of the table. The zero value of each field is the commonest case.
type Kernel struct {
	ID   lir.KernelID
	Name string
	Ops  []*ir.Op

	// RunsOn is nil if any GPU will do.
	RunsOn func(Capability) bool
	// Refuses says in a user's words why the kernel cannot run the node, or returns "" if it can.
	Refuses func(n *ir.Node) string
	// Reads describes the leading operands, ReadsOthers the rest, and Writes the results.
	Reads               []Access
	ReadsOthers, Writes Access
	// Alignment must divide the address of every operand and result.
	Alignment int64

	// Workspace depends on shapes alone, so that every backend and every rank gets the same arena.
	Workspace func(n *ir.Node) int64
	// SharesWorkspace has all such launches of a stream use one buffer.
	SharesWorkspace bool

	Price Price
	// Fallback marks a kernel that is many times slower than those above it, so that an estimate warns of it.
	Fallback bool

	// A kernel is either a Library's, or one whose source and arguments Generate writes.
	Library  Library
	Generate func(*lir.Instr, Target) []Launch
}

// A Capability is CUDA's compute capability, such as 90 for 9.0.
type Capability int

// The generations that kernels ask for.
const (
	Ampere Capability = 80
	// Ada is the first with 8-bit floats.
	Ada    Capability = 89
	Hopper Capability = 90
)

// A Library is one of NVIDIA's, which the CUDA backend calls.
type Library uint8

// The libraries.
const (
	CuBLASLt Library = iota + 1
	CuDNN
)

// A Price places a kernel in the cost model.
type Price struct {
	Class Class
	// Efficiency is the kernel's rate of arithmetic as a share of its class's. Zero stands for 1.
	Efficiency float64
}

// A Class is a set of kernels that one set of a hardware profile's figures describes.
type Class uint8

// The classes.
const (
	Reduction           Class = iota // bound by memory, with threads that combine results or look rows up
	Stream                           // bound by memory, with every element on its own
	MatMul                           // a library's matmul, on the tensor cores if it is in 16 bits
	HopperMatMul                     // a matmul on our main loop for Hopper, with an epilogue
	GroupedMatMul                    // our products on the tensor cores with Ampere's instructions, such as the experts'
	HopperGroupedMatMul              // the same on our main loop for Hopper, which keeps up with the library's
	Attention                        // fused attention on the tensor cores
	AttentionGrad                    // its backward pass
	Scalar                           // arithmetic without the tensor cores
	Declared                         // a user's kernel, priced by the flops and bytes that its op declares
)

// WorkspaceBytes is the working memory that the kernel needs for the node.
func (k *Kernel) WorkspaceBytes(n *ir.Node) int64 {
	if k.Workspace == nil {
		return 0
	}
	return k.Workspace(n)
}
