package session

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// On describes a named tensor as one rank has it.
func (s *Session) On(rank int, name string) (*lir.Tensor, error) {
	switch {
	case s.failure != nil:
		return nil, s.failure
	case s.ranks[rank] == nil:
		return nil, fmt.Errorf("rank %d is not in this process", rank)
	}
	t := s.tensors[s.plan.Job.ProgramOf(rank)][name]
	if t == nil {
		return nil, fmt.Errorf("rank %d has no input, state or output named %q", rank, name)
	}
	return t, nil
}

// Type is the type of a named tensor.
func (s *Session) Type(name string) (ir.Type, error) {
	_, t, err := s.holders(name, s.order)
	return t, err
}

// holders are those among the given ranks that have a tensor. There may be none, if other ranks have it.
func (s *Session) holders(name string, among []int) (ranks []int, t ir.Type, err error) {
	if s.failure != nil {
		return nil, t, s.failure
	}
	for _, rank := range among {
		own := s.tensors[s.plan.Job.ProgramOf(rank)][name]
		if own == nil {
			continue
		}
		if len(ranks) > 0 && !own.Type.Equal(t) {
			return nil, t, fmt.Errorf("ranks %d and %d give %q different types; address one rank at a time", ranks[0], rank, name)
		}
		ranks, t = append(ranks, rank), own.Type
	}
	if len(ranks) > 0 {
		return ranks, t, nil
	}
	for _, byName := range s.tensors {
		if other := byName[name]; other != nil {
			return nil, other.Type, nil
		}
	}
	return nil, t, fmt.Errorf("there is no input, state or output named %q", name)
}

// SetOn writes the memory that one rank holds of an input or a state, padding included.
func (s *Session) SetOn(rank int, name string, data []byte) error {
	t, err := s.On(rank, name)
	switch {
	case err != nil:
		return err
	case t.Op == ir.Output:
		return fmt.Errorf("%q is an output and cannot be set", name)
	case int64(len(data)) != t.Span.Bytes:
		return fmt.Errorf("rank %d holds %d bytes of %q, not %d", rank, t.Span.Bytes, name, len(data))
	}
	if err := s.takeTurn(context.Background()); err != nil {
		return err
	}
	if t.Op == ir.State {
		s.turn.changes++
	}
	s.MarkSet(rank, name)
	return s.ranks[rank].Write(t.Span.Offset, data)
}

// MarkSet notes that an input is filled by other means.
func (s *Session) MarkSet(rank int, name string) { delete(s.unset, rankTensor{rank, name}) }

// MarkSetEverywhere is Set without the data, for a backend that holds none.
func (s *Session) MarkSetEverywhere(name string) error {
	ranks, _, err := s.holders(name, s.order)
	for _, rank := range ranks {
		if s.tensors[s.plan.Job.ProgramOf(rank)][name].Op == ir.Output {
			return fmt.Errorf("%q is an output and cannot be set", name)
		}
		s.MarkSet(rank, name)
	}
	return err
}

// Readable is On for a tensor that has a value.
func (s *Session) Readable(rank int, name string) (*lir.Tensor, error) {
	t, err := s.On(rank, name)
	if err == nil && t.Op == ir.Output && !s.ran {
		return nil, fmt.Errorf("output %q has no value before the first step", name)
	}
	return t, err
}

// GetOn reads the memory that one rank holds of a tensor, padding included.
func (s *Session) GetOn(rank int, name string) ([]byte, error) {
	t, err := s.Readable(rank, name)
	if err != nil {
		return nil, err
	}
	data := element.Alloc(t.Span.Bytes)
	return data, s.ReadOn(rank, name, data)
}

// ReadOn is GetOn into the caller's memory.
func (s *Session) ReadOn(rank int, name string, data []byte) error {
	t, err := s.Readable(rank, name)
	if err != nil {
		return err
	}
	if int64(len(data)) != t.Span.Bytes {
		return fmt.Errorf("rank %d holds %d bytes of %q, not %d", rank, t.Span.Bytes, name, len(data))
	}
	if err := s.takeTurn(context.Background()); err != nil {
		return err
	}
	return s.ranks[rank].Read(t.Span.Offset, data)
}

// Set gives each rank here its share of a whole tensor. Per-rank data gets the same on every rank.
func (s *Session) Set(name string, data []byte) error {
	ranks, t, err := s.holders(name, s.order)
	if err != nil {
		return err
	}
	if want := ir.Product(t.Shape) * t.DType.Size(); int64(len(data)) != want {
		return fmt.Errorf("%q has %d bytes, not %d", name, want, len(data))
	}
	for _, rank := range ranks {
		share := data
		if slices.ContainsFunc(t.Dims, isCut) {
			share = element.Alloc(ir.Product(t.LocalShape()) * t.DType.Size())
			eachRun(t, rank, func(whole, local, bytes int64) { copy(share[local:local+bytes], data[whole:]) })
		}
		if err := s.SetOn(rank, name, share); err != nil {
			return err
		}
	}
	return nil
}

// Sources lists the lowest ranks of the job that between them hold all of a tensor, and gives its type.
func (s *Session) Sources(name string) ([]int, ir.Type, error) {
	ranks, t, err := s.holders(name, ir.Iotas(s.plan.Job.Mesh.Ranks()))
	if err != nil {
		return nil, t, err
	}
	if len(distinct(ranks, t.Varying)) > 1 {
		return nil, t, fmt.Errorf("%q differs between the ranks of %s; address one rank at a time",
			name, s.plan.Job.Mesh.AxesName(t.Varying))
	}
	if ranks = distinct(ranks, t.Sharded()); len(ranks) < t.Sharded().Size() {
		return nil, t, fmt.Errorf("some shards of %q are on no rank; address one rank at a time", name)
	}
	return ranks, t, nil
}

// distinct keeps the first rank at each coordinate of the axes.
func distinct(ranks []int, axes ir.Axes) []int {
	seen := map[int]bool{}
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		again := seen[axes.Coord(rank)]
		seen[axes.Coord(rank)] = true
		return again
	})
}

// Get puts a whole tensor together from the ranks of this process.
func (s *Session) Get(name string) ([]byte, error) {
	return s.Assemble(name, func(rank int) ([]byte, error) {
		if s.ranks[rank] != nil {
			return s.GetOn(rank, name)
		}
		if here, t, err := s.holders(name, s.order); err == nil && len(here) > 0 && len(t.Spread()) == 0 {
			return s.GetOn(here[0], name)
		}
		return nil, fmt.Errorf("other processes hold part of %q; collect it", name)
	})
}

// Assemble puts a whole tensor together from the shares that fetch gives for each of its Sources.
func (s *Session) Assemble(name string, fetch func(rank int) ([]byte, error)) ([]byte, error) {
	ranks, t, err := s.Sources(name)
	if err != nil {
		return nil, err
	}
	var data []byte
	for _, rank := range ranks {
		share, err := fetch(rank)
		if err != nil || !slices.ContainsFunc(t.Dims, isCut) {
			return share, err
		}
		if want := ir.Product(t.LocalShape()) * t.DType.Size(); int64(len(share)) != want {
			return nil, fmt.Errorf("rank %d gave %d bytes of %q, not %d", rank, len(share), name, want)
		}
		if data == nil {
			data = element.Alloc(ir.Product(t.Shape) * t.DType.Size())
		}
		eachRun(t, rank, func(whole, local, bytes int64) { copy(data[whole:whole+bytes], share[local:]) })
	}
	return data, nil
}

// eachRun visits the contiguous runs of a rank's share, by their byte offsets in the whole and in the share.
func eachRun(t ir.Type, rank int, visit func(whole, local, bytes int64)) {
	wholeStrides, localStrides, size := ir.DenseStrides(t.Shape), ir.DenseStrides(t.LocalShape()), t.DType.Size()
	var walk func(d int, whole, local int64)
	walk = func(d int, whole, local int64) {
		offset, valid := t.Window(rank, d)
		whole += offset * wholeStrides[d]
		if valid > 0 && !slices.ContainsFunc(t.Dims[d+1:], isCut) {
			visit(whole*size, local*size, valid*wholeStrides[d]*size)
			return
		}
		for i := range valid {
			walk(d+1, whole+i*wholeStrides[d], local+i*localStrides[d])
		}
	}
	walk(0, 0, 0)
}

func isCut(d ir.Dim) bool { return !d.Equal(ir.Dim{}) }
