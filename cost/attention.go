package cost

import "github.com/lockstep-ml/lockstep/internal/ir"

// These describe the variants of cuDNN 9.14's attention, from BenchmarkAttention on an H200. A profile describes the plain one.
const (
	// headGrain is what the kernels round a head's size up to.
	headGrain = 64
	// A soft cap costs each score as much as so much more of the head size, forward and backward.
	softCap, softCapGrad = 60, 31
	// Beyond widestHead the backward pass takes this many times as long: with wide keys alone, with wide values too, and
	// with a soft cap on top of that.
	widestHead                             = 128
	wideKeys, wideValues, wideCappedValues = 1.16, 1.7, 2.05
	// With a bias both passes take this many times as long.
	biased = 3.3
)

// attentionRate is the flops a second of either pass of fused attention.
func (g *GPU) attentionRate(n *ir.Node, flops float64) float64 {
	attrs, q, v := n.Attrs.(ir.AttentionAttrs), n.In[0].Local, n.In[2].Local
	efficiency, softmax, ramp, capping := g.AttentionEfficiency, g.AttentionSoftmax, g.AttentionRamp, float64(softCap)
	keyProducts, valueProducts, slowdown := int64(1), int64(1), 1.0
	if n.Op == ir.AttentionGrad {
		efficiency, softmax, ramp, capping = g.AttentionGradEfficiency, g.AttentionGradSoftmax, g.AttentionGradRamp, softCapGrad
		keyProducts, valueProducts, slowdown = 3, 2, wideSlowdown(q[4], v[3], attrs.SoftCap > 0)
	}
	if attrs.SoftCap > 0 {
		softmax += capping
	}
	if attrs.Biased {
		slowdown *= biased
	}
	products := float64(keyProducts + valueProducts)
	meanHead := func(grain int64) float64 {
		return float64(grain*(keyProducts*ir.CeilDiv(q[4], grain)+valueProducts*ir.CeilDiv(v[3], grain))) / products
	}
	keys := flops / products / 2 / meanHead(1) / float64(ir.Product(q[:4])) // that a query sees
	yield := meanHead(1) / (meanHead(headGrain) + softmax) * keys / (keys + ramp) * raggedYield(q[1], v[1])
	return g.BF16Flops * efficiency * yield / slowdown
}

func wideSlowdown(keySize, valueSize int64, capped bool) float64 {
	switch {
	case valueSize > widestHead && capped:
		return wideCappedValues
	case valueSize > widestHead:
		return wideValues
	case keySize > widestHead:
		return wideKeys
	}
	return 1
}

// raggedYield is what is left of attention's rate when its lengths do not fill whole tiles.
func raggedYield(queries, keys int64) float64 {
	const (
		tile = 128
		// cuDNN's kernels that check lengths measure this much slower, with heads of 64 on an H200.
		checking = 1.07
	)
	if queries%tile == 0 && keys%tile == 0 {
		return 1
	}
	return float64(queries*keys) / float64(ir.CeilDiv(queries, tile)*ir.CeilDiv(keys, tile)*tile*tile) / checking
}
