package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A turn is common to the sessions that share state. Their ranks know nothing of each other's streams,
// so one session at a time may have work in flight.
type turn struct {
	holder *Session
	// changes counts what may have changed the state: each setting of it, and each step of a program that updates any.
	changes int64
	// unwatched says that some state lies in the caller's memory.
	unwatched bool
}

// takeTurn waits for the work of the session that last used the state.
func (s *Session) takeTurn(ctx context.Context) error {
	if s.failure != nil {
		return s.failure
	}
	if other := s.turn.holder; other != nil && other != s {
		if err := other.Wait(ctx); err != nil {
			return fmt.Errorf("a session that shares this one's state has failed: %w", err)
		}
	}
	s.turn.holder = s
	return nil
}

// CanLend reports why a plan's states cannot be this session's, if they cannot. It returns once the
// session is idle.
func (s *Session) CanLend(ctx context.Context, plan *lir.Plan) error {
	if err := s.Wait(ctx); err != nil {
		return err
	}
	mesh := plan.Job.Mesh
	if own := s.plan.Job.Mesh; own.String() != mesh.String() {
		return fmt.Errorf("its mesh is %q, and this program's is %q", own, mesh)
	}
	anywhere := map[string]lir.Tensor{}
	for _, p := range s.plan.Programs {
		maps.Copy(anywhere, p.States())
	}
	seen, shared := map[[2]int]bool{}, false
	for rank := range mesh.Ranks() {
		pair := [2]int{plan.Job.ProgramOf(rank), s.plan.Job.ProgramOf(rank)}
		if seen[pair] {
			continue
		}
		seen[pair] = true
		wanted, offered := plan.Programs[pair[0]].States(), s.plan.Programs[pair[1]].States()
		for _, name := range slices.Sorted(maps.Keys(wanted)) {
			_, known := anywhere[name]
			switch t, here := offered[name]; {
			case known && !here:
				return fmt.Errorf("rank %d needs state %q, which that session keeps on other ranks", rank, name)
			case here && !t.Type.Equal(wanted[name].Type):
				return fmt.Errorf("state %q is %s there, and %s in this program", name, mesh.Format(t.Type), mesh.Format(wanted[name].Type))
			}
			shared = shared || known
		}
	}
	if !shared {
		return errors.New("it has no state with the name of one of this program's")
	}
	return nil
}
