package lockstep_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
)

// requireSaved checks that a folder holds the state of drifting after so many steps.
func requireSaved(t *testing.T, folder string, steps int) {
	want, got, elements := sessionOf(t, "tp=1", drifting), sessionOf(t, "tp=1", drifting), elementsOf(t)
	stepTimes(t, want, steps)
	notes, err := got.Restore(t.Context(), folder, "")
	require.NoError(t, err)
	require.EqualValues(t, []int64{int64(steps), int64(steps)}, []int64{got.Steps(), notes.Numbers["position"]})
	require.Equal(t, elements(want.Get("gate_up")), elements(got.Get("gate_up")))
	require.EqualValues(t, steps, elements(got.Get("count")))
}

// saveWhileStepping begins a save after each of three steps, takes more steps, and leaves the waiting to Close.
func saveWhileStepping(t *testing.T, s *lockstep.Session, folder string, limit int64) error {
	granted, needed, err := s.ReserveSaveMemory(t.Context(), limit)
	if limit == 0 {
		limit = needed
	}
	assert.Equal(t, min(max(limit, 0), needed), granted)
	notes := lockstep.Notes{Numbers: map[string]int64{}}
	for err == nil && s.Steps() < 9 {
		err = s.Step(t.Context())
		notes.Numbers["position"] = s.Steps()
		if err == nil && s.Steps() <= 3 {
			err = s.BeginSave(t.Context(), folder, notes)
		}
	}
	return err
}

func TestABackgroundSaveHoldsTheStateOfItsOwnStep(t *testing.T) {
	program := programOf(t, "dp=2,tp=2", drifting)
	for _, limit := range []int64{0, -1, 20, 100} {
		t.Run(fmt.Sprint("limit ", limit), func(t *testing.T) {
			alone, together, s := t.TempDir(), t.TempDir(), sessionOf(t, "dp=2,tp=2", drifting)
			require.NoError(t, errors.Join(saveWhileStepping(t, s, alone, limit), s.Close()))
			requireSaved(t, alone, 3)
			require.NoError(t, errors.Join(inCluster(t, program, func(_ *lockstep.Cluster, s *lockstep.Session) error {
				return saveWhileStepping(t, s, together, limit)
			})...))
			requireSaved(t, together, 3)
			require.Len(t, filesIn(t, together), 4, "the rotation, and one checkpoint of two shards")
		})
	}
}

func TestAFailedBackgroundSaveStopsEveryRankAndCanBeTriedAgain(t *testing.T) {
	folder := t.TempDir()
	obstacle := filepath.Join(folder, ".rotation.json.partial")
	require.NoError(t, os.Mkdir(obstacle, 0o700))
	var stops [2]int64
	require.NoError(t, errors.Join(inCluster(t, programOf(t, "tp=2", drifting), func(c *lockstep.Cluster, s *lockstep.Session) error {
		err := s.BeginSave(t.Context(), folder, lockstep.Notes{})
		for err == nil {
			err = s.Step(t.Context())
		}
		assert.ErrorIs(t, err, lockstep.ErrStopped)
		assert.ErrorContains(t, s.WaitSave(t.Context()), "saving step 0: ")
		stops[c.Rank()] = s.Steps()
		if c.Rank() == 0 {
			assert.NoError(t, os.Remove(obstacle))
		}
		return s.Save(t.Context(), folder, lockstep.Notes{Numbers: map[string]int64{"position": s.Steps()}})
	})...))
	require.Equal(t, stops[0], stops[1])
	requireSaved(t, folder, int(stops[0]))
}

func TestCloseReportsAFailedSaveThatNobodyWaitedFor(t *testing.T) {
	folder, s := t.TempDir(), sessionOf(t, "tp=1", drifting)
	require.NoError(t, os.Mkdir(filepath.Join(folder, ".rotation.json.partial"), 0o700))
	require.NoError(t, s.BeginSave(t.Context(), folder, lockstep.Notes{}))
	require.NoError(t, s.Save(t.Context(), t.TempDir(), lockstep.Notes{}))
	require.ErrorContains(t, s.Close(), "saving step 0: ")
	require.Empty(t, filesIn(t, folder))
}
