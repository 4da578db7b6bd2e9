package cuda

import (
	"errors"
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cudnn"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

type attentionPass struct {
	cudnn.Attention
	backward     bool
	scratchBytes int64
}

func (b *binder) bindAttention(unlocated, in *lir.Instr) (action, error) {
	pass, tensors, scratch := passOf(in, b.target.Rank), attentionTensors(in), in.Scratch.Offset
	attrs := in.Node.Attrs.(ir.AttentionAttrs)
	var before, after []kernels.Launch
	switch {
	case attrs.Ragged():
		r := kernels.RaggedAt(in.Node, scratch)
		pass.makeRagged(r.Slots, in.Node.Band(b.target.Rank))
		pass.scratchBytes -= r.Library - scratch
		scratch = r.Library
		tensors.Stats, tensors.QueryLengths, tensors.KeyLengths = uintptr(r.Statistics), uintptr(r.QueryLengths), uintptr(r.KeyLengths)
		for i, address := range r.Offsets {
			tensors.Offsets[i] = uintptr(address)
		}
		before, after = r.Around(in, b.target)
	case pass.backward && (pass.Keys < pass.KeyRoom || pass.Window > 0 && pass.Keys > pass.Seq):
		// cuDNN may leave the gradients of the keys that no query sees unwritten.
		before = []kernels.Launch{kernels.Zero(in.Out[1], b.target), kernels.Zero(in.Out[2], b.target)}
	}
	if attrs.Sinks {
		after = append(after, kernels.AddSinks(in))
	}

	plan, err := b.attentionPlans.get(pass, func() (*cudnn.Plan, error) { return b.planAttention(pass, unlocated) })
	if errors.Is(err, cudnn.ErrUnsupported) {
		return b.bindRefused(in, err)
	} else if err != nil {
		return nil, err
	}
	prepare, err := b.compiler.bind(before...)
	if err != nil {
		return nil, err
	}
	finish, err := b.compiler.bind(after...)
	return prepare.then(runAttention(plan, tensors, scratch)).then(finish), err
}

func runAttention(plan *cudnn.Plan, tensors cudnn.Tensors, scratch int64) action {
	return func(s driver.Stream) error { return plan.Run(s, tensors, uintptr(scratch)) }
}

func passOf(in *lir.Instr, rank int) attentionPass {
	q, attrs := in.In[0], in.Node.Attrs.(ir.AttentionAttrs)
	pass := attentionPass{backward: in.Node.Op == ir.AttentionGrad, scratchBytes: in.Scratch.Bytes,
		Attention: cudnn.Attention{
			Batch: q.Shape[0], Seq: q.Shape[1], KVHeads: q.Shape[2], Heads: q.Shape[2] * q.Shape[3], HeadSize: q.Shape[4],
			Scale: float32(attrs.Scale), Causal: attrs.Causal, Type: libraryTypes[q.DType].cudnn,
			ValueSize: in.In[2].Shape[3], SoftCap: float32(attrs.SoftCap),
		}}
	pass.KeyRoom = in.In[1].Shape[1]
	if pass.Keys = pass.KeyRoom; attrs.Causal {
		band := in.Node.Band(rank)
		if pass.Keys = band.First + pass.Seq; band.Window < pass.Keys {
			pass.Window = band.Window
		}
	}
	if attrs.Biased {
		bias := in.In[len(in.In)-1].Shape
		pass.BiasBatch, pass.BiasHeads = bias[0], bias[1]*bias[2]
	}
	for i := range pass.Pitches {
		if pass.Pitches[i] = kernels.Pitch(in.In[i]); pass.backward {
			pass.GradPitches[i] = kernels.Pitch(in.Out[i])
		}
	}
	return pass
}

// makeRagged turns each row into so many slots. cuDNN visits every slot as far as the longest piece could reach,
// so the bounds are as tight as the band allows.
func (p *attentionPass) makeRagged(slots int64, band ir.Band) {
	p.Batch, p.Tokens, p.KeyTokens, p.KeyRoom = p.Batch*slots, p.Batch*p.Seq, p.Batch*p.KeyRoom, 0
	if p.Causal {
		p.Seq = min(p.Seq, band.Chunk)
		if p.Keys = p.Seq + min(band.First, band.Window, band.Chunk); p.Window >= p.Keys {
			p.Window = 0
		}
	}
}

func attentionTensors(in *lir.Instr) (t cudnn.Tensors) {
	// The backward pass's operands begin with all that the forward pass reads and writes.
	operands := slices.Concat(in.In[:3], in.Out)
	if in.Node.Op == ir.AttentionGrad {
		operands = slices.Concat(in.In[:6], in.Out)
	}
	fields := []*uintptr{&t.Q, &t.K, &t.V, &t.O, &t.Stats, &t.DO, &t.DQ, &t.DK, &t.DV}
	for i, o := range operands {
		*fields[i] = uintptr(o.Offset)
	}
	if in.Node.Attrs.(ir.AttentionAttrs).Biased {
		t.Bias = uintptr(in.In[len(in.In)-1].Offset)
	}
	return t
}

// planAttention gives each plan a handle of its own, so that they can be built side by side.
func (b *binder) planAttention(pass attentionPass, example *lir.Instr) (plan *cudnn.Plan, err error) {
	err = b.do(func() error {
		handle, err := cudnn.NewHandle()
		if err != nil {
			return err
		}
		b.owned.add(handle.Close)
		build := handle.NewForward
		if pass.backward {
			build = handle.NewBackward
		}
		if plan, err = build(pass.Attention, pass.scratchBytes); err != nil {
			return err
		}
		b.owned.add(plan.Close)
		return b.tuneAttention(plan, example)
	})
	return plan, err
}
