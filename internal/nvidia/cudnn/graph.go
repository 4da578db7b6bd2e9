package cudnn

import (
	"math"
	"slices"
	"unsafe"
)

const (
	tensorAlignment  = 16
	scratchAlignment = 256
)

// extents holds sizes or strides, in the order batch, head, row, column.
type extents [4]int64

func (e extents) swapped() extents { return extents{e[0], e[1], e[3], e[2]} }

func (e extents) withColumns(n int64) extents { return extents{e[0], e[1], e[2], n} }

type layout struct {
	dims, strides extents
	// offsets, if set, is a tensor that says where each batch starts, in place of the first stride.
	offsets descriptor
}

func packed(dims extents) layout {
	return layout{dims: dims, strides: extents{dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1}}
}

func (l layout) transposed() layout { return layout{l.dims.swapped(), l.strides.swapped(), l.offsets} }

type tensor struct {
	desc descriptor
	dims extents
}

func (t tensor) exists() bool { return t != tensor{} }

// locator gives a tensor's address in one run.
type locator func(t *Tensors, scratch uintptr) uintptr

// graph builds an operation graph. After a failure its methods do nothing, and
// err holds the cause.
type graph struct {
	version int // cuDNN's
	arena   arena
	err     error
	ops     []descriptor

	lastUID     int64
	uids        []int64 // of the tensors that have memory
	locators    []locator
	helperBytes int64 // the start of scratch that helper tensors take

	table        []int32 // the values of the filled tensors
	tableAddress uintptr
}

func (g *graph) describe(kind descriptorKind, attributes ...attribute) (d descriptor) {
	if g.err == nil {
		d, g.err = g.arena.describe(kind, attributes...)
	}
	return d
}

func (g *graph) addOp(kind descriptorKind, attributes ...attribute) {
	g.ops = append(g.ops, g.describe(kind, attributes...))
}

func (g *graph) tensor(l layout, element elementType, locate locator, byValue bool) tensor {
	g.lastUID++
	if locate != nil {
		g.uids, g.locators = append(g.uids, g.lastUID), append(g.locators, locate)
	}
	attributes := []attribute{
		attr(attrTensorDataType, valueDataType, element),
		attr(attrTensorDimensions, valueInt64, l.dims[:]...),
		attr(attrTensorStrides, valueInt64, l.strides[:]...),
		attr(attrTensorUID, valueInt64, g.lastUID),
		attr(attrTensorAlignment, valueInt64, int64(tensorAlignment)),
		attr(attrTensorIsVirtual, valueBool, locate == nil),
		attr(attrTensorIsByValue, valueBool, byValue),
	}
	if l.offsets != 0 {
		attributes = append(attributes, link(attrTensorRagged, l.offsets))
	}
	return tensor{dims: l.dims, desc: g.describe(kindTensor, attributes...)}
}

// virtual declares a tensor that exists only inside the fused kernel.
func (g *graph) virtual(dims extents, element elementType) tensor {
	return g.tensor(packed(dims), element, nil, false)
}

// argument declares a tensor whose address the caller gives.
func (g *graph) argument(l layout, element elementType, field func(*Tensors) uintptr) tensor {
	return g.tensor(l, element, func(t *Tensors, _ uintptr) uintptr { return field(t) }, false)
}

// helper declares a tensor of so many elements that lives in scratch memory.
func (g *graph) helper(l layout, element elementType, elements int64) tensor {
	offset, bytes := uintptr(g.helperBytes), 2*elements
	if element == typeFloat32 {
		bytes *= 2
	}
	g.helperBytes += (bytes + scratchAlignment - 1) / scratchAlignment * scratchAlignment
	return g.tensor(l, element, func(_ *Tensors, scratch uintptr) uintptr { return scratch + offset }, false)
}

// filled declares an int32 for each batch, all of one value. cuDNN reads these from the device, so the plan uploads them.
func (g *graph) filled(batch, value int64) tensor {
	offset := uintptr(4 * len(g.table))
	const wordsAligned = tensorAlignment / 4
	g.table = append(g.table, slices.Repeat([]int32{int32(value)}, int(batch+wordsAligned-1)/wordsAligned*wordsAligned)...)
	return g.tensor(packed(extents{batch, 1, 1, 1}), typeInt32, func(*Tensors, uintptr) uintptr { return g.tableAddress + offset }, false)
}

// constant declares a number that cuDNN reads from the host at each run. The
// locator keeps it alive on the heap, where its size gives it the alignment
// that tensors declare.
func (g *graph) constant(bits uint32, element elementType) tensor {
	host := &[tensorAlignment / 4]uint32{bits}
	locate := func(*Tensors, uintptr) uintptr { return uintptr(unsafe.Pointer(host)) }
	return g.tensor(packed(extents{1, 1, 1, 1}), element, locate, true)
}

func (g *graph) scalar(value float32) tensor { return g.constant(math.Float32bits(value), typeFloat32) }

func (g *graph) integer(value int32) tensor { return g.constant(uint32(value), typeInt32) }

func (g *graph) pointwiseOp(out tensor, how descriptor, inputs ...tensor) tensor {
	attributes := []attribute{link(attrPointwiseOpHow, how), link(attrPointwiseOpY, out.desc)}
	names := [...]attributeName{attrPointwiseOpX, attrPointwiseOpB, attrPointwiseOpT}
	for i, input := range inputs {
		attributes = append(attributes, link(names[i], input.desc))
	}
	g.addOp(kindPointwiseOp, attributes...)
	return out
}

func (g *graph) pointwiseHow(mode pointwiseMode, precision elementType, extra ...attribute) descriptor {
	return g.describe(kindPointwise, append([]attribute{
		attr(attrPointwiseMode, valuePointwiseMode, mode),
		attr(attrPointwisePrecision, valueDataType, precision),
	}, extra...)...)
}

func (g *graph) pointwiseInto(out tensor, mode pointwiseMode, inputs ...tensor) tensor {
	return g.pointwiseOp(out, g.pointwiseHow(mode, typeFloat32), inputs...)
}

func (g *graph) pointwise(mode pointwiseMode, inputs ...tensor) tensor {
	return g.pointwiseInto(g.virtual(inputs[0].dims, typeFloat32), mode, inputs...)
}

// activationGrad is the gradient of an activation's input x, given that of its result.
func (g *graph) activationGrad(mode pointwiseMode, x, dy tensor) tensor {
	dx := g.virtual(x.dims, typeFloat32)
	g.addOp(kindPointwiseOp, link(attrPointwiseOpHow, g.pointwiseHow(mode, typeFloat32)),
		link(attrPointwiseOpX, x.desc), link(attrPointwiseOpDY, dy.desc), link(attrPointwiseOpDX, dx.desc))
	return dx
}

// index yields each element's position along an axis.
func (g *graph) index(x tensor, axis int64, element, precision elementType) tensor {
	how := g.pointwiseHow(modeIndex, precision, attr(attrPointwiseAxis, valueInt64, axis))
	return g.pointwiseOp(g.virtual(x.dims, element), how, x)
}

// A limit tells a matmul that only so much of one of its sizes is real. Without a tensor it says nothing.
type limit struct {
	size   attributeName
	length tensor
}

func (g *graph) matmulInto(out, a, b tensor, limits ...limit) tensor {
	how := g.describe(kindMatmul, attr(attrMatmulPrecision, valueDataType, typeFloat32))
	attributes := []attribute{link(attrMatmulOpA, a.desc), link(attrMatmulOpB, b.desc), link(attrMatmulOpC, out.desc), link(attrMatmulOpHow, how)}
	for _, l := range limits {
		if l.length.exists() {
			attributes = append(attributes, link(l.size, l.length.desc))
		}
	}
	g.addOp(kindMatmulOp, attributes...)
	return out
}

func (g *graph) matmul(a, b tensor, element elementType, limits ...limit) tensor {
	return g.matmulInto(g.virtual(a.dims.withColumns(b.dims[3]), element), a, b, limits...)
}

func (g *graph) reduceInto(out tensor, operator reducer, x tensor) tensor {
	how := g.describe(kindReduction,
		attr(attrReductionOperator, valueReducer, operator), attr(attrReductionPrecision, valueDataType, typeFloat32))
	g.addOp(kindReductionOp, link(attrReductionOpX, x.desc), link(attrReductionOpY, out.desc), link(attrReductionOpHow, how))
	return out
}

func (g *graph) reduceRows(operator reducer, x tensor) tensor {
	return g.reduceInto(g.virtual(x.dims.withColumns(1), typeFloat32), operator, x)
}

// reshape views x through another layout.
func (g *graph) reshape(x tensor, l layout, element elementType) tensor {
	out := g.tensor(l, element, nil, false)
	g.addOp(kindReshapeOp, link(attrReshapeOpX, x.desc), link(attrReshapeOpY, out.desc))
	return out
}
