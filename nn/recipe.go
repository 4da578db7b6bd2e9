package nn

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep-ml/lockstep/graph"
)

// The mesh axes that a recipe knows. dp splits the batch and replicates the model, fsdp splits
// both, ep the batch and the experts, cp the sequence, tp the matmuls, and pp the layers.
const (
	pp   = "pp"
	dp   = "dp"
	fsdp = "fsdp"
	ep   = "ep"
	cp   = "cp"
	tp   = "tp"
)

// A Recipe says how a model uses its mesh. The zero Recipe is ZeRO-3 with sequence parallelism, in f32.
type Recipe struct {
	// ZeRO says what fsdp shards: 1, master weights and optimizer state; 2, gradients too; 3, the
	// weights in use too, which are then gathered for each use. 0 stands for 3.
	ZeRO int
	// NoSequenceParallel keeps activations whole across tp between the split matmuls.
	NoSequenceParallel bool
	// DType is what the model computes in, and ReduceDType what gradients travel in: F32 or BF16.
	// Master weights and optimizer state are always f32.
	DType, ReduceDType graph.DType
	// FP8 runs the matmuls of linear layers and experts in 8 bits; see graph.Builder.FP8. DType must be BF16, and
	// embeddings, the head, routers, adapters and attention stay in that.
	FP8 bool
	// UnfusedAttention spells attention out in matmuls and a softmax.
	UnfusedAttention bool
	// Schedule orders the micro-batches in a pipeline, and Interleave is how many separate runs of layers
	// each stage gets; 0 stands for 1. Neither matters without pp.
	Schedule   graph.Schedule
	Interleave int
	// CapacityFactor, if set, drops the tokens that a rank would send an expert beyond that many times
	// its even share, which saves memory. With 0 none is dropped.
	CapacityFactor float64
	// ExpertChunks is graph.RouteOptions.Chunks for every Mixture.
	ExpertChunks int
	// RouterBiasRate, if set, balances the experts as DeepSeek-V3 did, with 0.001. After each step, every
	// RouterOptions.ChoiceBias that is not frozen moves by that much towards giving its expert an even share of the tokens.
	RouterBiasRate float64
	// Optimizer updates the parameters; nil stands for DefaultAdamW. Groups treats some differently from others.
	Optimizer Optimizer
}

// A Split says how tp may cut a layer's weights.
type Split uint8

// The splits. A layer with split outputs feeds one with split inputs with no communication.
const (
	Whole Split = iota
	SplitOutputs
	SplitInputs
)

// A placement is a recipe applied to a mesh. It gives the layout of each kind of tensor.
type placement struct {
	Recipe
	mesh graph.Mesh
}

func place(r Recipe, mesh graph.Mesh) (placement, error) {
	r.ZeRO, r.DType, r.ReduceDType = cmp.Or(r.ZeRO, 3), cmp.Or(r.DType, graph.F32), cmp.Or(r.ReduceDType, graph.F32)
	if r.ZeRO < 1 || r.ZeRO > 3 {
		return placement{}, fmt.Errorf("there is no ZeRO stage %d; choose 1, 2 or 3", r.ZeRO)
	}
	if !(r.RouterBiasRate >= 0 && r.RouterBiasRate <= 1) {
		return placement{}, fmt.Errorf("the router bias rate is %v; it must be from 0 to 1", r.RouterBiasRate)
	}
	if r.Optimizer == nil {
		r.Optimizer = DefaultAdamW()
	}
	if builtIn, ok := r.Optimizer.(interface{ validate() error }); ok {
		if err := builtIn.validate(); err != nil {
			return placement{}, err
		}
	}
	for _, d := range []graph.DType{r.DType, r.ReduceDType} {
		if d != graph.F32 && d != graph.BF16 {
			return placement{}, fmt.Errorf("a recipe works in f32 or bf16, not %v", d)
		}
	}
	if r.FP8 && r.DType != graph.BF16 {
		return placement{}, fmt.Errorf("a recipe with FP8 computes the rest in bf16, not %v; set its DType", r.DType)
	}
	for _, a := range mesh {
		if a.Size > 1 && !slices.Contains([]string{pp, dp, fsdp, ep, cp, tp}, a.Name) {
			return placement{}, fmt.Errorf("mesh axis %s is not supported; the recipe uses pp, dp, fsdp, ep, cp and tp", a.Name)
		}
	}
	return placement{r, mesh}, nil
}

// axes drops the names of axes that the mesh lacks.
func (p placement) axes(names ...string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return p.mesh.Size(name) == 1 })
}

func (p placement) dataRanks() int { return p.mesh.Size(dp) * p.mesh.Size(fsdp) * p.mesh.Size(ep) }

// leading is the layout that splits only the first dimension.
func leading(axes []string) graph.Layout { return graph.Layout{Dims: []graph.Dim{{Axes: axes}}} }

// batch is the layout of whole sequences, which are split among the data ranks.
func (p placement) batch() graph.Layout { return leading(p.axes(dp, fsdp, ep)) }

// rows is the layout of a row for each token, as a split matmul takes it: every rank of tp holds the same rows.
func (p placement) rows() graph.Layout { return leading(p.axes(dp, fsdp, ep, cp)) }

// ownRows is the layout in which no two ranks hold the same row.
func (p placement) ownRows() graph.Layout { return leading(p.axes(dp, fsdp, ep, cp, tp)) }

// residual is the layout of the residual stream. Sequence parallelism splits its rows over tp too.
func (p placement) residual() graph.Layout {
	if p.NoSequenceParallel {
		return p.rows()
	}
	return p.ownRows()
}

// features splits a dimension over tp. If heads is not 0, the dimension consists of that many heads, and none
// is cut. When there are fewer heads than ranks, each head is replicated on several.
func (p placement) features(heads int) graph.Dim {
	switch ranks := p.mesh.Size(tp); {
	case heads%ranks == 0:
		return graph.Dim{Axes: p.axes(tp)}
	case ranks%heads == 0:
		return graph.Dim{Axes: []string{fmt.Sprint(tp, "/", heads)}}
	}
	return graph.Dim{}
}

// vocabulary splits a vocabulary over tp. Unless each shard is a multiple of 8, as tensor cores need, it pads them to one of 64.
func (p placement) vocabulary(size int) graph.Dim {
	d, ranks := graph.Dim{Axes: p.axes(tp)}, p.mesh.Size(tp)
	if size%(8*ranks) != 0 {
		d.Pad = (64*ranks - size%(64*ranks)) % (64 * ranks)
	}
	return d
}

// stored is the layout of a parameter's f32 master copy: that of the copy in use, with its first dimension split over fsdp too.
func (p placement) stored(inUse []graph.Dim) graph.Layout {
	dims := slices.Clone(inUse)
	dims[0].Axes = slices.Concat(dims[0].Axes, p.axes(fsdp))
	return graph.Layout{Dims: dims}
}
