package nn_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// These tests write families again from the exported parts alone, and hold them to transformers' losses.

// A block declares layers under transformers' names, for the models in testdata, which are all 32 wide.
type block struct {
	*nn.Sequences
	prefix string
	number int
	eps    float64
}

func (b block) norm(name string, width int) nn.Layer { return b.RMSNorm(b.prefix+name, width, b.eps) }

func (b block) linear(name string, in, out int, o nn.LinearOptions) nn.Layer {
	return b.Linear(b.prefix+name, in, out, o)
}

func (b block) attention(size int, bias bool, rope *nn.Rotary) *nn.Attention {
	toHeads := func(name string, heads int) nn.Layer {
		return b.linear(name, 32, heads*size, nn.LinearOptions{Split: nn.SplitOutputs, Heads: heads, Bias: bias})
	}
	return &nn.Attention{
		Sequences: b.Sequences, HeadSize: size, Rotary: rope,
		Query: toHeads("self_attn.q_proj", 4), Key: toHeads("self_attn.k_proj", 2), Value: toHeads("self_attn.v_proj", 2),
		Output: b.linear("self_attn.o_proj", 4*size, 32, nn.LinearOptions{Split: nn.SplitInputs, Heads: 4, Bias: bias}),
	}
}

func (b block) mlp(name string, inner int) nn.GatedMLP {
	return nn.GatedMLP{
		Gate:       b.linear(name+".gate_proj", 32, inner, nn.LinearOptions{Split: nn.SplitOutputs}),
		Up:         b.linear(name+".up_proj", 32, inner, nn.LinearOptions{Split: nn.SplitOutputs}),
		Down:       b.linear(name+".down_proj", inner, 32, nn.LinearOptions{Split: nn.SplitInputs}),
		Activation: nn.LayerFunc(graph.Value.SiLU),
	}
}

func (b block) preNorm(attention, mlp nn.Layer) nn.Layer {
	return nn.Chain{nn.Residual{b.norm("input_layernorm", 32), attention}, nn.Residual{b.norm("post_attention_layernorm", 32), mlp}}
}

// This has latent attention, interleaved YaRN, shared experts, routing by sigmoid within groups, and a buffer.
func deepSeekBlock(b block) nn.Layer {
	warmth := func(weight float64) float64 { return 1 + 0.1*weight*math.Log(8) }
	heads := nn.LinearOptions{Split: nn.SplitOutputs, Heads: 4}
	attention := &nn.LatentAttention{
		Sequences: b.Sequences, KeySize: 8, RotarySize: 8, ValueSize: 12, Options: graph.AttentionOptions{Scale: warmth(1) * warmth(1) / 4},
		Rotary: b.RoPE(8, 100, nn.RoPEOptions{
			Interleaved: true, Scaling: nn.YaRN{Factor: 8, OriginalLength: 64, BetaFast: 2, Magnitude: warmth(2) / warmth(1)},
		}),
		Query: nn.Chain{
			b.linear("self_attn.q_a_proj", 32, 24, nn.LinearOptions{}), b.norm("self_attn.q_a_layernorm", 24), b.linear("self_attn.q_b_proj", 24, 4*16, heads),
		},
		Compress: b.linear("self_attn.kv_a_proj_with_mqa", 32, 16+8, nn.LinearOptions{}),
		Expand:   nn.Chain{b.norm("self_attn.kv_a_layernorm", 16), b.linear("self_attn.kv_b_proj", 16, 4*(8+12), heads)},
		Output:   b.linear("self_attn.o_proj", 4*12, 32, nn.LinearOptions{Split: nn.SplitInputs, Heads: 4}),
	}
	if b.number < 2 {
		return b.preNorm(attention, b.mlp("mlp", 48))
	}
	router := nn.RouterOptions{Sigmoid: true, ChoiceBias: "gate.e_score_correction_bias", Groups: 2, GroupsPerToken: 1, Scale: 2.5}
	experts := b.Mixture(b.prefix+"mlp", 32, nn.MixtureOptions{Experts: 8, PerToken: 2, Inner: 12, Normalized: true, Router: router})
	return b.preNorm(attention, nn.Parallel{experts, b.mlp("mlp.shared_experts", 12)})
}

// This has sinks, windows and YaRN with its usual magnitude.
func gptOSSBlock(b block) nn.Layer {
	attention := b.attention(16, true, b.RoPE(16, 100, nn.RoPEOptions{Scaling: nn.YaRN{Factor: 8, OriginalLength: 64, BetaFast: 4, Untruncated: true}}))
	attention.Sinks, attention.Options.Window = b.Param(b.prefix+"self_attn.sinks", []int{4}, graph.Init{}), 8*(1-b.number%2)
	atMost7 := func(x graph.Value) graph.Value { return x.Minimum(x.Builder().Scalar(x.DType(), 7)) }
	return b.preNorm(attention, b.Mixture(b.prefix+"mlp", 32, nn.MixtureOptions{
		Experts: 4, PerToken: 2, Inner: 16, Normalized: true, Bias: true, Router: nn.RouterOptions{Name: "router", Bias: true},
		Activation:   nn.LayerFunc(func(x graph.Value) graph.Value { return atMost7(x).Mul(atMost7(x).Scale(1.702).Sigmoid()) }),
		UpActivation: nn.LayerFunc(func(x graph.Value) graph.Value { return atMost7(atMost7(x).Neg()).Neg().Shift(1) }),
	}))
}

// This has partial RoPE and LongRoPE.
func phi3Block(b block) nn.Layer {
	long := nn.LongRoPE{Factor: 16, OriginalLength: 16, Short: []float64{1, 1.1, 1.3}, Long: []float64{1.2, 3, 12}}
	attention := b.attention(8, false, b.RoPE(6, 100, nn.RoPEOptions{Scaling: long}))
	attention.Options.Window = 12
	return b.preNorm(attention, b.mlp("mlp", 64))
}

func TestTheExportedPartsMakeTheFamilies(t *testing.T) {
	for folder, family := range map[string]struct {
		block func(block) nn.Layer
		eps   float64
	}{"deepseek-v3": {deepSeekBlock, 1e-6}, "gpt-oss": {gptOSSBlock, 1e-5}, "phi3": {phi3Block, 1e-5}} {
		shape := []int{1, 8, 32}
		job, err := graph.Trace(graph.Mesh{{Name: "cp", Size: 2}, {Name: "tp", Size: 2}}, func(b *graph.Builder) {
			s := nn.NewNet(b, nn.Recipe{}).Sequences(8, 32)
			d := nn.Decoder{
				Embed: s.Embedding("model.embed_tokens", 128, 32, 0.02), Norm: s.RMSNorm("model.norm", 32, family.eps),
				Head: nn.LayerFunc(s.Embedding("lm_head", 128, 32, 0.02).Logits),
			}
			for i := range 4 {
				d.Blocks = append(d.Blocks, family.block(block{s, fmt.Sprintf("model.layers.%d.", i), i, family.eps}))
			}
			ids := func(name string) graph.Value { return b.Input(name, graph.I32, shape, graph.Layout{}) }
			s.TrainParts(1, s.Parts(d, ids(nn.Tokens), ids(nn.Targets))...)
		})
		require.NoError(t, err, folder)
		program, err := lockstep.Compile(job, lockstep.Options{})
		require.NoError(t, err, folder)
		want, data := reference(t, "testdata/"+folder)
		requireFollows(t, want, startProgram(t, open(t, "testdata/"+folder), program, shape).train(data, 2), 1e-4)
	}
}

func TestBadRoPEIsRefused(t *testing.T) {
	for want, declare := range map[string]func(s *nn.Sequences){
		"an even, positive size":       func(s *nn.Sequences) { s.RoPE(3, 100, nn.RoPEOptions{}) },
		"a theta above 1":              func(s *nn.Sequences) { s.RoPE(4, math.NaN(), nn.RoPEOptions{}) },
		"YaRN needs a positive Factor": func(s *nn.Sequences) { s.RoPE(4, 100, nn.RoPEOptions{Scaling: nn.YaRN{Factor: 2}}) },
		"for each of 2 pairs":          func(s *nn.Sequences) { s.RoPE(4, 100, nn.RoPEOptions{Scaling: nn.LongRoPE{}}) },
		"must be positive": func(s *nn.Sequences) {
			s.RoPE(2, 100, nn.RoPEOptions{Scaling: nn.LongRoPE{Factor: 2, OriginalLength: 8, Short: []float64{1}, Long: []float64{0}}})
		},
	} {
		_, err := graph.Trace(nil, func(b *graph.Builder) { declare(nn.NewNet(b, nn.Recipe{}).Sequences(1, 1)) })
		require.ErrorContains(t, err, want)
	}
}
