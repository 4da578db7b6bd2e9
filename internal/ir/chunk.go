package ir

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/pipeline"
)

// A chunkTrace traces the sections of one chunk of a pipeline stage. Its transfers all stand outside the
// stretch that gradients are taken of, so that the schedule alone decides when they happen.
type chunkTrace struct {
	*PipelineStage
	chunk int
	pos   string // of the call that traces the pipeline
	loss  *Value // summed, if this is the last chunk
}

func (c *chunkTrace) isLast() bool { return c.chunk == c.shape.Chunks()-1 }

func (c *chunkTrace) trace(backprop Backprop) []*Value {
	b := c.b
	first, end := c.bounds[c.chunk], c.bounds[c.chunk+1]
	in := c.receive(pipeline.ReceiveInput, -1, c.parts[first].in)
	var seeds []*Value
	var seedTypes []Type
	if !c.isLast() && backprop != nil {
		seedTypes = slices.DeleteFunc(slices.Clone(c.parts[end].in), notFloat)
		seeds = c.receive(pipeline.ReceiveGradient, +1, seedTypes)
	}

	c.begin(pipeline.Forward)
	in = c.unpack(in, c.parts[first].in)
	start := len(b.graph.Nodes)
	// The counter runs ahead of the backward pass, which gets a copy of its own micro-batch's number.
	counter := b.Apply(Accumulate, nil, c.startSum(Type{DType: I64}), b.Scalar(I64, 1))
	b.loop.index = b.Apply(Sub, nil, counter, b.Scalar(I64, 1))
	out := in
	peak := b.peakOfTrip(int64(c.shape.MicroBatches), func() {
		for _, part := range c.model[first:end] {
			out = slices.Clone(part(b.loop.index, slices.Clone(out)))
			b.Pos = c.pos
			for i, v := range out {
				out[i] = b.Resolve(v, "the next stage")
			}
		}
	})
	if peak != nil {
		b.peaks = append(b.peaks, c.sum(peak))
	}
	if c.isLast() {
		if len(out) != 1 || len(out[0].Type.Shape) != 0 || notFloat(out[0].Type) {
			b.Fail("pipeline: the last part must return the loss alone, a floating-point scalar")
		}
		c.loss, seeds = c.sum(out[0]), []*Value{nil}
	} else if !slices.EqualFunc(typesOf(out), c.parts[end].in, Type.Equal) {
		b.Fail("pipeline: part %d gives results of other types each time that it is traced", end-1)
	}
	forward := b.graph.Nodes[start:]
	if !c.isLast() {
		c.send(pipeline.SendOutput, +1, out)
	}
	if backprop == nil {
		return nil
	}

	c.begin(pipeline.Backward)
	seeds = c.unpack(seeds, seedTypes)
	start = len(b.graph.Nodes)
	sums, inGrads := c.backward(backprop, forward, floats(in), floats(out), seeds)
	backward := b.graph.Nodes[start:]
	c.send(pipeline.SendGradient, -1, inGrads)
	if c.shape.Defers(c.chunk) {
		c.deferWeights(backward, inGrads)
	}
	return sums
}

func notFloat(t Type) bool { return !t.DType.IsFloat() }

func floats(values []*Value) []*Value {
	return slices.DeleteFunc(slices.Clone(values), func(v *Value) bool { return notFloat(v.Type) })
}

func (c *chunkTrace) backward(backprop Backprop, forward []*Node, in, out, seeds []*Value) (sums, inGrads []*Value) {
	b, calls := c.b, 0
	terms := backprop(func(wrt []*Value) []*Value {
		if calls++; calls > 1 {
			b.Fail("pipeline: grad is called twice for one chunk; ask for all its gradients at once")
		}
		b.gradStart = forward[0].ID
		// What the chunk reads from before the pipeline is on the way to the states; other chunks are not.
		prologue := slices.Clone(b.graph.Nodes[:b.gradStart])
		prologue = slices.DeleteFunc(prologue, func(n *Node) bool { return b.graph.Pipeline.Has(n.Section) })
		grads := b.pullBack(append(prologue, forward...), out, seeds, slices.Concat(in, wrt))
		within := b.Context
		b.Pos, b.Phase = c.pos, Backward
		for i, x := range in {
			inGrads = append(inGrads, b.reshard(grads[i], x.Type, "the stage before"))
		}
		b.Context = within
		return grads[len(in):]
	})
	if b.Pos = c.pos; calls == 0 {
		b.Fail("pipeline: grad must be called for each chunk")
	}
	for _, term := range terms {
		sums = append(sums, c.sum(term))
	}
	return sums, inGrads
}

// deferWeights moves to a section of its own all of the backward pass that the stage before does not
// wait for. Communication that peers count on keeps its order.
func (c *chunkTrace) deferWeights(backward []*Node, inGrads []*Value) {
	b := c.b
	c.begin(pipeline.Weights)
	urgent := make([]bool, len(b.graph.Nodes))
	for _, v := range inGrads {
		urgent[v.Node.ID] = true
	}
	for _, n := range slices.Backward(backward) {
		if urgent[n.ID] || n.Effect {
			for _, v := range n.In {
				urgent[v.Node.ID] = true
			}
		} else if b.graph.Pipeline.Has(n.Section) {
			n.Section = b.Section
		}
	}
}

func (c *chunkTrace) begin(kind pipeline.Kind) {
	task := pipeline.Task{Kind: kind, Chunk: c.chunk}
	c.sections[task], c.b.Phase = len(c.sections), Forward
	if kind == pipeline.ReceiveGradient || kind == pipeline.SendGradient {
		c.b.Phase = Backward
	}
	c.b.beginPipedSection(task.String(), int64(c.shape.MicroBatches))
}

func (c *chunkTrace) neighbours(offset, count int) []Peer {
	return slices.Repeat([]Peer{{c.axis, offset}}, count)
}

const whyTransferred = "activations or their gradients between pipeline stages"

// inTransit is the layout in which a value travels. Ranks on the innermost axis that hold the same value
// each send a piece, and their peers gather it, since their links are faster than those between stages.
func (c *chunkTrace) inTransit(t Type) Type {
	inner := c.b.mesh.AxisPart(len(c.b.mesh) - 1)
	if inner == c.axis || inner.Size() == 1 || len(t.Shape) == 0 || t.Spread().Overlaps(inner) {
		return t
	}
	rows := t.Dim(0)
	if rows.Pad != 0 || t.Shape[0]%int64(AxesOf(rows.Parts...).Size()*inner.Size()) != 0 {
		return t
	}
	return t.WithDim(0, Dim{Parts: append(slices.Clone(rows.Parts), inner)})
}

// receive gives values as they travel; see unpack.
func (c *chunkTrace) receive(kind pipeline.Kind, from int, types []Type) []*Value {
	if len(types) == 0 {
		return nil
	}
	c.begin(kind)
	expected := make([]Type, len(types))
	for i, t := range types {
		expected[i] = c.inTransit(t)
	}
	return c.exchange(TransferAttrs{From: c.neighbours(from, len(types))}, nil, expected, whyTransferred)
}

func (c *chunkTrace) unpack(received []*Value, types []Type) []*Value {
	for i, t := range types {
		received[i] = c.b.reshard(received[i], t, "this stage")
	}
	return received
}

func (c *chunkTrace) send(kind pipeline.Kind, to int, values []*Value) {
	if len(values) == 0 {
		return
	}
	pieces := make([]*Value, len(values))
	for i, v := range values {
		pieces[i] = c.b.reshard(v, c.inTransit(v.Type), "another stage")
	}
	c.begin(kind)
	c.exchange(TransferAttrs{To: c.neighbours(to, len(values))}, pieces, nil, whyTransferred)
}

// sum is the sum of a term over all trips.
func (c *chunkTrace) sum(term *Value) *Value {
	return c.b.Apply(Accumulate, nil, c.startSum(term.Type), term)
}

// startSum is zeros, made before the pipeline.
func (c *chunkTrace) startSum(t Type) *Value {
	b, within := c.b, c.b.Context
	b.Context = Context{Pos: c.pos, Section: b.graph.Pipeline.First - 1}
	zeros := b.Relabel(b.Full(t, 0), t)
	b.Context = within
	return zeros
}
