package ir

import (
	"slices"
	"strconv"
	"strings"
)

// A Group is who takes part in a collective: the ranks that differ only on Axes, or the listed
// Ranks. It is plain data, never a live communicator.
type Group struct {
	Axes  Axes
	Ranks []int // ascending
}

// Listed reports whether the group names its ranks.
func (g Group) Listed() bool { return g.Ranks != nil }

// Size is the number of members.
func (g Group) Size() int {
	if g.Listed() {
		return len(g.Ranks)
	}
	return g.Axes.Size()
}

// Equal reports whether two groups are written alike.
func (g Group) Equal(h Group) bool {
	return slices.Equal(g.Axes, h.Axes) && slices.Equal(g.Ranks, h.Ranks)
}

// Members lists, ascending, the group as the given rank sees it.
func (g Group) Members(rank int) []int {
	if g.Listed() {
		return g.Ranks
	}
	members := make([]int, g.Size())
	for i := range members {
		members[i] = g.Axes.WithCoord(rank, i)
	}
	return members
}

// Index is a rank's position in Members, or -1.
func (g Group) Index(rank int) int {
	if g.Listed() {
		return slices.Index(g.Ranks, rank)
	}
	return g.Axes.Coord(rank)
}

// RootIndex is the position in Members of a root, which is a rank in a listed group and a
// coordinate in a group of axes; or -1.
func (g Group) RootIndex(root int) int {
	if g.Listed() {
		return g.Index(root)
	}
	if root < 0 || root >= g.Size() {
		return -1
	}
	return root
}

// GroupName names a group: "dp,fsdp" or "[0-3,8]".
func (m Mesh) GroupName(g Group) string {
	switch {
	case g.Listed():
		return "[" + FormatRanks(g.Ranks) + "]"
	case len(g.Axes) == 0:
		return "self"
	}
	return m.AxesName(g.Axes)
}

// FormatRanks writes ascending ranks with runs shortened: "0-3,8".
func FormatRanks(ranks []int) string {
	var runs []string
	for i := 0; i < len(ranks); i++ {
		start := i
		for i+1 < len(ranks) && ranks[i+1] == ranks[i]+1 {
			i++
		}
		run := strconv.Itoa(ranks[start])
		if i > start {
			run += "-" + strconv.Itoa(ranks[i])
		}
		runs = append(runs, run)
	}
	return strings.Join(runs, ",")
}

// A Peer is the other end of a transfer: rank Offset or, when Along is set, the rank that lies
// Offset further along that axis, wrapping around.
type Peer struct {
	Along  Part
	Offset int
}

// Relative reports whether the peer depends on who asks.
func (p Peer) Relative() bool { return p.Along != Part{} }

// Of is the peer as the given rank sees it.
func (p Peer) Of(rank int) int {
	if !p.Relative() {
		return p.Offset
	}
	size := p.Along.Size()
	return Axes{p.Along}.WithCoord(rank, ((p.Along.Coord(rank)+p.Offset)%size+size)%size)
}

// PeerName names a peer: "3" or "pp+1".
func (m Mesh) PeerName(p Peer) string {
	switch {
	case !p.Relative():
		return strconv.Itoa(p.Offset)
	case p.Offset < 0:
		return m.PartName(p.Along) + strconv.Itoa(p.Offset)
	}
	return m.PartName(p.Along) + "+" + strconv.Itoa(p.Offset)
}
