package nn

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// Most families in transformers give their parameters the names that Llama gave them, and differ only inside
// a block. This file declares parts under those names, with the sizes of a config, for the families to arrange.

// stockDecoder has a token embedding, rotary positions, the blocks that block declares, an RMSNorm and a head.
func stockDecoder(block func(b stockBlock) Layer) blueprint { return stock{}.decoder(block) }

// A stock varies what the blocks of a stockDecoder share, and what lies outside them.
type stock struct {
	interleavedRope bool
	windowRope      *hfconfig.Rope // that of the blocks with a window, if it differs
	offsetNorms     bool
	// afterEmbedding and afterHead may be empty.
	afterEmbedding, afterHead Chain
}

func (o stock) decoder(block func(b stockBlock) Layer) blueprint {
	const embedding = "model.embed_tokens"
	return blueprint{embedding: embedding, declare: func(s *Sequences, c hfconfig.Config) Decoder {
		table := s.Embedding(embedding, int(c.Vocab), int(c.Hidden), c.InitStd)
		d := Decoder{Embed: table}
		if c.HasPad {
			d.Embed = withPadToken(s, table, (c.PadToken+c.Vocab)%c.Vocab)
		}
		b := stockBlock{s: s, c: &c, offsetNorms: o.offsetNorms}
		full := o.rotary(s, c.Rope)
		windowed := full
		if o.windowRope != nil {
			windowed = o.rotary(s, *o.windowRope)
		}
		for b.number = range c.Layers {
			b.prefix, b.rotary = fmt.Sprintf("model.layers.%d.", b.number), windowed
			if b.window() == 0 {
				b.rotary = full
			}
			d.Blocks = append(d.Blocks, block(b))
		}
		b.prefix = "model."
		d.Norm = b.norm("norm", c.Hidden)
		d.Embed, d.Head = Chain{d.Embed, o.afterEmbedding}, Chain{stockHead(s, c, table), o.afterHead}
		return d
	}}
}

func (o stock) rotary(s *Sequences, r hfconfig.Rope) *Rotary {
	return s.Rotary(r.Frequencies(int64(s.length)), RotaryOptions{Interleaved: o.interleavedRope, Magnitude: r.Magnitude})
}

func stockHead(s *Sequences, c hfconfig.Config, table *Embedding) Layer {
	if !c.Tied {
		table = s.Embedding("lm_head", int(c.Vocab), int(c.Hidden), c.InitStd)
	}
	return s.head(table, int(c.Vocab), int(c.Hidden))
}

// withPadToken is PyTorch's padding_idx: the pad token's row gets no gradient from its lookups.
func withPadToken(s *Sequences, table *Embedding, pad int64) Layer {
	return LayerFunc(func(ids graph.Value) graph.Value {
		rows := table.Apply(ids)
		isPad := ids.Reshard(s.residual()).Equal(s.b.Scalar(graph.I32, float64(pad)))
		return isPad.Reshape(-1, 1).Select(rows.Detach(), rows)
	})
}

// A stockBlock declares the parts of one block.
type stockBlock struct {
	s      *Sequences
	c      *hfconfig.Config
	rotary *Rotary
	number int64
	prefix string

	offsetNorms bool
}

func (b stockBlock) norm(name string, width int64) *Norm {
	b.s.b.Helper()
	if b.offsetNorms {
		return b.s.OffsetRMSNorm(b.prefix+name, int(width), b.c.NormEps)
	}
	return b.s.RMSNorm(b.prefix+name, int(width), b.c.NormEps)
}

func (b stockBlock) linear(name string, in, out int64, split Split, heads int64, bias bool) *Linear {
	b.s.b.Helper()
	return b.s.Linear(b.prefix+name, int(in), int(out), LinearOptions{Split: split, Heads: int(heads), Bias: bias, Std: b.c.InitStd})
}

// preNorm is Llama's block, which has a norm before attention and before the MLP.
func (b stockBlock) preNorm(attention, mlp Layer) Layer {
	return Chain{
		Residual{b.norm("input_layernorm", b.c.Hidden), attention},
		Residual{b.norm("post_attention_layernorm", b.c.Hidden), mlp},
	}
}

// window is the sliding window that the config gives this block, or 0.
func (b stockBlock) window() int {
	if b.c.FullLayers.Has(b.number) {
		return 0
	}
	return int(b.c.SlidingWindow)
}

// attention has grouped queries, rotary positions and the block's window.
func (b stockBlock) attention(inputBias, outputBias bool) *Attention {
	c := b.c
	return &Attention{
		Sequences: b.s, HeadSize: int(c.HeadSize), Rotary: b.rotary,
		Options: graph.AttentionOptions{Dropout: c.AttentionDropout, Window: b.window()},

		Query:  b.linear("self_attn.q_proj", c.Hidden, c.Heads*c.HeadSize, SplitOutputs, c.Heads, inputBias),
		Key:    b.linear("self_attn.k_proj", c.Hidden, c.KVHeads*c.HeadSize, SplitOutputs, c.KVHeads, inputBias),
		Value:  b.linear("self_attn.v_proj", c.Hidden, c.KVHeads*c.HeadSize, SplitOutputs, c.KVHeads, inputBias),
		Output: b.linear("self_attn.o_proj", c.Heads*c.HeadSize, c.Hidden, SplitInputs, c.Heads, outputBias),
	}
}

// normEachHead adds norms of a head's size to the queries and keys.
func (b stockBlock) normEachHead(a *Attention) {
	a.QueryHeads = b.norm("self_attn.q_norm", b.c.HeadSize)
	a.KeyHeads = b.norm("self_attn.k_norm", b.c.HeadSize)
}

// normAllHeads adds norms to the queries and keys, each over all of its heads at once.
func (b stockBlock) normAllHeads(a *Attention) {
	a.Query = Chain{a.Query, b.norm("self_attn.q_norm", b.c.Heads*b.c.HeadSize)}
	a.Key = Chain{a.Key, b.norm("self_attn.k_norm", b.c.KVHeads*b.c.HeadSize)}
}

func (b stockBlock) mlp(bias bool) GatedMLP { return b.namedMLP("mlp", b.c.FFN, bias) }

func (b stockBlock) namedMLP(name string, inner int64, bias bool) GatedMLP {
	return GatedMLP{
		Gate:       b.linear(name+".gate_proj", b.c.Hidden, inner, SplitOutputs, 0, bias),
		Up:         b.linear(name+".up_proj", b.c.Hidden, inner, SplitOutputs, 0, bias),
		Down:       b.linear(name+".down_proj", inner, b.c.Hidden, SplitInputs, 0, bias),
		Activation: activations[b.c.Activation],
	}
}

// mixture completes the family's own options with those of the config.
func (b stockBlock) mixture(name string, o MixtureOptions) *Mixture {
	m := b.c.Mixture
	o.Experts, o.PerToken, o.Inner = int(m.Experts), int(m.PerToken), int(m.FFN)
	o.Normalized, o.BalanceLoss, o.Std = m.Normalized, m.BalanceLoss, b.c.InitStd
	if o.Activation == nil {
		o.Activation = activations[b.c.Activation]
	}
	return b.s.Mixture(b.prefix+name, int(b.c.Hidden), o)
}

var activations = map[hfconfig.Activation]LayerFunc{
	hfconfig.SiLU:     func(x graph.Value) graph.Value { return x.SiLU() },
	hfconfig.GELUTanh: func(x graph.Value) graph.Value { return x.GELU() },
	hfconfig.ReLU:     func(x graph.Value) graph.Value { return x.ReLU() },
	hfconfig.GELU: func(x graph.Value) graph.Value {
		wide := x.Cast(graph.F32)
		return wide.Mul(wide.Scale(1 / math.Sqrt2).Erf().Shift(1)).Scale(0.5).Cast(x.DType())
	},
}
