package torchcost

import (
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A translation is the kernels that PyTorch runs for one node of a Lockstep graph. It takes the model to be
// written with F.linear, F.rms_norm or F.layer_norm, F.scaled_dot_product_attention, a rotary embedding and
// F.cross_entropy in float32, and to be trained by the fused AdamW.
type translation struct {
	*Framework
	node  *ir.Node
	calls []call
	// workspace is the memory that the node's temporary tensors take, beyond its operands and results.
	workspace float64
	storages  int
}

// A call is a kernel, of which the node runs the given share or multiple.
type call struct {
	kernel      kernel
	times, host float64
}

func (t *translation) translate() {
	n := t.node
	switch {
	case n.Op == ir.MatMul:
		t.matmul()
	case n.Op == ir.GroupedMatMul || n.Op == ir.GroupedOuter:
		t.groupedMatmul()
	case n.Op == ir.Attention || n.Op == ir.AttentionGrad:
		t.attention()
	case n.Op == ir.LogitStats || n.Op == ir.LogitGrad || n.Op == ir.LogitLoss:
		t.crossEntropy()
	case updatesState(n):
		t.foreach("_foreach_mul_", 2*float64(n.Out[0].Bytes())) // Clipping scales the gradient first.
		t.foreach("_fused_adamw_", n.Bytes())
	case n.Op == ir.SquaredNorm || n.Op == ir.Fold && n.Fold().Reducer == ir.SumSquares && n.Out[0].Elements() == 1:
		t.foreach("_foreach_norm", n.Bytes())
	case n.Op.Class == ir.Elementwise && n.Out[0].Elements() == 1:
		// PyTorch does the arithmetic on single numbers, such as the learning rate, on the host.
	case t.compiled:
		t.generated()
	case n.Op == ir.Norm || n.Op == ir.NormGrad:
		t.norm()
	case n.Op == ir.Rotary:
		t.rotary()
	case n.Op == ir.Fold:
		t.fold()
	case n.Op == ir.Gather || n.Op == ir.Permute:
		t.run("embedding", t.of(n.Out[0]), t.operand("indices", 0))
	case n.Op == ir.Scatter:
		t.run("embedding_dense_backward", t.of(n.Out[0]), t.operand("indices", 0), t.operand("grad_output", 1))
	case n.Op.Scalar != nil:
		t.elementwise()
	default:
		t.pass(n.Bytes())
	}
}

var dtypeNames = map[ir.DType]string{
	ir.F64: "float64", ir.F32: "float32", ir.BF16: "bfloat16", ir.F16: "float16", ir.I64: "int64", ir.I32: "int32", ir.Bool: "bool",
}

// tensor returns a contiguous tensor in a storage of its own.
func (t *translation) tensor(dtype string, shape ...int64) Tensor {
	t.storages++
	return Tensor{DType: dtype, Shape: shape, Storage: t.storages}
}

func (t *translation) of(v *ir.Value) Tensor { return t.tensor(dtypeNames[v.Type.DType], v.Local...) }

// like returns a contiguous tensor of the same shape in another dtype.
func (t *translation) like(x Tensor, dtype string) Tensor { return t.tensor(dtype, x.Shape...) }

func (t *translation) operand(name string, i int) Arg { return named(name, t.of(t.node.In[i])) }

func named(name string, tensors ...Tensor) Arg { return Arg{Name: name, Tensors: tensors} }

func numbered(name string, numbers ...float64) Arg { return Arg{Name: name, Numbers: numbers} }

// run adds an op with one result, and returns that result.
func (t *translation) run(name string, result Tensor, args ...Arg) Tensor {
	o := t.op(name, []Tensor{result}, args...)
	t.add(o, describe(o), 1)
	return result
}

func (t *translation) op(name string, results []Tensor, args ...Arg) *Op {
	return &Op{Name: "aten." + name + ".default", Args: args, Results: results, Backward: t.node.Phase == ir.Backward}
}

func (t *translation) add(o *Op, k kernel, times float64) {
	host := &measured().Host
	seconds := host.eager(o, k.class)
	switch {
	case t.compiled:
		seconds = host.compiled(o, k.class)
	case k.usesTensorCores():
		seconds += 2 * host.eager(o, "") // Views reshape its operands and its result.
	}
	t.calls = append(t.calls, call{k, times, seconds})
}

// pass adds a kernel that moves so many bytes at the best rate.
func (t *translation) pass(bytes float64) { t.add(t.op("copy", nil), vectorized(bytes, 2, 0), 1) }

func (t *translation) generate(form loop, bytes float64, over Tensor) {
	t.add(t.op("copy", nil), fusedKernel(form, bytes, over.elements(), over.size(-1)), 1)
}

// generated is the kernel that Inductor writes for a node that calls no library.
func (t *translation) generated() {
	n, form := t.node, pointwiseLoop
	var tensors []Tensor
	for _, v := range slices.Concat(n.Out, n.In) {
		tensors = append(tensors, t.of(v))
	}
	over := largest(tensors)
	switch n.Op {
	case ir.Norm, ir.NormGrad:
		form = rowLoop
	case ir.Fold, ir.FusedFold:
		if form = columnLoop; slices.Contains(n.Fold().Dims, len(over.Shape)-1) {
			form = rowLoop
		}
	case ir.Gather, ir.Permute:
		over = tensors[0]
	}
	t.generate(form, n.Bytes(), over)
	if n.TotalsRows() {
		t.generate(columnLoop, float64(n.Out[0].Bytes()), over)
	}
}

func (t *translation) matmul() {
	n := t.node
	a, b := t.of(n.In[0]), t.of(n.In[1])
	out := t.like(t.of(n.Out[0]), a.DType)
	o := t.op("mm", []Tensor{out}, named("self", a), named("mat2", b))
	k := describe(o)
	if k.modern != nil && t.compiled {
		k = *k.modern
	}
	t.add(o, k, 1)
	// PyTorch's matmul adds a bias, but it neither adds a tensor nor widens its result. The kernel that
	// does those reads the product back.
	if n.Epilogue().Has(ir.AddTensor) || n.Out[0].Type.DType != n.In[0].Type.DType {
		t.pass(2 * out.bytes())
	}
}

func (t *translation) groupedMatmul() {
	n := t.node
	x, groups := t.of(n.In[0]), n.In[2].Elements()
	columns := n.Out[0].Local[len(n.Out[0].Local)-1]
	weights, out := t.tensor(x.DType, groups, x.Shape[1], columns), t.tensor(x.DType, x.Shape[0], columns)
	o := t.op("_grouped_mm", []Tensor{out}, named("self", x), named("mat2", weights))
	k := describe(o)
	t.add(o, k, n.Flops()/max(k.flops, 1))
}

func (t *translation) attention() {
	n := t.node
	attrs, q, dtype := n.Attrs.(ir.AttentionAttrs), n.In[0].Local, dtypeNames[n.In[0].Type.DType]
	query := func() Tensor { return t.tensor(dtype, q[0], q[2]*q[3], q[1], q[4]) }
	keyOrValue := func(i int) Tensor {
		shape := n.In[i].Local
		return t.tensor(dtype, shape[0], shape[2], shape[1], shape[3])
	}
	args := []Arg{named("query", query()), named("key", keyOrValue(1)), named("value", keyOrValue(2))}
	o := t.op("_scaled_dot_product_attention", []Tensor{query()}, args...)
	if n.Op == ir.AttentionGrad {
		args = append(args, named("out", query()), named("grad_out", query()))
		o = t.op(o.base()+"_backward", []Tensor{query(), keyOrValue(1), keyOrValue(2)}, args...)
	}
	keys := n.In[1].Local[1]
	limits := func(span int64) bool { return span > 0 && span < keys }
	if !attrs.Segmented && !attrs.Biased && !limits(attrs.Window) && !limits(attrs.Chunk) {
		o.Args = append(o.Args, numbered("is_causal", indicator(attrs.Causal)))
		k := attention(o, t.attentionBackend)
		// A shard of the queries sees more or fewer keys than half of them.
		t.add(o, k, n.Flops()/max(k.flops, 1))
		return
	}
	// Any other pattern reaches PyTorch as a mask. Every score is then computed, and not by FlashAttention.
	o.Args = append(o.Args, named("attn_bias", t.tensor(dtype, q[1], keys)))
	t.add(o, attention(o, strings.Replace(t.attentionBackend, "flash", "efficient", 1)), 1)
}

func (t *translation) crossEntropy() {
	n := t.node
	logits := t.of(n.In[0])
	wide := func() Tensor { return t.like(logits, "float32") }
	forward, backward := n.Op != ir.LogitGrad, n.Op != ir.LogitStats
	if t.compiled {
		if forward {
			t.generate(softmaxLoop, logits.bytes(), logits)
		}
		if backward {
			t.generate(rowLoop, 2*logits.bytes(), logits)
		}
		return
	}
	last := numbered("dim", 1)
	if forward {
		t.run("_log_softmax", wide(), named("self", t.run("_to_copy", wide(), named("self", logits))), last)
		t.workspace = 2 * wide().bytes()
	}
	if backward {
		picked := t.run("zeros", wide())
		gradient := t.run("_log_softmax_backward_data", wide(), named("grad_output", picked), named("output", wide()), last)
		t.run("_to_copy", logits, named("self", gradient))
		// The log-probabilities and two gradients are live in float32, in place of the logits.
		t.workspace = 3*wide().bytes() - logits.bytes()
	}
}

// updatesState reports whether a node is an optimizer's rule, which reads a parameter and replaces it.
func updatesState(n *ir.Node) bool {
	return n.Op == ir.Fused && slices.ContainsFunc(n.In, func(v *ir.Value) bool {
		return v.Base().Node.Op == ir.State && v.Bytes() == n.Out[0].Bytes() && v.Elements() > 1
	})
}

// foreach adds the share that so many bytes have in one kernel over all the parameters.
func (t *translation) foreach(name string, bytes float64) {
	const listed = 64
	o := t.op(name, nil, named("self", slices.Repeat([]Tensor{t.tensor("float32", 1<<22)}, listed)...))
	if !o.inPlace() {
		o.Results = []Tensor{t.tensor("float32")}
	}
	k := describe(o)
	t.calls = append(t.calls, call{k, bytes / k.bytes, measured().Host.eager(o, k.class) / listed})
}

func (t *translation) norm() {
	n, name := t.node, "_fused_rms_norm"
	if n.Norm().Centered {
		name = "native_layer_norm"
	}
	x := t.of(n.In[0])
	args := []Arg{named("input", x), numbered("normalized_shape", x.size(-1))}
	if n.Op == ir.NormGrad {
		name, args = name+"_backward", append(args, t.operand("grad_out", 2))
	}
	t.run(name, t.of(n.Out[0]), args...)
}

// rotary turns the halves of each head in float32: (a, b) becomes (a cos − b sin, b cos + a sin).
func (t *translation) rotary() {
	x, angles := t.of(t.node.In[0]), t.node.In[1].Local
	wide := t.run("_to_copy", t.like(x, "float32"), named("self", x))
	half := wide
	half.Shape, half.Strides = append(slices.Clone(x.Shape[:3]), angles[1]), ir.DenseStrides(x.Shape)
	table := t.tensor("float32", angles[0], 1, angles[1])
	product := func() Tensor {
		return t.run("mul", t.like(half, "float32"), named("self", half), named("other", table))
	}
	sum := func() Tensor {
		return t.run("add", t.like(half, "float32"), named("self", product()), named("other", product()))
	}
	turned := t.run("cat", t.like(x, "float32"), named("tensors", sum(), sum()))
	t.run("_to_copy", t.like(x, x.DType), named("self", turned))
	t.workspace = 3 * wide.bytes()
}

func (t *translation) fold() {
	n := t.node
	var dims []float64
	for _, dim := range n.Fold().Dims {
		dims = append(dims, float64(dim))
	}
	t.run("sum", t.of(n.Out[0]), t.operand("self", 0), numbered("dim", dims...))
}

func (t *translation) elementwise() {
	n := t.node
	if n.Op == ir.SiLUSlope || n.Op == ir.GELUSlope || addsBias(n) {
		return // PyTorch does these within the product that follows, and within the matmul.
	}
	name, ok := map[*ir.Op]string{ir.Cast: "_to_copy", ir.Select: "where", ir.GELU: "gelu"}[n.Op]
	if !ok {
		name = "mul"
	}
	var args []Arg
	for _, v := range n.In {
		if v.Base().Node.Op == ir.GELUSlope {
			name = "gelu_backward"
		}
		if v.Base().Elements() > 1 {
			args = append(args, named("other", t.of(v)))
		}
	}
	t.run(name, t.of(n.Out[0]), args...)
}

func addsBias(n *ir.Node) bool {
	return n.Op == ir.Add && n.In[0].Base().Node.Op == ir.MatMul && n.In[1].Base().Elements() < n.Out[0].Elements()
}
