package captured

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

func refusal(t require.TestingT, job *Job) *fault.Report {
	_, err := job.Check()
	var report *fault.Report
	require.ErrorAs(t, err, &report)
	return report
}

func proofOf(t require.TestingT, job *Job) Proof {
	proof, err := job.Check()
	require.NoError(t, err)
	return proof
}

func TestTheOddRankComesFirstWithItsCallers(t *testing.T) {
	report := refusal(t, jobOf(t, 3, func(s *script) {
		if s.rank == 1 {
			s.call(barrier, 0, `"root":0`)
		}
		s.allReduce(0, 0)
	}))
	require.Equal(t, []int{1}, report.Ranks)
	require.Equal(t, `disagreement: rank 1 differs from the rest of the group in the kind of collective
  rank 1: barrier on ranks 0-2 at job.py:1
      called from job.py:99
  ranks 0,2: all_reduce (sum) of 16777216 bfloat16 on ranks 0-2 at job.py:1
      called from job.py:99`, report.Error())
}

func TestTwoGroupsInOppositeOrders(t *testing.T) {
	job := func(between func(s *script, event int)) *Job {
		return jobOf(t, 2, func(s *script) {
			s.group("1", "nccl", 0, 1)
			between(s, s.allReduce(s.rank, 0))
			s.allReduce(1-s.rank, 1)
		})
	}
	require.Equal(t, 4, proofOf(t, job(func(*script, int) {})).Calls)
	require.Equal(t, fault.Deadlock, refusal(t, job((*script).wait)).Kind)
	require.Equal(t, fault.Deadlock, refusal(t, job((*script).sync)).Kind)
}

func TestASwapOfSingleTransfers(t *testing.T) {
	job := func(backend string, blocking bool) *Job {
		return jobOf(t, 2, func(s *script) {
			group := s.group("1", backend, 0, 1)
			if sent := s.transfer(send, group, 1-s.rank, 0); blocking {
				s.wait(sent)
			}
			s.transfer(recv, group, 1-s.rank, 1)
		})
	}
	require.Empty(t, proofOf(t, job("gloo", false)).Warnings)
	require.Len(t, proofOf(t, job("nccl", false)).Warnings, 1)
	require.Contains(t, refusal(t, job("nccl", true)).Text, "a send blocks until its receive")
}

func TestRacesNeedAWriteAndNoWait(t *testing.T) {
	for name, c := range map[string]struct {
		body  func(s *script)
		races bool
	}{
		"read early":     {func(s *script) { s.allReduce(0, 0); s.matmul(0, 1) }, true},
		"read in time":   {func(s *script) { s.wait(s.allReduce(0, 0)); s.matmul(0, 1) }, false},
		"other memory":   {func(s *script) { s.allReduce(0, 0); s.matmul(1, 2) }, false},
		"a later wait":   {func(s *script) { s.allReduce(0, 0); s.wait(s.allReduce(0, 1)); s.matmul(0, 2) }, false},
		"an earlier one": {func(s *script) { e := s.allReduce(0, 0); s.allReduce(0, 1); s.wait(e); s.matmul(1, 2) }, true},
		"another stream": {func(s *script) { s.wait(s.allReduce(0, 0)); s.stream = 1; s.matmul(0, 1) }, true},
		"the host waits": {func(s *script) { s.sync(s.allReduce(0, 0)); s.stream = 1; s.matmul(0, 1) }, false},
		"another group":  {func(s *script) { s.allReduce(0, 0); s.allReduce(s.group("1", "nccl", 0), 0) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			if job := jobOf(t, 1, c.body); c.races {
				require.Equal(t, fault.Race, refusal(t, job).Kind)
			} else {
				proofOf(t, job)
			}
		})
	}
}

func TestACallMayLieJustPastTheCut(t *testing.T) {
	job := func(extraAt int) *Job {
		return jobOf(t, 2, func(s *script) {
			for step := range 4 {
				if s.rank == 0 && step == extraAt {
					s.wait(s.allReduce(0, 0))
				}
				s.step()
			}
			s.ending = Cut
		})
	}
	require.Contains(t, proofOf(t, job(3)).NotProved[1], "ends before the partners")
	require.Contains(t, refusal(t, job(1)).Text, "rank 1 goes on to later steps")
}

// Calls that every rank makes in one global order can never deadlock, however they are waited for.
// Without any one of them, some rank waits for ever.
func TestGloballyOrderedCallsAreSoundUntilOneIsDropped(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		world := rapid.IntRange(2, 5).Draw(t, "world")
		sets := rapid.SliceOfN(rapid.SliceOfNDistinct(rapid.IntRange(0, world-1), 2, world, rapid.ID), 1, 12).Draw(t, "members")
		waits := rapid.SliceOfN(rapid.IntRange(0, 2), world*len(sets), world*len(sets)).Draw(t, "waits")
		job := func(dropped int) *Job {
			return jobOf(t, world, func(s *script) {
				for i, members := range sets {
					if !slices.Contains(members, s.rank) || i == dropped && s.rank == members[0] {
						continue
					}
					var event int
					if len(members) == 2 {
						position := slices.Index(members, s.rank)
						event = s.transfer([]callOp{send, recv}[position], 0, members[1-position], onHost)
					} else {
						event = s.allReduce(s.group("g", "nccl", members...), onHost)
					}
					[]func(int){s.wait, s.sync, func(int) {}}[waits[i*world+s.rank]](event)
				}
			})
		}
		require.Empty(t, proofOf(t, job(-1)).Warnings)
		require.Equal(t, fault.Deadlock, refusal(t, job(rapid.IntRange(0, len(sets)-1).Draw(t, "dropped"))).Kind)
	})
}
