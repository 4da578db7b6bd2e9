package kernels

import (
	_ "embed"
	"fmt"
	"math"
	"math/bits"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

const (
	blockThreads = 256
	warpThreads  = 32
	packBytes    = 16 // the widest access
)

//go:embed prelude.cu
var prelude string

// A Source is one unit of compilation. Equal sources compile alike, and share their long parts.
type Source struct{ prelude, head, body string }

func (s Source) String() string { return s.prelude + s.head + s.body }

// specialize puts the definitions of its parameters before a kernel file.
func specialize(file, format string, parameters ...any) Source {
	return Source{prelude, fmt.Sprintf(format+"\n", parameters...), file}
}

// A TensorMap describes a stack of matrices to Hopper's tensor memory accelerator. The CUDA backend converts it to
// the driver's type of the same name, which explains the fields.
type TensorMap struct {
	Address                  uintptr
	ElementBytes             int64
	Columns, Lines, Matrices int64
	LineBytes, MatrixBytes   int64
	BoxLines                 uint32
}

// A Launch is one call of a kernel.
type Launch struct {
	Source      Source
	Entry       string
	Grid, Block [3]uint32
	SharedBytes int
	// Args has a word for each parameter. Only the last parameter may be a struct, which takes the rest.
	Args []uint64
	// TensorMaps, once encoded, are together the kernel's last argument.
	TensorMaps []TensorMap
	// Awaits is set if the kernel itself waits for the one before it, and so may be launched early.
	Awaits bool
}

func (s Source) launch(entry string, blocks, threads int64, args ...int64) Launch {
	l := Launch{Source: s, Entry: entry, Grid: [3]uint32{uint32(blocks), 1, 1}, Block: [3]uint32{uint32(threads), 1, 1}}
	for _, arg := range args {
		l.Args = append(l.Args, uint64(arg))
	}
	return l
}

// A Target is where the launches run.
type Target struct {
	Rank            int
	Capability      Capability
	Multiprocessors int
	SharedBytes     int // in one multiprocessor
	// Communicates is set if collectives run beside the launches, and need multiprocessors of their own.
	Communicates bool
}

// fullGrid is about as many blocks as the GPU runs at once.
func (t Target) fullGrid() int64 { return 8 * int64(t.Multiprocessors) }

func custom(in *lir.Instr, _ Target) []Launch {
	kernel := in.Node.Op.Custom.CUDA(in.Node)
	l := Source{body: kernel.Source}.launch(kernel.Entry, 0, 0, addresses(in.In, in.Out)...)
	l.Grid, l.Block = kernel.Grid, kernel.Block
	return []Launch{l}
}

func addresses(lists ...[]lir.Operand) []int64 {
	var all []int64
	for _, operands := range lists {
		for _, o := range operands {
			all = append(all, o.Offset)
		}
	}
	return all
}

// vector is a dense run of elements.
func vector(address int64, d ir.DType, count int64) lir.Operand {
	return lir.Operand{Offset: address, DType: d, Shape: []int64{count}, Strides: []int64{1}}
}

// packSize is the most elements, up to an access of the first operand, that divide run and that every
// operand is aligned for. A run of 0 sets no bound.
func packSize(run int64, operands ...lir.Operand) int64 {
	size := min(packBytes/operands[0].DType.Size(), 8)
	for _, o := range operands {
		for run%size != 0 || o.Offset%min(size*o.DType.Size(), packBytes) != 0 {
			size /= 2
		}
	}
	return size
}

// indexType is the narrowest type that counts the elements with room to step past the end.
func indexType(elements int64) string {
	if elements <= math.MaxInt32 {
		return "u32"
	}
	return "u64"
}

// powerOfTwo rounds up to one, within the bounds.
func powerOfTwo(n, least, most int64) int64 { return min(max(1<<bits.Len64(uint64(n-1)), least), most) }

func floatArg(x float64) int64 { return int64(math.Float64bits(x)) }

// flag is a bool as the preprocessor takes it.
func flag(b bool) int {
	if b {
		return 1
	}
	return 0
}
