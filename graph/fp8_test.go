package graph_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/element"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// fp8Facts are what testdata/make_fp8.py got from PyTorch.
type fp8Facts struct {
	Digests map[string]string
	Tensors map[string][]float64
}

func readFP8Facts(t *testing.T) (facts fp8Facts) {
	text, err := os.ReadFile("testdata/fp8.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &facts))
	return facts
}

func TestEveryBF16RoundsTo8BitsAsInPyTorch(t *testing.T) {
	for _, d := range []ir.DType{ir.E4M3, ir.E5M2} {
		var numbers []float32
		for bits := range uint32(1 << 16) {
			if x := math.Float32frombits(bits << 16); math.Abs(float64(x)) <= d.Largest() {
				numbers = append(numbers, x)
			}
		}
		rounded := element.Decode[float32](d, element.Encode(d, numbers))
		assert.Equal(t, readFP8Facts(t).Digests[d.String()], fmt.Sprintf("%x", sha256.Sum256(element.Bytes(rounded))), d)
		assert.Equal(t, []float64{d.Largest(), -d.Largest()}, element.Decode[float64](d, element.Encode(d, []float64{1e9, math.Inf(-1)})))
	}
}

// linearInFP8 outputs x·w and its gradients.
func linearInFP8(b *graph.Builder, tensors map[string][]float64) {
	x := b.Const(graph.BF16, []int{9, 7}, tensors["x"])
	w, dy := b.Const(graph.BF16, []int{7, 5}, tensors["w"]), b.Const(graph.BF16, []int{9, 5}, tensors["dy"])
	var y graph.Value
	b.FP8(func() { y = x.MatMul(w) })
	gradients := b.Grad(y.Mul(dy).Sum(), x, w)
	for name, v := range map[string]graph.Value{"y": y, "dx": gradients[0], "dw": gradients[1]} {
		b.Output(name, v.Cast(graph.F32))
	}
}

func TestALinearLayerInFP8MatchesPyTorch(t *testing.T) {
	tensors := readFP8Facts(t).Tensors
	s := run(t, "", func(b *graph.Builder) { linearInFP8(b, tensors) })
	for _, name := range []string{"y", "dx", "dw"} {
		for i, got := range get(t, s, name) {
			want := tensors[name][i]
			require.InDelta(t, want, got, math.Abs(want)/256, "%s[%d] is off by more than rounding to bf16", name, i)
		}
	}
}

func TestFP8NeverHidesAnInfinityOrANaN(t *testing.T) {
	isNumber := func(x float64) bool { return !math.IsNaN(x) }
	for _, fault := range []float64{math.Inf(-1), math.NaN()} {
		tensors := readFP8Facts(t).Tensors
		tensors["x"][40] = fault
		s := run(t, "", func(b *graph.Builder) { linearInFP8(b, tensors) })
		assert.False(t, slices.ContainsFunc(slices.Concat(get(t, s, "y"), get(t, s, "dw")), isNumber))
	}
}

func TestFP8MultipliesZeros(t *testing.T) {
	tensors := readFP8Facts(t).Tensors
	clear(tensors["x"])
	clear(tensors["w"])
	assert.Equal(t, make([]float64, 9*5), get(t, run(t, "", func(b *graph.Builder) { linearInFP8(b, tensors) }), "y"))
}

func TestFP8TakesOnlyMatricesOfBF16(t *testing.T) {
	for d, shape := range map[graph.DType][]int{graph.F32: {4, 4}, graph.BF16: {2, 4, 4}} {
		_, err := graph.Trace(nil, func(b *graph.Builder) {
			x := b.Input("x", d, shape, whole)
			b.FP8(func() { x.MatMul(x) })
		})
		assert.ErrorContains(t, err, "in fp8 it takes matrices of bf16")
	}
}
