// Muon answers: how do I write an optimizer, and give it some of a model's parameters?
//
// It trains a language model with Muon on the blocks' matrices, and AdamW on the embedding, the head and the vectors.
// With -mesh "" it runs on a GPU if there is one.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"regexp"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// muonRate is the input that holds Muon's learning rate. AdamW keeps nn.LearningRate.
const muonRate = "muon_rate"

var inBlock = regexp.MustCompile(`\.\d+\.`)

func optimizer(muon Muon) nn.Optimizer {
	isHidden := func(name string, shape []int) bool { return len(shape) == 2 && inBlock.MatchString(name) }
	return nn.Groups{
		{Match: isHidden, Optimizer: muon, RateInput: muonRate},
		{Optimizer: nn.DefaultAdamW()},
	}
}

// step trains on one batch, in which each token is the one before it times 5 plus 3.
func step(ctx context.Context, s *lockstep.Session, shape []int, vocabulary int) error {
	size := tensor.Shape(shape).TotalSize()
	tokens, targets := make([]int32, size), make([]int32, size)
	for i := range tokens {
		if i%shape[2] == 0 {
			tokens[i] = int32((7*int(s.Steps()) + i/shape[2]) % vocabulary)
		} else {
			tokens[i] = targets[i-1]
		}
		targets[i] = (5*tokens[i] + 3) % int32(vocabulary)
	}
	warmup := nn.Rate{Peak: 1, Warmup: 3}.At(s.Steps())
	err := errors.Join(
		s.Set(nn.Tokens, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(tokens))),
		s.Set(nn.Targets, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(targets))),
		s.SetFloat(muonRate, 0.02*warmup), s.SetFloat(nn.LearningRate, 0.003*warmup), s.SetFloat(nn.WeightDecay, 0.1), s.SetFloat(nn.Clip, 1),
	)
	if err != nil {
		return err
	}
	return s.Step(ctx)
}

func main() {
	source, axes := flag.String("model", "tiny", "a preset or a config.json"), flag.String("mesh", "fsdp=2", "the mesh")
	flag.Parse()
	ctx, model := context.Background(), must(nn.Open(*source))
	sizes := nn.Step{
		Mesh: must(graph.ParseMesh(*axes)), Batch: 8, Seq: 32,
		Recipe: nn.Recipe{DType: graph.BF16, Optimizer: optimizer(Muon{Momentum: 0.95, DType: graph.BF16})},
	}
	program := must(lockstep.Compile(must(model.Trace(sizes)), lockstep.Options{}))
	s := must(program.Open(ctx, lockstep.RunOptions{}))
	defer s.Close()
	for range 20 {
		check(step(ctx, s, must(sizes.InputShape()), model.Vocabulary()))
		fmt.Printf("step %2d  loss %.4f\n", s.Steps(), must(s.GetFloat(nn.Loss)))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
