package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// shownKernels is how many kinds of launch the table lists.
const shownKernels = 40

func (t *training) writeProfile(ctx context.Context, session *lockstep.Session) error {
	if t.profile == "" {
		return nil
	}
	timings, err := session.Profile(ctx)
	if err != nil || !t.speaks() {
		return err
	}
	table := t.cmd.OutOrStdout()
	if t.asJSON {
		table = t.cmd.ErrOrStderr()
	}
	printProfile(table, timings)
	trace, err := json.Marshal(map[string][]traceEvent{"traceEvents": traceEvents(timings)})
	if err != nil {
		return err
	}
	return os.WriteFile(t.profile, trace, 0o644)
}

// printProfile sums the launches of one op on the same shapes, the longest first.
func printProfile(w io.Writer, timings []lockstep.Timing) {
	var kinds []lockstep.Timing
	var total time.Duration
	var launches int64
	for _, t := range timings {
		i := slices.IndexFunc(kinds, func(k lockstep.Timing) bool { return k.Op == t.Op && k.Shapes == t.Shapes })
		if i < 0 {
			i, kinds = len(kinds), append(kinds, lockstep.Timing{Op: t.Op, Shapes: t.Shapes, Source: t.Source})
		}
		k, spent := &kinds[i], t.Duration*time.Duration(t.Times)
		k.Times, k.Duration, total, launches = k.Times+t.Times, k.Duration+spent, total+spent, launches+t.Times
		k.Flops, k.Bytes = k.Flops+t.Flops*float64(t.Times), k.Bytes+t.Bytes*float64(t.Times)
	}
	slices.SortStableFunc(kinds, func(a, b lockstep.Timing) int { return cmp.Compare(b.Duration, a.Duration) })
	rows := [][]string{{"time", "share", "runs", "rate", "op", "source", "shapes"}}
	for _, k := range kinds[:min(len(kinds), shownKernels)] {
		seconds := max(k.Duration, 1).Seconds()
		rate := fmt.Sprintf("%.0f GB/s", k.Bytes/seconds/1e9)
		if k.Flops > 0 {
			rate = fmt.Sprintf("%.0f TFLOP/s", k.Flops/seconds/1e12)
		}
		rows = append(rows, []string{units.Seconds(seconds), percent(seconds, total.Seconds()), fmt.Sprint(k.Times), rate, k.Op, k.Source, k.Shapes})
	}
	fmt.Fprintf(w, "\nMeasured one by one: %s in %d launches\n", units.Seconds(total.Seconds()), launches)
	printTable(w, "", rows...)
}

// A traceEvent is a slice, or a thread's name, in the Chrome trace format that Perfetto opens.
type traceEvent struct {
	Name     string    `json:"name"`
	Phase    string    `json:"ph"`
	Process  int       `json:"pid"`
	Thread   int       `json:"tid"`
	Start    float64   `json:"ts"` // in microseconds, as is Duration
	Duration float64   `json:"dur"`
	Args     traceArgs `json:"args"`
}

type traceArgs struct {
	Name   string `json:"name,omitempty"`
	Shapes string `json:"shapes,omitempty"`
	Source string `json:"source,omitempty"`
	Stage  string `json:"stage,omitempty"`
	Runs   int64  `json:"runs,omitempty"`
}

// traceEvents lays the launches end to end in launch order, each on its stream's track.
func traceEvents(timings []lockstep.Timing) (events []traceEvent) {
	var streams []string
	var now float64
	for _, t := range timings {
		if !slices.Contains(streams, t.Stream) {
			streams = append(streams, t.Stream)
			events = append(events, traceEvent{Name: "thread_name", Phase: "M", Process: 1, Thread: len(streams), Args: traceArgs{Name: t.Stream}})
		}
		micros := float64(t.Duration.Nanoseconds()) / 1e3
		events = append(events, traceEvent{
			Name: t.Op, Phase: "X", Process: 1, Thread: slices.Index(streams, t.Stream) + 1, Start: now, Duration: micros,
			Args: traceArgs{Shapes: t.Shapes, Source: t.Source, Stage: t.Stage, Runs: t.Times},
		})
		now += micros
	}
	return events
}
