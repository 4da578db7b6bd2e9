package fault

import "slices"

// A Wait is one edge of the graph of who waits for whom.
type Wait struct {
	// Present are the ranks that have made the call, and Awaited those that they wait for.
	Present, Awaited []int
	// Call describes the call. Most waits of a long cycle are never shown.
	Call func() string
}

func (w Wait) String() string {
	whom := RankNames(w.Awaited)
	if slices.Equal(w.Awaited, w.Present) {
		whom = "itself"
	}
	return RanksThat(w.Present, "waits", "wait") + " for " + whom + " in " + w.Call()
}

// Cycle reports waits that come round. It begins with the one that has the fewest ranks in it, since those are the odd ones.
func Cycle(cycle []Wait, advice ...string) *Report {
	first := 0
	for i, w := range cycle {
		if len(w.Present) < len(cycle[first].Present) {
			first = i
		}
	}
	cycle = slices.Concat(cycle[first:], cycle[:first])

	var fewest [][]int
	for _, w := range cycle {
		if len(w.Present) == len(cycle[0].Present) {
			fewest = append(fewest, w.Present)
		}
	}
	odd, lines := union(fewest...), abridged(cycle, Wait.String, "... and so on through %d more")
	return New(Deadlock, odd, RanksThat(odd, "is", "are")+" in a cycle of waits", append(lines, advice...)...)
}

// Unanswered reports a wait for ranks that never make the call. instead is a clause that says what they do.
func Unanswered(w Wait, instead string, advice ...string) *Report {
	odd, headline := union(w.Present, w.Awaited), instead+" without the matching call"
	switch {
	case len(w.Awaited) < len(w.Present):
		odd = w.Awaited
	case len(w.Awaited) > len(w.Present):
		odd, headline = w.Present, RanksThat(w.Present, "makes", "make")+" a call, but "+headline
	}
	return New(Deadlock, odd, headline, append([]string{w.String()}, advice...)...)
}
