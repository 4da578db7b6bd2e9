package ir

import (
	"cmp"
	"slices"
)

// A Part is a mesh axis or a piece of one, seen as a digit of the rank number: a rank's
// coordinate on it is rank % Hi / Lo.
type Part struct{ Lo, Hi int }

// Size is the number of coordinates on the part.
func (p Part) Size() int { return p.Hi / p.Lo }

// Coord is a rank's coordinate on the part.
func (p Part) Coord(rank int) int { return rank % p.Hi / p.Lo }

// Axes is a set of parts: ascending, with neighbours merged and none of size 1. Sets are never
// changed in place. All the bounds met in one graph divide one another (see Builder.cut), so set
// algebra is interval algebra.
type Axes []Part

// AxesOf is the set that covers the given parts.
func AxesOf(parts ...Part) Axes {
	if len(parts) == 0 {
		return nil
	}
	sorted := slices.Clone(parts)
	slices.SortFunc(sorted, func(a, b Part) int { return cmp.Compare(a.Lo, b.Lo) })
	set := Axes(sorted[:0])
	for _, p := range sorted {
		switch last := len(set) - 1; {
		case p.Lo >= p.Hi:
		case last >= 0 && p.Lo <= set[last].Hi:
			set[last].Hi = max(set[last].Hi, p.Hi)
		default:
			set = append(set, p)
		}
	}
	if len(set) == 0 {
		return nil
	}
	return set
}

// Union is the set of parts in either.
func (a Axes) Union(b Axes) Axes {
	switch {
	case len(b) == 0:
		return a
	case len(a) == 0:
		return b
	}
	return AxesOf(slices.Concat(a, b)...)
}

// Intersect is the set of parts in both.
func (a Axes) Intersect(b Axes) Axes {
	var both Axes
	for _, p := range a {
		for _, q := range b {
			if lo, hi := max(p.Lo, q.Lo), min(p.Hi, q.Hi); lo < hi {
				both = append(both, Part{lo, hi})
			}
		}
	}
	return both
}

// Minus is the set of parts in a and not in b.
func (a Axes) Minus(b Axes) Axes {
	if len(b) == 0 {
		return a
	}
	var rest Axes
	for _, p := range a {
		for _, q := range b {
			if q.Hi <= p.Lo || q.Lo >= p.Hi {
				continue
			}
			if q.Lo > p.Lo {
				rest = append(rest, Part{p.Lo, q.Lo})
			}
			p.Lo = q.Hi
		}
		if p.Lo < p.Hi {
			rest = append(rest, p)
		}
	}
	return rest
}

// Overlaps reports whether some of p is in the set.
func (a Axes) Overlaps(p Part) bool {
	return slices.ContainsFunc(a, func(q Part) bool { return max(p.Lo, q.Lo) < min(p.Hi, q.Hi) })
}

// Covers reports whether all of p is in the set.
func (a Axes) Covers(p Part) bool {
	return slices.ContainsFunc(a, func(q Part) bool { return q.Lo <= p.Lo && p.Hi <= q.Hi })
}

// Size is the number of ranks that differ only on these axes.
func (a Axes) Size() int { return ways(a) }

// Coord is a rank's position among the ranks that differ from it only on these axes.
func (a Axes) Coord(rank int) int {
	coord := 0
	for _, p := range slices.Backward(a) {
		coord = coord*p.Size() + p.Coord(rank)
	}
	return coord
}

// WithCoord is the rank that differs from the given one only in having coord on these axes.
func (a Axes) WithCoord(rank, coord int) int {
	for _, p := range a {
		rank += (coord%p.Size() - p.Coord(rank)) * p.Lo
		coord /= p.Size()
	}
	return rank
}

func ways(parts []Part) int {
	n := 1
	for _, p := range parts {
		n *= p.Size()
	}
	return n
}
