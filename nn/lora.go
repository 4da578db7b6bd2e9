package nn

import (
	"cmp"
	"fmt"
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/lockstep-ml/lockstep/graph"
)

// LoRA adds scale × B·A to the weights of linear layers, where A is [Rank, in] and B is [out, Rank] and starts at
// zero (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021).
type LoRA struct {
	Rank int
	// Alpha sets the scale to Alpha / Rank; 0 stands for twice the rank.
	Alpha float64
	// RankStabilized makes the scale Alpha / √Rank, as PEFT's use_rslora does.
	RankStabilized bool
	// Targets are the ends of the layers' names in transformers, such as q_proj. None, or "all-linear", stands for
	// every linear layer but the head. The head (lm_head), routers (gate or router) and the experts' matrices
	// (experts.gate_up_proj and experts.down_proj) take an adapter only if they are named.
	Targets []string
	// Dropout is the chance that training zeroes an element of an adapter's input. Routers and experts cannot have it.
	Dropout float64

	// stored, unless nil, has the rest of an adapter's config, and takes the place of Targets.
	stored *storedLoRA
}

// maxRank is far past the width of any layer that is worth adapting.
const maxRank = 1 << 16

func (l *LoRA) settle() error {
	l.Alpha = cmp.Or(l.Alpha, 2*float64(l.Rank))
	switch {
	case l.Rank < 1 || l.Rank > maxRank:
		return fmt.Errorf("LoRA's rank is %d; it must be from 1 to %d", l.Rank, maxRank)
	case !(l.Alpha > 0 && l.Alpha <= math.MaxFloat32):
		return fmt.Errorf("LoRA's alpha is %v; it must be a positive f32", l.Alpha)
	case !(l.Dropout >= 0 && l.Dropout < 1):
		return fmt.Errorf("LoRA's dropout is %v; it must be at least 0 and less than 1", l.Dropout)
	}
	return nil
}

// sizeAt gives the rank and the scale of a site's adapter.
func (l *LoRA) sizeAt(s site) (rank int, scale float64) {
	rank, alpha := l.Rank, l.Alpha
	if l.stored != nil {
		rank, alpha = int(l.stored.ranks.at(s, float64(rank))), l.stored.alphas.at(s, alpha)
	}
	if l.RankStabilized {
		return rank, alpha / math.Sqrt(float64(rank))
	}
	return rank, alpha / float64(rank)
}

// An adapter names the two matrices that are added to one weight.
type adapter struct {
	a, b  string
	rank  int
	scale float64
}

// mergeInto adds scale × B·A to a weight [out, in], or to each expert's in [out, experts, in].
func (ad adapter) mergeInto(weight, a, b []float32, shape []int) {
	out, in := shape[0], shape[len(shape)-1]
	experts := len(weight) / out / in
	for expert := range experts {
		matrix := func(data []float32, rows, columns int) blas32.General {
			return blas32.General{Rows: rows, Cols: columns, Stride: experts * columns, Data: data[expert*columns:]}
		}
		blas32.Gemm(blas.NoTrans, blas.NoTrans, float32(ad.scale), matrix(b, out, ad.rank), matrix(a, ad.rank, in), 1, matrix(weight, out, in))
	}
}

// A lowRank is an adapter being traced.
type lowRank struct {
	a, b  *Param
	scale float64
}

// lowRank declares the adapter of a weight whose dimensions are split as rows and columns. The matrices stay in f32
// even if they are frozen, since an export has no other source for them.
func (n *Net) lowRank(ad adapter, in, out int, rows, columns graph.Dim) *lowRank {
	n.b.Helper()
	if n.downs[ad.a] == nil {
		// This is the variance of PEFT's draw, which is uniform within ±1/√in.
		init := graph.Normal(0, 1/math.Sqrt(3*float64(in)))
		n.downs[ad.a] = n.paramKeptAs(graph.F32, ad.a, []int{ad.rank, in}, init, graph.Dim{}, columns)
	}
	return &lowRank{n.downs[ad.a], n.paramKeptAs(graph.F32, ad.b, []int{out, ad.rank}, graph.Init{}, rows), ad.scale}
}

// Apply gives what the adapter adds to the layer's result. It scales the narrow product, where that costs least.
func (l *lowRank) Apply(x graph.Value) graph.Value {
	x.Builder().Helper()
	return x.MatMul(l.a.Value().Transpose()).Scale(l.scale).MatMul(l.b.Value().Transpose())
}
