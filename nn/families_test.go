package nn_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

func TestEveryFamilyFollowsTransformers(t *testing.T) {
	for folder, meshes := range map[string][]string{
		"mistral":          {"", "cp=4"},
		"qwen2-windows":    {"", "pp=3,cp=2,tp=2"},
		"olmo2":            {"", "fsdp=2,tp=4", "pp=2,cp=2"},
		"qwen3":            {"", "cp=2,tp=2"},
		"qwen3-moe":        {"", "pp=2,ep=4", "fsdp=2,ep=2,cp=2"},
		"deepseek-v3":      {"", "ep=2,cp=2,tp=2"},
		"gemma2":           {"", "cp=2,tp=4"},
		"gemma3":           {"", "pp=6"},
		"glm4-moe":         {"", "pp=3,ep=2"},
		"gpt-oss":          {"", "fsdp=2,ep=2,tp=2"},
		"llama4":           {"", "ep=2,cp=3,tp=2"},
		"minimax-m2":       {"", "ep=2,tp=2"},
		"phi3":             {"", "cp=2,tp=2"},
		"qwen3-yarn":       {""},
		"mixtral-balanced": {"", "ep=2,cp=2,tp=2"},
	} {
		for _, mesh := range meshes {
			t.Run(folder+" "+mesh, func(t *testing.T) {
				want, data := reference(t, "testdata/"+folder)
				requireFollows(t, want, setup{mesh: mesh}.start(t, open(t, "testdata/"+folder), 8, 32).train(data, 2), 1e-4)
			})
		}
	}
}

func TestEachWayOfStoringExportsAsItWasLoaded(t *testing.T) {
	for folder, mesh := range map[string]string{
		"qwen3-moe": "fsdp=2,ep=2,tp=2", "gpt-oss": "fsdp=2,ep=2,tp=2", "llama4": "ep=2", "deepseek-v3": "pp=2", "phi3": "tp=2",
	} {
		model, exported := open(t, "testdata/"+folder), t.TempDir()
		require.NoError(t, model.Export(exported, setup{mesh: mesh}.start(t, model, 8, 32).weight))
		require.Equal(t, tensorsIn(t, "testdata/"+folder), tensorsIn(t, exported), folder)
		require.Equal(t, model.Architecture(), open(t, exported).Architecture())
	}
}

// multimodalFolder wraps the config in a folder, and saves the tensors under a prefix, beside one of a vision tower.
func multimodalFolder(t *testing.T, modelType, from, oldPrefix, newPrefix string, tensors map[string]stored) string {
	all := map[string]stored{"model.visual.proj.weight": {[]int64{2}, []float32{1, 2}}}
	for name, x := range tensors {
		if rest, found := strings.CutPrefix(name, oldPrefix); found {
			name = newPrefix + rest
		}
		all[name] = x
	}
	folder := saveSharded(t, from, all)
	text, err := os.ReadFile(filepath.Join(from, "config.json"))
	require.NoError(t, err)
	wrapped := fmt.Appendf(nil, `{"model_type": %q, "text_config": %s}`, modelType, text)
	require.NoError(t, os.WriteFile(filepath.Join(folder, "config.json"), wrapped, 0o600))
	return folder
}

func TestAMultimodalFolderGivesItsTextWeights(t *testing.T) {
	const gemma = "testdata/gemma3"
	tensors := tensorsIn(t, gemma)
	want := loaded(t, saveSharded(t, gemma, tensors))
	require.Equal(t, want, loaded(t, multimodalFolder(t, "gemma3", gemma, "", "language_model.", tensors)))
	folder := multimodalFolder(t, "gemma3", gemma, "model.", "model.language_model.", tensors)
	require.Equal(t, want, loaded(t, folder))

	weights, err := open(t, folder).OpenWeights()
	require.NoError(t, err)
	defer weights.Close()
	require.Equal(t, []string{"model.visual.proj.weight"}, weights.Unused())
}

func TestKimiK25LoadsAsTransformersSavesIt(t *testing.T) {
	const source = "testdata/deepseek-v3"
	tensors := tensorsIn(t, source)
	require.Equal(t, loaded(t, saveSharded(t, source, tensors)),
		loaded(t, multimodalFolder(t, "kimi_k25", source, "model.layers.", "language_model.model.blocks.", tensors)))
}

func TestAnEmptyStoredTensorNeedsNoPlace(t *testing.T) {
	const source = "testdata/qwen3-moe"
	tensors := tensorsIn(t, source)
	want := loaded(t, saveSharded(t, source, tensors))
	tensors["model.layers.0.mlp.shared_experts.up_proj.weight"] = stored{shape: []int64{0, 8}}
	require.Equal(t, want, loaded(t, saveSharded(t, source, tensors)))
}

func TestAnAdapterHasTheNamesOfTheMultimodalModel(t *testing.T) {
	const gemma, layer = "testdata/gemma3", "model.language_model.layers.0.self_attn.q_proj"
	base := open(t, multimodalFolder(t, "gemma3", gemma, "", "language_model.", tensorsIn(t, gemma)))
	model, err := base.Tuned(nn.Tuning{LoRA: &nn.LoRA{Rank: 2, Targets: []string{"model.layers.0.self_attn.q_proj"}}})
	require.NoError(t, err)
	weights, err := base.OpenWeights()
	require.NoError(t, err)
	defer weights.Close()
	shape, folder := tensorsIn(t, gemma)["model.layers.0.self_attn.q_proj.weight"].shape, t.TempDir()
	require.NoError(t, nn.Exporter{Model: model, Base: weights}.Write(folder, func(name string) (*tensor.Dense, error) {
		if strings.Contains(name, "lora_A") {
			return tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(2, int(shape[1]))), nil
		}
		return tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(int(shape[0]), 2)), nil
	}))
	file, err := os.ReadFile(filepath.Join(folder, "adapter_model.safetensors"))
	require.NoError(t, err)
	require.Contains(t, string(file), `"base_model.model.`+layer+`.lora_A.weight"`)

	lora, err := nn.ReadLoRA(folder)
	require.NoError(t, err)
	require.Equal(t, []string{layer}, lora.Targets)
	model, err = base.Tuned(nn.Tuning{LoRA: lora})
	require.NoError(t, err)
	adapter, err := model.OpenAdapter(folder)
	require.NoError(t, err)
	require.NoError(t, adapter.Close())
}

func TestQwen3VLStacksItsExperts(t *testing.T) {
	const source = "testdata/qwen3-moe"
	tensors, stacked := tensorsIn(t, source), map[string]stored{}
	experts, expertMatrix := int64(open(t, source).Sizes().Experts), regexp.MustCompile(`^(.*experts\.)(\d+)\.(\w+)_proj.weight$`)
	for name, x := range tensors {
		match := expertMatrix.FindStringSubmatch(name)
		if match == nil {
			stacked[name] = x
			continue
		}
		expert, _ := strconv.ParseInt(match[2], 10, 64)
		out, in := x.shape[0], x.shape[1]
		stack, columns, first := match[1]+"gate_up_proj", 2*out, int64(0)
		switch match[3] {
		case "up":
			first = out
		case "down":
			stack, columns = match[1]+"down_proj", out
		}
		if stacked[stack].values == nil {
			stacked[stack] = stored{[]int64{experts, in, columns}, make([]float32, experts*in*columns)}
		}
		for i := range out * in {
			stacked[stack].values[(expert*in+i%in)*columns+first+i/in] = x.values[i]
		}
	}
	require.Equal(t, loaded(t, saveSharded(t, source, tensors)),
		loaded(t, multimodalFolder(t, "qwen3_vl_moe", source, "model.", "model.language_model.", stacked)))
}

func TestAPlannerSamplesDeepSeeksExpertsAndNotItsDenseBlocks(t *testing.T) {
	job, err := open(t, "testdata/deepseek-v3").TraceLayers(nn.Step{Batch: 1, Seq: 4}, 1)
	require.NoError(t, err)
	_, found := job.TypeOn(0, "model.layers.0.mlp.experts.up_proj.weight")
	require.True(t, found)
}

var smallMixture = config{"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}

func TestSequencesAndExpertsSpreadOverAnyMesh(t *testing.T) {
	const batch, seq = 6, 12
	full, longer := lockstep.Options{Recompute: lockstep.RecomputeFull}, config{"n_positions": seq}
	dropout := config{"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2}
	balanced := config{"output_router_logits": true, "router_aux_loss_coef": 0.3}
	for name, c := range map[string]struct {
		model      *nn.Model
		microBatch int
		setups     []setup
	}{
		"dropout":  {modelOf(t, smallGPT2, longer, dropout), 0, []setup{{mesh: "dp=2,cp=3,tp=2"}, {mesh: "cp=4", options: full}}},
		"unfused":  {modelOf(t, smallLlama), 0, []setup{{mesh: "cp=3", recipe: nn.Recipe{UnfusedAttention: true}}, {mesh: "cp=5,tp=2", options: full}}},
		"balanced": {modelOf(t, smallLlama, smallMixture, balanced), 3, []setup{{mesh: "pp=2,ep=3"}, {mesh: "cp=4,tp=2", microBatch: 3}}},
		"experts": {modelOf(t, smallLlama, smallMixture), 0, []setup{
			{mesh: "ep=6"}, {mesh: "fsdp=3,ep=2", options: full}, {mesh: "ep=3,tp=3", microBatch: 1, recipe: nn.Recipe{NoSequenceParallel: true}},
			{mesh: "ep=2", recipe: nn.Recipe{CapacityFactor: 3}},
		}},
	} {
		data := tokens.Random(int64(c.model.Vocabulary()), 1)
		want := setup{microBatch: c.microBatch}.start(t, c.model, batch, seq).train(data, 2)
		for _, s := range c.setups {
			t.Run(name+" "+s.mesh, func(t *testing.T) { requireFollows(t, want, s.start(t, c.model, batch, seq).train(data, 2), 1e-4) })
		}
	}
}

func TestKeepingEveryTokenTakesLittleMoreMemoryThanDropping(t *testing.T) {
	model := open(t, "mixtral-8x7b")
	options := lockstep.Options{Recompute: lockstep.RecomputeNone, MemoryLimit: 1 << 40}
	all, _ := setup{mesh: "fsdp=8,ep=8", options: options}.compile(t, model, 64, 4096)
	capped, _ := setup{mesh: "fsdp=8,ep=8", options: options, recipe: nn.Recipe{CapacityFactor: 1.25}}.compile(t, model, 64, 4096)
	require.Less(t, all.PeakMemory(), capped.PeakMemory()*11/10)
	require.InEpsilon(t, all.Estimate().MFU*all.Estimate().StepSeconds, capped.Estimate().MFU*capped.Estimate().StepSeconds, 1e-9,
		"arithmetic follows the tokens routed, not the padding")
	require.Contains(t, all.Estimate().Assumes[0], "imbalance is 1.25")
	require.Contains(t, capped.Estimate().Assumes[0], "balanced")
}

func TestExpertsMustDivide(t *testing.T) {
	_, err := modelOf(t, smallLlama, smallMixture).Trace(nn.Step{Mesh: graph.Mesh{{Name: "ep", Size: 4}}, Batch: 4, Seq: 12})
	require.ErrorContains(t, err, "6 experts do not divide among ep=4")
	_, err = open(t, "tiny").Trace(nn.Step{Mesh: graph.Mesh{{Name: "ep", Size: 4}}, Batch: 4, Seq: 12})
	require.ErrorContains(t, err, "the model has none")
}
