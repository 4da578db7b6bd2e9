// Package fault words the reports of the two checks, that of compiled programs and that of captured PyTorch
// jobs, and decides which ranks a report blames: those in the minority, or all the parties if none is.
package fault

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A Kind is a reason to refuse a job.
type Kind string

// The kinds.
const (
	Disagreement Kind = "disagreement"
	Deadlock     Kind = "deadlock"
	Race         Kind = "race"
)

// A Report is the first fault that a check found.
type Report struct {
	Kind Kind
	// Ranks are at fault, ascending.
	Ranks []int
	// Text is a headline and a few indented lines.
	Text string
}

// New makes a report of a headline and the lines below it.
func New(kind Kind, ranks []int, headline string, lines ...string) *Report {
	return &Report{kind, ranks, strings.Join(append([]string{headline}, lines...), "\n  ")}
}

func (r *Report) Error() string { return string(r.Kind) + ": " + r.Text }

// maxLines keeps a report short whatever the size of the job.
const maxLines = 5

// abridged describes the first few items and the last. The format omitted gets the number of the others.
func abridged[T any](items []T, describe func(T) string, omitted string) (lines []string) {
	for i, item := range items {
		if i < maxLines-2 || i == len(items)-1 || len(items) <= maxLines {
			lines = append(lines, describe(item))
		} else if i == maxLines-2 {
			lines = append(lines, fmt.Sprintf(omitted, len(items)-maxLines+1))
		}
	}
	return lines
}

// A Side is the members of a collective that agree with each other, and the call that they make.
type Side[Call any] struct {
	Call  Call
	Ranks []int
}

// SortSides puts the smallest side first and the largest last.
func SortSides[Call any](sides []*Side[Call]) {
	slices.SortStableFunc(sides, func(a, b *Side[Call]) int { return cmp.Compare(len(a.Ranks), len(b.Ranks)) })
}

// Disagree reports two or more sorted sides, whose calls differ in what.
func Disagree[Call any](sides []*Side[Call], what string, describe func(*Side[Call]) string) *Report {
	largest := sides[len(sides)-1]
	var odd []int
	for _, side := range sides[:len(sides)-1] {
		odd = append(odd, side.Ranks...)
	}
	slices.Sort(odd)
	headline := RanksThat(odd, "differs", "differ") + " from the rest of the group in " + what
	if len(sides[len(sides)-2].Ranks) == len(largest.Ranks) {
		odd = union(odd, largest.Ranks)
		headline = RankNames(odd) + " differ in " + what
	}
	line := func(side *Side[Call]) string { return RankNames(side.Ranks) + ": " + describe(side) }
	return New(Disagreement, odd, headline, abridged(sides, line, "... and %d more different calls")...)
}
