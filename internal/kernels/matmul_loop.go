package kernels

import (
	_ "embed"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed hopper.cu
	hopperFile string
	//go:embed matmul_loop.cu
	matMulLoopFile string
)

// The tile of the matmul loop for Hopper, and how much of the inner dimension it takes at a time in 16 bits.
// A dense product's last step takes only the slices that hold anything.
const LoopTileRows, LoopTileColumns, LoopStep, LoopSlice = 128, 256, panelEdge, 16

const (
	loopThreads = 3 * 128
	loopShared  = 227 << 10
	// panelEdge is the lines of a panel, and the 16-bit elements of a line.
	panelEdge = 64
	// A block that retires does so after shiftSteps steps of stepFlops, which take about 0.2 ms.
	shiftSteps, stepFlops = 256, 2 * LoopTileRows * LoopTileColumns * panelEdge
	// counterBytes is the start of the workspace, where the tiles are counted.
	counterBytes = packBytes
)

// A loop is a kernel that is built on matmul_loop.cu.
type loop struct {
	file, entry, head string
	cluster           int64 // blocks
	// yielded is the share of the multiprocessors that are offered to collectives now and then, which costs each a few percent.
	yielded float64
	// If the clusters' tiles are all alike, tiles counts them. They are taken in lines of so many, which share a part of one factor.
	tiles, line int64
	arguments   []int64 // those before the counter
	// The last parameter is a struct of these two.
	beforeFactors []int64
	factors       []TensorMap
}

func tileCounterWorkspace(*ir.Node) int64 { return counterBytes }

func (k loop) source() Source {
	return specialize(hopperFile+matMulLoopFile+k.file, "%sconstexpr int CLUSTER = %d, SHARED_BYTES = %d, SHIFT_STEPS = %d;",
		k.head, k.cluster, loopShared, shiftSteps)
}

func (k loop) launches(in *lir.Instr, t Target) []Launch {
	atOnce := int64(t.Multiprocessors) / k.cluster
	var retiring int64
	if t.Communicates {
		retiring = int64(k.yielded*in.Node.Flops()/(shiftSteps*stepFlops)) / k.cluster
	} else if k.tiles > 0 {
		// A wave that ends within a line reads that line's part twice, so it is made of whole lines if that adds no wave.
		waves := ir.CeilDiv(k.tiles, atOnce)
		atOnce = min(atOnce, ir.CeilDiv(k.tiles, waves*k.line)*k.line)
	}
	l := k.source().launch(k.entry, (atOnce+retiring)*k.cluster, loopThreads,
		slices.Concat(k.arguments, []int64{in.Scratch.Offset, retiring, int64(k.yielded * float64(atOnce))}, k.beforeFactors)...)
	l.SharedBytes, l.TensorMaps = loopShared, k.factors
	return []Launch{Zero(vector(in.Scratch.Offset, ir.I32, 1), t), l}
}
