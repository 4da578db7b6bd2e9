package graph

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// TopK gives the k greatest of each row of x [rows, n], greatest first, and their i32 columns. Of equal
// elements it takes the first, and NaN counts as +Inf.
// It is meant for a small k: each takes a pass over x.
func (x Value) TopK(k int) (values, columns Value) {
	shape := x.Shape()
	if x.requireFloat("top_k"); len(shape) != 2 || k < 1 || k > shape[1] {
		x.b.Fail("top_k: %v is not a matrix with at least %d columns", x, k)
	}
	index, left := x.b.Iota(I32, shape[1:], Layout{}, 0), x.Detach()
	left = left.Equal(left).Select(left, x.like(math.Inf(1)))
	var allValues, allColumns []Value
	free, none := index, index.like(float64(shape[1]))
	for range k {
		greatest := left.Equal(left.Max(1).Reshape(-1, 1))
		column := greatest.Select(free, none).Min(1).Reshape(-1, 1)
		taken := index.Equal(column)
		allValues, allColumns = append(allValues, taken.Select(x, x.like(0)).Sum(1).Reshape(-1, 1)), append(allColumns, column)
		left, free = taken.Select(x.like(math.Inf(-1)), left), taken.Select(none, free)
	}
	return allValues[0].Concat(1, allValues[1:]...), allColumns[0].Concat(1, allColumns[1:]...)
}

// RouteOptions vary Value.Route.
type RouteOptions struct {
	// Experts is how many there are in all.
	Experts int
	// Axis, if set, is the mesh axis over which they are spread. It must shard the rows too.
	Axis string
	// CapacityFactor, if set, lets each rank send an expert only that many times its even share; later
	// rows are dropped. With 0 none is dropped: the exchange is padded to the worst case, or else it is
	// sized by TraceForImbalance.
	CapacityFactor float64
	// Chunks cuts a rank's rows into so many parts, so that one travels while the experts work on another.
	// 0 stands for 1. It has no effect without an Axis, or with a CapacityFactor.
	Chunks int
}

// An Expert traces what the experts do to their rows, which it must treat one by one. Its project
// multiplies each row by the transpose of its own expert's matrix, of weights [out, experts, in].
// It may be called several times, for a part of the rows each.
type Expert func(rows Value, project func(rows, weights Value) Value) Value

// Route sends each row of x [rows, width] to the distinct experts in its row of the i32 choices
// [rows, k], and returns what they make of it: [rows, k, out], with zeros for a choice that was dropped.
// Shapes stay static, but the experts' products work only on the rows that came.
func (x Value) Route(choices Value, o RouteOptions, expert Expert) Value {
	r := x.newRouter(choices, o, expert)
	own, ids := r.local(x), r.withinCapacity(r.local(choices))
	if r.ranks == 1 {
		return r.spread(r.routeHere(own, ids, r.allChoices()))
	}
	return r.spread(r.inParts(r.routeAcross, own, ids))
}

// Mix is Route, followed by the sum of each row's k results times its weights [rows, k], which have the
// results' dtype. It gives [rows, out], and is faster than the two apart. It stores no [rows, k, out], and a row
// travels to a rank and back only once, however many of its experts are there.
func (x Value) Mix(choices, weights Value, o RouteOptions, expert Expert) Value {
	r := x.newRouter(choices, o, expert)
	if !slices.Equal(weights.Shape(), choices.Shape()) {
		x.b.Fail("mix: it needs a weight for each choice (got %v; %v)", weights, choices)
	}
	own, ids, shares := r.local(x), r.withinCapacity(r.local(choices)), r.local(weights)
	if r.ranks == 1 {
		return r.spread(r.mixHere(own, ids, shares, r.allChoices()))
	}
	return r.spread(r.inParts(r.mixAcross, own, ids, shares))
}

// newRouter checks what Route and Mix are given.
func (x Value) newRouter(choices Value, o RouteOptions, expert Expert) router {
	g := x.here()
	r := router{b: x.b, RouteOptions: o, expert: expert, x: x, ranks: 1}
	rows := x.v.Type.Dim(0)
	holders := ir.AxesOf(rows.Parts...)
	if o.Axis != "" {
		r.axis = g.Axes(o.Axis)
		r.ranks = r.axis.Size()
	}
	switch shape := x.Shape(); {
	case len(shape) != 2 || len(choices.Shape()) != 2 || choices.Shape()[0] != shape[0] || choices.DType() != I32:
		g.Fail("route: it needs rows [n, width] and i32 choices [n, k] (got %v; %v)", x, choices)
	case o.Experts < 1 || o.Experts%r.ranks != 0:
		g.Fail("route: %d experts do not divide among %d ranks", o.Experts, r.ranks)
	case shape[0]%holders.Size() != 0 || rows.Pad != 0 || len(r.axis.Minus(holders.Union(x.v.Type.Varying))) > 0:
		g.Fail("route: the rows must be sharded evenly, and over the experts' axis (got %v)", x)
	case !(o.CapacityFactor >= 0):
		g.Fail("route: the capacity factor %v is negative", o.CapacityFactor)
	case o.Chunks < 0 || o.Chunks > ir.MaxExchangeChunks:
		g.Fail("route: %d chunks are outside 1 to %d", o.Chunks, ir.MaxExchangeChunks)
	}
	r.rows, r.k = x.Shape()[0]/holders.Size(), choices.Shape()[1]
	return r
}

// A router works on one rank's rows of x. A choice is numbered row × k + its column.
type router struct {
	b *Builder
	RouteOptions
	expert         Expert
	x              Value
	axis           ir.Axes
	ranks, rows, k int
}

// local is this rank's rows of a value that has a row for each of x.
func (r router) local(v Value) Value {
	g, rows := r.b.here(), r.x.v.Type.Dim(0)
	t := ir.Type{Shape: v.v.Type.Shape, Varying: r.x.v.Type.Varying}.WithDim(0, rows)
	return v.with(g.Localize(g.Reshard(v.v, t), ir.AxesOf(rows.Parts...)))
}

// spread is the reverse of local.
func (r router) spread(y Value) Value {
	rows := r.x.v.Type.Dim(0)
	t := y.v.Type.WithSize(0, r.x.v.Type.Shape[0]).WithDim(0, rows)
	t.Varying = t.Varying.Minus(ir.AxesOf(rows.Parts...))
	return y.with(r.b.here().Relabel(y.v, t))
}

// A placement copies rows to places. It gives the place of each of their choices [rows, k], and the row at each
// place. -1 is none.
type placement struct{ places, rows Value }

// dispatch copies each row of x to the places of its choices.
func (p placement) dispatch(x Value) Value {
	if !x.v.Type.DType.IsFloat() {
		return x.Gather(p.rows)
	}
	return p.places.apply(ir.Dispatch, p.rows, x)
}

// combine sums what stands at the places of each row's choices, times their weights if those are given.
func (p placement) combine(results Value, weights ...Value) Value {
	return p.places.apply(ir.Combine, append([]Value{p.rows, results}, weights...)...)
}

// separate is what stands at the place of each choice, [rows, k, width], given the choice at each place.
func (p placement) separate(results, choices Value) Value {
	return p.places.Reshape(-1).apply(ir.Permute, results, choices).Reshape(append(p.places.Shape(), -1)...)
}

// rowOf is the row that each choice belongs to, if a row has k, and -1 for -1.
func rowOf(choices Value, k int) Value {
	return choices.Shift(float64(k)).Div(choices.like(float64(k))).Shift(-1)
}

// A workload sizes the work of one rank's experts, in rows.
type workload struct {
	ir.Capacity
	// expected is what the products are priced for. watched says that more rows may come than there is room for.
	expected int64
	watched  bool
}

// allChoices is the workload of a rank that holds every expert.
func (r router) allChoices() workload {
	choices := int64(r.rows * r.k)
	return workload{Capacity: ir.Capacity{Rows: choices, Even: float64(choices)}, expected: choices}
}

// routeHere and mixHere are Route and Mix among this rank's own experts.
func (r router) routeHere(x, choices Value, load workload) Value {
	results, to, placed := r.visit(x, choices, load)
	return to.separate(results, placed)
}

func (r router) mixHere(x, choices, weights Value, load workload) Value {
	results, to, _ := r.visit(x, choices, load)
	return to.combine(results, weights)
}

// visit sorts the choices by expert, and returns what this rank's experts make of their rows. It also says which
// result is whose, and which choice each is for.
func (r router) visit(x, choices Value, load workload) (results Value, to placement, placed Value) {
	ids := choices.Reshape(-1)
	sorted, dropped, none := r.sort(ids, r.Experts/r.ranks), ids.Less(ids.like(0)), ids.like(-1)
	if load.watched {
		r.b.here().NoteDemand(load.Capacity, sorted.ends.v)
	}
	// A place past the last row counts as none, and a run that ends there is cut short.
	sources := sorted.sources.rowsFrom(0, int(load.Rows))
	placed = dropped.Gather(sources).Select(none, sources)
	to = placement{dropped.Select(none, sorted.places).Reshape(choices.Shape()...), rowOf(placed, choices.Shape()[1])}
	return r.apply(to.dispatch(x), sorted, load), to, placed
}

// A sorting gives the place of each id, the id at each place, and where each value's run ends.
type sorting struct{ places, sources, ends Value }

func (r router) sort(ids Value, values int) sorting {
	out := r.b.wrapAll(r.b.here().ApplyAll(ir.SortIDs, ir.SortIDsAttrs{Groups: int64(values)}, nil, ids.v))
	return sorting{out[0], out[1], out[2]}
}

// start is where the runs of the values begin.
func (s sorting) start(values Value) Value { return s.ends.Gather(values.Shift(-1)) }

// capacity is the most rows that one rank sends one expert.
func (r router) capacity() int {
	if r.CapacityFactor == 0 {
		return r.rows
	}
	return int(min(math.Ceil(r.CapacityFactor*float64(r.rows*r.k)/float64(r.Experts)), float64(r.rows)))
}

// withinCapacity turns the choices that are dropped, or that name no expert, into -1.
func (r router) withinCapacity(choices Value) Value {
	ids := choices.Reshape(-1)
	kept := ids.AtLeast(ids.like(0)).And(ids.Less(ids.like(float64(r.Experts))))
	if r.capacity() < r.rows {
		sorted := r.sort(ids, r.Experts)
		kept = kept.And(sorted.places.Sub(sorted.start(ids)).Less(ids.like(float64(r.capacity()))))
	}
	return kept.Select(ids, ids.like(-1)).Reshape(r.rows, r.k)
}

func (r router) apply(rows Value, sorted sorting, load workload) Value {
	attrs := ir.GroupedMatMulAttrs{ExpectedRows: load.expected}
	if even := int64(load.Even); even < load.expected {
		attrs.EvenRows = even
	}
	y := r.expert(rows, func(rows, weights Value) Value {
		g, w := rows.here(), r.b.unwrap(weights)[0]
		if len(w.Local) != 3 || w.Type.Shape[1] != int64(r.Experts) {
			g.Fail("route: the weights must be [out, %d, in], not %v", r.Experts, weights)
		}
		w = g.Localize(g.Reshard(w, w.Type.WithDim(1, ir.Dim{Parts: g.Mesh().Split(r.axis)})), r.axis)
		return rows.with(g.Apply(ir.GroupedMatMul, attrs, rows.v, w, sorted.ends.v))
	})
	if shape := y.Shape(); len(shape) != 2 || shape[0] != rows.Shape()[0] {
		r.b.Fail("route: the experts must give a row for each of %v, not %v", rows, y)
	}
	return y
}
