package host

import "github.com/lockstep-ml/lockstep/internal/ir"

func assignSlots(l *launch, w *workspace) {
	a, k := l.Attrs.(ir.AssignSlotsAttrs), int64(l.in[0].size(1))
	none := func(t tensor) []int64 {
		values := take[int64](w, t.elements)
		for i := range values {
			values[i] = -1
		}
		return values
	}
	places, tokens, choices, counts := none(l.out[0]), none(l.out[1]), none(l.out[2]), take[int64](w, int(a.Ranks))
	latest := none(l.out[3]) // by rank, the last token that has asked for a slot
	for i, expert := range readAll[int64](w, l.in[0]) {
		if expert < 0 || expert >= a.Ranks*a.PerRank {
			continue
		}
		token, rank := int64(i)/k, expert/a.PerRank
		first := latest[rank] != token
		if first {
			latest[rank] = token
			counts[rank]++
		}
		if counts[rank] > a.Block {
			continue
		}
		slot := rank*a.Block + counts[rank] - 1
		if first {
			places[i], tokens[slot] = slot, token
		}
		choices[slot*k+int64(i)%k] = expert % a.PerRank
	}
	for i, values := range [][]int64{places, tokens, choices, counts} {
		writeRow(l.out[i], 0, values)
	}
}
