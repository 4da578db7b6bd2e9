package nn_test

import (
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

func (s setup) inFP8() setup {
	s.recipe.DType, s.recipe.FP8 = graph.BF16, true
	return s
}

// Widths that are multiples of 8 let the projections merge.
var evenLlama = config{"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_attention_heads": 8, "initializer_range": 0.1}

// firstStep gives the loss, and the gradient of each matrix as AdamW's first moment holds it.
func firstStep(t *testing.T, model *nn.Model, s setup) (loss float64, gradients map[string][]float32) {
	program, shape := s.compile(t, model, 12, 4)
	r := startProgram(t, model, program, shape)
	loss, gradients = r.train(tokens.Random(int64(model.Vocabulary()), 1), 1).Loss[0], map[string][]float32{}
	states := map[string]lir.Tensor{}
	for _, stage := range lir.Deref(lir.PlanRef(*program.Lowered())).Programs {
		maps.Copy(states, stage.States())
	}
	for name, state := range states {
		if strings.HasPrefix(name, "adamw.mean.") && len(state.Type.Shape) > 1 {
			mean, err := r.weight(name)
			require.NoError(t, err)
			gradients[name] = mean.Float32s()
		}
	}
	require.NotEmpty(t, gradients)
	return loss, gradients
}

// furthest is the largest distance between two tensors of one name, relative to the length of the first.
func furthest(want, got map[string][]float32) (most float64) {
	for name, values := range want {
		var distance, length float64
		for i, x := range values {
			distance, length = math.Hypot(distance, float64(got[name][i]-x)), math.Hypot(length, float64(x))
		}
		most = max(most, distance/length)
	}
	return most
}

func TestFP8FollowsOneRankOnEveryMesh(t *testing.T) {
	forced := lockstep.Options{ForcePasses: lockstep.Passes(), Recompute: lockstep.RecomputeFull}
	dense := []setup{
		{options: lockstep.Options{DisablePasses: []string{"cse", "fuse", "merge-matmul"}}},
		{microBatch: 2, options: lockstep.Options{Recompute: lockstep.RecomputeSelective}},
		{mesh: "tp=2", options: lockstep.Options{ForcePasses: []string{"split-matmul"}}},
		{mesh: "tp=4", recipe: nn.Recipe{NoSequenceParallel: true}},
		{mesh: "fsdp=3"},
		{mesh: "fsdp=3,tp=2", microBatch: 1, options: forced},
		{mesh: "fsdp=2,cp=2", microBatch: 3, recipe: nn.Recipe{ZeRO: 1}},
		{mesh: "pp=2,fsdp=2"},
		{mesh: "pp=2,fsdp=2,tp=2", recipe: nn.Recipe{ZeRO: 2, Schedule: graph.ZeroBubble}},
	}
	experts := []setup{{mesh: "ep=2"}, {mesh: "fsdp=3,tp=2", microBatch: 1, options: forced}, {mesh: "pp=2,fsdp=2,ep=2"}}
	mixtral := config{"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 4, "router_aux_loss_coef": 0}
	tuned := func(model *nn.Model) *nn.Model {
		model, err := model.Tuned(nn.Tuning{Freeze: []*regexp.Regexp{regexp.MustCompile("[kv]_proj|mlp|experts")}})
		require.NoError(t, err)
		return model
	}
	for name, c := range map[string]struct {
		model  *nn.Model
		setups []setup
	}{
		"llama":   {modelOf(t, smallLlama, evenLlama), dense},
		"ragged":  {modelOf(t, smallLlama), dense},
		"gpt2":    {modelOf(t, smallGPT2), dense},
		"mixtral": {modelOf(t, smallLlama, evenLlama, mixtral), experts},

		"frozen":         {tuned(modelOf(t, smallLlama, evenLlama)), []setup{dense[0], dense[5], dense[6], dense[8]}},
		"frozen experts": {tuned(modelOf(t, smallLlama, evenLlama, mixtral)), experts[:1]},
	} {
		wideLoss, wide := firstStep(t, c.model, setup{recipe: nn.Recipe{DType: graph.BF16}})
		wantLoss, want := firstStep(t, c.model, setup{}.inFP8())
		assert.InEpsilon(t, wideLoss, wantLoss, 0.005, name)
		assert.InDelta(t, 0.14, furthest(wide, want), 0.12, "%s is rounded, and near bf16", name)
		for _, s := range c.setups {
			t.Run(fmt.Sprintf("%s %s micro-batch %d", name, s.mesh, s.microBatch), func(t *testing.T) {
				loss, got := firstStep(t, c.model, s.inFP8())
				assert.InEpsilon(t, wantLoss, loss, 0.002)
				// Sums in another order round to other 8-bit numbers. A scale that is off by one power of two would give 0.5.
				assert.Less(t, furthest(want, got), 0.2)
			})
		}
	}
}

func TestFP8RoundsFrozenWeightsOnceAndAgainWhenTheyAreSet(t *testing.T) {
	const weight = "model.layers.1.mlp.up_proj.weight"
	model, err := modelOf(t, smallLlama, evenLlama).Tuned(nn.Tuning{Freeze: []*regexp.Regexp{regexp.MustCompile("_proj")}})
	require.NoError(t, err)
	data := tokens.Random(int64(model.Vocabulary()), 1)
	for _, s := range []setup{{}, {microBatch: 1, options: lockstep.Options{Recompute: lockstep.RecomputeFull}}, {mesh: "pp=2,tp=2"}} {
		program, shape := s.inFP8().compile(t, model, 6, 4)
		for _, p := range lir.Deref(lir.PlanRef(*program.Lowered())).Programs {
			require.NotEmpty(t, p.Prepare)
			for _, call := range p.Schedule {
				for _, in := range p.Blocks[call.Block].Instrs {
					isState := func(v *ir.Value) bool {
						return v.Base().Node.Op == ir.State && strings.Contains(v.Base().Node.Name(), "_proj")
					}
					require.False(t, in.Node != nil && slices.ContainsFunc(in.Node.In, isState), "a step reads a frozen weight in 16 bits")
				}
			}
		}
		// At a rate of 0, the loss depends on nothing but the weight that is set.
		lossAfter := func(r *trainer, value float32) float64 {
			require.NoError(t, r.SetFloat(nn.LearningRate, 0))
			require.NoError(t, r.Set(weight, tensor.New(tensor.WithShape(48, 32), tensor.WithBacking(slices.Repeat([]float32{value}, 48*32)))))
			first := r.train(data, 1)
			require.Equal(t, first, r.train(data, 1), "a step has overwritten what was rounded once")
			return first.Loss[0]
		}
		r := startProgram(t, model, program, shape)
		before, after := lossAfter(r, 0.01), lossAfter(r, 3)
		assert.NotEqual(t, before, after)
		assert.Equal(t, lossAfter(startProgram(t, model, program, shape), 3), after)
	}
}

func TestFP8RoundsFrozenWeightsAgainForARoomierExchange(t *testing.T) {
	model, err := modelOf(t, smallLlama, smallGLM, config{"n_routed_experts": 16, "num_attention_heads": 4}).Tuned(nn.Tuning{LoRA: &nn.LoRA{Rank: 2}})
	require.NoError(t, err)
	data := tokens.Random(2, 1)
	spread := setup{mesh: "ep=4"}.inFP8().start(t, model, 8, 7)
	requireFollows(t, setup{microBatch: 2}.inFP8().start(t, model, 8, 7).train(data, 2), spread.train(data, 2), 0.03)
	require.Greater(t, spread.Routing().Room, nn.DefaultImbalance)
}

func TestFP8GathersWeightsInHalfTheBytes(t *testing.T) {
	model := modelOf(t, smallLlama, evenLlama, config{"hidden_size": 256, "intermediate_size": 1024})
	traffic := func(s setup) (gathered int64) {
		program, _ := s.compile(t, model, 8, 4)
		for _, c := range program.Estimate().Collectives {
			if c.Op == "all_gather" {
				gathered += c.Bytes
			}
		}
		return gathered
	}
	for zero := 1; zero <= 3; zero += 2 {
		wide := setup{mesh: "fsdp=2", microBatch: 1, recipe: nn.Recipe{DType: graph.BF16, ZeRO: zero}}
		wide.options.DisablePasses = []string{"hoist"}
		assert.InEpsilon(t, traffic(wide)/2, traffic(wide.inFP8()), 0.03)
	}
}

func TestFP8IsRefusedWhereItCannotRun(t *testing.T) {
	model, step := modelOf(t, smallLlama), nn.Step{Batch: 1, Seq: 4, Recipe: nn.Recipe{FP8: true}}
	_, err := model.Trace(step)
	require.ErrorContains(t, err, "computes the rest in bf16, not f32")

	step.Recipe.DType = graph.BF16
	job, err := model.Trace(step)
	require.NoError(t, err)
	_, err = lockstep.Compile(job, lockstep.Options{Hardware: lockstep.Hardware{GPU: "a100"}})
	require.ErrorContains(t, err, "8.9 or later, and a100-80gb has 8.0")
	_, err = lockstep.Compile(job, lockstep.Options{Kernels: lockstep.TorchCompile})
	require.ErrorContains(t, err, "not priced in fp8")
}
