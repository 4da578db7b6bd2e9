package lower

import (
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
)

// partAlignment keeps the widest accesses open to the kernel that writes a part.
const partAlignment = 16

// allocateParts has the operands of each concatenation written straight into its result, where their
// kernels can. A part that is not dense there must have no other reader.
func (m *memory) allocateParts() {
	m.partAt = make([]int64, m.graph.Values)
	reads := make([]int32, m.graph.Values)
	for _, n := range m.graph.Nodes {
		for i := 0; n.Op.Class != ir.View && i < len(n.In); i++ {
			reads[n.In[i].Base().ID]++
		}
	}
	for _, n := range m.graph.Nodes {
		if n.Op != ir.Concat || m.bufferOf[n.Out[0].ID] != nil {
			continue
		}
		whole, dim, next := n.Out[0], n.Attrs.(ir.ConcatAttrs).Dim, int64(0)
		strides := m.views[whole.ID].strides
		for _, v := range n.In {
			base, offset := v.Base(), next
			next += v.Local[dim] * strides[dim] * v.Type.DType.Size()
			own, ok := kernels.CanWrite(v, strides)
			if !ok || m.bufferOf[base.ID] != nil || base.Node.Section != n.Section || base.Node.Once != n.Once || offset%partAlignment != 0 ||
				!ir.IsDense(base.Local, own) && reads[base.ID] > 1 {
				continue
			}
			if m.bufferOf[whole.ID] == nil {
				m.bufferOf[whole.ID] = m.newBuffer(n, whole, whole.Bytes())
			}
			b := m.bufferOf[whole.ID]
			b.joined, b.first = true, min(b.first, base.Node.ID)
			m.bufferOf[base.ID], m.partAt[base.ID], m.views[base.ID].strides = b, offset, own
		}
	}
}
