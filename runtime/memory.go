package runtime

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/cluster"
	"github.com/lockstep-ml/lockstep/internal/pricing"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/runtime/internal/cuda"
)

// leastCut is the least by which a suggested memory limit undercuts a program that has run out of memory.
const leastCut = 1 << 30

// A room is what a rank finds on its GPU before it opens a program, in bytes.
type room struct {
	Free, Arena int64
	// Held is the arena of the session whose state this one shares, which the memory limit covers too.
	Held int64
	// Libraries is what NCCL and the other libraries are expected to take yet.
	Libraries int64
}

func (s *Session) room(o Options, free int64) room {
	r := room{Free: free, Arena: s.plan.PeakBytes()}
	r.Libraries = o.Target.Reserve() + pricing.CommunicatorBytes(s.plan.Job, o.Target) - o.Target.ContextReserve()
	if o.ShareState != nil {
		r.Arena, r.Held = s.plan.WorkingBytes(), o.ShareState.plan.PeakBytes()
	}
	return r
}

// agree gives every rank the least free memory of any, so that the limit that one suggests suits them all.
func (r room) agree(ctx context.Context, member *cluster.Member) (room, error) {
	least, err := cluster.Agree(ctx, member, "compare free memory", r.Free, func(all []int64) (int64, error) { return slices.Min(all), nil })
	r.Free = least
	return r, err
}

// advise adds to an error for want of device memory the limit under which the job should fit.
func (r room) advise(err error) error {
	if !cuda.IsOutOfMemory(err) {
		return err
	}
	limit := r.Held + min(r.Free-r.Libraries, r.Arena-leastCut)
	if limit <= 0 {
		return fmt.Errorf("%w; the fullest GPU had only %s free, so see what else is using it", err, units.Bytes(r.Free))
	}
	return fmt.Errorf("%w; the fullest GPU had %s free for an arena of %s and NCCL's buffers, so give --memory-limit %dMiB",
		err, units.Bytes(r.Free), units.Bytes(r.Arena), limit>>20)
}
