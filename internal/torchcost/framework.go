package torchcost

import (
	"encoding/binary"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

// A Framework prices the nodes of a Lockstep graph as the kernels that PyTorch would run for them. It is safe
// for concurrent use.
type Framework struct {
	gpu              cost.GPU
	compiled         bool
	attentionBackend string
	// priced holds a perf.Work for each key that has been asked for, since layers repeat.
	priced sync.Map
}

// NewFramework returns PyTorch on a GPU: eager or with the model under torch.compile, and with FlashAttention-2
// or cuDNN's attention.
func NewFramework(gpu cost.GPU, compiled, cudnn bool) *Framework {
	f := &Framework{gpu: gpu, compiled: compiled, attentionBackend: "flash"}
	if cudnn {
		f.attentionBackend = "cudnn"
	}
	return f
}

// Lacks reports whether the named pass does something that this PyTorch would not.
func (f *Framework) Lacks(pass string) bool {
	switch pass {
	case "pad", "merge-matmul", "fuse-experts", "fuse-matmul", "sum-in-place", "hoist":
		return true
	case "fuse", "split-matmul":
		return !f.compiled
	}
	return false
}

// Assumptions says what the prices of a job rest on.
func (f *Framework) Assumptions(job *ir.Job) []string {
	attention := "PyTorch's attention is cuDNN's"
	if f.attentionBackend == "flash" {
		attention = "PyTorch's attention is FlashAttention-2; on an H200, PyTorch 2.11 picks cuDNN's, which is nearly twice as fast"
	}
	if slices.ContainsFunc(job.Programs, func(g *ir.Graph) bool { return slices.ContainsFunc(g.Nodes, beyondFusedAttention) }) {
		attention += "; it has no soft cap and no sinks, so this model's are taken to cost nothing"
	}
	return []string{Assumption(f.gpu), attention, "PyTorch overlaps its collectives and packs its memory as well as Lockstep does"}
}

func beyondFusedAttention(n *ir.Node) bool {
	attrs, ok := n.Attrs.(ir.AttentionAttrs)
	return ok && (attrs.SoftCap != 0 || attrs.Sinks)
}

// usualLoad is about that of a language model's step in PyTorch.
var usualLoad = load{tensor: 0.55, memory: 0.4, total: 1}

// Work implements perf.Framework.
func (f *Framework) Work(n *ir.Node) perf.Work {
	key := keyOf(n)
	if work, ok := f.priced.Load(key); ok {
		return work.(perf.Work)
	}
	m, t := measured(), translation{Framework: f, node: n}
	t.translate()
	work := perf.Work{Workspace: int64(t.workspace)}
	for _, call := range t.calls {
		timing := m.time(call.kernel)
		seconds := call.times * m.on(&f.gpu, &timing, m.clockCorrection(usualLoad))
		if timing.usesTensorCores() {
			work.Arithmetic += seconds
			work.Workspace = max(work.Workspace, int64(timing.workspace))
		} else {
			work.Other += seconds
		}
		work.Bytes += call.times * timing.bytes
		work.Host += call.host
	}
	f.priced.Store(key, work)
	return work
}

// keyOf is equal for nodes that translate alike.
func keyOf(n *ir.Node) string {
	key := n.AppendAttrs(append([]byte(n.Op.Name), byte(n.Phase)))
	for _, v := range slices.Concat(n.In, n.Out) {
		key = append(append(key, byte(v.Type.DType), byte(len(v.Local))), v.Base().Node.Op.Name...)
		key = binary.AppendVarint(key, v.Base().Elements())
		for _, size := range v.Local {
			key = binary.AppendVarint(key, size)
		}
	}
	return string(binary.AppendVarint(key, int64(n.Flops())))
}
