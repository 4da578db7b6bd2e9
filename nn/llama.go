package nn

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// llama is the decoder with rotary positions, RMSNorm, grouped-query attention and a gated MLP.
// Its parameters have the names and shapes that transformers gives them.
type llama struct {
	net         *Net
	config      hfconfig.Config
	embed, head *Embedding
	blocks      []llamaBlock
	norm        *Norm
}

type llamaBlock struct {
	attentionNorm, mlpNorm *Norm
	q, k, v, o             *Linear
	qNorm, kNorm           *Norm
	gate, up, down         *Linear
}

func newLlama(n *Net, c hfconfig.Config) *llama {
	hidden, ffn, heads, kvHeads, size := int(c.Hidden), int(c.FFN), int(c.Heads), int(c.KVHeads), int(c.HeadSize)
	m := &llama{net: n, config: c, embed: n.Embedding("model.embed_tokens", int(c.Vocab), hidden, c.InitStd)}
	for i := range c.Layers {
		name := fmt.Sprintf("model.layers.%d.", i)
		linear := func(suffix string, in, out int, split Split, heads int, bias bool) *Linear {
			n.b.Helper()
			return n.Linear(name+suffix, in, out, LinearOptions{Split: split, Heads: heads, Bias: bias, Std: c.InitStd})
		}
		block := llamaBlock{
			attentionNorm: n.RMSNorm(name+"input_layernorm", hidden, c.NormEps),
			q:             linear("self_attn.q_proj", hidden, heads*size, SplitOutputs, heads, c.QKVBias),
			k:             linear("self_attn.k_proj", hidden, kvHeads*size, SplitOutputs, kvHeads, c.QKVBias),
			v:             linear("self_attn.v_proj", hidden, kvHeads*size, SplitOutputs, kvHeads, c.QKVBias),
			o:             linear("self_attn.o_proj", heads*size, hidden, SplitInputs, heads, c.OutBias),
			mlpNorm:       n.RMSNorm(name+"post_attention_layernorm", hidden, c.NormEps),
			gate:          linear("mlp.gate_proj", hidden, ffn, SplitOutputs, 0, c.MLPBias),
			up:            linear("mlp.up_proj", hidden, ffn, SplitOutputs, 0, c.MLPBias),
			down:          linear("mlp.down_proj", ffn, hidden, SplitInputs, 0, c.MLPBias),
		}
		if c.QKNorm {
			block.qNorm = n.RMSNorm(name+"self_attn.q_norm", size, c.NormEps)
			block.kNorm = n.RMSNorm(name+"self_attn.k_norm", size, c.NormEps)
		}
		m.blocks = append(m.blocks, block)
	}
	if m.norm, m.head = n.RMSNorm("model.norm", hidden, c.NormEps), m.embed; !c.Tied {
		m.head = n.Embedding("lm_head", int(c.Vocab), hidden, c.InitStd)
	}
	return m
}

func (m *llama) layers(batch, seq int) []layer {
	b, c := m.net.b, m.config
	frequencies := b.Const(graph.F32, []int{int(c.HeadSize / 2)}, rotaryFrequencies(c))
	angles := b.Iota(graph.F32, []int{seq, 1}, graph.Layout{}, 0).Mul(frequencies)
	cos, sin := angles.Cos(), angles.Sin()
	options := graph.AttentionOptions{Causal: true, Unfused: m.net.UnfusedAttention, Dropout: c.AttentionDropout}
	byHead := []int{batch, seq, -1, int(c.HeadSize)}

	layers := []layer{func(ids graph.Value) graph.Value { return m.embed.Apply(ids) }}
	for i, l := range m.blocks {
		layers = append(layers, block(b, i, func(x graph.Value) graph.Value {
			h := l.attentionNorm.Apply(x)
			q := l.q.Apply(h).Reshape(byHead...)
			k := l.k.Apply(h).Reshape(byHead...)
			v := l.v.Apply(h).Reshape(byHead...)
			if c.QKNorm {
				q, k = l.qNorm.Apply(q), l.kNorm.Apply(k)
			}
			h = q.Rotary(cos, sin).Attention(k.Rotary(cos, sin), v, options)
			x = x.Add(l.o.Apply(h.Reshape(batch*seq, -1)))

			h = l.mlpNorm.Apply(x)
			gate := l.gate.Apply(h)
			up := l.up.Apply(h)
			return x.Add(l.down.Apply(activate(gate, c.Activation).Mul(up)))
		}))
	}
	return append(layers, func(x graph.Value) graph.Value { return m.head.Logits(m.norm.Apply(x)) })
}

// rotaryFrequencies are the radians by which each pair turns from one position to the next.
func rotaryFrequencies(c hfconfig.Config) []float64 {
	frequencies, s := make([]float64, c.HeadSize/2), c.RopeScaling
	for i := range frequencies {
		f := math.Pow(c.RopeTheta, -2*float64(i)/float64(c.HeadSize))
		switch s.Kind {
		case hfconfig.RopeLinear:
			f /= s.Factor
		case hfconfig.RopeLlama3:
			// Pairs that turn often within the original context keep their pace, those that turn
			// seldom slow down by Factor, and those between blend the two.
			turns := float64(s.OriginalPositions) * f / (2 * math.Pi)
			kept := min(max((turns-s.LowFreqFactor)/(s.HighFreqFactor-s.LowFreqFactor), 0), 1)
			f *= kept + (1-kept)/s.Factor
		}
		frequencies[i] = f
	}
	return frequencies
}
