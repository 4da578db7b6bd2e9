package kernels

import (
	_ "embed"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed publish.cu
	publishFile string
	//go:embed standin.cu
	standInFile string
)

const (
	standInThreads = 640
	// standInFills keeps a launch's arguments within the 4 KiB that every driver allows.
	standInFills = 80
	fillWords    = 6
)

// Publish adds one to a 64-bit count on the device, and copies it to host-mapped memory.
func Publish(count, onHost uintptr) Launch {
	return Source{prelude: prelude, body: publishFile}.launch("publish", 1, 1, int64(count), int64(onHost))
}

// StandIn imitates a collective that takes the given time on that many multiprocessors. It fills each
// result from an operand of the same dtype. If there is none, as for a receive, floats get noise and the rest zeros.
func StandIn(in *lir.Instr, duration time.Duration, multiprocessors int, t Target) []Launch {
	var fills []int64
	for i, out := range in.Out {
		var from lir.Span
		if i < len(in.In) && in.In[i].DType == out.DType {
			from = in.In[i].Span()
		} else if j := slices.IndexFunc(in.In, func(o lir.Operand) bool { return o.DType == out.DType }); j >= 0 {
			from = in.In[j].Span()
		}
		fixed, random := noiseBits(out.DType)
		fills = append(fills, from.Offset, from.Bytes, out.Offset, out.Span().Bytes, fixed, random)
	}

	source := specialize(standInFile, "constexpr int THREADS = %d, MAX_FILLS = %d;", standInThreads, standInFills)
	launches := make([]Launch, 1+max(len(in.Out)-1, 0)/standInFills)
	for i := range launches {
		table := make([]int64, standInFills*fillWords)
		count := copy(table, fills[i*len(table):]) / fillWords
		args := append([]int64{max(duration.Nanoseconds(), 0) / int64(len(launches)), int64(count)}, table...)
		launches[i] = source.launch("stand_in", int64(multiprocessors), standInThreads, args...)
		// With over half the shared memory, a block keeps out its siblings and a large matmul's blocks.
		launches[i].SharedBytes = t.SharedBytes/2 + 1024
	}
	return launches
}

// noiseBits says which bits of a word are set, and which are random, in floats of either sign from 1/8 up to 2. A stage
// that received zeros would multiply little else, and so draw less power and run faster than it does in training.
func noiseBits(d ir.DType) (fixed, random int64) {
	if !d.IsFloat() {
		return 0, 0
	}
	word := func(x float64) int64 {
		return element.View[int64](element.Encode(d, slices.Repeat([]float64{x}, int(8/d.Size()))))[0]
	}
	signs := word(1) ^ word(-1)
	lowest := int64(uint64(signs) >> (8*d.Size() - 1))
	// In every format those magnitudes are all the mantissas, under all four values of the exponent's two low bits.
	return word(0.125), signs | (word(2) - word(0.125) - lowest)
}
