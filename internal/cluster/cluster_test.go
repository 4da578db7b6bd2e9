package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/lockstep-ml/lockstep/internal/backend"
	"github.com/lockstep-ml/lockstep/internal/cluster/rendezvous"
	"github.com/lockstep-ml/lockstep/internal/cluster/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const token = "secret"

func jobOf(t testing.TB, size int, timeout time.Duration) Options {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return Options{rendezvous.Place{Size: size, Address: listener.Addr().String()}, token, timeout}
}

func (o Options) as(rank int) Options {
	o.Rank = rank
	return o
}

func each(size int, f func(rank int) error) []error {
	errs := make([]error, size)
	var all sync.WaitGroup
	for rank := range size {
		all.Go(func() { errs[rank] = f(rank) })
	}
	all.Wait()
	return errs
}

// play joins every rank, runs it, and returns what each hears on leaving.
func play(t testing.TB, o Options, body func(rank int, m *Member) error) []error {
	return each(o.Size, func(rank int) error {
		m, err := Join(t.Context(), o.as(rank))
		if err != nil {
			return err
		}
		_ = m.Fail(body(rank, m))
		return m.Leave()
	})
}

func requireBlamed(t *testing.T, errs []error, rank int, transient bool, pattern string) {
	t.Helper()
	for _, err := range errs {
		f, ok := errors.AsType[*Failure](err)
		require.True(t, ok, "%v", err)
		require.Equal(t, rank, f.Rank, f.Reason)
		require.Equal(t, transient, f.Transient, f.Reason)
		require.Regexp(t, fmt.Sprintf("^rank %d .*%s", rank, pattern), f.Error())
	}
}

func TestRoundsKeysAndLinks(t *testing.T) {
	const size = 4
	require.NoError(t, errors.Join(play(t, jobOf(t, size, 0), func(rank int, m *Member) error {
		all, err := Agree(t.Context(), m, "count", 10*rank, func(all []int) ([]int, error) { return all, nil })
		assert.Equal(t, []int{0, 10, 20, 30}, all)
		next, previous := (rank+1)%size, (rank+size-1)%size
		err = errors.Join(err, m.Listen(), m.Send(t.Context(), next, "tag", []byte{byte(rank)}), m.Set(t.Context(), fmt.Sprint(rank), []byte{byte(rank)}))
		got, receiveErr := m.Receive(t.Context(), previous, "tag")
		value, getErr := m.Get(t.Context(), fmt.Sprint(next))
		assert.Equal(t, [][]byte{{byte(previous)}, {byte(next)}}, [][]byte{got, value})
		return errors.Join(err, receiveErr, getErr)
	})...))
}

func TestStraysHarmNothing(t *testing.T) {
	o := jobOf(t, 2, 0)
	dropped := func(talk func(conn net.Conn)) {
		conn, err := net.Dial("tcp", o.Address)
		if assert.NoError(t, err) {
			defer conn.Close()
			assert.NoError(t, conn.SetDeadline(time.Now().Add(handshakeTimeout/2)))
			talk(conn)
			_, err = io.ReadAll(conn)
			assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		}
	}
	require.NoError(t, errors.Join(play(t, o, func(rank int, m *Member) error {
		if rank == 0 {
			return nil
		}
		silent, err := net.Dial("tcp", o.Address)
		if err != nil {
			return err
		}
		t.Cleanup(func() { silent.Close() })
		dropped(func(conn net.Conn) { _, _ = io.WriteString(conn, "GET / HTTP/1.1\r\n\r\n") })
		for _, f := range []wire.Frame{
			{Kind: kindJoin, Body: make([]byte, 2*maxHello)}, {Kind: kindJoin, Body: []byte("{")}, {Kind: 200},
			message(kindLink, hello{Rank: 1}), message(kindFailure, Failure{}), message(kindJoin, hello{Rank: -1}),
		} {
			dropped(func(conn net.Conn) { _ = errors.Join(wire.Greet(conn, token), wire.Write(conn, f)) })
		}
		_, err = Join(t.Context(), o.as(1))
		assert.ErrorContains(t, err, "another job is running there")
		_, err = Join(t.Context(), Options{o.as(1).Place, "guess", 0})
		assert.ErrorIs(t, err, wire.ErrToken)
		_, err = Ask(t.Context(), o.Address, "")
		assert.ErrorIs(t, err, wire.ErrToken)
		ranks, err := Ask(t.Context(), o.Address, token)
		assert.Len(t, ranks, 2)
		return err
	})...))
}

func TestAJobThatCannotGather(t *testing.T) {
	joinAs := func(options ...Options) []error {
		return each(len(options), func(i int) error {
			_, err := Join(t.Context(), options[i])
			return err
		})
	}
	for name, check := range map[string]func(t *testing.T, o Options){
		"absent":        func(t *testing.T, o Options) { requireBlamed(t, joinAs(o, o.as(2)), 1, true, "did not join") },
		"no rank 0":     func(t *testing.T, o Options) { requireBlamed(t, joinAs(o.as(1), o.as(2)), 0, true, "did not appear") },
		"started twice": func(t *testing.T, o Options) { requireBlamed(t, joinAs(o, o.as(1), o.as(1)), 1, false, "twice") },
		"another size": func(t *testing.T, o Options) {
			odd := o.as(7)
			odd.Size = 8
			requireBlamed(t, joinAs(o, odd), 7, false, "size 8")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t, jobOf(t, 3, time.Second))
		})
	}
}

type mapStore struct{ sync.Map }

func (s *mapStore) Set(_ context.Context, key string, value []byte) error {
	s.Store(key, value)
	return nil
}

func (s *mapStore) Get(_ context.Context, key string) ([]byte, error) {
	value, _ := s.Load(key)
	data, _ := value.([]byte)
	return data, nil
}

func TestARestartNeverSeesTheOldNCCLID(t *testing.T) {
	o := jobOf(t, 2, 0)
	o.Store = new(mapStore)
	for _, id := range []string{"old", "new"} {
		require.NoError(t, errors.Join(each(2, func(rank int) error {
			const late = 50 * time.Millisecond
			if rank == 0 {
				time.Sleep(late)
			}
			m, err := Join(t.Context(), o.as(rank))
			if err != nil {
				return err
			}
			if rank == 0 {
				time.Sleep(late)
				err = m.Set(t.Context(), "nccl", []byte(id))
			}
			got, getErr := m.Get(t.Context(), "nccl")
			assert.Equal(t, id, string(got))
			return errors.Join(err, getErr, m.Leave())
		})...))
	}
}

type standing backend.Progress

func (s standing) Progress() backend.Progress { return backend.Progress(s) }

func TestWatchdog(t *testing.T) {
	const timeout = time.Second
	// Ranks 0 and 1 wait in a collective, while rank 2 does as a case says.
	with := func(t *testing.T, odd func(m *Member) error) []error {
		t.Parallel()
		return play(t, jobOf(t, 3, timeout), func(rank int, m *Member) error {
			err := m.BeginStep(t.Context(), 7)
			if rank == 2 {
				return errors.Join(err, odd(m), m.Set(t.Context(), "done", nil))
			}
			m.Observe(standing{Ended: 4, Pending: "all_gather"})
			_, _ = m.Get(t.Context(), "done")
			return err
		})
	}
	hang := func(m *Member) error {
		<-m.Life().Done()
		return nil
	}
	t.Run("behind", func(t *testing.T) {
		errs := with(t, hang)
		requireBlamed(t, errs, 2, true, "fallen behind")
		require.ErrorContains(t, errs[0], "rank 0 was in step 7, at all_gather")
	})
	t.Run("all wait", func(t *testing.T) {
		requireBlamed(t, with(t, func(m *Member) error {
			m.Observe(standing{Ended: 3, Pending: "send"})
			return hang(m)
		}), 2, true, "stuck.*at send")
	})
	t.Run("slow work is no hang", func(t *testing.T) {
		require.NoError(t, errors.Join(with(t, func(m *Member) error {
			m.Work("saving")
			time.Sleep(2 * timeout)
			return nil
		})...))
	})
	t.Run("a lone suspicion stands", func(t *testing.T) {
		requireBlamed(t, with(t, func(m *Member) error {
			m.Work("connecting")
			return m.Suspect(errors.New("remote error"))
		}), 2, true, "remote error")
	})
}

func TestTheFirstCauseOutranksItsEchoes(t *testing.T) {
	cause := errors.New("out of\nmemory")
	errs := play(t, jobOf(t, 3, 0), func(rank int, m *Member) error {
		if rank != 1 {
			return m.Suspect(errors.New("the peer hung up"))
		}
		time.Sleep(100 * time.Millisecond)
		return cause
	})
	requireBlamed(t, errs, 1, false, "failed: out of; memory$")
	require.ErrorIs(t, errs[1], cause)
}

func TestAllStopBeforeTheSameStep(t *testing.T) {
	var steps [3]int64
	require.NoError(t, errors.Join(play(t, jobOf(t, len(steps), 0), func(rank int, m *Member) error {
		for ; ; steps[rank]++ {
			if err := m.BeginStep(t.Context(), steps[rank]); errors.Is(err, ErrStopped) {
				return nil
			} else if err != nil {
				return err
			}
			if time.Sleep(time.Duration(rank+1) * 100 * time.Microsecond); rank == 2 && steps[rank] == 5 {
				m.Stop()
			}
		}
	})...))
	require.Greater(t, steps[0], int64(5))
	require.Equal(t, [3]int64{steps[0], steps[0], steps[0]}, steps)
}

func TestCompare(t *testing.T) {
	for want, change := range map[string]func(all []Setup){
		"": func(all []Setup) { all[1].Provenance["--gpu"], all[1].Host, all[1].UUID = "h200", "b", "0" },
		"rank 0 on a has NCCL 2.27.0, but ranks 1-2 have 2.28.3":                        func(all []Setup) { all[0].Settings["NCCL"] = "2.27.0" },
		"rank 2 on a has NCCL_ALGO Tree, but ranks 0-1 have unset":                      func(all []Setup) { all[2].Settings["NCCL_ALGO"] = "Tree" },
		"rank 1 on a has a program with the fingerprint other, but ranks 0,2 have same": func(all []Setup) { all[1].Fingerprint = "other" },
		"rank 1 on a has --zero 1, but rank 0 has unset, so their programs differ": func(all []Setup) {
			all[1].Fingerprint, all[1].Provenance["--zero"] = "other", "1"
		},
		`rank 2 on a and rank 0 both use GPU 2, and CUDA_VISIBLE_DEVICES is "0"`: func(all []Setup) { all[2].UUID = all[0].UUID },
	} {
		all := make([]Setup, 3)
		for rank := range all {
			all[rank] = Setup{
				Settings: map[string]string{"NCCL": "2.28.3"}, Provenance: map[string]string{}, Fingerprint: "same", Host: "a",
				GPU: fmt.Sprint("GPU ", rank), UUID: fmt.Sprint(rank), Visible: `CUDA_VISIBLE_DEVICES is "0"`,
			}
		}
		if change(all); want == "" {
			require.Nil(t, compare(all))
		} else {
			require.ErrorContains(t, compare(all), want)
		}
	}
}

// FuzzMessages has a rank that knows the token send anything to the hub, and the hub to a rank.
func FuzzMessages(f *testing.F) {
	for kind := range kindData {
		f.Add(kind, []byte(`{"Round": "leave", "Steps": 1, "Rank": 9}`), kind+1, []byte("3"))
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f, err)
	defer listener.Close()
	f.Fuzz(func(t *testing.T, first byte, firstBody []byte, second byte, secondBody []byte) {
		h := &hub{pace: paceOf(1), peers: []peer{{out: newOutbox()}, {out: newOutbox()}}, joined: 2, listener: listener}
		h.values, h.getters, h.lanes = map[string][]byte{}, map[string][]getter{}, map[int]*gathering{}
		m := newMember(Options{})
		for rank, frame := range []wire.Frame{{Kind: first, Body: firstBody}, {Kind: second, Body: secondBody}} {
			hubErr, memberErr := h.receive(rank, frame), m.receive(frame)
			if h.fail(h.tick()); frame.Kind == 0 || frame.Kind >= kindData {
				require.Error(t, hubErr)
				require.Error(t, memberErr)
			}
		}
	})
}

// BenchmarkMeeting has 1,024 ranks join on loopback, compare their setups and leave.
func BenchmarkMeeting(b *testing.B) {
	for b.Loop() {
		require.NoError(b, errors.Join(play(b, jobOf(b, 1024, time.Minute), func(_ int, m *Member) error {
			return m.Compare(b.Context(), Setup{Fingerprint: "same"})
		})...))
	}
}

func TestALanesRoundsRunBesideTheSteps(t *testing.T) {
	require.NoError(t, errors.Join(play(t, jobOf(t, 3, time.Minute), func(rank int, m *Member) error {
		lane, agreed := m.NewLane(), make(chan error, 1)
		for step := range 3 {
			if step == rank {
				go func() { agreed <- lane.FirstError(t.Context(), "write", map[int]error{2: io.ErrShortWrite}[rank]) }()
			}
			if err := errors.Join(m.BeginStep(t.Context(), int64(step)), m.Barrier(t.Context(), "meet")); err != nil {
				return err
			}
		}
		assert.ErrorContains(t, <-agreed, "short write")
		return nil
	})...))
}

func TestARankThatHangsInALaneIsBlamedOnceTheOthersAttendToIt(t *testing.T) {
	errs := play(t, jobOf(t, 2, 200*time.Millisecond), func(rank int, m *Member) error {
		lane := m.NewLane()
		defer lane.Attend()()
		if rank == 1 {
			<-m.Life().Done()
			return nil
		}
		return lane.FirstError(t.Context(), "write", nil)
	})
	requireBlamed(t, errs, 1, true, "has fallen behind")
}
