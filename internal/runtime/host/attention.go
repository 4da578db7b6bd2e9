package host

import (
	"math"
	"slices"
)

// bandRows queries are scored at a time. That bounds the memory for scores, and lets causal
// attention skip most of the keys that it would mask.
const bandRows = 32

// heads locates the heads of an attention launch, each a matrix with a row for each position.
type heads struct{ batch, seq, kv, group, size int }

func headsOf(q tensor) heads { return heads{q.size(0), q.size(1), q.size(2), q.size(3), q.size(4)} }

// key locates key head i, which counts through the batch.
func (h heads) key(i int) (at, stride int) {
	return (i/h.kv*h.seq*h.kv + i%h.kv) * h.size, h.kv * h.size
}

// query locates query head g of key head i.
func (h heads) query(i, g int) (at, stride int) {
	at, stride = h.key(i)
	return at*h.group + g*h.size, stride * h.group
}

// visible is how many keys the query at a position attends to.
func (h heads) visible(position int, causal bool) int {
	if causal {
		return position + 1
	}
	return h.seq
}

func attention[T float](l *launch, w *workspace) {
	h, causal := headsOf(l.in[0]), l.Attrs.Causal
	head := func() matrix[T] { return newMatrix[T](w, h.seq, h.size) }
	q, k, v, out := head(), head(), head(), head()
	scores, logSumExp := take[T](w, bandRows*h.seq), take[T](w, h.seq)
	for i := range h.batch * h.kv {
		at, stride := h.key(i)
		k.load(l.in[1], at, stride)
		v.load(l.in[2], at, stride)
		for g := range h.group {
			at, stride := h.query(i, g)
			q.load(l.in[0], at, stride)
			for from := 0; from < h.seq; from += bandRows {
				n := min(bandRows, h.seq-from)
				p := denseMatrix(scores, n, h.visible(from+n-1, causal))
				gemm(T(l.Attrs.Scale), q.band(from, n), k.band(0, p.columns).flip(), 0, p)
				for r := range n {
					row, visible := p.row(r), h.visible(from+r, causal)
					logSumExp[from+r] = softmax(row[:visible])
					clear(row[visible:])
				}
				gemm(1, p, v.band(0, p.columns), 0, out.band(from, n))
			}
			out.store(l.out[0], at, stride)
			writeRow(l.out[1], i*h.group+g, logSumExp)
		}
	}
}

// softmax turns scores into probabilities, and returns their log-sum-exp.
func softmax[T float](row []T) T {
	most, sum := slices.Max(row), 0.0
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
// scores is then p × (dOut·vᵀ - dOut·out).
func attentionGrad[T float](l *launch, w *workspace) {
	h, causal, scale := headsOf(l.in[0]), l.Attrs.Causal, T(l.Attrs.Scale)
	head := func() matrix[T] { return newMatrix[T](w, h.seq, h.size) }
	q, k, v, out := head(), head(), head(), head()
	dq, dk, dv, dOut := head(), head(), head(), head()
	scores, dScores, logSumExp := take[T](w, bandRows*h.seq), take[T](w, bandRows*h.seq), take[T](w, h.seq)
	for i := range h.batch * h.kv {
		keyAt, keyStride := h.key(i)
		k.load(l.in[1], keyAt, keyStride)
		v.load(l.in[2], keyAt, keyStride)
		clear(dk.data)
		clear(dv.data)
		for g := range h.group {
			at, stride := h.query(i, g)
			q.load(l.in[0], at, stride)
			out.load(l.in[3], at, stride)
			readRow(logSumExp, l.in[4], i*h.group+g)
			dOut.load(l.in[5], at, stride)
			for from := 0; from < h.seq; from += bandRows {
				n := min(bandRows, h.seq-from)
				keys := h.visible(from+n-1, causal)
				p, ds := denseMatrix(scores, n, keys), denseMatrix(dScores, n, keys)
				gemm(scale, q.band(from, n), k.band(0, keys).flip(), 0, p)
				gemm(1, dOut.band(from, n), v.band(0, keys).flip(), 0, ds)
				for r := range n {
					row, dRow, visible := p.row(r), ds.row(r), h.visible(from+r, causal)
					shared := dot(dOut.row(from+r), out.row(from+r))
					for j, score := range row[:visible] {
						row[j] = T(math.Exp(float64(score - logSumExp[from+r])))
						dRow[j] = row[j] * (dRow[j] - shared)
					}
					clear(row[visible:])
					clear(dRow[visible:])
				}
				gemm(scale, ds, k.band(0, keys), 0, dq.band(from, n))
				gemm(scale, ds.flip(), q.band(from, n), 1, dk.band(0, keys))
				gemm(1, p.flip(), dOut.band(from, n), 1, dv.band(0, keys))
			}
			dq.store(l.out[0], at, stride)
		}
		dk.store(l.out[1], keyAt, keyStride)
		dv.store(l.out[2], keyAt, keyStride)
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
	if l.Attrs.Inverse {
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
