package nn

import (
	"fmt"
	"math"
	"regexp"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
)

// gpt2 holds the settings that only GPT-2 has. It is the decoder with learned positions, LayerNorm and a plain MLP.
type gpt2 struct {
	embedDropout, residualDropout float64
	scaled                        bool // scores are divided by √HeadSize
	scaledByLayer                 bool // scores are also divided by the block's number, counted from 1
}

const gpt2Embedding = "transformer.wte"

func readGPT2(f hfconfig.Fields) (hfconfig.Config, blueprint) {
	c := hfconfig.Config{
		Hidden:    f.AliasedSize("n_embd", "hidden_size", hfconfig.MaxSize),
		Layers:    f.AliasedSize("n_layer", "num_hidden_layers", hfconfig.MaxLayers),
		Heads:     f.AliasedSize("n_head", "num_attention_heads", hfconfig.MaxSize),
		Positions: f.AliasedSize("n_positions", "max_position_embeddings", hfconfig.MaxSize),
		Vocab:     f.Size("vocab_size", hfconfig.MaxSize),

		Tied:             f.Flag("tie_word_embeddings", true),
		NormEps:          f.NonNegative("layer_norm_epsilon", 1e-5),
		Activation:       hfconfig.ReadActivation(f, "activation_function", hfconfig.GELUTanh),
		AttentionDropout: f.Dropout("attn_pdrop", 0.1),
	}
	if c.Hidden%c.Heads != 0 {
		f.Fail(fmt.Errorf("n_head (%d) must divide n_embd (%d)", c.Heads, c.Hidden))
	}
	c.KVHeads, c.HeadSize, c.FFN = c.Heads, c.Hidden/c.Heads, f.SizeOr("n_inner", 4*c.Hidden)
	if c.FFN > hfconfig.MaxSize {
		f.Fail(fmt.Errorf("n_inner, which is 4 × n_embd unless given, is %d; the limit is %d", c.FFN, hfconfig.MaxSize))
	}
	g := gpt2{
		embedDropout: f.Dropout("embd_pdrop", 0.1), residualDropout: f.Dropout("resid_pdrop", 0.1),
		scaled: f.Flag("scale_attn_weights", true), scaledByLayer: f.Flag("scale_attn_by_inverse_layer_idx", false),
	}
	return c, blueprint{declare: g.declare, embedding: gpt2Embedding, learnedPositions: true, traits: g.traits(), storedAs: storedAsConv1D}
}

func (g gpt2) traits() (traits []string) {
	if !g.scaled {
		traits = append(traits, "unscaled attention")
	}
	if g.scaledByLayer {
		traits = append(traits, "attention divided by layer number")
	}
	return traits
}

var attentionPart = regexp.MustCompile(`c_attn\.[qkv]\.`)

// storedAsConv1D follows GPT-2's files, which keep queries, keys and values as one tensor, and a block's matrices as [in, out].
func storedAsConv1D(param string) storage {
	return storage{tensor: attentionPart.ReplaceAllString(param, "c_attn."), transposed: strings.HasPrefix(param, "transformer.h.")}
}

func (g gpt2) declare(s *Sequences, c hfconfig.Config) Decoder {
	table := s.Embedding(gpt2Embedding, int(c.Vocab), int(c.Hidden), c.InitStd)
	positions := s.Param("transformer.wpe.weight", []int{int(c.Positions), int(c.Hidden)}, graph.Normal(0, c.InitStd))
	embed := func(ids graph.Value) graph.Value {
		places := s.arrange(s.examplePositions()).Reshard(s.residual())
		return table.Apply(ids).Add(positions.Value().Gather(places))
	}
	d := Decoder{Embed: Chain{LayerFunc(embed), s.Dropout(g.embedDropout)}}
	for number := range c.Layers {
		d.Blocks = append(d.Blocks, g.block(s, c, number))
	}
	d.Norm = s.LayerNorm("transformer.ln_f", int(c.Hidden), c.NormEps)
	d.Head = stockHead(s, c, table)
	return d
}

func (g gpt2) block(s *Sequences, c hfconfig.Config, number int64) Layer {
	prefix, hidden, ffn, heads := fmt.Sprintf("transformer.h.%d.", number), int(c.Hidden), int(c.FFN), int(c.Heads)
	linear := func(name string, in, out int, split Split, heads int, std float64) *Linear {
		s.b.Helper()
		return s.Linear(prefix+name, in, out, LinearOptions{Split: split, Heads: heads, Bias: true, Std: std})
	}
	// The layers that write to the residual stream start smaller, since their outputs add up.
	residualStd := c.InitStd / math.Sqrt(2*float64(c.Layers))
	options := graph.AttentionOptions{Scale: 1, Dropout: c.AttentionDropout}
	if g.scaled {
		options.Scale /= math.Sqrt(float64(c.HeadSize))
	}
	if g.scaledByLayer {
		options.Scale /= float64(number + 1)
	}
	return Chain{
		Residual{
			s.LayerNorm(prefix+"ln_1", hidden, c.NormEps),
			&Attention{
				Sequences: s, HeadSize: int(c.HeadSize), Options: options,
				Query:  linear("attn.c_attn.q", hidden, hidden, SplitOutputs, heads, c.InitStd),
				Key:    linear("attn.c_attn.k", hidden, hidden, SplitOutputs, heads, c.InitStd),
				Value:  linear("attn.c_attn.v", hidden, hidden, SplitOutputs, heads, c.InitStd),
				Output: linear("attn.c_proj", hidden, hidden, SplitInputs, heads, residualStd),
			},
			s.Dropout(g.residualDropout),
		},
		Residual{
			s.LayerNorm(prefix+"ln_2", hidden, c.NormEps),
			linear("mlp.c_fc", hidden, ffn, SplitOutputs, 0, c.InitStd),
			activations[c.Activation],
			linear("mlp.c_proj", ffn, hidden, SplitInputs, 0, residualStd),
			s.Dropout(g.residualDropout),
		},
	}
}
