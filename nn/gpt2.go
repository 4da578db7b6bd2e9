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
		config: c, embed: n.Embedding("transformer.wte", int(c.Vocab), hidden, c.InitStd),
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

func (m *gpt2) layers(s sequences) []layer {
	c, size := m.config, int(m.config.HeadSize)
	layers := []layer{func(a *activations) {
		places := s.arrange(s.b.Iota(graph.I32, []int{s.count, s.length}, s.batch(), 1)).Reshard(s.residual())
		a.x = s.dropout(m.embed.Apply(a.x).Add(m.positions.Value().Gather(places)), c.EmbedDropout)
	}}
	for i, l := range m.blocks {
		options := graph.AttentionOptions{Scale: 1, Dropout: c.AttentionDropout}
		if !c.UnscaledAttention {
			options.Scale /= math.Sqrt(float64(size))
		}
		if c.ScaleByInverseLayer {
			options.Scale /= float64(i + 1)
		}
		layers = append(layers, block(s.b, i, func(a *activations) {
			h := l.attentionNorm.Apply(a.x)
			q := s.heads(l.q.Apply(h), size)
			k := s.heads(l.k.Apply(h), size)
			v := s.heads(l.v.Apply(h), size)
			a.x = a.x.Add(s.dropout(l.o.Apply(s.attend(q, k, v, options)), c.ResidualDropout))

			h = activate(l.up.Apply(l.mlpNorm.Apply(a.x)), c.Activation)
			a.x = a.x.Add(s.dropout(l.down.Apply(h), c.ResidualDropout))
		}))
	}
	return append(layers, func(a *activations) { a.x = m.head.Logits(m.norm.Apply(a.x)) })
}
