package kernels

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// An Access is the strides with which a kernel can read or write a tensor.
type Access uint8

// The kinds of access. Each includes Dense.
const (
	Dense       Access = iota
	AnyStrides         // whatever a view can express
	Matrices           // as a BLAS library takes them; see ir.AsMatrix
	TokenRows          // dense tokens that lie evenly apart; see ir.Pitch
	MatrixRows         // a matrix whose rows are dense, and a multiple of 8 elements apart
	LastDense          // any strides but the last, which is 1
	MatrixLines        // MatrixRows, or the transpose of such a matrix
)

func (a Access) allows(shape, strides []int64) (ok bool) {
	switch a {
	case AnyStrides:
		ok = true
	case Matrices:
		_, ok = ir.AsMatrix(shape, strides)
	case TokenRows:
		_, ok = ir.Pitch(shape, strides)
	case MatrixRows:
		ok = ir.IsDense(shape, strides) || len(shape) == 2 && strides[1] == 1 && strides[0]%8 == 0
	case LastDense:
		ok = strides[len(strides)-1] == 1
	case MatrixLines:
		m, isMatrix := ir.AsMatrix(shape, strides)
		ok = ir.IsDense(shape, strides) || isMatrix && max(m.Row, m.Column)%8 == 0
	case Dense:
		ok = ir.IsDense(shape, strides)
	}
	return ok
}

func (k *Kernel) reads(n *ir.Node, operand int) Access {
	if (n.Op == ir.FusedMatMul || n.Op == ir.RotaryMatMul) && operand < len(n.Factors()) {
		operand %= 2
	}
	if operand < len(k.Reads) {
		return k.Reads[operand]
	}
	return k.ReadsOthers
}

// allAllow asks every kernel that takes the node on some GPU, because any of them may be the one that
// runs. A collective has none, and needs dense memory.
func allAllow(n *ir.Node, shape, strides []int64, access func(*Kernel) Access) bool {
	rows := rowsOf(n.Op)
	if len(rows) == 0 {
		return ir.IsDense(shape, strides)
	}
	return !slices.ContainsFunc(rows, func(k *Kernel) bool {
		return !access(k).allows(shape, strides) && k.refusal(n) == ""
	})
}

// CanRead reports whether the node can take an operand with these strides, with no copy before it.
func CanRead(n *ir.Node, operand int, strides []int64) bool {
	if n.Op.Class == ir.View {
		_, _, ok := n.Op.Strides(n, strides)
		return ok
	}
	return allAllow(n, n.In[operand].Local, strides, func(k *Kernel) Access { return k.reads(n, operand) })
}

// CanWrite reports whether the kernel behind v can put it in memory with the given strides, and gives the
// strides with which it must write v's base.
func CanWrite(v *ir.Value, strides []int64) ([]int64, bool) {
	for w := v; w.Node.Op.Class == ir.View; w = w.Node.In[0] {
		if op := w.Node.Op; op != ir.Reshape && op != ir.Relabel && op != ir.Detach {
			return nil, false
		}
	}
	base := v.Base()
	n := base.Node
	own, ok := ir.ReshapeStrides(v.Local, strides, base.Local)
	if !ok || !n.Launches() || n.Accumulates() || n.Op == ir.Concat {
		return nil, false
	}
	return own, allAllow(n, base.Local, own, func(k *Kernel) Access { return k.Writes })
}
