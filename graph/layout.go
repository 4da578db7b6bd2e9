package graph

import (
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A DType is an element type.
type DType uint8

// The element types.
const (
	F32  = DType(ir.F32)
	BF16 = DType(ir.BF16)
	F16  = DType(ir.F16)
	F64  = DType(ir.F64)
	I32  = DType(ir.I32)
	I64  = DType(ir.I64)
	Bool = DType(ir.Bool)
)

func (d DType) String() string { return ir.DType(d).String() }

// A Layout says how a tensor is spread over the mesh. Over every axis that it does not name, the
// tensor is replicated; so the zero Layout gives every rank all of it.
//
// Wherever an axis is named, a part of one may be: "tp/2" is the outer two ways of tp, and "tp%2"
// the inner two.
type Layout struct {
	// Dims is the layout of the leading dimensions. The rest are whole.
	Dims []Dim
	// Partial names the axes over which the tensor is the sum of what the ranks hold.
	Partial []string
	// PerRank names the axes over which each rank holds a tensor of its own.
	PerRank []string
}

// A Dim says how one dimension is spread. Pad zeros are appended, and then each axis in turn cuts
// it into equal chunks, rounding up. Padding never shows in results.
type Dim struct {
	Axes []string
	Pad  int
}

// Sharded is the layout that shards each leading dimension over the axes in its string, such as
// "dp,tp", or over none.
func Sharded(dims ...string) Layout {
	l := Layout{Dims: make([]Dim, len(dims))}
	for i, axes := range dims {
		l.Dims[i].Axes = strings.FieldsFunc(axes, func(r rune) bool { return r == ',' || r == ' ' })
	}
	return l
}

// PerRank is the layout of data that differs between the ranks of the axes.
func PerRank(axes ...string) Layout { return Layout{PerRank: axes} }

// A Type is what is known of a tensor without its data.
type Type struct {
	DType  DType
	Shape  []int // of the whole tensor
	Layout Layout
}

func (b *Builder) typeOf(d DType, shape []int, l Layout) ir.Type {
	t := ir.Type{DType: ir.DType(d), Shape: convert[int64](shape), Partial: b.ir.Axes(l.Partial...), Varying: b.ir.Axes(l.PerRank...)}
	if len(l.Dims) > len(shape) {
		b.ir.Fail("the layout has %d dimensions and shape %v has %d", len(l.Dims), shape, len(shape))
	}
	for i, own := range l.Dims {
		dim := b.ir.DimOf(own.Axes...)
		if dim.Pad = int64(own.Pad); !dim.Equal(ir.Dim{}) {
			t = t.WithDim(i, dim)
		}
	}
	return t
}

func publicType(mesh ir.Mesh, t ir.Type) Type {
	names := func(parts []ir.Part) (list []string) {
		for _, p := range parts {
			list = append(list, mesh.PartName(p))
		}
		return list
	}
	l := Layout{Dims: make([]Dim, len(t.Shape)), Partial: names(mesh.Split(t.Partial)), PerRank: names(mesh.Split(t.Varying))}
	for i, d := range t.Dims {
		l.Dims[i] = Dim{Axes: names(d.Parts), Pad: int(d.Pad)}
	}
	return Type{DType(t.DType), convert[int](t.Shape), l}
}

func convert[To, From int | int64](sizes []From) []To {
	out := make([]To, len(sizes))
	for i, size := range sizes {
		out[i] = To(size)
	}
	return out
}
