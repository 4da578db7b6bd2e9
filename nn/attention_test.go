package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

const attendedLength, attendedHeads = 7, 4

// trainAttention trains a model of two attention layers, each of which vary may change.
func trainAttention(t *testing.T, meshText string, vary func(*graph.Builder, *nn.Attention, string)) history {
	const vocab, width, microBatches, sequences = 19, 16, 2, 2
	mesh, err := graph.ParseMesh(meshText)
	require.NoError(t, err)
	shape := []int{microBatches, sequences, attendedLength}
	job, err := graph.Trace(mesh, func(b *graph.Builder) {
		s := nn.NewNet(b, nn.Recipe{}).Sequences(sequences, attendedLength)
		table := s.Embedding("embed", vocab, width, 0.5)
		model := nn.Decoder{Embed: table, Norm: s.RMSNorm("norm", width, 1e-5), Head: nn.LayerFunc(table.Logits)}
		for _, block := range []string{"first.", "second."} {
			project := func(name string, split nn.Split) nn.Layer {
				return s.Linear(block+name, width, width, nn.LinearOptions{Split: split, Heads: attendedHeads, Std: 0.5})
			}
			attention := &nn.Attention{
				Sequences: s, HeadSize: width / attendedHeads, Output: project("o", nn.SplitInputs),
				Query: project("q", nn.SplitOutputs), Key: project("k", nn.SplitOutputs), Value: project("v", nn.SplitOutputs),
			}
			vary(b, attention, block)
			model.Blocks = append(model.Blocks, nn.Residual{s.RMSNorm(block+"norm", width, 1e-5), attention})
		}
		rows := graph.Layout{Dims: append([]graph.Dim{{}}, s.Batch().Dims...)}
		ids := func(name string) graph.Value { return b.Input(name, graph.I32, shape, rows) }
		s.TrainParts(microBatches, s.Parts(model, ids(nn.Tokens), ids(nn.Targets))...)
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	return startProgram(t, open(t, "tiny"), program, shape).train(tokens.Random(vocab, 1), 3)
}

func TestALearnedBiasAndAMaskOnAnyMesh(t *testing.T) {
	learned := func(_ *graph.Builder, a *nn.Attention, block string) {
		bias := a.Sequences.Param(block+"bias", []int{attendedHeads, attendedLength, attendedLength}, graph.Normal(0, 1))
		a.Bias = nn.LayerFunc(func(graph.Value) graph.Value { return bias.Value() })
	}
	windowed := func(b *graph.Builder, a *nn.Attention, block string) {
		learned(b, a, block)
		a.Options.Window = 3
	}
	masked := func(b *graph.Builder, a *nn.Attention, block string) {
		learned(b, a, block)
		a.Mask = nn.LayerFunc(func(graph.Value) graph.Value {
			positions := b.Iota(graph.I32, []int{attendedLength}, graph.Layout{}, 0)
			return positions.Reshape(-1, 1).Sub(positions).Less(b.Scalar(graph.I32, 3))
		})
	}
	want := trainAttention(t, "", windowed)
	require.NotEqual(t, want.Loss, trainAttention(t, "", learned).Loss)
	require.NotEqual(t, want.Loss, trainAttention(t, "", func(_ *graph.Builder, a *nn.Attention, _ string) { a.Options.Window = 3 }).Loss)
	for _, mesh := range []string{"", "fsdp=2,tp=2", "pp=2,cp=2", "cp=3,tp=4"} {
		t.Run("on "+mesh, func(t *testing.T) { requireFollows(t, want, trainAttention(t, mesh, masked), 1e-4) })
	}
}
