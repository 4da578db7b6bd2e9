package session

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// This file chooses among the variants of a job whose exchanges of tokens can overflow; see ir.Room. Every rank
// reads the same outputs after a step, so all make the same choice without a word to each other.

// calmSteps is how many steps in a row must fit a smaller variant before the session returns to it. So skew that
// comes and goes repeats at most one step in so many.
const calmSteps = 16

// A Sizing is all that decides which variant runs the next step. Checkpoints hold it, because variants may round
// differently, and a resumed run must repeat the original.
type Sizing struct {
	Variant int `json:"variant"`
	// Calm counts the latest steps that the variant before this one would have held.
	Calm int `json:"calm"`
}

// Routed describes the routing of a step.
type Routed struct {
	// Imbalance is what the step reached, and Room what the variant that completed it holds.
	Imbalance, Room float64
	// Redone counts the attempts that overflowed before that.
	Redone int
}

type routing struct {
	// rooms has the imbalance that each variant holds. It is nil unless the session watches for overflow.
	rooms  []float64
	sizing Sizing
	loaded int // the variant whose constants are in the arena
	latest Routed
}

// WatchRouting has each step wait for its end and check for an overflow, if the plan reports one. The roomier plans
// must have been linked into it.
func (s *Session) WatchRouting(roomier []*lir.Plan) {
	if s.tensors[0][ir.OverflowOutput] == nil {
		return
	}
	s.routing.rooms = []float64{s.plan.Job.Imbalance()}
	for _, plan := range roomier {
		s.routing.rooms = append(s.routing.rooms, plan.Job.Imbalance())
	}
}

// Routed describes the latest step. It is zero before the first, and if the session does not watch its routing.
func (s *Session) Routed() Routed { return s.routing.latest }

// Sizing is the session's choice for the next step.
func (s *Session) Sizing() Sizing { return s.routing.sizing }

// Resize takes up a Sizing, which may come from a session that had other variants.
func (s *Session) Resize(z Sizing) {
	s.routing.sizing = Sizing{Variant: max(min(z.Variant, len(s.routing.rooms)-1), 0), Calm: z.Calm}
}

// runRouted runs a step to its end, in ever roomier variants until one holds it. Each attempt has the same inputs,
// state and random numbers. If none holds it, the state is intact and the step is not counted.
func (s *Session) runRouted(ctx context.Context, attempt func(variant int) error) error {
	r := &s.routing
	for redone := 0; ; redone++ {
		variant := r.sizing.Variant
		if err := s.load(ctx, variant); err != nil {
			return err
		}
		if err := attempt(variant); err != nil {
			return err
		}
		imbalance, overflowed, err := s.readRouting(ctx)
		switch {
		case err != nil:
			return err
		case !overflowed:
			r.latest, r.sizing = Routed{imbalance, r.rooms[variant], redone}, r.sizing.after(imbalance, r.rooms)
			return nil
		case variant == len(r.rooms)-1:
			s.steps, s.ran = s.steps-1, false
			return fmt.Errorf("the step has changed nothing, since its tokens overflow their exchange with %.2f times an even share: %s",
				imbalance, whyNoRoom(variant))
		}
		r.sizing = r.sizing.afterOverflow(imbalance, r.rooms)
	}
}

func whyNoRoom(variant int) string {
	if variant > 0 {
		return "a token may name each expert only once"
	}
	return "the program has no roomier one, since it was not made by lockstep.Compile; trace it for an imbalance of +Inf"
}

// after is the choice that follows a step which fitted.
func (z Sizing) after(imbalance float64, rooms []float64) Sizing {
	switch {
	case z.Variant == 0 || imbalance > rooms[z.Variant-1]:
		return Sizing{Variant: z.Variant}
	case z.Calm+1 < calmSteps:
		return Sizing{z.Variant, z.Calm + 1}
	}
	return Sizing{Variant: z.Variant - 1}
}

// afterOverflow skips the variants that are too small for what the attempt has shown. The tokens that it dropped may hide more.
func (z Sizing) afterOverflow(imbalance float64, rooms []float64) Sizing {
	enough, _ := slices.BinarySearch(rooms, imbalance)
	return Sizing{Variant: min(max(enough, z.Variant+1), len(rooms)-1)}
}

// load writes a variant's constants, over which another may have worked.
func (s *Session) load(ctx context.Context, variant int) error {
	if s.routing.loaded == variant {
		return nil
	}
	s.routing.loaded = variant
	return s.each(ctx, func(rank int, _ backend.Rank) error { return s.writeConstants(rank, variant) })
}

func (s *Session) writeConstants(rank, variant int) (err error) {
	for _, c := range s.plan.ProgramOf(rank).Variants()[variant].Constants {
		err = errors.Join(err, s.ranks[rank].Write(c.Offset, element.Encode(c.DType, c.Values)))
	}
	return err
}

func (s *Session) readRouting(ctx context.Context) (imbalance float64, overflowed bool, err error) {
	if err := s.Wait(ctx); err != nil {
		return 0, false, err
	}
	load, loadErr := s.GetOn(s.order[0], ir.ImbalanceOutput)
	flag, flagErr := s.GetOn(s.order[0], ir.OverflowOutput)
	if err := errors.Join(loadErr, flagErr); err != nil {
		return 0, false, err
	}
	return element.Decode[float64](ir.F32, load)[0], flag[0] != 0, nil
}
