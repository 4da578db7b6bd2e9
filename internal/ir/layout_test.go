package ir_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// digits are the smallest parts of a mesh of 24 ranks.
var digits = []ir.Part{{Lo: 1, Hi: 2}, {Lo: 2, Hi: 6}, {Lo: 6, Hi: 12}, {Lo: 12, Hi: 24}}

func digitSet(mask int) ir.Axes {
	var parts []ir.Part
	for i, p := range digits {
		if mask>>i&1 != 0 {
			parts = append(parts, p)
		}
	}
	return ir.AxesOf(parts...)
}

func TestAxesAreSets(t *testing.T) {
	for a := range 16 {
		for b := range 16 {
			x, y := digitSet(a), digitSet(b)
			assert.Equal(t, digitSet(a|b), x.Union(y))
			assert.Equal(t, digitSet(a&b), x.Intersect(y))
			assert.Equal(t, digitSet(a&^b), x.Minus(y))
		}
		for i, p := range digits {
			assert.Equal(t, a>>i&1 != 0, digitSet(a).Covers(p))
			assert.Equal(t, a>>i&1 != 0, digitSet(a).Overlaps(p))
		}
	}
}

func TestMembersAreTheRanksThatDifferOnlyOnTheGroupsAxes(t *testing.T) {
	for mask := range 16 {
		group, others := ir.Group{Axes: digitSet(mask)}, digitSet(15&^mask)
		for rank := range 24 {
			want := slices.DeleteFunc(ir.Iotas(24), func(r int) bool {
				return slices.ContainsFunc(others, func(p ir.Part) bool { return p.Coord(r) != p.Coord(rank) })
			})
			require.Equal(t, want, group.Members(rank))
			require.Equal(t, rank, want[group.Index(rank)])
		}
	}
}

func TestAxisPartsAndPeers(t *testing.T) {
	mesh := ir.Mesh{{Name: "a", Size: 2}, {Name: "b", Size: 12}}
	for name, want := range map[string]ir.Part{
		"a": {Lo: 12, Hi: 24}, "b": {Lo: 1, Hi: 12}, "b/2": {Lo: 6, Hi: 12}, "b%2": {Lo: 1, Hi: 2}, "b/6%3": {Lo: 2, Hi: 6},
	} {
		p, err := mesh.Part(name)
		require.NoError(t, err)
		assert.Equal(t, want, p)
		assert.Equal(t, name, mesh.PartName(p))
	}
	assert.Equal(t, 23, ir.Peer{Along: mesh.AxisPart(1), Offset: -1}.Of(12))
	assert.Equal(t, 3, ir.Peer{Along: mesh.AxisPart(0), Offset: 3}.Of(15))
	assert.Equal(t, 7, ir.Peer{Offset: 7}.Of(15))
}

// The oracle deals out the indices themselves, padding as it goes.
func TestWindowsFollowRepeatedCutting(t *testing.T) {
	const padding = -1
	rapid.Check(t, func(t *rapid.T) {
		size, pad := rapid.IntRange(1, 40).Draw(t, "size"), rapid.IntRange(0, 5).Draw(t, "pad")
		parts := rapid.Permutation(digits).Draw(t, "order")[:rapid.IntRange(0, 4).Draw(t, "parts")]
		typ := ir.Type{Shape: []int64{int64(size)}, Dims: []ir.Dim{{Parts: parts, Pad: int64(pad)}}}
		for rank := range 24 {
			held := append(ir.Iotas(size), slices.Repeat([]int{padding}, pad)...)
			for _, p := range parts {
				for len(held)%p.Size() != 0 {
					held = append(held, padding)
				}
				chunk := len(held) / p.Size()
				held = held[p.Coord(rank)*chunk:][:chunk]
			}
			offset, valid := typ.Window(rank, 0)
			claimed := slices.Repeat([]int{padding}, int(typ.LocalShape()[0]))
			for i := range int(valid) {
				claimed[i] = int(offset) + i
			}
			require.Equal(t, held, claimed, "rank %d", rank)
		}
	})
}

func TestAsMatrixLocatesEveryElement(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		shape := rapid.SliceOfN(rapid.Int64Range(1, 3), 4, 4).Draw(t, "shape")
		strides, step := make([]int64, 4), int64(1)
		for _, d := range rapid.Permutation(ir.Iotas(4)).Draw(t, "order") {
			strides[d] = step
			step *= shape[d] + rapid.Int64Range(0, 1).Draw(t, "gap")
		}
		m, ok := ir.AsMatrix(shape, strides)
		require.True(t, ok || !ir.IsDense(shape, strides))
		for i := int64(0); ok && i < ir.Product(shape); i++ {
			batch, row, column := i/shape[3]/shape[2], i/shape[3]%shape[2], i%shape[3]
			want := batch/shape[1]*strides[0] + batch%shape[1]*strides[1] + row*strides[2] + column*strides[3]
			require.Equal(t, want, batch*m.Batch+row*m.Row+column*m.Column)
		}
	})
}

func TestRandomNumbers(t *testing.T) {
	assert.Equal(t, uint64(0xe220a8397b1dcdaf), ir.Mix(ir.RandomIncrement), "SplitMix64's first output from seed 0")
	const n = 100_000
	var uniform, normal, squares float64
	for i := range uint64(n) {
		bits := ir.RandomBits(ir.StepKey(1, 0), 2, i)
		x := ir.StandardNormal(bits)
		uniform, normal, squares = uniform+ir.Uniform(bits), normal+x, squares+x*x
	}
	assert.InDelta(t, 0.5, uniform/n, 0.005)
	assert.InDelta(t, 0, normal/n, 0.015)
	assert.InDelta(t, 1, squares/n, 0.02)
	assert.Less(t, ir.Uniform(^uint64(0)), 1.0)
}
