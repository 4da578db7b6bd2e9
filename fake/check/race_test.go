package check_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

const compute, side, other = lir.ComputeStream, 1, 2

// planOf is a plan for two ranks that calls one block.
func planOf(instrs ...lir.Instr) *lir.Plan {
	return &lir.Plan{
		Job: &ir.Job{Mesh: ir.Mesh{{Name: "dp", Size: 2}}, Programs: make([]*ir.Graph, 1)},
		Programs: []*lir.Program{{
			Streams:  []string{"compute", "side", "other"},
			Blocks:   []lir.Block{{Name: "step", Instrs: instrs}},
			Schedule: []lir.Call{{Times: 1}},
		}},
	}
}

func bytesAt(offset, count int64) []lir.Operand {
	return []lir.Operand{{Offset: offset, DType: ir.Bool, Shape: []int64{count}, Strides: []int64{1}}}
}

func launch(stream int, in, out []lir.Operand) lir.Instr {
	n := &ir.Node{Op: ir.Not, Context: ir.Context{Pos: fmt.Sprint("s.go:", stream)}}
	return lir.Instr{Stream: stream, Node: n, In: in, Out: out}
}

func record(stream, event int) lir.Instr {
	return lir.Instr{Kind: lir.Record, Stream: stream, Event: event}
}

func wait(stream, event int) lir.Instr {
	return lir.Instr{Kind: lir.Wait, Stream: stream, Event: event}
}

// forked puts instructions between a fork and a join of both other streams, which take events below 3.
func forked(instrs ...lir.Instr) []lir.Instr {
	return slices.Concat([]lir.Instr{record(compute, 0), wait(side, 0), wait(other, 0)}, instrs,
		[]lir.Instr{record(side, 1), wait(compute, 1), record(other, 2), wait(compute, 2)})
}

func TestRaceReport(t *testing.T) {
	err := check.Plan(planOf(forked(launch(side, bytesAt(0, 64), bytesAt(256, 64)), launch(compute, nil, bytesAt(63, 2)))...))
	assert.Equal(t, &fault.Report{Kind: fault.Race, Ranks: []int{0, 1}, Text: `ranks 0-1, block step: ` +
		`no event orders two launches that use the same memory
  instruction 3 on stream "side": not at s.go:1 reads bytes 0-63
  instruction 4 on stream "compute": not at s.go:0 writes bytes 63-64`}, err)
}

func TestStreamRules(t *testing.T) {
	x := bytesAt(0, 8)
	scratch := launch(side, nil, nil)
	scratch.Scratch = lir.Span{Offset: 4, Bytes: 8}
	column := []lir.Operand{{DType: ir.F32, Shape: []int64{2}, Strides: []int64{4}}}
	for _, c := range []struct {
		instrs []lir.Instr
		fault  string
	}{
		{forked(launch(side, x, nil), launch(compute, x, bytesAt(8, 8))), ""},
		{forked(launch(side, nil, x), record(side, 3), wait(other, 3), record(other, 4), wait(compute, 4),
			launch(compute, x, x)), ""},
		{forked(record(side, 3), launch(side, nil, x), wait(compute, 3), launch(compute, x, nil)), "no event orders"},
		{forked(scratch, launch(other, x, nil)), "writes bytes 4-11"},
		{forked(launch(side, nil, column), launch(other, bytesAt(8, 4), nil)), "writes bytes 0-19"},
		{forked(wait(side, 3), record(compute, 3)), "not recorded earlier"},
		{forked(record(compute, 0)), "recorded twice"},
		{[]lir.Instr{launch(side, nil, x), record(side, 0), wait(compute, 0)}, "begins before it has waited"},
		{append(forked(), launch(side, nil, x)), "ends before the compute stream has waited"},
	} {
		if err := check.Plan(planOf(c.instrs...)); c.fault == "" {
			assert.NoError(t, err)
		} else {
			assert.Equal(t, fault.Race, reportOf(t, err).Kind)
			assert.ErrorContains(t, err, c.fault)
		}
	}
}

// races compares every pair of launches, with the order found by a search of the block's edges.
func races(instrs []lir.Instr) bool {
	overlap := func(x, y []lir.Operand) bool {
		return len(x) > 0 && len(y) > 0 && x[0].Offset < y[0].Span().End() && y[0].Offset < x[0].Span().End()
	}
	for i, first := range instrs {
		streams, events := map[int]bool{first.Stream: true}, map[int]bool{}
		for _, x := range instrs[i+1:] {
			switch {
			case x.Kind == lir.Record:
				events[x.Event] = streams[x.Stream]
			case x.Kind == lir.Wait:
				streams[x.Stream] = streams[x.Stream] || events[x.Event]
			case !streams[x.Stream] && (overlap(first.Out, x.In) || overlap(first.In, x.Out) || overlap(first.Out, x.Out)):
				return true
			}
		}
	}
	return false
}

func TestRacesAgreeWithComparingEveryPair(t *testing.T) {
	verdicts := map[bool]int{}
	rapid.Check(t, func(t *rapid.T) {
		g := newGenerator(rapid.Uint64().Draw(t, "seed"))
		for range 20 {
			span := func() []lir.Operand { return bytesAt(g.Int64N(200), 1+g.Int64N(pick[int64](g, 4, 4, 60))) }
			var instrs []lir.Instr
			for events := 3; len(instrs) < 24; {
				if instrs = append(instrs, launch(g.IntN(3), span(), span())); g.IntN(3) > 0 {
					instrs = append(instrs, record(g.IntN(3), events), wait(g.IntN(3), max(3, events-g.IntN(2))))
					events++
				}
			}
			instrs = forked(instrs...)
			racy := races(instrs)
			verdicts[racy]++
			require.Equal(t, racy, check.Plan(planOf(instrs...)) != nil)
		}
	})
	assert.Len(t, verdicts, 2)
}

func TestPlanChecksWhatIsLaunched(t *testing.T) {
	job := jobOf(t, "dp=2", "0", sumDP, "1", sumDP)
	plan := &lir.Plan{Job: job}
	for _, g := range job.Programs {
		n := g.Nodes[slices.IndexFunc(g.Nodes, func(n *ir.Node) bool { return n.Op == ir.AllReduce })]
		p := planOf(lir.Instr{Kind: lir.Communicate, Node: n, In: bytesAt(0, 8), Out: bytesAt(0, 8)}).Programs[0]
		p.Groups = []ir.Group{n.Collective().Group}
		plan.Programs = append(plan.Programs, p)
	}
	require.NoError(t, check.Plan(plan))

	p := plan.Programs[1]
	p.Schedule[0].Times = 2
	assert.Equal(t, fault.Deadlock, reportOf(t, check.Plan(plan)).Kind)
	p.Schedule, p.Init = nil, []lir.Call{{Times: 1}}
	assert.Equal(t, fault.Deadlock, reportOf(t, check.Plan(plan)).Kind)
	p.Schedule, p.Init = p.Init, nil
	p.Blocks[0].Instrs[0].In = bytesAt(0, 7)
	assert.Equal(t, fault.Disagreement, reportOf(t, check.Plan(plan)).Kind)
}

func TestTooManyStreams(t *testing.T) {
	plan := planOf(slices.Repeat([]lir.Instr{launch(compute, nil, nil)}, 4096)...)
	plan.Programs[0].Streams = make([]string, 10_000)
	assert.ErrorContains(t, check.Plan(plan), "too large to check for races")
}

// BenchmarkLarge checks 10,000 collectives, repeated 512 times on 16,384 ranks, among 60,000 instructions.
func BenchmarkLarge(b *testing.B) {
	job := jobOf(b, "dp=2048,tp=8", "0-16383", "repeat 512 {;"+strings.Repeat(sumDP+sumTP, 5000)+"}")
	var instrs []lir.Instr
	sums := slices.DeleteFunc(slices.Clone(job.Programs[0].Nodes), func(n *ir.Node) bool { return n.Op != ir.AllReduce })
	for i, n := range sums {
		slot := func(i int) []lir.Operand { return bytesAt(int64(i%5000)*1024, 256+int64(i%700)) }
		instrs = append(instrs, launch(compute, slot(i+2500), slot(i)), record(compute, 2*i+3), wait(side, 2*i+3),
			lir.Instr{Kind: lir.Communicate, Stream: side, Group: i % 2, Node: n, In: slot(i), Out: slot(i)},
			launch(compute, slices.Concat(slot(i+2501), slot(i+2502)), slot(i+1)), record(side, 2*i+4))
		if i%100 == 99 {
			instrs = append(instrs, wait(compute, 2*i+4))
		}
	}
	plan := planOf(forked(instrs...)...)
	plan.Job, plan.Programs[0].Schedule[0].Times = job, 512
	plan.Programs[0].Groups = []ir.Group{{Axes: ir.AxesOf(job.Mesh.AxisPart(0))}, {Axes: ir.AxesOf(job.Mesh.AxisPart(1))}}
	b.Run("job", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, check.Job(job))
		}
	})
	b.Run("plan", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, check.Plan(plan))
		}
	})
}
