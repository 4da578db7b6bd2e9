package cluster

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

const (
	// suspiciousTicks of silence make a rank the one to blame when others are stuck.
	suspiciousTicks = 5
	// A rank at a slow task may go so long without progress, or for the timeout if that is longer.
	taskPatience = 10 * time.Minute
	// leastSilence is the shortest that is taken for a freeze, whatever the timeout.
	leastSilence = time.Second
)

// A pace measures time in ticks of a timer, so that a pause of the one who measures, or of the whole
// job, does not count.
type pace struct{ timeout, tick time.Duration }

func paceOf(timeout time.Duration) pace {
	const shortest, longest = 50 * time.Millisecond, 500 * time.Millisecond
	return pace{timeout, min(max(cmp.Or(timeout/10, longest), shortest), longest)}
}

func (p pace) exceeded(ticks int) bool {
	return p.timeout > 0 && time.Duration(ticks)*p.tick > p.timeout
}

func (p pace) frozen(ticks int) bool {
	return p.exceeded(ticks) && time.Duration(ticks)*p.tick > leastSilence
}

func frozen(rank int, host string, silence time.Duration) *Failure {
	return blame(rank, host, "is frozen or cut off: it has sent no heartbeat for %v", silence).transient()
}

func (h *hub) watch() {
	ticker := time.NewTicker(h.pace.tick)
	defer ticker.Stop()
	for {
		select {
		case <-h.ctx.Done():
			return
		case <-ticker.C:
			h.mu.Lock()
			h.fail(h.tick())
			h.mu.Unlock()
		}
	}
}

func (h *hub) update(rank int, s Status) {
	p := &h.peers[rank]
	if s.Steps != p.Steps || s.Ended != p.Ended || s.Moves != p.Moves {
		p.still, p.waited = 0, 0
	}
	s.Host = p.Host
	p.Status = s
	if r := h.lane(mainLane).round; r.data != nil && s.Steps > r.Steps {
		h.fail(h.outOfStep(r.opener, r.contribution, rank, contribution{Steps: s.Steps}))
	}
}

// tick lets time pass, and returns the failure that this reveals, if any.
func (h *hub) tick() *Failure {
	if h.age++; h.suspect != nil {
		if h.suspectAge++; time.Duration(h.suspectAge)*h.pace.tick > settling {
			return cmp.Or(h.silentRank(), h.suspect)
		}
	}
	if h.joined < len(h.peers) {
		return h.absentRank()
	}
	excused := slices.ContainsFunc(h.peers, func(p peer) bool {
		return p.Task != "" && time.Duration(p.still)*h.pace.tick < max(taskPatience, h.pace.timeout)
	})
	var isFrozen, isStuck bool
	for rank := range h.peers {
		p := &h.peers[rank]
		p.silent, p.still, p.waited = p.silent+1, p.still+1, p.waited+1
		if excused || !p.waits() {
			p.waited = 0
		}
		isFrozen, isStuck = isFrozen || h.pace.frozen(p.silent), isStuck || h.pace.exceeded(p.waited)
	}
	if isFrozen || isStuck {
		return cmp.Or(h.silentRank(), h.laggard())
	}
	return nil
}

func (h *hub) ranks(where func(peer) bool) (ranks []int) {
	for rank, p := range h.peers {
		if where(p) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (h *hub) absentRank() *Failure {
	if !h.pace.exceeded(h.age) {
		return nil
	}
	absent := h.ranks(func(p peer) bool { return p.out == nil })
	f := blame(absent[0], "", "did not join the job at %s within %v", h.listener.Addr(), h.pace.timeout)
	if len(absent) > 1 {
		f.Reason += fmt.Sprintf(" (ranks %s are missing)", ir.FormatRanks(absent))
	}
	if h.badTokens.Load() > 0 {
		f.Reason += "; a process with another job token was turned away"
	}
	return f.transient()
}

func (h *hub) silentRank() *Failure {
	silent := h.ranks(func(p peer) bool { return p.silent >= suspiciousTicks })
	if len(silent) == 0 {
		return nil
	}
	rank := slices.MaxFunc(silent, func(a, b int) int { return h.peers[a].silent - h.peers[b].silent })
	return frozen(rank, h.peers[rank].Host, time.Duration(h.peers[rank].silent)*h.pace.tick)
}

// laggard is the least advanced of the ranks that wait for nobody, or of all if every rank waits.
func (h *hub) laggard() *Failure {
	working := h.ranks(func(p peer) bool { return !p.waits() })
	candidates := working
	if len(working) == 0 {
		candidates = ir.Iotas(len(h.peers))
	}
	rank := slices.MinFunc(candidates, func(a, b int) int {
		p, q := h.peers[a], h.peers[b]
		return cmp.Or(cmp.Compare(p.Steps, q.Steps), cmp.Compare(p.Ended, q.Ended), cmp.Compare(p.Moves, q.Moves))
	})
	p := h.peers[rank]
	if len(working) == 0 {
		return blame(rank, p.Host, "has been stuck for over %v, %s; every rank waits, so suspect a GPU or the network",
			h.pace.timeout, p.where()).transient()
	}
	return blame(rank, p.Host, "has fallen behind: it is alive, but kept the others waiting for over %v, and was last %s",
		h.pace.timeout, p.where()).transient()
}
