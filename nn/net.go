package nn

import (
	"github.com/lockstep-ml/lockstep/graph"
)

// A Net is the parameters of a model being traced, placed by a recipe. Declare its layers first,
// and then call one of Train, TrainParts, Evaluate and EvaluateParts. For predictions, call none:
// apply the layers, and give the result to graph.Builder.Output.
type Net struct {
	b *graph.Builder
	placement
	params  []*Param
	buffers []buffer
	tallies []*Tally
	// microBatches is 0 until training or evaluation begins, and ended is set once their passes are traced.
	microBatches int
	ended        bool
	// training is set while the loss of a training step is traced.
	training        bool
	balancesRouters bool
	// frozen, unless nil, picks the parameters that do not train. They are not in params.
	frozen func(name string) bool
	// downs has the adapters' A matrices, which layers that are stored as one tensor share.
	downs map[string]*Param
	// adapters has the LoRA adapter of each linear layer that has one, by the name of its weight.
	adapters     map[string]adapter
	inputDropout inputDropout
	// cutting is set while a pipeline tries the parts out, to learn their costs and where gradients flow.
	// That happens in the trace of only one stage, where surveyed is then set.
	cutting, surveyed bool
}

// NewNet starts a model on the builder's mesh.
func NewNet(b *graph.Builder, r Recipe) *Net {
	b.Helper()
	p, err := place(r, b.Mesh())
	if err != nil {
		b.Fail("%v", err)
	}
	return &Net{b: b, placement: p, downs: map[string]*Param{}}
}

// Batch is the layout of a tensor whose first dimension is split among the data ranks.
func (n *Net) Batch() graph.Layout { return n.batch() }

// Training reports whether the layers are being applied for a training step, and not for an evaluation or a
// prediction. Ask inside Apply. A pipeline is always cut as it is for training.
func (n *Net) Training() bool { return n.training || n.cutting }

// Freeze picks, by name, which of the parameters declared from now on do not train. Such a parameter has no
// gradient and no optimizer state. It is kept only in the recipe's dtype, and sharded over fsdp only under ZeRO-3.
func (n *Net) Freeze(frozen func(name string) bool) { n.frozen = frozen }

// A Param is a tensor of the model. Its master copy, which is f32 unless it is frozen, is the state of the same name.
type Param struct {
	net    *Net
	name   string
	master graph.Value
	inUse  graph.Layout
	ready  graph.Value   // the copy in use, where one serves the whole step
	uses   []graph.Value // in the micro-batch being traced
	frozen bool
	// adaptable marks the weight of a layer that PEFT takes for a linear one, and routes that of a router.
	adaptable, routes bool
}

// Param declares a parameter of at least one dimension that tp does not split.
func (n *Net) Param(name string, shape []int, init graph.Init) *Param {
	n.b.Helper()
	if len(shape) == 0 {
		n.b.Fail("parameter %q needs a dimension; give a scalar the shape [1]", name)
	}
	return n.param(name, shape, init, graph.Dim{})
}

func (n *Net) param(name string, shape []int, init graph.Init, dims ...graph.Dim) *Param {
	n.b.Helper()
	return n.paramKeptAs(n.DType, name, shape, init, dims...)
}

// paramKeptAs declares a parameter that is kept in the given dtype if it is frozen.
func (n *Net) paramKeptAs(dtype graph.DType, name string, shape []int, init graph.Init, dims ...graph.Dim) *Param {
	n.b.Helper()
	p := &Param{net: n, name: name, inUse: graph.Layout{Dims: dims}, frozen: n.frozen != nil && n.frozen(name)}
	layout := n.stored(dims)
	if !p.frozen {
		dtype, n.params = graph.F32, append(n.params, p)
	} else if !n.gathersEachUse() {
		layout = p.inUse
	}
	p.master = n.b.State(name, dtype, shape, layout, init)
	if !n.gathersEachUse() {
		p.ready = p.prepare()
	}
	return p
}

func (n *Net) gathersEachUse() bool { return n.ZeRO == 3 && n.mesh.Size(fsdp) > 1 }

func (p *Param) prepare() graph.Value {
	p.net.b.Helper()
	return p.master.Cast(p.net.DType).Reshard(p.inUse)
}

// Value is the parameter in the recipe's dtype, ready to compute with. Ask for it where it is used:
// under ZeRO-3 that is where it is gathered.
func (p *Param) Value() graph.Value {
	b, v := p.net.b, p.ready
	b.Helper()
	if p.net.gathersEachUse() {
		b.Transient(func() { v = p.prepare() })
	}
	if p.frozen {
		return v.Detach()
	}
	if p.net.cutting {
		return v
	}
	// Each use gets a gradient of its own, so that Train can sum and reduce them in f32.
	p.uses = append(p.uses, v.Detach())
	return p.uses[len(p.uses)-1]
}
