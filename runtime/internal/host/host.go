// Package host runs a plan on the CPU, with every rank in this process or each in its own. It is the
// reference for every kernel. Streams are goroutines that only events order, so a missing event
// is a data race.
package host

import (
	"fmt"
	"os"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/units"
)

const maxRanks = 1024

// Options adjust how ranks run.
type Options struct {
	// Delay, if set, is called on the stream before each launch and collective. Streams call it
	// concurrently.
	Delay func(rank int, in *lir.Instr)
	// Lenders are open ranks of this backend. Each holds, for the new rank of its number, the states that
	// both have with one name and type.
	Lenders map[int]backend.Rank
}

// needs is the bytes that a rank allocates.
func (o Options) needs(plan *lir.Plan, id int) float64 {
	_, memory := borrow(plan.ProgramOf(id), o.Lenders[id])
	return float64(memory.ownBytes())
}

// Supports reports the first launch of the program that has no host kernel.
func Supports(p *lir.Program) error {
	for _, block := range p.Blocks {
		for _, in := range block.Instrs {
			if in.Kind != lir.Launch || kernelMaker(in.Node.Op) != nil {
				continue
			}
			if in.Node.Op.Custom != nil {
				return fmt.Errorf("%s has no host kernel; supply Host where it is registered", describe(in.Node))
			}
			return fmt.Errorf("%s has no host kernel", describe(in.Node))
		}
	}
	return nil
}

// Open allocates and prepares every rank of the job.
func Open(plan *lir.Plan, o Options) (map[int]backend.Rank, error) {
	if err := fits(plan, o, AvailableMemory()); err != nil {
		return nil, err
	}
	for _, p := range plan.Programs {
		if err := Supports(p); err != nil {
			return nil, err
		}
	}
	shared, ranks := newFabric(), map[int]backend.Rank{}
	for id := range plan.Job.Mesh.Ranks() {
		r, err := newRank(id, plan.ProgramOf(id), shared, o)
		if err != nil {
			return nil, fmt.Errorf("rank %d: %w", id, err)
		}
		ranks[id] = r
	}
	return ranks, nil
}

func fits(plan *lir.Plan, o Options, available int64) error {
	ranks := plan.Job.Mesh.Ranks()
	if ranks > maxRanks {
		return fmt.Errorf("the job has %d ranks, past the host backend's limit of %d", ranks, maxRanks)
	}
	var needed float64 // the sum of many huge arenas can overflow an int64
	for id := range ranks {
		needed += o.needs(plan, id)
	}
	return fitsMemory(needed, "all ranks together", available)
}

// AvailableMemory is the bytes that this process may still take.
func AvailableMemory() int64 { return availableMemory(os.DirFS("/")) }

func fitsMemory(needed float64, what string, available int64) error {
	if needed > float64(available) {
		return fmt.Errorf("the host backend needs %s for %s, and this machine has %s of memory available",
			units.Bytes(int64(min(needed, 1<<62))), what, units.Bytes(available))
	}
	return nil
}
