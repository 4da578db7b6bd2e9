package cuda

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// Open readies a rank of the plan: it allocates the arena, compiles the kernels, joins the other ranks
// and captures the step.
func Open(ctx context.Context, plan *lir.Plan, o Options) (*Rank, error) {
	if ranks := plan.Job.Mesh.Ranks(); o.Rank < 0 || o.Rank >= ranks {
		return nil, fmt.Errorf("there is no rank %d in a job of %d", o.Rank, ranks)
	}
	program := plan.ProgramOf(o.Rank)
	if err := errors.Join(o.validate(program), Supports(program), context.Cause(ctx)); err != nil {
		return nil, err
	}
	if err := configureNCCL(program, o); err != nil {
		return nil, err
	}
	defer dl.KeepSignals()()
	device, err := openGPU(o)
	if err != nil {
		return nil, err
	}
	if c := device.target.Capability; c < kernels.Ada && plan.Job.NeedsFP8() {
		return nil, kernels.NoFP8(device.name, c)
	}
	r := &Rank{gpu: device, options: o, program: program, graphs: make([][]driver.GraphExec, len(program.Blocks))}
	r.target.Communicates = slices.ContainsFunc(ir.Iotas(len(program.Streams))[1:], r.communicatesOn)
	if o.Lender != nil {
		r.program, r.memory.loans = program.Borrow(o.Lender.program)
	}
	if err := r.run(func() error { return r.open(ctx) }); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Rank) open(ctx context.Context) error {
	for _, create := range []func() error{r.allocate, r.createStreams, r.createEvents, r.createProgress} {
		if err := create(); err != nil {
			return err
		}
	}
	if err := r.bind(ctx); err != nil {
		return err
	}
	// Only now, because binding times matmuls in the arena.
	if err := errors.Join(r.setup.Memset(r.memory.arena, 0, r.arenaBytes()), r.setup.Synchronize()); err != nil {
		return err
	}
	return r.watched(ctx, r.captureStep)
}

func (r *Rank) createStreams() (err error) {
	if r.setup, err = driver.NewStream(); err != nil {
		return err
	}
	r.owned.add(r.setup.Destroy)
	for i, name := range r.program.Streams {
		if given, ok := r.options.Streams[name]; ok {
			r.streams = append(r.streams, driver.Stream(given))
			continue
		}
		create := driver.NewStream
		if i != lir.ComputeStream && r.communicatesOn(i) {
			create = driver.NewHighPriorityStream // or a collective would queue behind a long kernel's blocks
		}
		stream, err := create()
		if err != nil {
			return err
		}
		r.owned.add(stream.Destroy)
		r.streams = append(r.streams, stream)
	}
	return nil
}

func (r *Rank) communicatesOn(stream int) bool {
	return slices.ContainsFunc(r.program.Blocks, func(b lir.Block) bool {
		return slices.ContainsFunc(b.Instrs, func(in lir.Instr) bool {
			return in.Kind == lir.Communicate && in.Stream == stream
		})
	})
}

func (r *Rank) createEvents() (err error) {
	r.events, err = r.owned.newEvents(r.program.Events, driver.NewEvent)
	return err
}

func (r *resources) newEvents(count int, create func() (driver.Event, error)) ([]driver.Event, error) {
	events := make([]driver.Event, count)
	for i := range events {
		var err error
		if events[i], err = create(); err != nil {
			return nil, err
		}
		r.add(events[i].Destroy)
	}
	return events, nil
}

// captureStep goes in the order of the schedule, because NCCL connects peers on their first transfer
// and that order is known not to deadlock.
func (r *Rank) captureStep(ctx context.Context) error {
	for name := range r.options.Streams {
		if name != r.program.Streams[lir.ComputeStream] {
			return nil
		}
	}
	for _, variant := range r.program.Variants() {
		for _, call := range variant.Schedule {
			if r.graphs[call.Block] != nil {
				continue
			}
			instrs, lead := r.program.Blocks[call.Block].Instrs, 0
			if call.Block == variant.Schedule[0].Block {
				lead = leadOf(instrs)
			}
			if err := errors.Join(context.Cause(ctx), r.capture(call.Block, 0, lead), r.capture(call.Block, lead, len(instrs))); err != nil {
				return err
			}
		}
	}
	return nil
}

// leadOf counts the instructions that get a graph of their own at the start of a step. The GPU works on those few
// products while the host launches the rest, which takes some 0.2 ms.
func leadOf(instrs []lir.Instr) int {
	const leadProducts = 4
	products := 0
	for i, in := range instrs {
		if in.Kind != lir.Launch || in.Stream != lir.ComputeStream {
			return 0
		}
		if products == leadProducts {
			return i
		}
		if in.Node.Flops() > 0 {
			products++
		}
	}
	return 0
}

// capture adds a graph of some of a block's instructions.
func (r *Rank) capture(block, from, to int) error {
	if from == to {
		return nil
	}
	r.capturing.Lock()
	defer r.capturing.Unlock()
	streams := slices.Clone(r.streams)
	streams[lir.ComputeStream] = r.setup
	if err := r.setup.BeginCapture(); err != nil {
		return err
	}
	enqueueErr := r.enqueue(r.program.Blocks[block].Instrs[from:to], streams, r.actions[block][from:to])
	graph, err := r.setup.EndCapture()
	if err != nil {
		return errors.Join(enqueueErr, err)
	}
	if enqueueErr == nil {
		var ready driver.GraphExec
		if ready, err = graph.Instantiate(); err == nil {
			r.graphs[block] = append(r.graphs[block], ready)
		}
	}
	return errors.Join(enqueueErr, err, graph.Destroy())
}
