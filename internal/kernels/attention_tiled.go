package kernels

import (
	_ "embed"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed attention_tiled.cu
var tiledAttentionFile string

// tiledRows is the queries or keys of a block.
const tiledRows = 64

func tiledAttentionRefuses(n *ir.Node) string {
	switch size, valueSize := n.In[0].Local[4], n.In[2].Local[3]; {
	case !is16Bit(n.In[0]):
		return "attention on the tensor cores takes only bf16 and f16"
	case size%8 != 0 || valueSize%8 != 0 || max(size, valueSize) > 256:
		return "attention on the tensor cores needs head sizes that are multiples of 8, up to 256"
	}
	return ""
}

// startsOnPacks reports whether every token is aligned. One that is cut from a row of an odd width is not.
func startsOnPacks(in *lir.Instr) bool {
	return !slices.ContainsFunc(attentionPitches(in), func(pitch int64) bool { return 2*pitch%packBytes != 0 })
}

func tiledAttention(in *lir.Instr, t Target) []Launch {
	if !startsOnPacks(in) {
		return attention(in, t)
	}
	return []Launch{tiledPass(in, t, "attention", in.Out[0], 0, 0, sinksAddress(in), in.Out[1].Offset, 0)}
}

func tiledAttentionGrad(in *lir.Instr, t Target) (launches []Launch) {
	if !startsOnPacks(in) {
		return attentionGrad(in, t)
	}
	for i, entry := range []string{"query_grad", "key_grad", "value_grad"} {
		launches = append(launches, tiledPass(in, t, entry, in.Out[i], in.In[3].Offset, in.In[5].Offset, 0, in.In[4].Offset, in.Scratch.Offset))
	}
	return launches
}

// tiledPass makes one result. The pointers are the fields of Operands from outs to deltas.
func tiledPass(in *lir.Instr, t Target, entry string, result lir.Operand, pointers ...int64) Launch {
	size, valueSize, step := in.In[0].Shape[4], in.In[2].Shape[3], int64(64)
	if max(size, valueSize) > 128 {
		step = 32 // So the widest heads just fit in 99 KiB, which every GPU since Ampere has.
	}
	blocks := ir.Product(result.Shape[2:len(result.Shape)-1]) * ir.CeilDiv(result.Shape[1], tiledRows)
	args := slices.Concat(addresses(in.In[:3]), pointers, []int64{result.Offset, Pitch(result)}, attentionProblem(in, t, blocks, leftovers{}))
	source := attentionSource(in, mmaFile+tiledAttentionFile, fmt.Sprintf("using B = T; constexpr int STEP = %d;", step))
	l := source.launch(entry, result.Shape[0]*blocks, attentionThreads, args...)
	lineBytes := func(size int64) int64 { return 32*ir.CeilDiv(size, 16) + 16 }
	l.SharedBytes = int((tiledRows + step) * (lineBytes(size) + lineBytes(valueSize)))
	return l
}
