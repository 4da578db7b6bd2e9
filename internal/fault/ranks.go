package fault

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// maxRuns is how many runs of consecutive ranks a list shows in full.
const maxRuns = 6

// RankList is "0-3,8", with a long list cut short.
func RankList(ranks []int) string {
	runs := strings.Split(ir.FormatRanks(slices.Sorted(slices.Values(ranks))), ",")
	if len(runs) > maxRuns {
		return fmt.Sprintf("%s,...,%s (%d in all)", strings.Join(runs[:maxRuns/2], ","), runs[len(runs)-1], len(ranks))
	}
	return strings.Join(runs, ",")
}

// RankNames is "rank 4" or "ranks 0-3,5".
func RankNames(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	return "ranks " + RankList(ranks)
}

// RanksThat names ranks, followed by the verb's form for one or for many.
func RanksThat(ranks []int, one, many string) string {
	if len(ranks) == 1 {
		return RankNames(ranks) + " " + one
	}
	return RankNames(ranks) + " " + many
}

func union(sets ...[]int) []int {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(sets...))))
}
