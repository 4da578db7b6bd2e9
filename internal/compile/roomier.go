package compile

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/passes"
)

// This file compiles the programs that take over when routing overflows a job's exchanges; see ir.Room. They all
// run in the arena of the first. The last resort has room for any routing, so the job fits only if that does. Those
// in between only save time. They are compiled when the job is opened, and left out if they do not fit.

const (
	// maxTurns bounds the turns of the last resort, with which its graph grows.
	maxTurns = 16
	// The last resort takes more turns rather than enlarge the arena by over one part of the limit in growthShare.
	growthShare = 32
	// liveProducts is about how many times the operands and results of an expert's largest product are live at once
	// in a backward pass.
	liveProducts = 3
)

// middleRooms are the multiples of the first program's imbalance that the programs in between hold.
var middleRooms = []float64{1.6, 3.2}

// AddRoomier completes the result of FitFirst, and then Overflow covers every program that can run.
func (r *Result) AddRoomier() error {
	routing := r.Job.Routing
	if !routing.CanOverflow() || r.Foreign || r.Overflow() != nil {
		return nil
	}
	last, err := r.fitLastResort()
	if err != nil {
		return err
	}
	r.lastResort, r.Job.Routing = last, new(*routing)
	r.Job.Routing.LastResort = last.given
	for i, program := range r.Programs {
		program.ArenaBytes = max(program.ArenaBytes, last.Programs[i].ArenaBytes)
	}
	r.Roomier = sync.OnceValues(func() ([]*lir.Plan, error) {
		plans, err := r.fitMiddle()
		return append(plans, last.Plan), err
	})
	return nil
}

// fitLastResort recomputes all that it can, and takes as few turns as its memory allows.
func (r *Result) fitLastResort() (*Result, error) {
	o := r.roomierOptions()
	o.Recompute, o.Auto = passes.Full, false
	if routing := r.Job.Routing; routing.Retrace == nil {
		return r.fitRoomier(routing.LastResort, o, nil)
	}
	limits, turns := make([]int64, len(r.Programs)), 1
	mostTurns := min(maxTurns, int(r.Job.Routing.Worst))
	for i, program := range r.Programs {
		limits[i] = min(o.MemoryLimit, program.ArenaBytes+o.MemoryLimit/growthShare)
		spare := limits[i] - program.ArenaBytes + program.Split(r.Job.Programs[i])[lir.Activation]
		for turns < mostTurns && r.worstLayerBytes(i)/float64(turns) > float64(spare) {
			turns *= 2
		}
	}
	for ; ; turns *= 2 {
		if turns >= mostTurns {
			limits = nil
		}
		last, err := r.fitRoom(ir.RoomForAll(turns), o, limits)
		if err != nil || limits == nil || last.Overflow() == nil {
			return last, err
		}
	}
}

// worstLayerBytes forecasts the memory that one layer's experts need in a single turn, if all tokens go to one rank.
func (r *Result) worstLayerBytes(program int) float64 {
	var largest int64
	for _, n := range r.builds[program].traced.Nodes {
		if n.Op == ir.GroupedMatMul {
			largest = max(largest, n.In[0].Bytes()+n.Out[0].Bytes())
		}
	}
	return liveProducts * float64(largest) * r.Job.Routing.Worst / r.Job.Routing.Imbalance
}

// fitMiddle compiles the programs between the first and the last resort, with the least recomputation that fits.
func (r *Result) fitMiddle() (plans []*lir.Plan, err error) {
	o, routing := r.roomierOptions(), r.Job.Routing
	if routing.Retrace == nil {
		return nil, nil
	}
	o.Auto = true
	var limits []int64
	for _, program := range r.Programs {
		limits = append(limits, program.ArenaBytes)
	}
	for _, multiple := range middleRooms {
		middle, err := r.fitRoom(ir.Room{Imbalance: routing.Imbalance * multiple}, o, limits)
		if err != nil || middle.Overflow() != nil {
			return plans, err
		}
		plans = append(plans, middle.Plan)
		if !middle.Job.Routing.CanOverflow() {
			break
		}
	}
	return plans, nil
}

// roomierOptions are the first program's, except that recomputation cannot be turned off.
func (r *Result) roomierOptions() Options {
	o := r.builds[0].Options
	o.Disable = slices.DeleteFunc(slices.Clone(o.Disable), func(name string) bool { return name == "recompute" })
	return o
}

func (r *Result) fitRoom(room ir.Room, o Options, limits []int64) (*Result, error) {
	job, err := r.Job.Routing.Retrace(room)
	if err != nil {
		return nil, fmt.Errorf("tracing the job with more room for its tokens: %w", err)
	}
	return r.fitRoomier(job, o, limits)
}

func (r *Result) fitRoomier(job *ir.Job, o Options, limits []int64) (*Result, error) {
	if len(job.Programs) != len(r.Programs) {
		limits = nil // CanLink refuses it.
	}
	roomier, err := fitWithin(job, o, limits)
	if err != nil {
		return nil, err
	}
	if err := r.CanLink(roomier.Plan); err != nil {
		return nil, fmt.Errorf("the job becomes another job when it has more room for its tokens: %w", err)
	}
	return roomier, nil
}

// LastResort is the result for the program that has room for any routing, or nil if the job needs none.
func (r *Result) LastResort() *Result { return r.lastResort }
