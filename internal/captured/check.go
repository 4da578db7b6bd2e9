package captured

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/fault"
)

// A Proof says how far a check that found no fault reaches.
type Proof struct {
	// Calls counts the calls of all captured ranks.
	Calls int
	// Warnings tell of what works on some backends or sizes, and hangs on others.
	Warnings []string
	// NotProved lists, in sentences, what the check could not see.
	NotProved []string

	splitPairs bool
}

// Check looks for a disagreement, a deadlock or a race. A refusal is a *fault.Report.
func (j *Job) Check() (Proof, error) {
	proof := Proof{Warnings: j.distinct(func(r *Rank) []string { return r.warnings })}
	p, err := j.playOut(false)
	if report, _ := errors.AsType[*fault.Report](err); report != nil && report.Kind == fault.Deadlock {
		// The job may count on an isend not holding up an irecv, which is often so.
		if lenient, lenientErr := j.playOut(true); lenientErr == nil {
			p, err, proof.splitPairs = lenient, nil, true
			proof.Warnings = append(proof.Warnings, "NCCL runs the single transfers between two ranks in order, so this "+
				"finishes only while its messages fit NCCL's buffers; batch_isend_irecv is safe at any size. Otherwise "+report.Text)
		}
	}
	if err != nil {
		return proof, err
	}
	for _, a := range p.actors {
		if report := a.findRace(); report != nil {
			return proof, report
		}
		proof.Calls += len(a.rank.calls)
	}
	proof.NotProved = j.notProved(p.unmatched)
	return proof, nil
}

func (j *Job) playOut(splitPairs bool) (*play, error) {
	p := j.newPlay(nil, splitPairs)
	p.met = (*meeting).agree
	if err := p.run(); err != nil {
		return p, err
	}
	for _, a := range p.actors {
		if i := slices.IndexFunc(a.tasks, func(t *task) bool { return t.state == arrived }); i >= 0 {
			return p, deadlock(a.tasks[i])
		}
	}
	return p, nil
}

func (j *Job) notProved(unmatched []*call) []string {
	var gaps []string
	if len(j.Ranks) < j.World {
		gaps = append(gaps, fmt.Sprintf("Of %d ranks, it saw only %s. The others are taken to match them.", j.World, fault.RankNames(j.Numbers())))
	}
	if slices.ContainsFunc(j.Ranks, func(r *Rank) bool { return r.Ending.How == Cut }) {
		gaps = append(gaps, fmt.Sprintf("The script was stopped after %d steps, so later evaluations and checkpoints were not seen.", j.Steps()))
	}
	if j.Failure() != nil {
		gaps = append(gaps, "The script failed or hung, and what would have followed was not seen.")
	}
	if len(unmatched) > 0 {
		c := unmatched[0]
		gaps = append(gaps, fmt.Sprintf("The capture ends before the partners of %d calls, the first being rank %d's %s at %s.",
			len(unmatched), c.rank.Number, c.Op, c.place().line()))
	}
	if len(j.anySourceReceivers()) > 0 {
		gaps = append(gaps, "Transfers to a rank that receives from any source were not matched.")
	}
	for _, kind := range []struct {
		use   guessUse
		words string
	}{
		{branchedOn, "The script branched on guessed values, and only one side was seen, at %s."},
		{sizedBy, "The sizes of tensors came from guessed values at %s."},
		{onlyRead, "The script read guessed values, and any branch on them went one way only, at %s."},
	} {
		if lines := j.guessedAt(kind.use); len(lines) > 0 {
			gaps = append(gaps, fmt.Sprintf(kind.words, joinLines(lines)))
		}
	}
	return append(gaps, j.notes()...)
}

// maxGuessLines bounds a list of the places of guesses.
const maxGuessLines = 40

func joinLines(lines []string) string {
	text := strings.Join(lines[:min(len(lines), maxGuessLines)], "; ")
	if len(lines) > maxGuessLines {
		text += fmt.Sprintf("; and %d more", len(lines)-maxGuessLines)
	}
	return text
}

func (j *Job) guessedAt(use guessUse) []string {
	return j.distinct(func(r *Rank) (lines []string) {
		for _, g := range r.guesses {
			if g.Use == use {
				lines = append(lines, r.places[g.Place].String())
			}
		}
		return lines
	})
}

func (j *Job) notes() []string { return j.distinct(func(r *Rank) []string { return r.notes }) }

// distinct gathers texts from all ranks, each once, in the order of their first appearance.
func (j *Job) distinct(of func(*Rank) []string) (texts []string) {
	seen := map[string]bool{}
	for _, r := range j.Ranks {
		for _, text := range of(r) {
			if !seen[text] {
				seen[text], texts = true, append(texts, text)
			}
		}
	}
	return texts
}
