package session

import (
	"context"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// frozenState tells whether what a program makes once from its frozen state still holds.
type frozenState struct {
	preparedAt int64 // the turn's count of changes
	variant    int   // whose Prepare was called
	updates    bool  // whether this session's steps change other state, which may be frozen in a session beside it
}

// prepare comes before each step. It calls a variant's Prepare, unless only this session's steps have changed the state since.
func (s *Session) prepare(ctx context.Context, variant int) error {
	stale := s.frozen.preparedAt != s.turn.changes || s.frozen.variant != variant || s.turn.unwatched
	if s.frozen.updates {
		s.turn.changes++
	}
	s.frozen.preparedAt, s.frozen.variant = s.turn.changes, variant
	return s.each(ctx, func(rank int, r backend.Rank) error {
		if calls := s.plan.ProgramOf(rank).Variants()[variant].Prepare; stale && len(calls) > 0 {
			return r.Start(ctx, calls)
		}
		return nil
	})
}

// MarkCallers notes that a tensor lies in the caller's memory, where it may change at any time.
func (s *Session) MarkCallers(rank int, name string) {
	s.MarkSet(rank, name)
	if t, err := s.On(rank, name); err == nil && t.Op == ir.State {
		s.turn.unwatched = true
	}
}
