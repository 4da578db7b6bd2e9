package lir

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A Variant is one way to run a step. A program's variants share its named tensors, and each uses the rest of the
// arena in its own way, so its constants must be written, and its Prepare called, when it takes over from another.
type Variant struct {
	Prepare, Schedule []Call
	Constants         []Constant
}

// Variants lists the program's own way to run a step, and then the roomier ones.
func (p *Program) Variants() []Variant {
	return append([]Variant{{p.Prepare, p.Schedule, p.Constants}}, p.roomier...)
}

// Link returns the plan as a backend runs it, whose programs also have the blocks and variants of the roomier plans.
// It lists those too, and compiles them if need be.
func (p *Plan) Link() (linked *Plan, roomier []*Plan, err error) {
	if p.Roomier == nil {
		return p, nil, nil
	}
	if roomier, err = p.Roomier(); err != nil {
		return nil, nil, err
	}
	linked = new(*p)
	linked.Programs = make([]*Program, len(p.Programs))
	for i, ranks := range p.Job.Ranks() {
		linked.Programs[i] = new(*p.Programs[i])
		linked.Programs[i].binding = sync.OnceValue(func() *Program {
			whole := new(*p.ProgramOf(ranks[0]))
			whole.Streams, whole.Groups, whole.Blocks = slices.Clone(whole.Streams), slices.Clone(whole.Groups), slices.Clone(whole.Blocks)
			for _, other := range roomier {
				whole.add(other.ProgramOf(ranks[0]))
			}
			return whole
		})
	}
	return linked, roomier, nil
}

// CanLink reports why another plan's programs cannot take over from this one's, if they cannot. It leaves out the size
// of their arenas.
func (p *Plan) CanLink(other *Plan) error {
	if !slices.Equal(p.Job.Assignment, other.Job.Assignment) {
		return fmt.Errorf("it has %d distinct programs on other ranks than the first's %d", len(other.Programs), len(p.Programs))
	}
	for i, own := range p.Programs {
		placed := map[string]Tensor{}
		for _, t := range other.Programs[i].Tensors {
			placed[t.Name] = t
		}
		for _, t := range own.Tensors {
			if there := placed[t.Name]; there.Op != t.Op || there.Span != t.Span || !there.Type.Equal(t.Type) {
				return fmt.Errorf("%s %q is missing there, or has another type or place", t.Op.Name, t.Name)
			}
		}
		if len(placed) != len(own.Tensors) {
			return fmt.Errorf("it has %d named tensors, and the first has %d", len(placed), len(own.Tensors))
		}
	}
	return nil
}

// add appends another program's step as a variant. The two share their streams, communicators and events, since
// only one runs at a time.
func (p *Program) add(other *Program) {
	streams := merge(&p.Streams, other.Streams, func(a, b string) bool { return a == b })
	groups := merge(&p.Groups, other.Groups, ir.Group.Equal)
	p.Events = max(p.Events, other.Events)
	calls, blocks := slices.Concat(other.Prepare, other.Schedule), map[int]int{}
	for i, call := range calls {
		if _, added := blocks[call.Block]; !added {
			block := other.Blocks[call.Block]
			block.Instrs = slices.Clone(block.Instrs)
			for j := range block.Instrs {
				in := &block.Instrs[j]
				in.Stream = streams[in.Stream]
				if in.Kind == Communicate {
					in.Group = groups[in.Group]
				}
			}
			blocks[call.Block], p.Blocks = len(p.Blocks), append(p.Blocks, block)
		}
		calls[i].Block = blocks[call.Block]
	}
	p.roomier = append(p.roomier, Variant{calls[:len(other.Prepare)], calls[len(other.Prepare):], other.Constants})
}

// merge appends the items that a list lacks, and returns where each item stands in it.
func merge[T any](list *[]T, items []T, equal func(a, b T) bool) (indexes []int) {
	for _, item := range items {
		i := slices.IndexFunc(*list, func(known T) bool { return equal(known, item) })
		if i < 0 {
			i, *list = len(*list), append(*list, item)
		}
		indexes = append(indexes, i)
	}
	return indexes
}
