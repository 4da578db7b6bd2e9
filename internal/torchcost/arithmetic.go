package torchcost

import (
	"fmt"
	"math"
	"strings"
)

// This file describes the kernels that use the tensor cores: matmuls, attention and convolutions.

var (
	matmuls      = words("mm addmm bmm baddbmm addbmm mv addmv dot _addmm_activation _scaled_mm _int_mm _grouped_mm _scaled_grouped_mm")
	convolutions = words("convolution _convolution cudnn_convolution convolution_backward")
)

// factors returns the two tensors that a matmul multiplies.
func factors(o *Op) (a, b Tensor) {
	return o.tensor("mat1", "batch1", "mat", "self", "input"), o.tensor("mat2", "batch2", "vec", "tensor")
}

func describeMatmul(o *Op) kernel {
	a, b := factors(o)
	out := largest(o.writes())
	return matmul(o, min(alignment(a), alignment(b), alignment(out)))
}

// alignment is the largest power of two, up to 16, that divides the bytes from each row or column to the next.
func alignment(t Tensor) int64 {
	step := max(t.stride(-1), t.stride(-2))*int64(t.elementBytes()) | 16
	return step & -step
}

func matmul(o *Op, alignment int64) kernel {
	a, b := factors(o)
	rows, inner, columns := a.size(-2), a.size(-1), b.size(-1)
	if len(b.Shape) == 1 {
		columns = 1
	}
	k := kernel{class: Matmul, flops: 2 * a.elements() * columns, bytes: traffic(o), unit: unitOf(a, o.TF32)}
	k.family = fmt.Sprint("matmul ", k.unit)
	switch {
	case strings.Contains(o.Name, "grouped"):
		// The groups divide the rows, or in a weight's gradient the inner dimension.
		k.family = "grouped matmul"
		if len(b.Shape) == 3 && len(a.Shape) == 2 {
			rows /= max(b.size(0), 1)
		} else if len(a.Shape) == 2 {
			inner /= max(o.tensor("offs").elements(), 1)
		}
	case alignment < 16 && (k.unit == tensor16 || k.unit == tensorTF32):
		k.family += " unaligned"
		k.modern = new(matmul(o, 16))
	}
	// A dimension stops mattering once it spans many tiles.
	extent := func(size float64) float64 { return min(log2(size), 11+log2(size/2048)/4) }
	k.features = []float64{
		log2(k.flops) / 2, extent(rows), extent(columns), extent(inner), 4 * log2(float64(alignment)),
		indicator(a.stride(-1) > 1), indicator(b.stride(-1) > 1),
	}
	return k
}

func describeAttention(o *Op) kernel {
	backend := "flash"
	for _, other := range []string{"cudnn", "efficient"} {
		if strings.Contains(o.Name, other) {
			backend = other
		}
	}
	return attention(o, backend)
}

func attention(o *Op, backend string) kernel {
	query, key, value := o.tensor("query"), o.tensor("key"), o.tensor("value")
	queries, keys, causal := query.size(-2), key.size(-2), indicator(o.number("is_causal") != 0)
	k := kernel{class: Attention, bytes: traffic(o), unit: attentionForward, head: max(query.size(-1), 1)}
	scoresOfKey := query.size(0) * query.size(1) * queries / (1 + causal)
	k.flops = 2 * scoresOfKey * keys * (k.head + value.size(-1))
	if strings.HasSuffix(o.base(), "backward") {
		// The backward pass has five products to the forward's two.
		k.flops, k.unit = 2.5*k.flops, attentionBackward
	}
	if query.elementBytes() > 2 {
		backend = "efficient f32"
	}
	if backend != "cudnn" && query.elementBytes() == 2 {
		k.modern = new(attention(o, "cudnn"))
	}
	k.family = fmt.Sprint("attention ", backend, " ", k.unit)
	k.features = []float64{
		log2(scoresOfKey) / 4, log2(keys), 3 * log2(k.head), 4 * causal, 6 * indicator(o.tensor("attn_bias").Shape != nil),
		3 * indicator(o.number("dropout_p") > 0), indicator(key.size(1) < query.size(1)),
	}
	return k
}

// describeConvolution takes the images as channels-last if they are, or if relaid is set.
func describeConvolution(o *Op, relaid bool) kernel {
	input, weight, output := o.tensor("input", "self"), o.tensor("weight"), o.tensor("grad_output")
	direction, passes := "backward", 0.0
	for i, wanted := range o.arg("output_mask").Numbers {
		passes += indicator(wanted != 0 && i < 2)
	}
	if output.Shape == nil {
		direction, passes, output = "forward", 1, largest(o.Results)
	}
	if o.number("transposed") != 0 {
		input, output = output, input
	}
	window, groups := weight.elements()/max(weight.size(0)*weight.size(1), 1), max(o.number("groups"), 1)
	k := kernel{class: Convolution, unit: unitOf(weight, o.TF32)}
	k.flops = 2 * passes * output.elements() * weight.size(1) * window
	k.bytes = passes * (input.bytes() + weight.bytes() + output.bytes())
	form := "dense"
	switch {
	case groups > 1 && weight.size(1) == 1:
		form, k.unit = "depthwise", cores32
	case groups > 1:
		form = "grouped"
	case weight.size(1) < 8:
		form = "first"
	case window == 1 && o.number("stride") <= 1:
		form = "pointwise"
	}
	channelsLast := relaid || input.channelsLast() || weight.channelsLast()
	k.family = fmt.Sprint("convolution ", form, " ", direction, " ", channelsLast)
	pixels := output.elements() / max(output.size(0)*output.size(1), 1)
	k.features = []float64{
		log2(k.bytes) / 2, log2(weight.size(1)), log2(output.size(1) / groups), log2(window), 3 * log2(o.number("stride")),
		log2(pixels) / 4, 2 * log2(weight.elementBytes()),
	}
	if !channelsLast && form == "pointwise" {
		// This is a batched matmul whose rows are whole images, so their alignment counts.
		k.features = append(k.features, 4*indicator(math.Mod(pixels*weight.elementBytes(), 16) != 0))
	}
	return k
}
