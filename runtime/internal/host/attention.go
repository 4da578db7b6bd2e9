package host

import (
	"math"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// bandRows queries are scored at a time. That bounds the memory for scores, and lets causal
// attention skip most of the keys that it would mask.
const bandRows = 32

// heads locates the heads of an attention launch, each a matrix with a row for each position.
type heads struct {
	ir.AttentionAttrs
	batch, seq, keys, kv, group, size, valueSize int
	band                                         ir.Band
	querySegments, keySegments                   []int64
}

func headsOf(l *launch, w *workspace) heads {
	q := l.in[0]
	h := heads{AttentionAttrs: l.Attrs.(ir.AttentionAttrs), band: l.Band(l.rank),
		batch: q.size(0), seq: q.size(1), keys: l.in[1].size(1), kv: q.size(2), group: q.size(3), size: q.size(4), valueSize: l.in[2].size(3)}
	if h.Segmented {
		segments := l.in[len(l.in)-2:]
		h.querySegments, h.keySegments = readAll[int64](w, segments[0]), readAll[int64](w, segments[1])
	}
	return h
}

// A headPlace is where a head's first row lies in a tensor, and how far apart its rows are. Both count rows.
type headPlace struct{ at, stride int }

// key locates key head i, which counts through the batch.
func (h heads) key(i int) headPlace { return headPlace{i/h.kv*h.keys*h.kv + i%h.kv, h.kv} }

// query locates query head g of key head i.
func (h heads) query(i, g int) headPlace {
	return headPlace{(i/h.kv*h.seq*h.kv+i%h.kv)*h.group + g, h.kv * h.group}
}

func loadHead[T float](m matrix[T], t tensor, p headPlace) {
	m.load(t, p.at*m.columns, p.stride*m.columns)
}

func storeHead[T float](m matrix[T], t tensor, p headPlace) {
	m.store(t, p.at*m.columns, p.stride*m.columns)
}

// visible is the keys that a query's position lets it attend to.
func (h heads) visible(query int) (from, end int) {
	if !h.Causal {
		return 0, h.keys
	}
	position := h.band.First + int64(query)
	return int(h.band.Start(position)), int(position) + 1
}

// together says whether a query and a key of a sequence are in one segment.
func (h heads) together(sequence, query, key int) bool {
	if !h.Segmented {
		return true
	}
	own := h.querySegments[sequence*h.seq+query]
	return own >= 0 && own == h.keySegments[sequence*h.keys+key]
}

// readBias fills row with a query's bias for each key, if there is a bias.
func readBias[T float](row []T, l *launch, h heads, i, g, query int) {
	if h.Biased {
		bias := l.in[len(l.in)-1]
		matrix := (i/h.kv%bias.size(0)*bias.size(1)+i%h.kv%bias.size(1))*bias.size(2) + g%bias.size(2)
		readRow(row, bias, matrix*h.seq+query)
	}
}

// score caps a query's row of scaled products, and gives -Inf to the keys that it does not see.
func score[T float](h heads, i, query int, row []T) {
	from, end := h.visible(query)
	for key, product := range row {
		switch {
		case key < from || key >= end || !h.together(i/h.kv, query, key):
			row[key] = T(math.Inf(-1))
		case h.SoftCap > 0:
			row[key] = T(h.SoftCap * math.Tanh(float64(product)/h.SoftCap))
		}
	}
}

func attention[T float](l *launch, w *workspace) {
	h := headsOf(l, w)
	q, k := newMatrix[T](w, h.seq, h.size), newMatrix[T](w, h.keys, h.size)
	v, out := newMatrix[T](w, h.keys, h.valueSize), newMatrix[T](w, h.seq, h.valueSize)
	scores, logSumExp := take[T](w, bandRows*h.keys), take[T](w, h.seq)
	sinks, bias := take[T](w, h.kv*h.group), take[T](w, h.keys)
	clear(bias)
	for head := range sinks {
		sinks[head] = ir.EmptyLogSumExp // which takes no weight, unless a query sees no key
	}
	if h.Sinks {
		sinks = readAll[T](w, l.in[3])
	}
	for i := range h.batch * h.kv {
		loadHead(k, l.in[1], h.key(i))
		loadHead(v, l.in[2], h.key(i))
		for g := range h.group {
			loadHead(q, l.in[0], h.query(i, g))
			for from := 0; from < h.seq; from += bandRows {
				n := min(bandRows, h.seq-from)
				_, keys := h.visible(from + n - 1)
				p := denseMatrix(scores, n, keys)
				gemm(T(h.Scale), q.band(from, n), k.band(0, keys).flip(), 0, p)
				for r := range n {
					score(h, i, from+r, p.row(r))
					readBias(bias, l, h, i, g, from+r)
					for key := range keys {
						p.row(r)[key] += bias[key]
					}
					logSumExp[from+r] = softmax(p.row(r), sinks[i%h.kv*h.group+g])
				}
				gemm(1, p, v.band(0, keys), 0, out.band(from, n))
			}
			storeHead(out, l.out[0], h.query(i, g))
			writeRow(l.out[1], i*h.group+g, logSumExp)
		}
	}
}

// softmax turns scores into probabilities, and returns their log-sum-exp. The sink is one more score,
// whose probability is left out.
func softmax[T float](row []T, sink T) T {
	most := max(slices.Max(row), sink)
	sum := math.Exp(float64(sink - most))
	for i, x := range row {
		e := math.Exp(float64(x - most))
		row[i], sum = T(e), sum+e
	}
	scale := T(1 / sum)
	for i := range row {
		row[i] *= scale
	}
	return most + T(math.Log(sum))
}

// attentionGrad makes the probabilities p again from the log-sum-exp. The gradient of a row of
// scores is then p × (dOut·vᵀ - dOut·out), times the slope of the cap.
func attentionGrad[T float](l *launch, w *workspace) {
	h := headsOf(l, w)
	pair := func(rows, size int) (x, gradient matrix[T]) {
		return newMatrix[T](w, rows, size), newMatrix[T](w, rows, size)
	}
	q, dq := pair(h.seq, h.size)
	k, dk := pair(h.keys, h.size)
	v, dv := pair(h.keys, h.valueSize)
	out, dOut := pair(h.seq, h.valueSize)
	scores, dScores, logSumExp := take[T](w, bandRows*h.keys), take[T](w, bandRows*h.keys), take[T](w, h.seq)
	scale, bias := T(h.Scale), take[T](w, h.keys)
	clear(bias)
	for i := range h.batch * h.kv {
		loadHead(k, l.in[1], h.key(i))
		loadHead(v, l.in[2], h.key(i))
		clear(dk.data)
		clear(dv.data)
		for g := range h.group {
			loadHead(q, l.in[0], h.query(i, g))
			loadHead(out, l.in[3], h.query(i, g))
			readRow(logSumExp, l.in[4], i*h.group+g)
			loadHead(dOut, l.in[5], h.query(i, g))
			for from := 0; from < h.seq; from += bandRows {
				n := min(bandRows, h.seq-from)
				_, keys := h.visible(from + n - 1)
				p, ds := denseMatrix(scores, n, keys), denseMatrix(dScores, n, keys)
				gemm(scale, q.band(from, n), k.band(0, keys).flip(), 0, p)
				gemm(1, dOut.band(from, n), v.band(0, keys).flip(), 0, ds)
				for r := range n {
					score(h, i, from+r, p.row(r))
					readBias(bias, l, h, i, g, from+r)
					softmaxGrad(p.row(r), ds.row(r), bias, logSumExp[from+r], dot(dOut.row(from+r), out.row(from+r)), T(h.SoftCap))
				}
				gemm(scale, ds, k.band(0, keys), 0, dq.band(from, n))
				gemm(scale, ds.flip(), q.band(from, n), 1, dk.band(0, keys))
				gemm(1, p.flip(), dOut.band(from, n), 1, dv.band(0, keys))
			}
			storeHead(dq, l.out[0], h.query(i, g))
		}
		storeHead(dk, l.out[1], h.key(i))
		storeHead(dv, l.out[2], h.key(i))
	}
}

// softmaxGrad turns a row of scores into probabilities, and their gradients into those of the scores before the cap.
func softmaxGrad[T float](row, dRow, bias []T, logSumExp, shared, softCap T) {
	for j, score := range row {
		if math.IsInf(float64(score), -1) {
			row[j], dRow[j] = 0, 0
			continue
		}
		row[j] = T(math.Exp(float64(score + bias[j] - logSumExp)))
		dRow[j] = row[j] * (dRow[j] - shared)
		if softCap > 0 {
			dRow[j] *= 1 - (score/softCap)*(score/softCap)
		}
	}
}

func dot[T float](a, b []T) (sum T) {
	for i, x := range a {
		sum += x * b[i]
	}
	return sum
}

func rotary(l *launch, w *workspace) {
	x := l.in[0]
	seq, heads, pairs := x.size(1), x.size(2), x.size(3)/2
	row, cos, sin := take[float64](w, 2*pairs), take[float64](w, pairs), take[float64](w, pairs)
	direction := 1.0
	if l.Attrs.(ir.RotaryAttrs).Inverse {
		direction = -1
	}
	for token := range x.size(0) * seq {
		readRow(cos, l.in[1], token%seq)
		readRow(sin, l.in[2], token%seq)
		for head := range heads {
			readRow(row, x, token*heads+head)
			for i := range pairs {
				a, b, s := row[i], row[pairs+i], direction*sin[i]
				row[i], row[pairs+i] = a*cos[i]-b*s, b*cos[i]+a*s
			}
			writeRow(l.out[0], token*heads+head, row)
		}
	}
}
