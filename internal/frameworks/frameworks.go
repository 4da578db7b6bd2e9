// Package frameworks knows which layouts other training frameworks can run, and how each spells a layout.
//
// For Megatron-LM, the mesh fsdp=4,tp=2 with ZeRO-1 becomes
//
//	--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer ...
//
// Each framework's file names the version and the source files that its rules come from.
package frameworks

import (
	"fmt"
	"strconv"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/pipeline"
	"github.com/lockstep-ml/lockstep/nn"
)

// A Framework is one version of another project's trainer.
type Framework struct {
	Name string
	// Recomputes lists the kinds of recomputation that it has.
	Recomputes []lockstep.Recompute
	// Refuses gives the reason why it cannot run a layout, or "" if it can.
	Refuses func(Layout) string
	// Arguments spells a layout that it can run. The cut has the layers of each chunk of a pipeline.
	Arguments func(l Layout, recompute lockstep.Recompute, cut []int) []string
	// Caveats lists how it will differ from what was priced.
	Caveats func(Layout) []string
}

// ByName has the frameworks by their names on the command line.
var ByName = map[string]*Framework{"torchtitan": &torchtitan, "megatron": &megatron}

const fp8Refusal = "its fp8 is neither priced nor spelled out here"

// A Layout is a step of a model, with the sizes of its mesh at hand.
type Layout struct {
	nn.Step
	model                    nn.Sizes
	pp, dp, fsdp, ep, cp, tp int
}

// NewLayout takes a step whose micro-batch, ZeRO stage and interleave are all set.
func NewLayout(model nn.Sizes, step nn.Step) Layout {
	size := step.Mesh.Size
	return Layout{step, model, size("pp"), size("dp"), size("fsdp"), size("ep"), size("cp"), size("tp")}
}

// microBatches is how many forward passes a rank makes in a step.
func (l Layout) microBatches() int { return l.Batch / (l.dp * l.fsdp * l.ep) / l.MicroBatch }

// zero is the ZeRO stage in effect, which is 0 without fsdp.
func (l Layout) zero() int {
	if l.fsdp == 1 {
		return 0
	}
	return l.Recipe.ZeRO
}

// A commandLine collects arguments.
type commandLine []string

func (c *commandLine) add(words ...string)       { *c = append(*c, words...) }
func (c *commandLine) number(flag string, n int) { c.add(flag, strconv.Itoa(n)) }

// Cut counts the layers in each chunk of a traced pipeline, so that the framework can be told to cut where the
// estimate did.
func Cut(job *graph.Job, l Layout) ([]int, error) {
	chunkOf := map[string]int{}
	cut := make([]int, l.pp*l.Recipe.Interleave)
	for chunk := range cut {
		chunkOf[pipeline.Task{Kind: pipeline.Forward, Chunk: chunk}.String()] = chunk
	}
	counted := map[ir.Layer]bool{ir.NoLayer: true}
	for _, program := range ir.Deref(ir.JobRef(*job)).Programs {
		for _, n := range program.Nodes {
			if counted[n.Layer] || !program.Pipeline.Has(n.Section) {
				continue
			}
			if chunk, forward := chunkOf[program.Pipeline.Names[n.Section-program.Pipeline.First]]; forward {
				counted[n.Layer] = true
				cut[chunk]++
			}
		}
	}
	if found := len(counted) - 1; found != l.model.Layers {
		return nil, fmt.Errorf("the pipeline's chunks hold %d layers, and the model has %d", found, l.model.Layers)
	}
	return cut, nil
}
