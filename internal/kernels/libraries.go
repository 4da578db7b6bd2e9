package kernels

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// This file says what cuBLASLt and cuDNN take and need. The CUDA backend makes the calls.

func is16Bit(v *ir.Value) bool { return v.Type.DType.Size() == 2 }

func cublasRefuses(n *ir.Node) string {
	x, out := n.In[0].Local, n.Out[0].Local
	batch, matrix := out[:len(out)-2], out[len(out)-2:]
	if max(ir.Product(batch), slices.Max(matrix), x[len(x)-1]) > math.MaxInt32 {
		return "cuBLASLt takes only sizes below 2^31"
	}
	return ""
}

func cublasFP8Refuses(n *ir.Node) string {
	if out := n.Out[0]; n.In[0].Local[1]%packBytes != 0 || out.Local[1]*out.Type.DType.Size()%packBytes != 0 {
		return "in fp8, cuBLASLt needs rows that are multiples of 16 bytes"
	}
	return cublasRefuses(n)
}

func cublasWorkspace(n *ir.Node) int64 {
	const recommended = 32 << 20 // by the cuBLAS manual, for Hopper and later
	return min(recommended, 4*(n.In[0].Bytes()+n.In[1].Bytes()+n.Out[0].Bytes()))
}

// cudnnRefusesHeads says what neither of cuDNN's forms of attention takes.
func cudnnRefusesHeads(n *ir.Node) string {
	q := n.In[0]
	switch seq, size, valueSize := q.Local[1], q.Local[4], n.In[2].Local[3]; {
	case !is16Bit(q):
		return "cuDNN's attention takes only bf16 and f16"
	case size%8 != 0 || valueSize%8 != 0 || size > 256:
		return "cuDNN's attention needs a head size that is a multiple of 8, up to 256"
	case valueSize != size && max(size, valueSize) > 128 && (size != 192 || valueSize != 128):
		// NVIDIA's Transformer Engine trusts the backward pass with no other such pair.
		return "cuDNN's attention takes keys and values of unequal sizes only up to 128, or of 192 and 128"
	case seq == 1:
		return "cuDNN's attention needs more than one query"
	}
	return ""
}

func cudnnRefuses(n *ir.Node) string {
	a, q := n.Attrs.(ir.AttentionAttrs), n.In[0].Local
	switch refusal := cudnnRefusesHeads(n); {
	case refusal != "":
		return refusal
	case a.Ragged():
		// cuDNN 9.14 accepts a graph that compares segment ids, but its backward pass then gives wrong gradients.
		return "cuDNN's attention takes packed sequences and uneven chunks only from Hopper on, with head sizes that are multiples of 16, " +
			"and their gradient only with values of up to 128"
	case !a.Biased:
		return ""
	case a.Causal && q[1] != n.In[1].Local[1]:
		return "cuDNN's causal attention takes a bias only with as many queries as keys"
	case !slices.Contains([]int64{1, q[2] * q[3]}, ir.Product(n.In[len(n.In)-1].Local[1:3])):
		return "cuDNN's attention takes one bias for all heads, or one for each"
	}
	return ""
}

// hasRaggedAttention leaves out the GPUs on which cuDNN's ragged backward pass needs memory for every slot at its longest.
func hasRaggedAttention(c Capability) bool { return c >= Hopper && c < 120 }

func raggedRefuses(n *ir.Node) string {
	switch {
	case !n.Attrs.(ir.AttentionAttrs).Ragged():
		return "the rows hold neither segments nor chunks"
	case n.In[0].Local[4]%16 != 0 || n.In[2].Local[3]%16 != 0:
		// NVIDIA's cudnn-frontend knows other sizes to be faulty, unless every slot has memory for its longest.
		return "cuDNN's ragged attention needs head sizes that are multiples of 16"
	case n.Op == ir.AttentionGrad && n.In[2].Local[3] > 128:
		// cuDNN 9.14 takes these, but leaves out the later half of each sequence's keys.
		return "cuDNN's ragged backward pass is wrong for values of more than 128"
	}
	return cudnnRefusesHeads(n)
}

// raggedWorkspace adds our own tables to what cuDNN needs, which includes tensor maps for each slot.
func raggedWorkspace(n *ir.Node) int64 {
	const slotBytes = 4 << 10
	r := RaggedAt(n, 0)
	bytes := r.Library + slotBytes*r.Slots*n.In[0].Local[0]
	if n.Op == ir.AttentionGrad {
		return bytes + cudnnGradWorkspace(n)
	}
	return bytes + cudnnBaseWorkspace
}

const cudnnBaseWorkspace = 64 << 10

func cudnnWorkspace(*ir.Node) int64 { return cudnnBaseWorkspace }

// cudnnGradWorkspace lets cuDNN sum dq in f32, keep dk and dv for each query head, and keep one f32 for each row.
func cudnnGradWorkspace(n *ir.Node) int64 {
	q, k, v, stats := n.In[0], n.In[1], n.In[2], n.In[4]
	bytes := 4*q.Elements() + 2*stats.Bytes() + cudnnBaseWorkspace
	if group := q.Local[3]; group > 1 {
		bytes += (k.Bytes() + v.Bytes()) * group
	}
	return bytes
}
