package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/units"
)

const (
	// A probe's elements. That of a GPU is large enough for NCCL to take the paths that training takes.
	hostProbe, gpuProbe = 1 << 16, 1 << 22
	probeSteps          = 3
)

// A probe passes known numbers to the next rank and sums them over all, and checks what arrives.
type probe struct{ rank, ranks, elements int }

func (p probe) compile() (*lockstep.Program, error) {
	const axis = "world"
	job, err := graph.Trace(graph.Mesh{{Name: axis, Size: p.ranks}}, func(b *graph.Builder) {
		shape := []int{p.elements}
		x := b.Input("x", graph.I32, shape, graph.PerRank(axis))
		b.Output("passed", b.Exchange([]graph.Send{{To: graph.Neighbour(axis, 1), Value: x}},
			[]graph.Recv{{From: graph.Neighbour(axis, -1), DType: graph.I32, Shape: shape}})[0])
		b.Output("summed", x.AllReduce(graph.Over(axis), graph.Sum))
	})
	if err != nil {
		return nil, err
	}
	return lockstep.Compile(job, lockstep.Options{})
}

// numbers are the sum of what some ranks send. They are small, so that no sum overflows.
func (p probe) numbers(ranks ...int) []int32 {
	var base int32
	for _, rank := range ranks {
		base += int32(rank%1000 + 1)
	}
	numbers := make([]int32, p.elements)
	for i := range numbers {
		numbers[i] = base + int32(i%251*len(ranks))
	}
	return numbers
}

// run returns the time of the last step.
func (p probe) run(ctx context.Context, session *lockstep.Session) (took time.Duration, err error) {
	if err := session.SetOn(p.rank, "x", tensor.New(tensor.WithBacking(p.numbers(p.rank)))); err != nil {
		return 0, err
	}
	for range probeSteps {
		start := time.Now()
		if err := session.Step(ctx); err != nil {
			return 0, err
		}
		took = time.Since(start)
	}
	all, previous := make([]int, p.ranks), (p.rank+p.ranks-1)%p.ranks
	for rank := range all {
		all[rank] = rank
	}
	if err := p.expect(session, "passed", fmt.Sprint("what rank ", previous, " sent"), previous); err != nil {
		return 0, err
	}
	return took, p.expect(session, "summed", "an all-reduce", all...)
}

func (p probe) expect(session *lockstep.Session, name, what string, ranks ...int) error {
	t, err := session.GetOn(p.rank, name)
	if err != nil {
		return err
	}
	got, err := t.Data()
	if err == nil && !slices.Equal(got.Int32s(), p.numbers(ranks...)) {
		err = fmt.Errorf("%s arrived with wrong values; if NCCL_P2P_DISABLE=1 mends that, turn off PCIe ACS or the IOMMU", what)
	}
	return err
}

func (p probe) describe(where string, took time.Duration) string {
	return fmt.Sprintf("a ring of sends and an all-reduce of %s gave the right values on %s of %s, in %v",
		units.Bytes(int64(4*p.elements)), where, counted(p.ranks, "rank"), took.Round(time.Microsecond))
}
