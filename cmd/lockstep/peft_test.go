package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

const stacks = "experts.gate_up_proj,experts.down_proj"

// A peftCase is a task for testdata/peft_cases.py.
type peftCase struct {
	Action   string          `json:"action"`
	Model    string          `json:"model"`
	Folder   string          `json:"folder"`
	Config   json.RawMessage `json:"config"`
	Needs019 bool            `json:"needs_0_19"`

	name, mesh string
}

// peftCases has every family both ways with the usual targets, and then the other targets.
func peftCases(t *testing.T) (cases []peftCase) {
	add := func(action, family, mesh, settings string) {
		c := peftCase{Action: action, Model: models + family, Folder: t.TempDir(), name: action + " " + family + " " + settings, mesh: mesh}
		if action == "load" {
			c.Needs019 = strings.Contains(settings, "experts.") && family != "gpt-oss"
			jsonLines(t, "train --device cpu --batch 1 --seq 8 --data random --steps 1 --lr 0.03 --lora 2 --model "+c.Model, "--lora-targets", settings, "--export", c.Folder)
		} else {
			c.Config = json.RawMessage(settings)
		}
		cases = append(cases, c)
	}
	for _, family := range strings.Fields("gemma2 gemma3 gpt2 llama3-tied mistral olmo2 phi3 qwen2-windows qwen3 deepseek-v3 glm4-moe gpt-oss minimax-m2 mixtral-balanced qwen3-moe") {
		add("load", family, "", "all-linear")
		add("make", family, "", `{"target_modules": "all-linear"}`)
	}
	add("load", "llama4", "", "all-linear")
	add("make", "llama4", "", `{"target_modules": ".*_proj", "rank_pattern": {"1.self_attn.o_proj": 3}, "alpha_pattern": {"v_proj": 1}}`)
	for _, family := range []string{"mistral", "llama3-tied"} {
		add("load", family, "", "v_proj,lm_head")
		add("make", family, "cp=2,tp=2", `{"target_modules": ["v_proj", "lm_head"], "lora_dropout": 0.1}`)
	}
	const both = `{"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}`
	for family, mesh := range map[string]string{"gpt-oss": "ep=2,tp=2", "llama4": "fsdp=2,tp=2", "mixtral-balanced": "tp=2", "deepseek-v3": "ep=2"} {
		add("load", family, "", "o_proj,"+stacks)
		add("make", family, mesh, both)
	}
	add("load", "gpt-oss", "", "router,experts.gate_up_proj")
	add("load", "qwen3-moe", "", "gate")
	add("make", "qwen3-moe", "ep=2", `{"target_modules": [], "target_parameters": ["gate.weight", "0.mlp.experts.down_proj", "gate_up_proj"]}`)
	add("make_for_transformers_4", "mixtral-balanced", "tp=2", `{"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}`)
	add("make_for_transformers_4", "qwen3-moe", "ep=2", `{"target_modules": ["up_proj", "down_proj"]}`)
	return cases
}

func tensorsOf(t *testing.T, folder string) map[string][]float32 {
	files, err := safetensors.OpenFile(filepath.Join(folder, adapterWeightsFile))
	require.NoError(t, err)
	defer files.Close()
	tensors := map[string][]float32{}
	for _, name := range files.Names() {
		if shape, _ := files.Shape(name); strings.Contains(name, ".lora_") {
			tensors[fmt.Sprint(name, shape)], err = files.Float32s(name)
			require.NoError(t, err)
		}
	}
	return tensors
}

func TestAdaptersGoBothWaysBetweenLockstepAndPEFT(t *testing.T) {
	t.Parallel()
	python := pythonWith(t, "LOCKSTEP_TEST_PYTHON", "peft")
	ids, cases := []int{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 30}, peftCases(t)
	request, err := json.Marshal(map[string]any{"ids": ids, "input_ids": ids, "cases": cases})
	require.NoError(t, err)
	data, exchange := fileHolding(t, "one.jsonl", string(request)), fileHolding(t, "cases.json", string(request))
	python(fmt.Sprintf("import runpy, sys; sys.argv = ['', %q]; runpy.run_path('testdata/peft_cases.py')", exchange))
	var results []struct {
		Skipped, Error string
		Want           map[string]float64
	}
	text, err := os.ReadFile(exchange)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &results))
	for i, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			if results[i].Skipped != "" {
				t.Skip(results[i].Skipped)
			}
			require.Empty(t, results[i].Error)
			again := t.TempDir()
			got := jsonLines(t, "train --device cpu --batch 2 --seq 16 --steps 1 --lr 0 --lora-dropout 0 --model "+c.Model,
				"--data", data, "--adapter", c.Folder, "--mesh", c.mesh, "--export", again)[0]
			for key, want := range results[i].Want {
				require.InEpsilon(t, want, got[key], 1e-4, key)
			}
			require.Equal(t, tensorsOf(t, c.Folder), tensorsOf(t, again))
		})
	}
}

func TestAdaptersOnExpertsRoutersAndTheHeadTrainOnAnyMeshAndMerge(t *testing.T) {
	data := examplesOf(t, 19, 11, 30)
	for family, mesh := range map[string]string{"gpt-oss": "ep=2,tp=2", "llama4": "fsdp=2,cp=2", "deepseek-v3": "pp=2,ep=2"} {
		router := map[bool]string{true: ",gate", false: ",router"}[family == "deepseek-v3"]
		line, merged := "train --device cpu --batch 2 --seq 32 --lr 0.01 --data "+data+" --val-data "+data+" --model ", t.TempDir()
		tuning := line + models + family + " --steps 2 --lora 3 --lora-targets lm_head," + stacks + router
		want := jsonLines(t, tuning)[1]["val_loss"]
		require.InEpsilon(t, want, jsonLines(t, tuning, "--mesh", mesh, "--merge", "--export", merged)[1]["val_loss"], 1e-4, family)
		require.InEpsilon(t, want, jsonLines(t, line+merged+" --steps 0")[0]["val_loss"], 1e-4, family)
	}
}

func TestLoRADropoutIsTheSameOnAnyMeshAndOffInValidation(t *testing.T) {
	data := examplesOf(t, 19, 11, 30, 25)
	for family, meshes := range map[string][]string{"phi3": {"cp=2,tp=2", "pp=2,fsdp=2"}, "deepseek-v3": {"cp=3,tp=2"}} {
		line, adapter := "train --device cpu --batch 2 --seq 32 --lr 0.03 --data "+data+" --val-data "+data+" --model "+models+family, t.TempDir()
		const fresh = " --steps 2 --lora 3 --lora-targets all-linear,lm_head --lora-dropout "
		plain, want := jsonLines(t, line+fresh+"0"), jsonLines(t, line+fresh+"0.3 --export", adapter)
		require.Equal(t, plain[0]["loss"], want[0]["loss"], "B starts at zero")
		require.NotEqual(t, plain[0]["grad_norm"], want[0]["grad_norm"])
		for _, mesh := range meshes {
			require.InEpsilon(t, want[1]["grad_norm"], jsonLines(t, line+fresh+"0.3 --mesh", mesh)[1]["grad_norm"], 1e-4, mesh)
		}
		text, err := os.ReadFile(filepath.Join(adapter, adapterConfigFile))
		require.NoError(t, err)
		require.Contains(t, string(text), `"lora_dropout": 0.3`)
		require.InEpsilon(t, want[1]["val_loss"], jsonLines(t, line+" --steps 0 --lora-dropout 0 --adapter", adapter)[0]["val_loss"], 1e-6)
	}
}
