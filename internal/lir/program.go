// Package lir is the low-level IR: the Program that lowering makes, and that the check, the simulator
// and the backends all read. A Program is flat lists of launches and events on named streams, with
// every operand at a fixed offset in one arena.
package lir

import "github.com/lockstep-ml/lockstep/internal/ir"

// Alignment divides the offset of every buffer. A view may start anywhere inside one.
const Alignment = 256

// MaxStreams bounds the streams of one program.
const MaxStreams = 64

// ComputeStream is the index of the stream on which a step begins and ends.
const ComputeStream = 0

// A Plan is a compiled job. The plan that is checked, priced and run is one object.
type Plan struct {
	Job      *ir.Job    // as scheduled
	Programs []*Program // indexed like Job.Programs
	// Checked says that the plan has passed the check, which need not be repeated before it runs.
	Checked bool
	// Foreign says that it was compiled for another framework's kernels, so it can only be estimated.
	Foreign bool
	// Roomier, unless nil, gives the plans that take over when routing overflows this one's exchanges, the
	// smallest first. They are checked, and they fit its arenas. See Link.
	Roomier func() ([]*Plan, error)
}

// ProgramOf is the program that a rank runs, as backends take it: no call has Slots, so every address
// in a block is final. What runs on shapes alone reads Programs, which need no block for each slot.
func (p *Plan) ProgramOf(rank int) *Program {
	program := p.Programs[p.Job.ProgramOf(rank)]
	if program.binding != nil {
		return program.binding()
	}
	return program
}

// PeakBytes is the largest arena of any rank.
func (p *Plan) PeakBytes() (bytes int64) {
	for _, program := range p.Programs {
		bytes = max(bytes, program.ArenaBytes)
	}
	return bytes
}

// WorkingBytes is the most that any rank needs beside its states.
func (p *Plan) WorkingBytes() (bytes int64) {
	for _, program := range p.Programs {
		_, loans := program.Borrow(program)
		bytes = max(bytes, program.ArenaBytes-loans.Saved())
	}
	return bytes
}

// A Program is all that one rank does.
type Program struct {
	// Streams are named: "compute", "comm " and a group, or what the graph pinned nodes to.
	Streams []string
	// Groups are the communicators. Two that have the same members, as a rank sees them, are one.
	// All of a job's transfers share the group of the ranks that have any.
	Groups []ir.Group
	Events int

	Blocks []Block
	// Init is called once, on a zeroed arena that holds Constants and the key. Schedule is a step.
	Init, Schedule []Call
	// Prepare has the nodes that run Once. It is called before a step if state may have been set since its last call.
	Prepare []Call

	ArenaBytes int64
	Tensors    []Tensor
	Constants  []Constant
	Key        Span // of the i64 that ir.Key reads
	// Peak lists what the arena holds when it is fullest.
	Peak []Resident

	binding func() *Program // nil unless calls have Slots, or the plan is linked
	roomier []Variant
}

// A Resident is a buffer, known by the node that first writes or names it.
type Resident struct {
	Node  *ir.Node
	Value *ir.Value // nil for a launch's scratch
	Bytes int64
}

// A Call runs a block a number of times.
type Call struct {
	Block int
	Times int64
	// Slots are where the block's Slots lie in this call. They overlap nothing else that it touches.
	Slots []int64
}

// A Block is a list of instructions in launch order. Every other stream in it first waits for the
// compute stream and is last waited for by it, so calls never overlap and a block can be captured
// as a CUDA graph.
type Block struct {
	Name   string
	Instrs []Instr
	// Slots hold what a pipeline keeps for one micro-batch, as the block's first call has them.
	Slots []Span
}

// A Kind is a kind of instruction.
type Kind uint8

// The kinds.
const (
	Launch      Kind = iota // run Node's kernel
	Communicate             // run Node's collective on Groups[Group]
	Record                  // mark Event as reached; once in a block, before any Wait for it
	Wait                    // hold the stream until Event is reached
)

// A KernelID names a row of the table in package kernels.
type KernelID uint8

// An Instr is one instruction on one stream.
type Instr struct {
	Kind Kind
	// Kernel is what a launch runs on a GPU.
	Kernel KernelID
	Stream int
	Event  int
	Group  int
	// Sequence numbers a block's collectives from 1, in launch order.
	Sequence int

	// Node gives the op, attributes, global types and source line. Its op is never a view, a leaf, a
	// sink or ir.Concat, which becomes strided copies.
	Node *ir.Node
	// In and Out have strides that the kernel's row allows. Those of an elementwise launch are already
	// stretched to Out's shape. An output is either apart from every input, or the very same elements
	// where the op's Overwrites allows it: a kernel must handle both.
	In, Out []Operand
	// Scratch is memory that the launch may use as it likes: the kernel's workspace.
	Scratch Span
}

// EachSpan visits the memory that the instruction reads and writes.
func (in *Instr) EachSpan(visit func(s Span, writes bool)) {
	for _, o := range in.In {
		visit(o.Span(), false)
	}
	for _, o := range in.Out {
		visit(o.Span(), true)
	}
	if in.Scratch.Bytes > 0 {
		visit(in.Scratch, true)
	}
}

// A Span is a range of the arena, in bytes.
type Span struct{ Offset, Bytes int64 }

// End is the offset just past the span.
func (s Span) End() int64 { return s.Offset + s.Bytes }

// An Operand is a strided tensor in the arena.
type Operand struct {
	Offset  int64 // of the first element, in bytes
	DType   ir.DType
	Shape   []int64
	Strides []int64 // in elements; never negative
}

// Elements is the number of elements.
func (o Operand) Elements() int64 { return ir.Product(o.Shape) }

// Span is the shortest range that holds every element.
func (o Operand) Span() Span {
	last := int64(0)
	for d, size := range o.Shape {
		last += (size - 1) * o.Strides[d]
	}
	return Span{o.Offset, (last + 1) * o.DType.Size()}
}

// A Tensor is a named input, state or output. It is dense, and has its span to itself.
type Tensor struct {
	Name string
	Op   *ir.Op // ir.Input, ir.State or ir.Output
	Type ir.Type
	Span Span
}

// A Constant is data that is written once, before Init.
type Constant struct {
	Offset int64
	DType  ir.DType
	Values []float64
}
