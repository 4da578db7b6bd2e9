package host

import (
	"iter"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

func sortIDs(l *launch, w *workspace) {
	ids, values := readAll[int64](w, l.in[0]), l.Attrs.(ir.SortIDsAttrs).Groups
	places, sources, next := take[int64](w, len(ids)), take[int64](w, len(ids)), take[int64](w, int(values)+2)
	for i, id := range ids {
		if id < 0 || id >= values {
			ids[i] = values
		}
		next[ids[i]+1]++
	}
	for value := range values {
		next[value+1] += next[value]
	}
	writeRow(l.out[2], 0, next[1:values+1])
	for i, id := range ids {
		places[i], sources[next[id]] = next[id], int64(i)
		next[id]++
	}
	writeRow(l.out[0], 0, places)
	writeRow(l.out[1], 0, sources)
}

// A run is the rows of one group.
type run struct{ from, count int }

// runs visits the groups that have rows. Ends that fall or pass the rows are clamped.
func runs(l *launch, w *workspace) iter.Seq2[int, run] {
	return func(yield func(int, run) bool) {
		from := 0
		for group, end := range readAll[int64](w, l.in[2]) {
			if count := min(int(end), l.in[0].size(0)) - from; count > 0 {
				if !yield(group, run{from, count}) {
					return
				}
				from += count
			}
		}
	}
}

// fusedGrouped puts a grouped matmul between the gather and the elementwise body that its node may have.
func fusedGrouped(product func(*launch) kernel) func(*launch) kernel {
	return func(l *launch) kernel {
		form, inner := l.GroupedForm(), *l
		inner.in = slices.Clone(l.in)
		var before, after []kernel
		if form.Gathered {
			table, indices := l.in[0], l.in[3]
			inner.in[0] = newTensor(table.dtype, []int64{indices.shape[0], table.shape[1]})
			before = append(before, pickRows(indices, table, inner.in[0]))
		}
		if out := l.out[0]; form.Fuses() || !ir.IsDense(out.shape, out.strides) {
			shape := l.out[0].shape
			whole := newTensor(form.Sum, []int64{shape[0], shape[1] * int64(form.Parts)})
			inner.out = []tensor{whole}
			after = append(after, mapRegion(form.Body, append(columnParts(whole, form.Parts), l.in[form.FirstExtra:]...), l.out))
		}
		return inTurn(slices.Concat(before, []kernel{product(&inner)}, after)...)
	}
}

// pickRows gives zeros for an index that is outside the table.
func pickRows(indices, table, out tensor) kernel {
	return func(w *workspace) error {
		clear(out.data)
		for i, row := range readAll[int64](w, indices) {
			if row >= 0 && row < table.shape[0] {
				copy(out.chunk(i, out.size(0)), table.chunk(int(row), table.size(0)))
			}
		}
		return nil
	}
}

func wholeMatrix[T float](w *workspace, t tensor) matrix[T] {
	return denseMatrix(readAll[T](w, t), t.size(0), t.size(1))
}

func groupedMatMul[T float](l *launch, w *workspace) {
	weights, x := l.in[1], wholeMatrix[T](w, l.in[0])
	own, out := newMatrix[T](w, weights.size(0), weights.size(2)), newMatrix[T](w, x.rows, l.out[0].size(1))
	own.flipped = !l.Attrs.(ir.GroupedMatMulAttrs).Untransposed
	for group, r := range runs(l, w) {
		own.load(weights, group*own.columns, weights.size(1)*own.columns)
		gemm(1, x.band(r.from, r.count), own, 0, out.band(r.from, r.count))
		if first := l.GroupedForm().FirstScale; first > 0 {
			applyScales(out.data[r.from*out.columns:][:r.count*out.columns], l.in[first:], w)
		}
	}
	writeRow(l.out[0], 0, out.data)
}

func groupedOuter[T float](l *launch, w *workspace) {
	out, dy, x := l.out[0], wholeMatrix[T](w, l.in[0]), wholeMatrix[T](w, l.in[1])
	own := newMatrix[T](w, out.size(0), out.size(2))
	if addend := l.EpilogueOperand(ir.AddTensor); addend >= 0 {
		copy(out.data, l.in[addend].data)
	} else {
		clear(out.data)
	}
	for group, r := range runs(l, w) {
		own.load(out, group*own.columns, out.size(1)*own.columns)
		gemm(1, dy.band(r.from, r.count).flip(), x.band(r.from, r.count), 1, own)
		own.store(out, group*own.columns, out.size(1)*own.columns)
	}
}
