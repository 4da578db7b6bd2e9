package checkpoint

import (
	"context"
	"maps"
	"slices"
)

// A Room is the host memory for a copy of the state, in bytes.
type Room struct {
	// Needed is the size of the state that is written, and Granted is how much of that the copy may hold.
	Needed, Granted int64
}

// A claim is what one process tells the others of its memory.
type claim struct {
	Host          string
	Needed, Limit int64
}

// ShareMemory divides each machine's limit among its processes, in proportion to what they write. It returns this
// process's room, and that of the machine which is furthest from holding its whole state.
func (j Job) ShareMemory(ctx context.Context, limit int64) (own, tightest Room, err error) {
	_, states := j.describe(Notes{})
	mine := claim{Needed: bytesOf(j.shares(states)), Limit: limit}
	if j.Member != nil {
		mine.Host = j.Member.Host()
	}
	rooms, err := agree(ctx, j, "share out host memory", mine, func(all []claim) (map[string]Room, error) { return roomsOf(all), nil })
	if err != nil {
		return own, tightest, err
	}
	for _, host := range slices.Sorted(maps.Keys(rooms)) {
		room := rooms[host]
		lacks, worst := room.Needed-room.Granted, tightest.Needed-tightest.Granted
		if lacks > worst || lacks == worst && room.Needed > tightest.Needed {
			tightest = room
		}
	}
	own = Room{mine.Needed, mine.Needed}
	if here := rooms[mine.Host]; here.Granted < here.Needed {
		own.Granted = int64(float64(mine.Needed) * float64(here.Granted) / float64(here.Needed))
	}
	return own, tightest, nil
}

func roomsOf(claims []claim) map[string]Room {
	rooms, limits := map[string]Room{}, map[string]int64{}
	for _, c := range claims {
		if limit, known := limits[c.Host]; !known || c.Limit < limit {
			limits[c.Host] = max(c.Limit, 0)
		}
		needed := rooms[c.Host].Needed + c.Needed
		rooms[c.Host] = Room{needed, min(needed, limits[c.Host])}
	}
	return rooms
}
