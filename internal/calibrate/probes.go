package calibrate

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/lockstep-ml/lockstep/cost"
	"github.com/lockstep-ml/lockstep/fake/simulate"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

// A probe's step reads the scalar Input and writes the scalar Output, as training feeds tokens and reads a loss.
const (
	Input  = "in"
	Output = "out"
)

// A Probe is a small program to time.
type Probe struct {
	Name string
	// Duration is how long it runs: the more power it draws, the longer the clock takes to settle. It is
	// 0 where ranks must agree on the number of steps.
	Duration time.Duration
	// Disable lists the passes that would optimise away what it measures.
	Disable []string
	// Rehearsed says that one rank runs alone, with stand-ins for its collectives.
	Rehearsed bool

	mesh graph.Mesh
	step func(*tracer)
	// bytes and nodes are those of its collectives.
	bytes int64
	nodes int
}

// Trace traces the probe's step.
func (p Probe) Trace() (*graph.Job, error) {
	return graph.Trace(p.mesh, func(b *graph.Builder) {
		b.Output(Output, b.Input(Input, graph.F32, nil, graph.Layout{}).Neg())
		p.step(&tracer{Builder: b})
	})
}

// Sample pairs the time of the probe's step with the simulation of the plan that ran.
func (p Probe) Sample(plan *lir.Plan, seconds float64) Sample {
	return Sample{Name: p.Name, Seconds: seconds, Bytes: p.bytes, Nodes: p.nodes, Price: func(t cost.Target) float64 {
		t.GPU.ClockSpread = 0 // only this GPU's kernels ran
		return simulate.Plan(plan, t)[0].Seconds
	}}
}

type tracer struct {
	*graph.Builder
	names int
}

func (t *tracer) name() string {
	t.names++
	return fmt.Sprint("t", t.names)
}

// noise is random, because what the operands hold sets the GPU's power draw.
func (t *tracer) noise(d graph.DType, std float64, shape ...int) graph.Value {
	return t.State(t.name(), d, shape, graph.Layout{}, graph.Normal(0, std))
}

func (t *tracer) activations(shape ...int) graph.Value { return t.noise(graph.BF16, 1, shape...) }

// weights keep the size of what they multiply.
func (t *tracer) weights(d graph.DType, rows, columns int) graph.Value {
	return t.noise(d, 1/math.Sqrt(float64(rows)), rows, columns)
}

func (t *tracer) keep(values ...graph.Value) {
	for _, v := range values {
		t.Output(t.name(), v)
	}
}

// backward keeps the gradients that noise at y gives.
func (t *tracer) backward(y graph.Value, of ...graph.Value) {
	t.keep(t.Grad(y.Mul(t.activations(y.Shape()...)).Sum(), of...)...)
}

// KernelProbes time each kind of kernel alone, at sizes that tell its fixed cost from its rate, and
// then together in whole layers, where the clock is that of training. None needs more than 4 GiB.
func KernelProbes() []Probe {
	return slices.Concat(
		lasting(100*time.Millisecond,
			Probe{Name: "empty step", step: func(*tracer) {}},
			adds(1<<12, 200), adds(20<<20, 24), adds(96<<20, 8), norms(1536, 640, 24), norms(24576, 2560, 4),
			attention(4, 384, 64, 1, false), matMuls(graph.BF16, 1536, 640, 640, 40)),
		lasting(300*time.Millisecond,
			matMuls(graph.F32, 4096, 2560, 2560, 1), batchedMatMuls(96, 1536, 96), layers(4, 384, 1024, 64, 6),
			attention(32, 384, 64, 1, true), attention(4, 3072, 64, 2, false), attention(4, 3072, 64, 2, true),
			attention(16, 768, 128, 1, false), attention(16, 768, 128, 1, true),
			attention(2, 6144, 128, 4, false), attention(2, 6144, 128, 4, true)),
		lasting(600*time.Millisecond,
			matMuls(graph.BF16, 3072, 1024, 2560, 16), matMuls(graph.BF16, 40960, 640, 640, 8),
			matMuls(graph.BF16, 20480, 1024, 4096, 4), matMuls(graph.BF16, 10240, 5120, 7168, 2),
			layers(32, 384, 1024, 64, 3), layers(4, 3072, 1536, 64, 2), layers(10, 768, 2560, 64, 2),
			layers(2, 6144, 3072, 128, 1), besideCollective(layers(2, 6144, 3072, 128, 1))))
}

// FP8Probes join KernelProbes on a GPU that has 8-bit floats.
func FP8Probes() []Probe {
	return lasting(600*time.Millisecond, inFP8(layers(8, 2048, 2048, 64, 2)), inFP8(layers(5, 2048, 3584, 128, 1)))
}

func inFP8(p Probe) Probe {
	return Probe{Name: p.Name + ", in fp8", step: func(t *tracer) { t.FP8(func() { p.step(t) }) }}
}

func lasting(d time.Duration, probes ...Probe) []Probe {
	for i := range probes {
		probes[i].Duration = d
	}
	return probes
}

func adds(elements, count int) Probe {
	return Probe{Name: fmt.Sprintf("%d adds of %d", count, elements), Disable: []string{"fuse"}, step: func(t *tracer) {
		x, y := t.activations(elements), t.activations(elements)
		for range count {
			x, y = y, x.Add(y)
		}
		t.keep(y)
	}}
}

func norms(rows, width, count int) Probe {
	return Probe{Name: fmt.Sprintf("%d norms of %dx%d, both ways", count, rows, width), step: func(t *tracer) {
		first, gain, bias := t.activations(rows, width), t.activations(width), t.activations(width)
		x := first
		for range count {
			x = x.LayerNorm(gain, bias, 1e-5)
		}
		t.backward(x, first, gain, bias)
	}}
}

func matMuls(d graph.DType, rows, width, hidden, pairs int) Probe {
	return Probe{Name: fmt.Sprintf("%d %v matmuls of %dx%dx%d", 2*pairs, d, rows, width, hidden), step: func(t *tracer) {
		x := t.noise(d, 1, rows, width)
		for range pairs {
			x = x.MatMul(t.weights(d, width, hidden)).MatMul(t.weights(d, hidden, width))
		}
		t.keep(x)
	}}
}

// batchedMatMuls are those of unfused attention.
func batchedMatMuls(heads, seq, size int) Probe {
	return Probe{Name: fmt.Sprintf("batched matmuls of %dx%dx%dx%d", heads, seq, size, seq), step: func(t *tracer) {
		x := t.activations(heads, seq, size)
		for range 2 {
			x = x.MatMul(t.activations(heads, seq, size).Transpose()).MatMul(t.noise(graph.BF16, 1/math.Sqrt(float64(seq*size)), heads, seq, size))
		}
		t.keep(x)
	}}
}

func attention(batch, seq, size, group int, backward bool) Probe {
	const heads, count = 16, 4
	name := fmt.Sprintf("attention of %dx%d, head size %d", batch, seq, size)
	if backward {
		name += ", both ways"
	}
	return Probe{Name: name, step: func(t *tracer) {
		for range count {
			q, k, v := t.activations(batch, seq, heads, size), t.activations(batch, seq, heads/group, size), t.activations(batch, seq, heads/group, size)
			if y := q.Attention(k, v, graph.AttentionOptions{Causal: true}); backward {
				t.backward(y, q, k, v)
			} else {
				t.keep(y)
			}
		}
	}}
}

// layers are a transformer's, forward and backward, with f32 master weights. Their matmuls stay the library's, whose
// figures they decide.
func layers(batch, seq, width, size, count int) Probe {
	return Probe{Name: fmt.Sprintf("layers of %dx%d, width %d", batch, seq, width), Disable: []string{"fuse-matmul"}, step: func(t *tracer) {
		x := t.activations(batch*seq, width)
		learned := []graph.Value{x}
		learn := func(v graph.Value) graph.Value {
			learned = append(learned, v)
			return v
		}
		project := func(x graph.Value, to int) graph.Value {
			return x.MatMul(learn(t.weights(graph.BF16, x.Shape()[1], to)))
		}
		norm := func(x graph.Value) graph.Value { return x.RMSNorm(learn(t.activations(width)), 1e-5) }
		for range count {
			in := norm(x)
			heads := func() graph.Value { return project(in, width).Reshape(batch, seq, width/size, size) }
			x = x.Add(project(heads().Attention(heads(), heads(), graph.AttentionOptions{Causal: true}).Reshape(batch*seq, width), width))
			x = x.Add(project(project(norm(x), 4*width).GELU(), width))
		}
		t.backward(x, learned...)
	}}
}

// besideCollective runs a probe beside a collective between nodes that lasts for much of it.
func besideCollective(p Probe) Probe {
	return Probe{
		Name: p.Name + ", beside a collective", Rehearsed: true, Disable: append([]string{"overlap"}, p.Disable...),
		mesh: graph.Mesh{{Name: "nodes", Size: 2}, {Name: "node", Size: 8}},
		step: func(t *tracer) {
			x := t.State(t.name(), graph.F32, []int{120 << 20}, graph.PerRank("nodes"), graph.Constant(0))
			t.OnStream("side", func() { x = x.AllReduce(graph.Over("nodes"), graph.Sum) })
			p.step(t)
			t.keep(x)
		},
	}
}

// CollectiveProbes time chains of collectives of up to so many bytes, over all ranks and within each node.
func CollectiveProbes(ranks, perNode, mostBytes int) (probes []Probe) {
	mesh, groups := graph.Mesh{{Name: "node", Size: ranks}}, [][]string{{"node"}}
	if ranks > perNode && perNode > 1 && ranks%perNode == 0 {
		mesh = graph.Mesh{{Name: "nodes", Size: ranks / perNode}, {Name: "node", Size: perNode}}
		groups = append(groups, []string{"nodes", "node"})
	}
	for _, axes := range groups {
		size := 1
		for _, axis := range axes {
			size *= mesh.Size(axis)
		}
		for _, bytes := range []int{mostBytes >> 14, mostBytes >> 6, mostBytes} {
			elements := max(bytes/4/size, 1) * size
			for _, scattered := range []bool{false, true} {
				probe := collectives(mesh, axes, size, elements, scattered)
				probe.bytes, probe.nodes = 4*int64(elements), (size+perNode-1)/perNode
				probes = append(probes, probe)
			}
		}
	}
	return probes
}

func collectives(mesh graph.Mesh, axes []string, ranks, elements int, scattered bool) Probe {
	const count = 8
	kind := cost.AllReduce.String()
	if scattered {
		kind = fmt.Sprint(cost.ReduceScatter, " and ", cost.AllGather)
	}
	return Probe{
		Name: fmt.Sprintf("%d of %s, %d bytes on %d ranks", count, kind, 4*elements, ranks), mesh: mesh,
		Disable: []string{"bucket", "overlap"},
		step: func(t *tracer) {
			x, group := t.State(t.name(), graph.F32, []int{elements}, graph.PerRank(axes...), graph.Constant(0)), graph.Over(axes...)
			for range count {
				if x = x.Local(axes...); scattered {
					x = x.ReduceScatter(group, graph.Sum, 0).AllGather(group, 0)
				} else {
					x = x.AllReduce(group, graph.Sum)
				}
			}
			t.keep(x)
		},
	}
}
