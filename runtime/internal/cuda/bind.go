package cuda

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cudnn"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// A binder turns instructions into actions. Compiling, planning and connecting each take seconds and
// wait on different things, so they all run at once.
type binder struct {
	*Rank
	ctx   context.Context
	tasks *errgroup.Group

	compiler       *compiler
	attentionPlans memo[attentionPass, *cudnn.Plan]
	products       []product
	publishers     map[*action]action // by the slot whose action each follows
	timing         sync.Mutex         // held while candidates are timed
	substituted    sync.Map           // the kernels for which another stands in
}

func (r *Rank) bind(ctx context.Context) error {
	b := &binder{Rank: r}
	b.tasks, b.ctx = errgroup.WithContext(ctx)
	b.compiler = newCompiler(b.ctx, r.gpu, &r.owned)
	b.tasks.Go(func() error { return r.do(func() error { return r.connect(b.ctx) }) })

	r.actions = make([][]action, len(r.program.Blocks))
	for block := range r.actions {
		instrs := r.program.Blocks[block].Instrs
		r.actions[block] = make([]action, len(instrs))
		afterLaunch := make([]bool, len(r.streams))
		for start, batch := range lir.Batches(instrs) {
			in, slots := &batch[0], r.actions[block][start:][:len(batch)]
			if len(batch) > 1 {
				b.bindBatch(batch, afterLaunch[in.Stream], slots)
			} else {
				b.bindInstr(block, in, afterLaunch[in.Stream], &slots[0])
			}
			afterLaunch[in.Stream] = in.Kind == lir.Launch
		}
	}
	if len(b.products) > 0 {
		b.tasks.Go(func() error { return r.do(b.bindProducts) })
	}
	b.tasks.Go(b.bindPublishers)
	if err := b.tasks.Wait(); err != nil {
		return err
	}
	for slot, publish := range b.publishers {
		*slot = slot.then(publish)
	}
	return nil
}

// bindInstr fills the slot, or starts a task that will. It calls the user's functions itself, so they
// need not be safe for concurrent use.
func (b *binder) bindInstr(block int, in *lir.Instr, afterLaunch bool, slot *action) {
	located := b.memory.locate(in)
	switch {
	case in.Kind == lir.Record:
		*slot = b.events[in.Event].Record
	case in.Kind == lir.Wait:
		event := b.events[in.Event]
		*slot = func(s driver.Stream) error { return s.WaitEvent(event) }
	case in.Kind == lir.Communicate && b.options.StandIn != nil:
		launches := b.standIn(in, located)
		b.later(in, slot, func() (action, error) { return b.compiler.bind(launches...) })
	case in.Kind == lir.Communicate:
		*slot = b.bindCollective(located)
	case in.Node.Op == ir.AssignSlots && b.options.StandIn != nil:
		b.later(in, slot, func() (action, error) { return b.compiler.bind(kernels.ExpectedSlots(located)...) })
	default:
		b.bindLaunch(block, in, located, afterLaunch, slot)
	}
}

// bindLaunch binds the kernel that the instruction names, unless something that lowering could not know
// stands in its way.
func (b *binder) bindLaunch(block int, in, located *lir.Instr, afterLaunch bool, slot *action) {
	kernel := kernels.Of(in)
	if obstacle := kernel.Obstacle(located, b.target); obstacle != "" {
		kernel = b.substitute(kernel, located, obstacle)
	}
	switch kernel.Library {
	case kernels.CuBLASLt:
		b.products = append(b.products, product{block, in, located, slot})
	case kernels.CuDNN:
		b.later(in, slot, func() (action, error) { return b.bindAttention(in, located) })
	default:
		launches := kernel.Launches(located, b.target)
		// A kernel starts early only behind another of its stream: one that sat waiting for a collective
		// would hold multiprocessors for too long.
		launches[0].Awaits = launches[0].Awaits && afterLaunch
		b.later(in, slot, func() (action, error) { return b.compiler.bind(launches...) })
	}
}

// later starts a task that fills the slot.
func (b *binder) later(in *lir.Instr, slot *action, bind func() (action, error)) {
	b.tasks.Go(func() (err error) {
		*slot, err = bind()
		return blame(in, err)
	})
}

// substitute takes the next kernel of the table, and warns once that the estimate does not describe it.
func (b *binder) substitute(refused *kernels.Kernel, located *lir.Instr, reason string) *kernels.Kernel {
	next := refused.Substitute(located, b.target)
	if _, warned := b.substituted.LoadOrStore(refused, next); !warned {
		slog.Warn(fmt.Sprintf("%s runs on %s and not on %s, so it is slower than estimated: %s",
			describe(located), next.Name, refused.Name, reason))
	}
	return next
}

// bindRefused binds an instruction that a library has refused.
func (b *binder) bindRefused(located *lir.Instr, refusal error) (action, error) {
	launches := b.substitute(kernels.Of(located), located, refusal.Error()).Launches(located, b.target)
	launches[0].Awaits = false
	return b.compiler.bind(launches...)
}

func (b *binder) standIn(in, located *lir.Instr) []kernels.Launch {
	held := b.options.StandInMultiprocessors
	if held == 0 {
		held = defaultStandInMultiprocessors
	}
	return kernels.StandIn(located, b.options.StandIn(in), min(held, b.target.Multiprocessors), b.target)
}
