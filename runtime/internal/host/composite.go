package host

import (
	"cmp"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// The kernels here are made of others, through dense tensors of their own.

func newTensor(d ir.DType, shape []int64) tensor {
	count := ir.Product(shape)
	return tensor{element.Alloc(count * d.Size()), d, shape, ir.DenseStrides(shape), int(count)}
}

func inTurn(kernels ...kernel) kernel {
	return func(w *workspace) error {
		for _, k := range kernels {
			if err := k(w); err != nil {
				return err
			}
		}
		return nil
	}
}

func mapRegion(body *ir.Region, in, out []tensor) kernel {
	return elementwise(&launch{Node: &ir.Node{Op: ir.Fused, Attrs: ir.FusedAttrs{Body: body}}, in: in, out: out})
}

// onDense lets a kernel for dense tensors take strided ones.
func onDense(maker func(*launch) kernel) func(*launch) kernel {
	return func(l *launch) kernel {
		inner, identity := *l, &ir.Region{Results: []int{0}}
		inner.in, inner.out = slices.Clone(l.in), slices.Clone(l.out)
		var before, after []kernel
		for i, t := range l.in {
			if !ir.IsDense(t.shape, t.strides) {
				inner.in[i] = newTensor(t.dtype, t.shape)
				before = append(before, mapRegion(identity, l.in[i:i+1], inner.in[i:i+1]))
			}
		}
		for i, t := range l.out {
			if !ir.IsDense(t.shape, t.strides) {
				inner.out[i] = newTensor(t.dtype, t.shape)
				after = append(after, mapRegion(identity, inner.out[i:i+1], l.out[i:i+1]))
			}
		}
		return inTurn(slices.Concat(before, []kernel{maker(&inner)}, after)...)
	}
}

func fusedFold(l *launch) kernel {
	shape, last := l.Domain(), len(l.out)-1
	in, terms := stretchedTo(shape, l.in), newTensor(ir.Wide(l.FoldedDType()), shape)
	return inTurn(mapRegion(l.Region(), in, append(l.out[:last:last], terms)),
		byKind(fold[float64], fold[int64])(&launch{Node: l.Node, in: []tensor{terms}, out: l.out[last:]}))
}

// columnParts cuts a dense matrix into so many equal slices of its columns.
func columnParts(whole tensor, count int) []tensor {
	parts, shape := make([]tensor, count), []int64{whole.shape[0], whole.shape[1] / int64(count)}
	for i := range parts {
		parts[i] = tensor{whole.data[int64(i)*shape[1]*whole.dtype.Size():], whole.dtype, shape, whole.strides, whole.elements / count}
	}
	return parts
}

// sumOfProducts adds the product of each pair of factors to those before it, and rounds only the last.
func sumOfProducts(factors []tensor, whole tensor) kernel {
	var products []kernel
	var before []tensor
	for i := 0; i < len(factors); i += 2 {
		n, sum := &ir.Node{Op: ir.MatMul}, whole
		if before != nil {
			n.Attrs = ir.MatMulAttrs{Epilogue: ir.Epilogue{ir.AddTensor}}
		}
		if i+2 < len(factors) {
			sum = newTensor(ir.Wide(whole.dtype), whole.shape)
		}
		n.In = make([]*ir.Value, 2+len(before))
		products = append(products, byPrecision(matMul[float32], matMul[float64])(&launch{Node: n, in: slices.Concat(factors[i:i+2], before), out: []tensor{sum}}))
		before = []tensor{sum}
	}
	return inTurn(products...)
}

func fusedMatMul(l *launch) kernel {
	attrs, x, w := l.Attrs.(ir.FusedMatMulAttrs), l.in[0], l.in[1]
	whole := newTensor(x.dtype, []int64{x.shape[0], w.shape[1]})
	product := sumOfProducts(l.in[:attrs.Factors()], whole)
	in := columnParts(whole, attrs.Parts)
	in = append(in, stretchedTo(in[0].shape, l.in[attrs.Factors():])...)
	if !attrs.Totals {
		return inTurn(product, mapRegion(attrs.Body, in, l.out))
	}
	last, terms := len(l.out)-1, newTensor(ir.Wide(x.dtype), in[0].shape)
	sum := &ir.Node{Op: ir.Fold, Attrs: ir.FoldAttrs{Reducer: ir.Sum, Dims: []int{0}}}
	return inTurn(product, mapRegion(attrs.Body, in, append(l.out[:last:last], terms)),
		plain(fold[float64])(&launch{Node: sum, in: []tensor{terms}, out: l.out[last:]}))
}

func product(x, y, out tensor) kernel {
	return byPrecision(matMul[float32], matMul[float64])(&launch{Node: &ir.Node{Op: ir.MatMul}, in: []tensor{x, y}, out: []tensor{out}})
}

func thinMatMulGrad(l *launch) kernel {
	dy, flipped := l.in[0], l.in[0]
	flipped.shape, flipped.strides = []int64{dy.shape[1], dy.shape[0]}, []int64{dy.strides[1], dy.strides[0]}
	return inTurn(product(dy, l.in[1], l.out[0]), product(flipped, l.in[2], l.out[1]))
}

func logitLoss(l *launch, w *workspace) {
	logitStats(l, w)
	logitGrad(&launch{Node: l.Node, rank: l.rank, in: slices.Insert(slices.Clone(l.in), 2, l.out[0]), out: l.out[2:]}, w)
}

func rotaryMatMul(l *launch) kernel {
	whole := newTensor(l.in[0].dtype, []int64{l.in[0].shape[0], l.in[1].shape[1]})
	factors, angles := l.in[:len(l.in)-2], l.in[len(l.in)-2:]
	steps := []kernel{sumOfProducts(factors, whole)}
	seq, size, start := angles[0].shape[0], 2*angles[0].shape[1], int64(0)
	for i, out := range l.out {
		columns := tensor{whole.data[start*whole.dtype.Size():], whole.dtype, out.shape, whole.strides, out.elements}
		steps, start = append(steps, mapRegion(&ir.Region{Results: []int{0}}, []tensor{columns}, []tensor{out})), start+out.shape[1]
		if i < l.Attrs.(ir.RotaryMatMulAttrs).Turned {
			out.shape = []int64{out.shape[0] / seq, seq, out.shape[1] / size, size}
			out.strides = ir.DenseStrides(out.shape)
			steps = append(steps, plain(rotary)(&launch{Node: &ir.Node{Attrs: ir.RotaryAttrs{}}, in: append([]tensor{out}, angles...), out: []tensor{out}}))
		}
	}
	return inTurn(steps...)
}

// linearLoss makes each row's scale the gradient of its log-sum-exp, where that is not zero.
func linearLoss(l *launch) kernel {
	logits, dLogSumExp, dPicked := newTensor(l.out[2].dtype, l.out[2].shape), newTensor(l.in[3].dtype, l.in[3].shape), newTensor(l.in[4].dtype, l.in[4].shape)
	split := func(l *launch, w *workspace) {
		scales, level, picked := readAll[float64](w, l.in[3]), readAll[float64](w, l.in[3]), readAll[float64](w, l.in[4])
		for t := range scales {
			scales[t] = cmp.Or(scales[t], 1)
			level[t], picked[t] = level[t]/scales[t], picked[t]/scales[t]
		}
		writeRow(l.out[3], 0, scales)
		writeRow(dLogSumExp, 0, level)
		writeRow(dPicked, 0, picked)
	}
	return inTurn(plain(split)(l), product(l.in[0], l.in[1], logits),
		checkingTargets(logitLoss)(&launch{Node: &ir.Node{In: l.Out[2:3]}, rank: l.rank, in: []tensor{logits, l.in[2], dLogSumExp, dPicked}, out: l.out[:3]}))
}

func squaredNorm(l *launch, w *workspace) {
	total, chunk := 0.0, take[float64](w, chunkSize)
	for _, x := range l.in {
		for at := 0; at < x.elements; at += chunkSize {
			run := chunk[:min(chunkSize, x.elements-at)]
			read(run, x, at, 1)
			total = foldRun(ir.SumSquares, total, run)
		}
	}
	write(l.out[0], 0, 1, []float64{total})
}
