package pipeline

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func anyShape(t *rapid.T) Shape {
	return Shape{
		Schedule: Schedule(rapid.IntRange(0, int(ZeroBubble)).Draw(t, "schedule")), Stages: rapid.IntRange(2, 9).Draw(t, "stages"),
		Interleave: rapid.IntRange(1, 4).Draw(t, "interleave"), MicroBatches: rapid.IntRange(1, 30).Draw(t, "micro-batches"),
	}
}

// needs lists the tasks of the same chunk whose results a task reads.
func (s Shape) needs(t Task) (kinds []Kind) {
	switch t.Kind {
	case Forward:
		if t.Chunk > 0 {
			return []Kind{ReceiveInput}
		}
	case Backward:
		if t.Chunk < s.Chunks()-1 {
			return []Kind{Forward, ReceiveGradient}
		}
		return []Kind{Forward}
	case SendOutput:
		return []Kind{Forward}
	case SendGradient, Weights:
		return []Kind{Backward}
	}
	return nil
}

// The executor is strict: a stage does one task at a time, and a send lasts until its receive.
func TestEveryShapeRunsToItsEnd(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := anyShape(t)
		require.NoError(t, s.Validate())
		left, done := make([][]Task, s.Stages), map[Task]int{}
		for stage, calls := range s.Calls() {
			left[stage] = slices.Concat(calls...)
		}
		finish := func(task Task) {
			for _, kind := range s.needs(task) {
				require.Greater(t, done[Task{kind, task.Chunk}], done[task], "%v comes before %v", task, kind)
			}
			done[task]++
			left[s.StageOf(task.Chunk)] = left[s.StageOf(task.Chunk)][1:]
		}
		for moved := true; moved; {
			moved = false
			for stage := range left {
				if len(left[stage]) == 0 {
					continue
				}
				task := left[stage][0]
				require.Equal(t, stage, s.StageOf(task.Chunk))
				receive, sends := map[Kind]Task{SendOutput: {ReceiveInput, task.Chunk + 1}, SendGradient: {ReceiveGradient, task.Chunk - 1}}[task.Kind]
				if sends {
					if peer := left[s.StageOf(receive.Chunk)]; len(peer) == 0 || peer[0] != receive {
						continue
					}
					finish(receive)
				} else if task.Kind == ReceiveInput || task.Kind == ReceiveGradient {
					continue
				}
				finish(task)
				moved = true
			}
		}
		require.Empty(t, slices.Concat(left...))
		for chunk := range s.Chunks() {
			require.Equal(t, s.MicroBatches, done[Task{Backward, chunk}])
			require.Equal(t, s.Defers(chunk), done[Task{Weights, chunk}] == s.MicroBatches)
		}
	})
}

func TestTheNominalBubbleIsTheTextbooks(t *testing.T) {
	for _, stages := range []int{2, 4, 7} {
		for shape, ticks := range map[Shape]int{
			{GPipe, stages, 1, 21}: 3, {OneForwardOneBackward, stages, 1, 21}: 3, {OneForwardOneBackward, stages, 3, 4 * stages}: 3,
			{ZeroBubble, stages, 1, 21}: 1,
		} {
			spells, _ := shape.play()
			var end int64
			for _, stage := range spells {
				end = max(end, stage[len(stage)-1].end)
			}
			require.EqualValues(t, ticks*(stages-1), end/tick-int64(3*shape.Interleave*shape.MicroBatches), "%+v", shape)
		}
	}
}

func TestBadShapesAreRefused(t *testing.T) {
	for want, s := range map[string]Shape{
		"no schedule 7": {7, 2, 1, 1}, "2 stages": {GPipe, 1, 1, 1}, "interleave (0)": {GPipe, 2, 0, 1},
		"micro-batches (0)": {GPipe, 2, 1, 0}, "past the limit": {GPipe, 1 << 20, math.MaxInt, math.MaxInt},
	} {
		require.ErrorContains(t, s.Validate(), want)
	}
}

func TestBalanceCountsEveryPart(t *testing.T) {
	layers := func(first float64, count int, last float64) []float64 {
		return slices.Concat([]float64{first}, slices.Repeat([]float64{10}, count), []float64{last})
	}
	require.Equal(t, []int{0, 5, 9, 13, 16}, Balance(layers(1, 14, 21), 4), "a dear head displaces layers")
	require.Equal(t, []int{0, 2, 6, 10}, Balance(layers(30, 8, 10), 3), "so does a dear embedding")
	require.Equal(t, []int{0, 2, 4, 7, 10}, Balance(layers(10, 8, 10), 4), "what is left over goes last")
	require.Equal(t, []int{0, 1, 2, 3}, Balance([]float64{0, 0, 0}, 3))
}

func TestBalanceHasTheLeastBottleneck(t *testing.T) {
	sum := func(costs []float64) (total float64) {
		for _, c := range costs {
			total += c
		}
		return total
	}
	var least func(costs []float64, runs int) float64
	least = func(costs []float64, runs int) float64 {
		best := sum(costs)
		for first := 1; runs > 1 && first < len(costs); first++ {
			best = min(best, max(sum(costs[:first]), least(costs[first:], runs-1)))
		}
		return best
	}
	rapid.Check(t, func(t *rapid.T) {
		costs := rapid.SliceOfN(rapid.Float64Range(1, 1e15), 1, 10).Draw(t, "costs")
		runs := rapid.IntRange(1, len(costs)).Draw(t, "runs")
		bounds, best := Balance(costs, runs), least(costs, runs)
		require.Equal(t, []int{0, len(costs)}, []int{bounds[0], bounds[runs]})
		for run := range runs {
			require.Less(t, bounds[run], bounds[run+1])
			require.LessOrEqual(t, sum(costs[bounds[run]:bounds[run+1]]), best*(1+1e-6))
		}
	})
}
