package nn

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// gpt2 is the decoder with learned positions, LayerNorm and a plain MLP. weights.go maps its
// parameters to those of transformers.
type gpt2 struct {
	net         *Net
	config      hfconfig.Config
	embed, head *Embedding
	positions   *Param
	blocks      []gpt2Block
	norm        *Norm
}

type gpt2Block struct {
	attentionNorm, mlpNorm *Norm
	q, k, v, o, up, down   *Linear
}

func newGPT2(n *Net, c hfconfig.Config) *gpt2 {
	hidden, ffn, heads := int(c.Hidden), int(c.FFN), int(c.Heads)
	m := &gpt2{
		net: n, config: c, embed: n.Embedding("transformer.wte", int(c.Vocab), hidden, c.InitStd),
		positions: n.Param("transformer.wpe.weight", []int{int(c.Positions), hidden}, graph.Normal(0, c.InitStd)),
	}
	// The layers that write to the residual stream start smaller, since their outputs add up.
	residualStd := c.InitStd / math.Sqrt(2*float64(c.Layers))
	for i := range c.Layers {
		name := fmt.Sprintf("transformer.h.%d.", i)
		linear := func(suffix string, in, out int, split Split, heads int, std float64) *Linear {
			n.b.Helper()
			return n.Linear(name+suffix, in, out, LinearOptions{Split: split, Heads: heads, Bias: true, Std: std})
		}
		m.blocks = append(m.blocks, gpt2Block{
			attentionNorm: n.LayerNorm(name+"ln_1", hidden, c.NormEps),
			q:             linear("attn.c_attn.q", hidden, hidden, SplitOutputs, heads, c.InitStd),
			k:             linear("attn.c_attn.k", hidden, hidden, SplitOutputs, heads, c.InitStd),
			v:             linear("attn.c_attn.v", hidden, hidden, SplitOutputs, heads, c.InitStd),
			o:             linear("attn.c_proj", hidden, hidden, SplitInputs, heads, residualStd),
			mlpNorm:       n.LayerNorm(name+"ln_2", hidden, c.NormEps),
			up:            linear("mlp.c_fc", hidden, ffn, SplitOutputs, 0, c.InitStd),
			down:          linear("mlp.c_proj", ffn, hidden, SplitInputs, 0, residualStd),
		})
	}
	if m.norm, m.head = n.LayerNorm("transformer.ln_f", hidden, c.NormEps), m.embed; !c.Tied {
		m.head = n.Embedding("lm_head", int(c.Vocab), hidden, c.InitStd)
	}
	return m
}

func (m *gpt2) layers(batch, seq int) []layer {
	b, c := m.net.b, m.config
	byHead := []int{batch, seq, -1, int(c.HeadSize)}

	layers := []layer{func(ids graph.Value) graph.Value {
		x := m.embed.Apply(ids)
		places := b.Iota(graph.I32, []int{batch, seq}, m.net.Batch(), 1).Reshape(-1).Reshard(m.net.residual())
		return x.Add(m.positions.Value().Gather(places)).Dropout(c.EmbedDropout)
	}}
	for i, l := range m.blocks {
		options := graph.AttentionOptions{Causal: true, Scale: 1, Unfused: m.net.UnfusedAttention, Dropout: c.AttentionDropout}
		if !c.UnscaledAttention {
			options.Scale /= math.Sqrt(float64(c.HeadSize))
		}
		if c.ScaleByInverseLayer {
			options.Scale /= float64(i + 1)
		}
		layers = append(layers, block(b, i, func(x graph.Value) graph.Value {
			h := l.attentionNorm.Apply(x)
			q := l.q.Apply(h).Reshape(byHead...)
			k := l.k.Apply(h).Reshape(byHead...)
			v := l.v.Apply(h).Reshape(byHead...)
			h = q.Attention(k, v, options)
			x = x.Add(l.o.Apply(h.Reshape(batch*seq, -1)).Dropout(c.ResidualDropout))

			h = activate(l.up.Apply(l.mlpNorm.Apply(x)), c.Activation)
			return x.Add(l.down.Apply(h).Dropout(c.ResidualDropout))
		}))
	}
	return append(layers, func(x graph.Value) graph.Value { return m.head.Logits(m.norm.Apply(x)) })
}
