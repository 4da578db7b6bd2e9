package nn

import (
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// llama is the decoder with rotary positions, RMSNorm, grouped-query attention and a gated MLP
// or a mixture of them: Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE, as the config says.
// Its parameters have the names and shapes that transformers gives them.
type llama struct {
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
	mixture                *mixture // in their place
}

func newLlama(n *Net, c hfconfig.Config) *llama {
	hidden, ffn, heads, kvHeads, size := int(c.Hidden), int(c.FFN), int(c.Heads), int(c.KVHeads), int(c.HeadSize)
	m := &llama{config: c, embed: n.Embedding("model.embed_tokens", int(c.Vocab), hidden, c.InitStd)}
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
		}
		if c.Mixture.Experts > 0 && !c.Mixture.DenseLayers.Has(i) {
			block.mixture = newMixture(n, name, c)
		} else {
			block.gate = linear("mlp.gate_proj", hidden, ffn, SplitOutputs, 0, c.MLPBias)
			block.up = linear("mlp.up_proj", hidden, ffn, SplitOutputs, 0, c.MLPBias)
			block.down = linear("mlp.down_proj", ffn, hidden, SplitInputs, 0, c.MLPBias)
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

func (m *llama) layers(s sequences) []layer {
	b, c, size := s.b, m.config, int(m.config.HeadSize)
	frequencies := b.Const(graph.F32, []int{size / 2}, rotaryFrequencies(c))
	angles := s.positions().Cast(graph.F32).Reshape(-1, 1).Mul(frequencies)
	cos, sin := angles.Cos(), angles.Sin()

	layers := []layer{func(a *activations) { a.x = m.lookUp(s, a.x) }}
	for i, l := range m.blocks {
		options := graph.AttentionOptions{Dropout: c.AttentionDropout}
		if !c.FullLayers.Has(int64(i)) {
			options.Window = int(c.SlidingWindow)
		}
		layers = append(layers, block(b, i, func(a *activations) {
			h := l.attentionNorm.Apply(a.x)
			q := s.heads(l.q.Apply(h), size)
			k := s.heads(l.k.Apply(h), size)
			v := s.heads(l.v.Apply(h), size)
			if c.QKNorm {
				q, k = l.qNorm.Apply(q), l.kNorm.Apply(k)
			}
			a.x = a.x.Add(l.o.Apply(s.attend(q.Rotary(cos, sin), k.Rotary(cos, sin), v, options)))

			if h = l.mlpNorm.Apply(a.x); l.mixture != nil {
				a.x = a.x.Add(l.mixture.apply(s, h, a))
				return
			}
			gate := l.gate.Apply(h)
			up := l.up.Apply(h)
			a.x = a.x.Add(l.down.Apply(activate(gate, c.Activation).Mul(up)))
		}))
	}
	return append(layers, func(a *activations) { a.x = m.head.Logits(m.norm.Apply(a.x)) })
}

// lookUp embeds ids. As with PyTorch's padding_idx, the pad token's row gets no gradient from here.
func (m *llama) lookUp(s sequences, ids graph.Value) graph.Value {
	c, rows := m.config, m.embed.Apply(ids)
	if !c.HasPad {
		return rows
	}
	pad := s.b.Scalar(graph.I32, float64((c.PadToken+c.Vocab)%c.Vocab))
	return ids.Reshard(s.residual()).Equal(pad).Reshape(-1, 1).Select(rows.Detach(), rows)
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
