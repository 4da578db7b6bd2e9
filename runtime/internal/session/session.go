// Package session runs a plan on the ranks that this process holds, whatever their backend. It
// moves whole tensors in and out of their shards.
package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// ErrClosed is the error of using a session after Close.
var ErrClosed = errors.New("the session is closed")

// A Session is not safe for concurrent use.
type Session struct {
	plan    *lir.Plan
	ranks   map[int]backend.Rank
	order   []int
	tensors []map[string]*lir.Tensor // by program
	unset   map[rankTensor]bool      // the inputs that no one has set yet
	seed    uint64
	steps   int64 // those before the next, which draws its random numbers by this
	ran     bool  // whether the outputs have values
	failure error // once set, only Close works
	turn    *turn
	routing routing
	frozen  frozenState
}

type rankTensor struct {
	rank int
	name string
}

// Start writes the constants and draws the initial state. It owns the ranks, even if it fails.
func Start(ctx context.Context, plan *lir.Plan, ranks map[int]backend.Rank, seed uint64) (*Session, error) {
	return begin(ctx, plan, ranks, seed, new(turn))
}

// StartBeside is Start for ranks that borrow their states from this session's; see CanLend.
func (s *Session) StartBeside(ctx context.Context, plan *lir.Plan, ranks map[int]backend.Rank, seed uint64) (*Session, error) {
	return begin(ctx, plan, ranks, seed, s.turn)
}

func begin(ctx context.Context, plan *lir.Plan, ranks map[int]backend.Rank, seed uint64, t *turn) (*Session, error) {
	s := &Session{plan: plan, ranks: ranks, order: slices.Sorted(maps.Keys(ranks)), unset: map[rankTensor]bool{}, seed: seed, turn: t}
	s.frozen = frozenState{preparedAt: -1, updates: slices.ContainsFunc(plan.Job.Programs, (*ir.Graph).Updates)}
	for _, p := range plan.Programs {
		byName := map[string]*lir.Tensor{}
		for i := range p.Tensors {
			byName[p.Tensors[i].Name] = &p.Tensors[i]
		}
		s.tensors = append(s.tensors, byName)
	}
	var err error
	for _, rank := range s.order {
		err = errors.Join(err, s.writeConstants(rank, 0))
		for _, t := range plan.ProgramOf(rank).Tensors {
			if t.Op == ir.Input {
				s.unset[rankTensor{rank, t.Name}] = true
			}
		}
	}
	if err == nil {
		err = s.start(ctx, -1, func(p *lir.Program) []lir.Call { return p.Init })
	}
	if err == nil {
		err = s.Wait(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Ranks lists the ranks that this process holds.
func (s *Session) Ranks() []int { return s.order }

// Plan is what the session runs.
func (s *Session) Plan() *lir.Plan { return s.plan }

// Steps counts the steps begun, those before a resume included.
func (s *Session) Steps() int64 { return s.steps }

// Resume makes the next step the one that follows so many.
func (s *Session) Resume(steps int64) { s.steps = steps }

// Spoil leaves the session fit only to be closed.
func (s *Session) Spoil(cause error) { s.failure = cmp.Or(s.failure, cause) }

// Step runs one step to its end.
func (s *Session) Step(ctx context.Context) error {
	if err := s.Enqueue(ctx); err != nil {
		return err
	}
	return s.Wait(ctx)
}

// Ready reports why a step cannot begin, if it cannot.
func (s *Session) Ready() error {
	if s.failure != nil {
		return s.failure
	}
	if len(s.unset) > 0 {
		first := slices.MinFunc(slices.Collect(maps.Keys(s.unset)), func(a, b rankTensor) int {
			return cmp.Or(a.rank-b.rank, cmp.Compare(a.name, b.name))
		})
		var others []string
		for t := range s.unset {
			if t.rank == first.rank && t.name != first.name {
				others = append(others, fmt.Sprintf(", nor %q", t.name))
			}
		}
		slices.Sort(others)
		return fmt.Errorf("input %q has not been set on rank %d%s", first.name, first.rank, strings.Join(others, ""))
	}
	return nil
}

// Enqueue begins one step. If the session watches its routing, it waits for the step too.
func (s *Session) Enqueue(ctx context.Context) error {
	if err := s.Ready(); err != nil {
		return err
	}
	if err := s.takeTurn(ctx); err != nil {
		return err
	}
	return s.count(ctx, func(variant int) error {
		if err := s.prepare(ctx, variant); err != nil {
			return err
		}
		return s.start(ctx, s.steps-1, func(p *lir.Program) []lir.Call { return p.Variants()[variant].Schedule })
	})
}

// count takes the next step, with a function that begins an attempt at it.
func (s *Session) count(ctx context.Context, attempt func(variant int) error) error {
	s.steps, s.ran = s.steps+1, true
	if s.routing.rooms == nil {
		return attempt(0)
	}
	return s.runRouted(ctx, attempt)
}

// StepBy is Step for a caller that runs the step on the ranks itself, as a profiler does. The step gets its
// own random numbers and is counted, and its failure spoils the session.
func (s *Session) StepBy(ctx context.Context, run func(variant int) error) error {
	if err := cmp.Or(s.Ready(), s.Wait(ctx)); err != nil {
		return err
	}
	if err := s.each(ctx, func(rank int, _ backend.Rank) error { return s.writeKey(rank, s.steps) }); err != nil {
		return err
	}
	return s.count(ctx, func(variant int) error {
		if err := cmp.Or(s.prepare(ctx, variant), s.Wait(ctx)); err != nil {
			return err
		}
		s.failure = run(variant)
		return s.failure
	})
}

func (s *Session) start(ctx context.Context, step int64, calls func(*lir.Program) []lir.Call) error {
	return s.each(ctx, func(rank int, r backend.Rank) error {
		if err := s.writeKey(rank, step); err != nil {
			return err
		}
		return r.Start(ctx, calls(s.plan.ProgramOf(rank)))
	})
}

// writeKey gives a rank the key from which a step draws its random numbers.
func (s *Session) writeKey(rank int, step int64) error {
	key := element.Bytes([]int64{int64(ir.StepKey(s.seed, step))})
	return s.ranks[rank].Write(s.plan.ProgramOf(rank).Key.Offset, key)
}

// Wait returns when every step that was begun has ended.
func (s *Session) Wait(ctx context.Context) error {
	return s.each(ctx, func(_ int, r backend.Rank) error { return r.Wait(ctx) })
}

func (s *Session) each(ctx context.Context, do func(rank int, r backend.Rank) error) error {
	if err := s.takeTurn(ctx); err != nil {
		return err
	}
	for _, rank := range s.order {
		if s.failure == nil {
			s.failure = do(rank, s.ranks[rank])
		}
	}
	return s.failure
}

// Close releases the ranks. Closing again does nothing.
func (s *Session) Close() error {
	var err error
	for _, rank := range s.order {
		err = errors.Join(err, s.ranks[rank].Close())
	}
	if s.order, s.failure = nil, ErrClosed; s.turn.holder == s {
		s.turn.holder = nil
	}
	return err
}
