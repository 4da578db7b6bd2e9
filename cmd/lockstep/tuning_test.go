package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

const (
	models    = "../../nn/testdata/"
	tuneOnCPU = "train --device cpu --batch 8 --seq 32 --lr 0.001 --data testdata/frozen/data.jsonl --model " + models + "llama3-tied"
)

// examplesOf makes a file with an example of each length, whose tokens depend only on that length.
func examplesOf(t *testing.T, lengths ...int) string {
	var lines []string
	for _, length := range lengths {
		ids := make([]int, length)
		for i := range ids {
			ids[i] = (i*i + length) % 31
		}
		text, err := json.Marshal(map[string]any{"input_ids": ids})
		require.NoError(t, err)
		lines = append(lines, string(text))
	}
	return fileHolding(t, "examples.jsonl", strings.Join(lines, "\n"))
}

func TestFrozenTrainingOnExamplesFollowsTransformersAcrossAResume(t *testing.T) {
	const line = tuneOnCPU + ` --freeze embed_tokens --freeze layers\.[01]\. --checkpoint`
	var want map[string][]float64
	text, err := os.ReadFile("testdata/frozen/expected.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &want))
	state := t.TempDir()
	steps := append(jsonLines(t, line, state, "--mesh", "pp=2,cp=2", "--steps", "3"), jsonLines(t, line, state, "--mesh", "fsdp=2", "--zero", "1", "--steps", "7")...)
	require.Len(t, steps, 7)
	for i, step := range steps {
		for key, values := range want {
			require.InEpsilon(t, values[i], step[key], 1e-4, "%s of step %d", key, i)
		}
	}
	files, err := filepath.Glob(filepath.Join(state, "*", "*.safetensors"))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	saved, err := safetensors.OpenFile(files[0])
	require.NoError(t, err)
	defer saved.Close()
	require.NotRegexp(t, `embed_tokens|layers\.0\.`, fmt.Sprint(saved.Names()))

	o := invoke(t, line, state, "--steps", "8", "--model", models+"llama3-tied/config.json")
	require.Equal(t, 2, o.status)
	require.Contains(t, o.stderr, "its frozen weights are not those of")
}

// The families are those that differ in how they store weights, number positions or route tokens.
var tunedFamilies = map[string]string{
	"gpt2": "cp=2,tp=2", "phi3": "fsdp=2,tp=2", "llama4": "ep=2,cp=3", "deepseek-v3": "pp=2,tp=2", "gpt-oss": "ep=2", "mixtral-balanced": "cp=2",
}

func TestAnExampleDoesNotDependOnItsPlaceInARow(t *testing.T) {
	for family, mesh := range tunedFamilies {
		line := "train --device cpu --batch 2 --seq 32 --steps 1 --model " + models + family + " --data"
		want := jsonLines(t, line, examplesOf(t, 19, 11))[0]
		for _, attention := range []string{"fused", "unfused"} {
			got := jsonLines(t, line, examplesOf(t, 11, 19), "--mesh", mesh, "--attention", attention)[0]
			for _, key := range []string{"loss", "grad_norm", "tokens"} {
				require.InEpsilon(t, want[key], got[key], 1e-4, "%s of %s, %s", key, family, attention)
			}
		}
	}
}

func TestAnAdapterAndItsMergedModelGiveTheLossOfTheTraining(t *testing.T) {
	data := examplesOf(t, 19, 11, 30)
	for family, mesh := range tunedFamilies {
		line := "train --device cpu --batch 2 --seq 32 --lr 0.01 --model " + models + family + " --data"
		validated := func(more ...string) any {
			steps := jsonLines(t, line, append([]string{data, "--val-data", data, "--steps", "0"}, more...)...)
			return steps[len(steps)-1]["val_loss"]
		}
		adapter, merged := t.TempDir(), t.TempDir()
		want := validated("--lora", "3", "--steps", "2", "--mesh", mesh, "--export", adapter)
		require.Less(t, want, validated(), family)
		require.InEpsilon(t, want, validated("--adapter", adapter, "--merge", "--export", merged), 1e-4, family)
		require.InEpsilon(t, want, validated("--model", merged), 1e-4, family)
	}
}

func TestAStepWithNoTargetChangesNothing(t *testing.T) {
	const line, good = tuneOnCPU + " --batch 1 --seq 4 --epochs 2 --data", `{"input_ids": [1, 2, 3]}` + "\n"
	want := jsonLines(t, line, fileHolding(t, "a.jsonl", good))
	got := jsonLines(t, line, fileHolding(t, "a.jsonl", good+`{"input_ids": [4, 5], "labels": [-100, -100]}`))
	require.Len(t, got, 4)
	require.EqualValues(t, 0, got[1]["tokens"])
	require.Equal(t, want[1]["loss"], got[2]["loss"])
}

func TestEndOfTextKeepsDocumentsApart(t *testing.T) {
	loss := func(text, flags string) any {
		return jsonLines(t, tuneOnCPU+" --batch 1 --seq 7 --steps 1"+flags, "--data", fileHolding(t, "a.txt", text))[0]["loss"]
	}
	require.InEpsilon(t, loss("\n1\n123\n1", " --end-of-text 10"), loss("\n123\n1\n1", " --end-of-text 10"), 1e-6)
	require.NotEqual(t, loss("\n1\n123\n1", ""), loss("\n123\n1\n1", ""))
}

func TestFrozenWeightsAreExportedExactlyFromABF16Training(t *testing.T) {
	const name = "model.embed_tokens.weight"
	export := t.TempDir()
	jsonLines(t, tuneOnCPU+" --steps 1 --dtype bf16 --freeze embed --export", export)
	read := func(folder string) []float32 {
		files, err := safetensors.Open(folder)
		require.NoError(t, err)
		defer files.Close()
		values, err := files.Float32s(name)
		require.NoError(t, err)
		return values
	}
	require.Equal(t, read(models+"llama3-tied"), read(export))
}

func TestTuningNamesWhatItRefuses(t *testing.T) {
	dora := filepath.Dir(fileHolding(t, "adapter_config.json", `{"peft_type": "LORA", "target_modules": ["q_proj"], "use_dora": true}`))
	for flags, cause := range map[string]string{
		"--freeze nothing": "freezes nothing", "--freeze .": "nothing to train", "--freeze (": "--freeze", "--lora 0": "rank",
		"--lora 2 --lora-targets q_prj": "q_proj", "--lora-alpha 2": "need --lora", "--adapter " + dora: "use_dora",
		"--lora 2 --export " + dora: "would replace", "--export " + dora: "would apply", "--merge": "need --export", "--epochs 1": "place of --steps",
		`--freeze experts\.1\. --model ` + models + "qwen3-moe": "only some experts",
	} {
		o := invoke(t, tuneOnCPU+" --steps 1 "+flags)
		require.Equal(t, 2, o.status, flags)
		require.Contains(t, o.stderr, cause)
	}
}

func TestAnAdapterThatCannotBeUsedIsRefusedWithTheCause(t *testing.T) {
	adapter := filepath.Dir(fileHolding(t, "adapter_config.json", `{"peft_type": "LORA", "target_modules": ["q_proj"]}`))
	require.NoError(t, os.WriteFile(filepath.Join(adapter, "adapter_model.bin"), nil, 0o600))
	for flag, cause := range map[string]string{"--model": "holds a PEFT adapter", "--adapter": "holds adapter_model.bin"} {
		o := invoke(t, tuneOnCPU+" --steps 1", flag, adapter)
		require.Equal(t, 2, o.status, flag)
		require.Contains(t, o.stderr, cause)
	}
}

func TestTrainWarnsOfLabelsUnderAnotherName(t *testing.T) {
	said := func(row string) string {
		o := invoke(t, tuneOnCPU+" --steps 1 --data", fileHolding(t, "a.jsonl", row))
		require.Zero(t, o.status, o.stderr)
		return o.stderr
	}
	require.Contains(t, said(`{"input_ids": [1, 2, 3], "label": [-100, -100, 3]}`), "has label, which is ignored, so every token is a target")
	require.NotContains(t, said(`{"input_ids": [1, 2, 3], "label": 0, "labels": [-100, -100, 3]}`), "ignored")
}

func TestEstimateAndPlanTakeLoRA(t *testing.T) {
	const job = " --model gpt2 --batch 2 --seq 64 --lora 8 --lora-targets c_attn"
	require.EqualValues(t, 12*8*(768+3*768), jsonLines(t, "estimate"+job)[0]["trained_parameters"])
	o := invoke(t, "plan --gpus 2 --packed"+job)
	require.Zero(t, o.status, o.stderr)
}

func TestTheWarmupStableDecaySchedule(t *testing.T) {
	steps := jsonLines(t, trainOnCPU+" --data random --steps 6 --lr 0.004 --warmup 2 --lr-schedule wsd --lr-decay 3 --min-lr 0.001")
	for i, rate := range []float64{0.002, 0.004, 0.004, 0.004, 0.003, 0.002} {
		require.InDelta(t, rate, steps[i]["lr"], 1e-12)
	}
}

// pythonWith gives a function that runs a program in the current folder, and returns what it prints.
func pythonWith(t *testing.T, variable, module string) func(program string) string {
	python := os.Getenv(variable)
	finds := fmt.Sprintf("import importlib.util; assert importlib.util.find_spec(%q)", module)
	if python == "" || exec.CommandContext(t.Context(), python, "-c", finds).Run() != nil {
		t.Skip(variable + " does not name an interpreter with " + module)
	}
	return func(program string) string {
		var stderr strings.Builder
		cmd := exec.CommandContext(t.Context(), python, "-c", program)
		cmd.Stderr, cmd.Env = &stderr, append(os.Environ(), "HF_HUB_OFFLINE=1")
		out, err := cmd.Output()
		require.NoError(t, err, stderr.String())
		return string(out)
	}
}

func TestTensorBoardReadsTheLogOfAResumedRun(t *testing.T) {
	python := pythonWith(t, "LOCKSTEP_TEST_TENSORBOARD_PYTHON", "tensorboard")
	log, state := t.TempDir(), t.TempDir()
	line := trainOnCPU + " --data random --log-dir " + log
	first := jsonLines(t, line+" --steps 1 --checkpoint", state)
	jsonLines(t, line+" --steps 3") // This stands for the steps that a killed run took after its checkpoint.
	steps := append(first, jsonLines(t, line+" --steps 2 --checkpoint", state)...)
	t.Chdir(log)
	var losses []any
	require.NoError(t, json.Unmarshal([]byte(python(`
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
print([event.value for event in EventAccumulator(".").Reload().Scalars("train/loss")])`)), &losses))
	require.Equal(t, []any{steps[0]["loss"], steps[1]["loss"]}, losses)
}

func TestTheManualGoesFromChatsToGenerate(t *testing.T) {
	python := pythonWith(t, "LOCKSTEP_TEST_PYTHON", "transformers")
	manual, err := os.ReadFile("../../docs/fine-tuning.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(string(manual), 3)
	folder := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(folder, "base"), os.DirFS(models+"llama3-tied")))
	t.Chdir(folder)
	const chat = `{"messages": [{"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "Air scatters it"}]}`
	require.NoError(t, os.WriteFile("chats.jsonl", []byte(chat+"\n"), 0o600))
	python(`
import tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(
    {word: i for i, word in enumerate("? user assistant Why is the sky blue Air scatters it".split())}, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained("base")
` + blocks[0][1])
	line := strings.NewReplacer("lockstep ", "", "\\\n", "").Replace(blocks[1][1])
	jsonLines(t, line+" --device cpu --batch 1 --seq 16 --epochs 40 --lr 0.01")
	require.Contains(t, python(blocks[2][1]), "assistant Air scatters it")
}

func TestAnExportSparesTheBaseThatItsCheckpointNeeds(t *testing.T) {
	base := t.TempDir()
	require.NoError(t, os.CopyFS(base, os.DirFS(models+"llama3-tied")))
	line := fmt.Sprintf("%s --model %s --export %[2]s --checkpoint %s ", tuneOnCPU, base, t.TempDir())
	for _, flags := range []string{"--lora 2 --merge", "--freeze embed --export-dtype bf16"} {
		o := invoke(t, line+flags+" --steps 1")
		require.Equal(t, 2, o.status, flags)
		require.Contains(t, o.stderr, "--checkpoint needs them")
	}
	// An export in f32 leaves frozen weights as they were.
	require.Len(t, jsonLines(t, line+"--freeze embed --steps 1"), 1)
	require.Len(t, jsonLines(t, line+"--freeze embed --steps 2"), 1)
}

func TestEpochsEndWithTheDataAfterAResumeWithAnotherBatch(t *testing.T) {
	examples := examplesOf(t, 5, 6, 7, 8, 5, 6, 7, 8) // Each takes a row.
	for _, data := range []string{examples, fileHolding(t, "a.txt", strings.Repeat("12345678", 8))} {
		// Six of the sixteen rows come before the checkpoint.
		for _, c := range []struct{ before, after, left int }{{1, 2, 5}, {2, 1, 10}, {2, 2, 5}} {
			line := fmt.Sprintf("%s --seq 8 --shuffle --data %s --checkpoint %s --batch ", tuneOnCPU, data, t.TempDir())
			jsonLines(t, fmt.Sprint(line, c.before, " --steps ", 6/c.before))
			resumed := fmt.Sprint(line, c.after, " --epochs 2 --lr-schedule linear")
			steps := jsonLines(t, resumed)
			require.Len(t, steps, c.left, "%s %v", data, c)
			require.InEpsilon(t, 0.001/float64(6/c.before+c.left), steps[c.left-1]["lr"], 1e-9)
			require.Contains(t, invoke(t, resumed).stderr, "No step is left of --epochs 2")
		}
	}
}
