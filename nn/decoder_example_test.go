package nn_test

import (
	"fmt"
	"log"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// A language model of your own, with experts in every block, from the parts of the built-in families.
func ExampleDecoder() {
	const vocab, width, heads, microBatches, sequences, length = 256, 32, 4, 2, 4, 16
	mesh := graph.Mesh{{Name: "pp", Size: 2}, {Name: "ep", Size: 2}, {Name: "cp", Size: 2}}
	job, err := graph.Trace(mesh, func(b *graph.Builder) {
		s := nn.NewNet(b, nn.Recipe{}).Sequences(sequences, length)
		table, rotary := s.Embedding("embed", vocab, width, 0.02), s.Rotary([]float64{1, 0.1, 0.01, 0.001}, nn.RotaryOptions{})
		model := nn.Decoder{Embed: table, Norm: s.RMSNorm("norm", width, 1e-5), Head: nn.LayerFunc(table.Logits)}
		for _, block := range []string{"first.", "second."} {
			project := func(name string, split nn.Split) nn.Layer {
				return s.Linear(block+name, width, width, nn.LinearOptions{Split: split, Heads: heads})
			}
			attention := &nn.Attention{
				Sequences: s, HeadSize: width / heads, Rotary: rotary, Output: project("o", nn.SplitInputs),
				Query: project("q", nn.SplitOutputs), Key: project("k", nn.SplitOutputs), Value: project("v", nn.SplitOutputs),
			}
			experts := s.Mixture(block+"mlp", width, nn.MixtureOptions{Experts: 4, PerToken: 2, Inner: 64})
			model.Blocks = append(model.Blocks, nn.Chain{
				nn.Residual{s.RMSNorm(block+"norm1", width, 1e-5), attention},
				nn.Residual{s.RMSNorm(block+"norm2", width, 1e-5), experts},
			})
		}
		ids := func(name string) graph.Value {
			return b.Input(name, graph.I32, []int{microBatches, sequences, length}, graph.Layout{})
		}
		s.TrainParts(microBatches, s.Parts(model, ids(nn.Tokens), ids(nn.Targets))...)
	})
	if err != nil {
		log.Fatal(err)
	}
	program, err := lockstep.Compile(job, lockstep.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(program.Mesh().Ranks(), "ranks run", job.Programs(), "programs")
	// Output: 8 ranks run 2 programs
}
