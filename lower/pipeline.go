package lower

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A pipelineLowering lowers the calls of a pipeline. Calls of the same sections share a block, unless they
// differ in which of those sections have a slot in common.
type pipelineLowering struct {
	*lowering
	*ir.Pipeline
	launches [][]lir.Instr // by section, as are the rest; with everything in the first slots
	rings    [][]*ring
	trips    []int // so far

	instrCount []int // by node ID

	blocks map[string]int
	instrs int

	// open is the block that woven calls are being added to, and openedBy names the first of them.
	open     []lir.Instr
	openedBy string
}

func (l *lowering) lowerPipeline(sections [][]*ir.Node) error {
	count := len(sections)
	p := &pipelineLowering{lowering: l, Pipeline: l.graph.Pipeline, blocks: map[string]int{},
		launches: make([][]lir.Instr, count), rings: make([][]*ring, count), trips: make([]int, count),
		instrCount: make([]int, len(l.graph.Nodes))}
	for s := p.First; s < p.End(); s++ {
		p.launches[s] = make([]lir.Instr, 0, len(sections[s]))
		for _, n := range sections[s] {
			before := len(p.launches[s])
			p.launches[s] = l.appendNode(p.launches[s], n)
			p.instrCount[n.ID] = len(p.launches[s]) - before
		}
	}
	for _, r := range l.memory.rings {
		for _, s := range r.sections {
			p.rings[s] = append(p.rings[s], r)
		}
	}
	for i, call := range p.Calls {
		if l.woven.touches(i) {
			p.wovenCall(i)
		} else {
			p.call(call)
		}
		if p.instrs > ir.MaxNodes {
			return fmt.Errorf("the pipeline's distinct calls are together past the limit of %d launches", ir.MaxNodes)
		}
	}
	l.program.BindSlotsOnDemand()
	return nil
}

// nextTrip counts a run of a section, and returns what takes its operands to that trip's slots.
func (p *pipelineLowering) nextTrip(section int) []lir.Move {
	moves := make([]lir.Move, len(p.rings[section]))
	for i, r := range p.rings[section] {
		moves[i] = lir.Move{From: r.slot(0), To: r.slot(p.trips[section]).Offset}
	}
	p.trips[section]++
	return moves
}

func (p *pipelineLowering) nameOf(call []int) string {
	names := make([]string, len(call))
	for i, s := range call {
		names[i] = p.Names[s]
	}
	return strings.Join(names, " ")
}

func (p *pipelineLowering) call(call []int) {
	var slots []lir.Span
	var key []byte
	moves := make([][]lir.Move, len(call))
	for i, s := range call {
		s += p.First
		key = binary.AppendUvarint(key, uint64(s))
		moves[i] = p.nextTrip(s)
		for _, move := range moves[i] {
			slot := lir.Span{Offset: move.To, Bytes: move.From.Bytes}
			key = binary.AppendUvarint(key, uint64(intern(&slots, slot, func(other lir.Span) bool { return other == slot })))
		}
	}
	block, known := p.blocks[string(key)]
	if !known {
		block = p.newBlock(call, moves, slots)
		p.blocks[string(key)] = block
	}
	if block < 0 {
		return
	}
	offsets := make([]int64, len(slots))
	for i, slot := range slots {
		offsets[i] = slot.Offset
	}
	p.program.Schedule = append(p.program.Schedule, lir.Call{Block: block, Times: 1, Slots: offsets})
}

// newBlock returns the index of a block for the call, or -1 if that launches nothing.
func (p *pipelineLowering) newBlock(call []int, moves [][]lir.Move, slots []lir.Span) int {
	var instrs []lir.Instr
	for i, s := range call {
		instrs = append(instrs, lir.Moved(p.launches[p.First+s], moves[i])...)
		p.instrs += len(p.launches[p.First+s])
		if p.instrs > ir.MaxNodes {
			return -1
		}
	}
	calls := p.appendCall(nil, p.nameOf(call), 1, instrs)
	if calls == nil {
		return -1
	}
	p.program.Blocks[calls[0].Block].Slots = slices.Clip(slots)
	return calls[0].Block
}

// wovenCall lowers a call with the launches that were moved into it. Its block runs once, so its addresses are final.
func (p *pipelineLowering) wovenCall(index int) {
	w, call, before := p.woven, p.Calls[index], len(p.open)
	parts := make([][]lir.Instr, len(call))
	for i, s := range call {
		parts[i] = lir.Moved(p.launches[p.First+s], p.nextTrip(p.First+s))
	}
	for moment, n := range w.moments(index) {
		for ; len(w.placed) > 0 && w.placed[0].moment == moment; w.placed = w.placed[1:] {
			p.open = p.appendNode(p.open, w.placed[0].Node)
		}
		count := p.instrCount[n.ID]
		p.open, parts[n.part] = append(p.open, parts[n.part][:count]...), parts[n.part][count:]
	}
	p.instrs += len(p.open) - before
	name := p.nameOf(call)
	if p.openedBy != "" {
		name = p.openedBy + " to " + name
	}
	if w.continued[index] && index+1 < len(p.Calls) {
		p.openedBy = cmp.Or(p.openedBy, name)
		return
	}
	p.program.Schedule = p.appendCall(p.program.Schedule, name, 1, p.open)
	p.open, p.openedBy = nil, ""
}
