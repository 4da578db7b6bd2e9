package lower

import (
	"cmp"
	"container/heap"
	"math"
	"math/bits"
	"slices"
)

// place gives every buffer its offset and returns the arena's size.
func (m *memory) place() int64 {
	size := pack(m.buffers, m.end)
	for _, b := range m.buffers {
		for _, member := range b.members {
			member.offset += b.offset
		}
	}
	return size
}

// pack gives offsets to buffers whose lifetimes lie between 0 and end, and returns the bytes that they take.
//
// It packs lifetimes with the best-fit skyline rule (Sekiyama et al., "Profile-guided memory
// optimization for deep neural networks", 2018): on the lowest segment of what is placed so far, put
// the longest-lived buffer that fits its span of time, or else raise the segment to a neighbour.
func pack(buffers []*buffer, end int) int64 {
	var top int64
	var pending []*buffer
	for _, b := range buffers {
		if b.permanent {
			b.offset, top = top, top+b.Bytes
		} else {
			pending = append(pending, b)
		}
	}
	index := newLifetimes(pending)
	sky := &skyline{{last: end, height: top}}
	for left := len(pending); left > 0; {
		l := sky.lowest()
		b := index.takeLongest(l.first, l.last)
		if b == nil {
			l.height = min(l.before.level(), l.after.level())
			heap.Push(sky, l)
			continue
		}
		b.offset, left = l.height, left-1
		top = max(top, b.offset+b.Bytes)
		sky.raise(l, b)
	}
	return top
}

// A segment of the skyline is a span of time over which the arena is filled to one height.
type segment struct {
	first, last   int
	height        int64
	before, after *segment
	absorbed      bool
}

func (l *segment) level() int64 {
	if l == nil {
		return math.MaxInt64
	}
	return l.height
}

// skyline is a heap of segments, lowest and then earliest first.
type skyline []*segment

func (s skyline) Len() int      { return len(s) }
func (s skyline) Swap(i, j int) { s[i], s[j] = s[j], s[i] }
func (s skyline) Less(i, j int) bool {
	return s[i].height < s[j].height || s[i].height == s[j].height && s[i].first < s[j].first
}
func (s *skyline) Push(l any) { *s = append(*s, l.(*segment)) }
func (s *skyline) Pop() any {
	l := (*s)[len(*s)-1]
	*s = (*s)[:len(*s)-1]
	return l
}

// lowest removes the lowest segment from the heap, joined with the level ones that follow it.
func (s *skyline) lowest() *segment {
	l := heap.Pop(s).(*segment)
	for l.absorbed {
		l = heap.Pop(s).(*segment)
	}
	for l.after.level() == l.height {
		l.after.absorbed, l.last = true, l.after.last
		link(l, l.after.after)
	}
	return l
}

func link(before, after *segment) {
	if before != nil {
		before.after = after
	}
	if after != nil {
		after.before = before
	}
}

// raise replaces l by the segments that are left when b stands on it.
func (s *skyline) raise(l *segment, b *buffer) {
	previous := l.before
	for _, piece := range []segment{
		{first: l.first, last: b.first - 1, height: l.height},
		{first: b.first, last: b.last, height: l.height + b.Bytes},
		{first: b.last + 1, last: l.last, height: l.height},
	} {
		if piece.first <= piece.last {
			link(previous, &piece)
			previous = &piece
			heap.Push(s, previous)
		}
	}
	link(previous, l.after)
}

// lifetimes is a segment tree over the buffers not yet placed, in order of their first use.
type lifetimes struct {
	buffers []*buffer
	firsts  []int // the first use of each
	leaves  int
	longest []int // of each subtree; 0 when it is empty
	soonest []int // the earliest last use in each subtree
}

func newLifetimes(buffers []*buffer) *lifetimes {
	slices.SortStableFunc(buffers, func(a, b *buffer) int { return cmp.Or(a.first-b.first, cmp.Compare(b.Bytes, a.Bytes)) })
	t := &lifetimes{buffers: buffers, leaves: 1}
	for t.leaves < len(buffers) {
		t.leaves *= 2
	}
	t.longest, t.soonest = make([]int, 2*t.leaves), slices.Repeat([]int{math.MaxInt}, 2*t.leaves)
	for i, b := range buffers {
		t.firsts = append(t.firsts, b.first)
		t.longest[t.leaves+i], t.soonest[t.leaves+i] = b.last-b.first+1, b.last
	}
	for node := t.leaves - 1; node > 0; node-- {
		t.update(node)
	}
	return t
}

// update sums up a node's two children, and reports whether that changed it.
func (t *lifetimes) update(node int) bool {
	longest, soonest := max(t.longest[2*node], t.longest[2*node+1]), min(t.soonest[2*node], t.soonest[2*node+1])
	changed := longest != t.longest[node] || soonest != t.soonest[node]
	t.longest[node], t.soonest[node] = longest, soonest
	return changed
}

func (t *lifetimes) remove(i int) {
	node := t.leaves + i
	t.longest[node], t.soonest[node] = 0, math.MaxInt
	for changed := true; changed && node > 1; {
		node /= 2
		changed = t.update(node)
	}
}

// takeLongest removes and returns the longest-lived buffer within first to last, or nil.
func (t *lifetimes) takeLongest(first, last int) *buffer {
	from, _ := slices.BinarySearch(t.firsts, first)
	to, _ := slices.BinarySearch(t.firsts, last+1)
	if from == to {
		return nil
	}
	best, length := -1, 0
	var search func(node, lo, hi int)
	search = func(node, lo, hi int) {
		switch mid := (lo + hi) / 2; {
		case hi <= from || t.soonest[node] > last || min(t.longest[node], last-t.firsts[lo]+1) <= length:
		case hi-lo == 1:
			best, length = lo, t.longest[node]
		default:
			search(2*node, lo, mid)
			search(2*node+1, mid, hi)
		}
	}
	// The search starts at the lowest node that has all the candidates below it.
	height := bits.Len(uint(from ^ (to - 1)))
	lo := from >> height << height
	search((t.leaves+from)>>height, lo, lo+1<<height)
	if best < 0 {
		return nil
	}
	t.remove(best)
	return t.buffers[best]
}
