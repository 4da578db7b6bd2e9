// Package lower turns a scheduled graph into a Program: flat lists of launches and events on named
// streams, with every operand at a fixed offset in one arena.
//
// It selects a kernel for each node, gives each value a buffer and a lifetime, packs the buffers into the arena, and
// adds an event wherever two streams touch the same bytes. So these nodes
//
//	%w = all_gather %shard      on the stream "comm fsdp"
//	%t = transpose %w
//	%y = matmul %x %t
//
// become these instructions, in which the transpose is only the strides of an operand:
//
//	comm fsdp   all_gather into bytes 4096 to 8191
//	comm fsdp   record event 1
//	compute     wait for event 1
//	compute     cublaslt_matmul, which reads those bytes column by column
package lower

import (
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// maxArenaBytes keeps offsets far inside an int64.
const maxArenaBytes = 1 << 60

// Graph lowers one scheduled program: nodes are launched in their order, on their streams.
// Transfers use the given group; see ir.Job.TransferGroup. Kernels are selected for the target's GPU.
func Graph(g *ir.Graph, transfers ir.Group, target cost.Target) (*lir.Program, error) {
	l := &lowering{graph: g, transfers: transfers, target: target, program: &lir.Program{Streams: []string{ir.ComputeStream}}}
	return l.program, l.run()
}

type lowering struct {
	graph     *ir.Graph
	transfers ir.Group
	target    cost.Target
	program   *lir.Program
	streamOf  []int             // by node ID
	kernelOf  []*kernels.Kernel // by node ID
	memory    *memory
	woven     *weave // nil if every launch stays in its section
}

func (l *lowering) run() (err error) {
	g, p := l.graph, l.program
	l.streamOf, l.kernelOf = make([]int, len(g.Nodes)), make([]*kernels.Kernel, len(g.Nodes))
	for _, n := range g.Nodes {
		l.kernelOf[n.ID] = kernels.Select(n, l.target.GPU.Capability())
		if n.Stream != "" && n.Launches() {
			l.streamOf[n.ID] = intern(&p.Streams, n.Stream, func(s string) bool { return s == n.Stream })
			if len(p.Streams) > lir.MaxStreams {
				return &ir.Error{Pos: n.Pos, Message: fmt.Sprintf("the program is past the limit of %d streams", lir.MaxStreams)}
			}
		}
	}
	if l.memory, err = planMemory(g, l.streamOf, l.kernelOf, l.target.Workspace); err != nil {
		return err
	}
	if l.woven = l.weave(); l.woven != nil {
		l.memory.retime(l.woven.timeline)
	}
	p.ArenaBytes, p.Peak = l.memory.place(), peak(l.memory.buffers)
	p.Key = lir.Span{Offset: l.memory.key.offset, Bytes: ir.I64.Size()}
	l.describeTensors()
	if err := l.lowerOnce(); err != nil {
		return err
	}

	sections := g.Sections()
	for i, nodes := range sections {
		if !g.Pipeline.Has(i) {
			p.Schedule = l.appendCall(p.Schedule, blockName(i, len(g.Repeats)), g.Repeats[i], l.launchesOf(nodes))
		} else if i == g.Pipeline.First {
			if err := l.lowerPipeline(sections); err != nil {
				return err
			}
		}
	}
	var copies []lir.Instr
	for _, n := range l.memory.lateSinks {
		copies = append(copies, l.copyInstr(n, lir.ComputeStream, l.operand(n.In[0]), dense(l.memory.named[n.Name()].offset, n.In[0])))
	}
	p.Schedule = l.appendCall(p.Schedule, "results", 1, copies)
	return nil
}

func blockName(section, sections int) string {
	if sections == 1 {
		return "step"
	}
	return fmt.Sprint("section ", section)
}

// intern returns the index of the first match in the list, appending item if there is none.
func intern[T any](list *[]T, item T, matches func(T) bool) int {
	i := slices.IndexFunc(*list, matches)
	if i < 0 {
		i, *list = len(*list), append(*list, item)
	}
	return i
}

func (l *lowering) appendCall(calls []lir.Call, name string, times int64, instrs []lir.Instr) []lir.Call {
	if len(instrs) == 0 {
		return calls
	}
	p, sequence := l.program, 0
	for i := range instrs {
		if instrs[i].Kind == lir.Communicate {
			sequence++
			instrs[i].Sequence = sequence
		}
	}
	p.Blocks = append(p.Blocks, lir.Block{Name: name, Instrs: insertEvents(instrs, len(p.Streams), &p.Events)})
	return append(calls, lir.Call{Block: len(p.Blocks) - 1, Times: times})
}

// describeTensors lists the named tensors and the constants, and builds the block that draws the
// initial state.
func (l *lowering) describeTensors() {
	p := l.program
	var draws []lir.Instr
	for _, n := range l.graph.Nodes {
		switch n.Op {
		case ir.Const:
			p.Constants = append(p.Constants, lir.Constant{Offset: l.operand(n.Out[0]).Offset, DType: n.Out[0].Type.DType, Values: n.Constant()})
		case ir.Input, ir.State, ir.Output:
			v := slices.Concat(n.In, n.Out)[0]
			span := lir.Span{Offset: l.memory.named[n.Name()].offset, Bytes: v.Bytes()}
			p.Tensors = append(p.Tensors, lir.Tensor{Name: n.Name(), Op: n.Op, Type: v.Type, Span: span})
			if a, _ := n.Attrs.(ir.StateAttrs); a.Mean != 0 || a.Std != 0 {
				draws = append(draws, l.drawInstr(n))
			}
		}
	}
	p.Init = l.appendCall(nil, "init", 1, draws)
}

// lowerOnce builds the block of the nodes that stand outside the step.
func (l *lowering) lowerOnce() error {
	g := l.graph
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Once }) {
		return nil
	}
	var instrs []lir.Instr
	frozen := g.Frozen()
	for _, n := range g.Nodes {
		if !n.Once || !n.Launches() {
			continue
		}
		if !frozen[n.ID] || n.Section != 0 || g.Loops(0) {
			return &ir.Error{Pos: n.Pos, Message: n.Op.Name + " cannot run once: it must stand before any loop, and only compute from frozen state"}
		}
		instrs = l.appendNode(instrs, n)
	}
	l.program.Prepare = l.appendCall(nil, "prepare", 1, instrs)
	return nil
}

func (l *lowering) drawInstr(state *ir.Node) lir.Instr {
	scalar := ir.NewNode(ir.Key, nil, state.Context, nil, ir.Type{DType: ir.I64}).Out[0]
	start := state.Attrs.(ir.StateAttrs)
	attrs := ir.RandomAttrs{Salt: ir.NameSalt(start.Name), Normal: true, Mean: start.Mean, Std: start.Std}
	// The word after the key is never written, so it serves as trip 0.
	key := l.program.Key
	n := ir.NewNode(ir.Random, attrs, state.Context, []*ir.Value{scalar, scalar}, state.Out[0].Type)
	return lir.Instr{
		Node: n, Kernel: kernels.Select(n, l.target.GPU.Capability()).ID,
		In:  []lir.Operand{dense(key.Offset, scalar), dense(key.End(), scalar)},
		Out: []lir.Operand{l.operand(state.Out[0])},
	}
}

func (l *lowering) launchesOf(nodes []*ir.Node) []lir.Instr {
	launches := 0
	for _, n := range nodes {
		if n.Launches() {
			launches++
		}
	}
	instrs := make([]lir.Instr, 0, launches+launches/4) // A concatenation may take several copies.
	for _, n := range nodes {
		if !n.Once && (l.woven == nil || !l.woven.moved[n.ID]) {
			instrs = l.appendNode(instrs, n)
		}
	}
	return instrs
}

func (l *lowering) appendNode(instrs []lir.Instr, n *ir.Node) []lir.Instr {
	if !n.Launches() {
		return instrs
	}
	operands := l.appendOperands(l.appendOperands(make([]lir.Operand, 0, len(n.In)+len(n.Out)), n.In), n.Out)
	in := lir.Instr{Stream: l.streamOf[n.ID], Node: n, In: operands[:len(n.In):len(n.In)], Out: operands[len(n.In):]}
	switch {
	case n.Op == ir.Concat:
		part, dim := in.Out[0], n.Attrs.(ir.ConcatAttrs).Dim
		for i, x := range in.In {
			part.Shape = x.Shape
			if x.Offset != part.Offset || l.memory.bufferOf[n.In[i].Base().ID] != l.memory.bufferOf[n.Out[0].ID] {
				instrs = append(instrs, l.copyInstr(n, in.Stream, x, part))
			}
			part.Offset += x.Shape[dim] * part.Strides[dim] * x.DType.Size()
		}
		return instrs
	case n.Op.Class == ir.Elementwise:
		shape := in.Out[0].Shape
		for i, x := range in.In {
			in.In[i].Shape, in.In[i].Strides = shape, ir.StretchStrides(x.Shape, x.Strides, shape)
		}
	case n.Op.Class == ir.Collective:
		group := n.Collective().Group
		if n.Transfers() {
			group = l.transfers
		}
		in.Kind, in.Group = lir.Communicate, intern(&l.program.Groups, group, group.Equal)
	}
	if kernel := l.kernelOf[n.ID]; kernel != nil {
		in.Kernel = kernel.ID
		if b := l.memory.scratch[n.ID]; b != nil {
			in.Scratch = lir.Span{Offset: b.offset, Bytes: kernel.WorkspaceBytes(n)}
		}
	}
	return append(instrs, in)
}

// copyInstr copies elements on behalf of a node.
func (l *lowering) copyInstr(owner *ir.Node, stream int, from, to lir.Operand) lir.Instr {
	t := ir.Type{DType: from.DType, Shape: from.Shape}
	source := ir.NewNode(ir.Input, nil, owner.Context, nil, t)
	n := ir.NewNode(ir.Cast, ir.CastAttrs{DType: t.DType}, owner.Context, source.Out, t)
	return lir.Instr{Stream: stream, Kernel: kernels.Select(n, l.target.GPU.Capability()).ID, Node: n, In: []lir.Operand{from}, Out: []lir.Operand{to}}
}

func (l *lowering) operand(v *ir.Value) lir.Operand {
	w, base := l.memory.views[v.ID], v.Base().ID
	offset := l.memory.bufferOf[base].offset + l.memory.partAt[base] + w.offset*v.Type.DType.Size()
	return lir.Operand{Offset: offset, DType: v.Type.DType, Shape: v.Local, Strides: w.strides}
}

func (l *lowering) appendOperands(operands []lir.Operand, values []*ir.Value) []lir.Operand {
	for _, v := range values {
		operands = append(operands, l.operand(v))
	}
	return operands
}

func dense(offset int64, v *ir.Value) lir.Operand {
	return lir.Operand{Offset: offset, DType: v.Type.DType, Shape: v.Local, Strides: ir.DenseStrides(v.Local)}
}
