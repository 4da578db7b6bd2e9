package compile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// shownAtPeak is how many kinds of tensor an overflow lists.
const shownAtPeak = 10

// An OverflowError says that a rank cannot meet the memory limit, and what fills it.
type OverflowError struct{ text string }

func (e *OverflowError) Error() string { return e.text }

// Overflow returns an *OverflowError if some program is past the limit.
func (r *Result) Overflow() error {
	if last := r.lastResort; last != nil {
		if err := last.Overflow(); err != nil {
			return &OverflowError{fmt.Sprintf("if every token picks the experts of one rank, then even in %d turns, %v",
				last.Job.Routing.Turns, err)}
		}
	}
	i := slices.IndexFunc(r.builds, func(b *build) bool { return !b.fits(b.best) })
	if i < 0 {
		return nil
	}
	b, program := r.builds[i], r.Programs[i]
	var text strings.Builder
	fmt.Fprintf(&text, "rank %d needs %s with recomputation %s, and the memory limit is %s. Live at the peak:",
		b.rank, units.Bytes(program.ArenaBytes), r.Recomputed(i), units.Bytes(b.MemoryLimit))
	kinds := residentKinds(program.Peak)
	for _, k := range kinds[:min(len(kinds), shownAtPeak)] {
		fmt.Fprintf(&text, "\n  %9s  %4d × %s", units.Bytes(k.bytes), k.count, k.name)
	}
	var rest residentKind
	for _, k := range kinds[min(len(kinds), shownAtPeak):] {
		rest.bytes, rest.count = rest.bytes+k.bytes, rest.count+k.count
	}
	if rest.count > 0 {
		fmt.Fprintf(&text, "\n  %9s  %4d others", units.Bytes(rest.bytes), rest.count)
	}
	return &OverflowError{text.String()}
}

type residentKind struct {
	name  string
	count int
	bytes int64
}

// residentKinds groups the buffers that one line makes in one shape, the largest group first.
func residentKinds(residents []lir.Resident) []residentKind {
	var kinds []residentKind
	index := map[string]int{}
	for _, r := range residents {
		n, what := r.Node, "scratch"
		if r.Value != nil {
			what = ir.Mesh{}.Format(ir.Type{DType: r.Value.Type.DType, Shape: r.Value.Local})
		}
		what += " " + n.Op.Name
		if n.Phase != ir.Forward {
			what += " (" + n.Phase.String() + ")"
		}
		key := strings.TrimSuffix(what+" at "+n.Pos, " at ")
		if _, known := index[key]; !known {
			index[key] = len(kinds)
			kinds = append(kinds, residentKind{name: key})
			if n.Name() != "" {
				kinds[index[key]].name += fmt.Sprintf(", such as %q", n.Name())
			}
		}
		kinds[index[key]].count++
		kinds[index[key]].bytes += r.Bytes
	}
	slices.SortStableFunc(kinds, func(a, b residentKind) int { return cmp.Compare(b.bytes, a.bytes) })
	return kinds
}
