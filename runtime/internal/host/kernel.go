package host

import (
	"unsafe"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A launch is a node with its operands on one rank.
type launch struct {
	*ir.Node
	rank    int
	in, out []tensor
}

// A kernel is a launch that is ready to run.
type kernel func(w *workspace) error

var kernelMakers = map[*ir.Op]func(*launch) kernel{
	ir.MatMul:        byPrecision(matMul[float32], matMul[float64]),
	ir.Attention:     onDense(byPrecision(attention[float32], attention[float64])),
	ir.AttentionGrad: onDense(byPrecision(attentionGrad[float32], attentionGrad[float64])),
	ir.Fold:          byKind(fold[float64], fold[int64]),
	ir.Scatter:       byKind(scatter[float64], scatter[int64]),
	ir.Gather:        plain(gather),
	ir.Permute:       plain(gather),
	ir.SortIDs:       plain(sortIDs),
	ir.AssignSlots:   plain(assignSlots),
	ir.GroupedMatMul: fusedGrouped(byPrecision(groupedMatMul[float32], groupedMatMul[float64])),
	ir.GroupedOuter:  byPrecision(groupedOuter[float32], groupedOuter[float64]),
	ir.Dispatch:      plain(dispatch),
	ir.Combine:       plain(combineRows),
	ir.ChoiceDots:    plain(choiceDots),
	ir.Shard:         plain(shard),
	ir.Iota:          plain(indices),
	ir.Random:        plain(random),
	ir.Norm:          plain(norm),
	ir.NormGrad:      plain(normGrad),
	ir.Rotary:        onDense(plain(rotary)),
	ir.LogitStats:    checkingTargets(logitStats),
	ir.LogitGrad:     plain(logitGrad),
	ir.LogitLoss:     checkingTargets(logitLoss),
	ir.LinearLoss:    linearLoss,
	ir.RotaryMatMul:  rotaryMatMul,
	ir.FusedFold:     fusedFold,
	ir.FindScale:     findScale,
	ir.Quantize:      quantize,
	ir.ScaledMatMul:  plain(scaledMatMul),
	ir.FusedMatMul:   fusedMatMul,
	ir.SquaredNorm:   plain(squaredNorm),

	ir.ThinMatMulGrad: thinMatMulGrad,
}

// kernelMaker is nil for an op that has no kernel.
func kernelMaker(op *ir.Op) func(*launch) kernel {
	switch {
	case op.Class == ir.Elementwise:
		return elementwise
	case op.Custom != nil && op.Custom.Host != nil:
		return custom
	}
	return kernelMakers[op]
}

// A routine is a kernel that cannot fail and has nothing to prepare.
type routine func(l *launch, w *workspace)

func plain(f routine) func(*launch) kernel {
	return func(l *launch) kernel {
		return func(w *workspace) error {
			f(l, w)
			return nil
		}
	}
}

func byPrecision(single, double routine) func(*launch) kernel {
	return func(l *launch) kernel {
		if l.out[0].dtype == ir.F64 {
			return plain(double)(l)
		}
		return plain(single)(l)
	}
}

func byKind(floats, integers routine) func(*launch) kernel {
	return func(l *launch) kernel {
		if l.out[0].dtype.IsFloat() {
			return plain(floats)(l)
		}
		return plain(integers)(l)
	}
}

func custom(l *launch) kernel {
	memory := func(tensors []tensor) [][]byte {
		data := make([][]byte, len(tensors))
		for i, t := range tensors {
			data[i] = t.data
		}
		return data
	}
	return func(*workspace) error { return l.Op.Custom.Host(l.Node, memory(l.in), memory(l.out)) }
}

// A workspace is a stream's temporary memory. It grows to suit the largest launch, and then steps
// allocate no more of it.
type workspace struct {
	memory []byte
	used   int64
}

// reset takes back all that was handed out.
func (w *workspace) reset() { w.used = 0 }

// take hands out n zeros.
func take[T number](w *workspace, n int) []T {
	bytes := aligned(int64(n) * int64(unsafe.Sizeof(T(0))))
	if w.used += bytes; w.used > int64(len(w.memory)) {
		w.memory = alignedMemory(2 * w.used) // what was handed out keeps the old memory alive
	}
	values := element.View[T](w.memory[w.used-bytes : w.used])[:n:n]
	clear(values)
	return values
}
