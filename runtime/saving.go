package runtime

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/cluster"
	"github.com/lockstep-ml/lockstep/internal/units"
	"github.com/lockstep-ml/lockstep/runtime/internal/checkpoint"
	"github.com/lockstep-ml/lockstep/runtime/internal/host"
)

// saves is a session's means of saving in the background.
type saves struct {
	lane     *cluster.Lane // nil outside a Cluster
	reserved bool
	buffer   []byte
	inFlight *checkpoint.Background
	failure  error // of a save that has ended, until a call has returned it
}

// ReserveSaveMemory sets host memory aside for the copy of the state that BeginSave makes, until Close. The limit is
// for all processes of a machine together; 0 stands for half of the memory that is available, and a negative one for
// none. Of the machine that has least room, it returns the bytes that were granted and those that a whole copy needs.
//
// The first BeginSave calls it with 0 if nobody has. In a Cluster every process calls it, and only once.
func (s *Session) ReserveSaveMemory(ctx context.Context, limit int64) (granted, needed int64, err error) {
	if err := s.Wait(ctx); err != nil || s.pretends {
		return 0, 0, err
	}
	if s.saves.reserved {
		return 0, 0, errors.New("the memory for saves has been reserved already")
	}
	s.saves.reserved = true
	if limit == 0 {
		limit = s.spareMemory() / 2
	}
	own, tightest, err := s.checkpointed().ShareMemory(ctx, limit)
	if err != nil {
		return 0, 0, public(err)
	}
	if s.member != nil {
		s.member.Work("reserving host memory")
	}
	if s.saves.buffer, err = s.allocateHost(own.Granted); err != nil {
		err = fmt.Errorf("reserving %s of host memory for checkpoints: %w", units.Bytes(own.Granted), err)
	}
	if err = s.FirstError(ctx, err); err != nil {
		return 0, tightest.Needed, err
	}
	return tightest.Granted, tightest.Needed, nil
}

// spareMemory allows for arenas on the host, whose pages may not have been touched yet.
func (s *Session) spareMemory() int64 {
	return host.AvailableMemory() - int64(len(s.hosts))*s.plan.PeakBytes()
}

func (s *Session) allocateHost(bytes int64) ([]byte, error) {
	if s.gpu == nil || bytes == 0 {
		return make([]byte, bytes), nil
	}
	return s.gpu.AllocHost(bytes)
}

// BeginSave is Save in the background. It first waits for the save before it, as WaitSave does. It returns once the
// state is copied to host memory, and steps may then go on. What does not fit in the memory of ReserveSaveMemory
// is written before it returns. ctx must last until the save ends.
//
// If the writing fails, the session is stopped: Step soon returns ErrStopped, and WaitSave gives the cause.
func (s *Session) BeginSave(ctx context.Context, folder string, notes Notes) error {
	if err := s.WaitSave(ctx); err != nil {
		return err
	}
	if err := s.Wait(ctx); err != nil || s.pretends {
		return err
	}
	if !s.saves.reserved {
		if _, _, err := s.ReserveSaveMemory(ctx, 0); err != nil {
			return err
		}
	}
	var err error
	s.saves.inFlight, err = s.checkpointed().Begin(ctx, folder, checkpoint.Notes(notes), s.saves.lane, s.Stop)
	return public(err)
}

// WaitSave returns once no save is in flight, with the error of one that failed. In a Cluster all get the same. Save,
// Restore and Close wait too, and Close returns a failure that no call has returned yet.
func (s *Session) WaitSave(ctx context.Context) error {
	if err := s.saves.settle(ctx); err != nil {
		return err
	}
	failure := s.saves.failure
	s.saves.failure = nil
	return public(failure)
}

// settle waits for the save in flight, and keeps its outcome for later. It fails only if ctx ends first.
func (s *saves) settle(ctx context.Context) error {
	if s.inFlight == nil {
		return nil
	}
	ended, err := s.inFlight.Wait(ctx)
	if !ended {
		return err
	}
	s.inFlight, s.failure = nil, err
	return nil
}
