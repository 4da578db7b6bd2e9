package pipeline

import (
	"math"
	"slices"
	"sort"
)

// Balance cuts a list of costs into so many runs, none empty, and returns where each begins and the last
// ends. The dearest run is as cheap as it can be. Within that, the runs are as even as they can be, and
// the dearer ones come late, where the fewest micro-batches are in flight.
func Balance(costs []float64, runs int) []int {
	// In whole numbers, equal layers tie exactly, and on every machine.
	before, unit := make([]int64, len(costs)+1), max(slices.Max(costs), 1)*float64(len(costs))/(1<<30)
	for i, c := range costs {
		before[i+1] = before[i] + max(int64(c/unit), 1)
	}
	most := leastBottleneck(before, runs)

	// squares[end] is the least sum of squares with which the runs so far can cover the costs before end.
	const impossible = math.MaxInt64
	squares, starts := slices.Repeat([]int64{impossible}, len(before)), make([][]int32, runs)
	squares[0] = 0
	for run := range starts {
		starts[run] = make([]int32, len(before))
		for end := len(costs); end >= 0; end-- {
			squares[end] = impossible
			for start := end - 1; start >= 0 && before[end]-before[start] <= most; start-- {
				if sum := before[end] - before[start]; squares[start] != impossible && squares[start]+sum*sum <= squares[end] {
					squares[end], starts[run][end] = squares[start]+sum*sum, int32(start)
				}
			}
		}
	}
	bounds := make([]int, runs+1)
	bounds[runs] = len(costs)
	for run := runs - 1; run > 0; run-- {
		bounds[run] = int(starts[run][bounds[run+1]])
	}
	return bounds
}

// leastBottleneck is the least cost within which so many runs can cover everything.
func leastBottleneck(before []int64, runs int) int64 {
	last := len(before) - 1
	return int64(sort.Search(int(before[last]), func(most int) bool {
		start := 0
		for range runs {
			end, _ := slices.BinarySearch(before, before[start]+int64(most)+1)
			start = end - 1
		}
		return start == last
	}))
}
