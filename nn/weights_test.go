package nn_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"weak"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

var references = []string{"testdata/gpt2", "testdata/llama3-tied"}

// reference is PyTorch's history for a model, on batches of 8 × 32, and the data.
func reference(t *testing.T, folder string) (want history, data *tokens.Data) {
	text, err := os.ReadFile(filepath.Join(folder, "expected.json"))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &want))
	data, err = tokens.Open(filepath.Join(folder, "tokens.bin"), int64(open(t, folder).Vocabulary()))
	require.NoError(t, err)
	t.Cleanup(func() { data.Close() })
	return want, data
}

func TestTrainingFollowsPyTorch(t *testing.T) {
	for _, folder := range references {
		for _, mesh := range []string{"", "fsdp=2,tp=2"} {
			t.Run(folder+" "+mesh, func(t *testing.T) {
				want, data := reference(t, folder)
				requireFollows(t, want, setup{mesh: mesh}.start(t, open(t, folder), 8, 32).train(data, 3), 1e-4)
			})
		}
	}
}

type stored struct {
	shape  []int64
	values []float32
}

func tensorsIn(t *testing.T, folder string) map[string]stored {
	files, err := safetensors.Open(folder)
	require.NoError(t, err)
	defer files.Close()
	all := map[string]stored{}
	for _, name := range files.Names() {
		shape, _ := files.Shape(name)
		values, err := files.Float32s(name)
		require.NoError(t, err)
		all[name] = stored{shape, values}
	}
	return all
}

func TestExportGivesBackWhatWasLoaded(t *testing.T) {
	for _, folder := range references {
		exported, model := t.TempDir(), open(t, folder)
		require.NoError(t, model.Export(exported, setup{mesh: "fsdp=3,tp=4"}.start(t, model, 3, 4).weight))
		require.Equal(t, tensorsIn(t, folder), tensorsIn(t, exported))
		want, data := reference(t, folder)
		requireFollows(t, want, setup{}.start(t, open(t, exported), 8, 32).train(data, 1), 1e-4)
	}
}

// saveSharded writes a model's folder with a file for each tensor, cut to bf16.
func saveSharded(t *testing.T, configFrom string, tensors map[string]stored) string {
	folder, index := t.TempDir(), map[string]string{}
	write := func(name string, data []byte, err error) {
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), data, 0o600))
	}
	for name, x := range tensors {
		index[name] = fmt.Sprintf("model-%05d-of-%05d.safetensors", len(index)+1, len(tensors))
		header, err := json.Marshal(config{name: config{"dtype": "BF16", "shape": x.shape, "data_offsets": []int{0, 2 * len(x.values)}}})
		data := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
		for _, value := range x.values {
			data = binary.LittleEndian.AppendUint16(data, uint16(math.Float32bits(value)>>16))
		}
		write(index[name], data, err)
	}
	text, err := json.Marshal(config{"weight_map": index})
	write("model.safetensors.index.json", text, err)
	text, err = os.ReadFile(filepath.Join(configFrom, "config.json"))
	write("config.json", text, err)
	return folder
}

func TestShardedBF16WeightsWithBareNames(t *testing.T) {
	for _, folder := range references {
		want, bare := tensorsIn(t, folder), map[string]stored{}
		for name, x := range want {
			for i, value := range x.values {
				x.values[i] = math.Float32frombits(math.Float32bits(value) &^ 0xffff)
			}
			bare[name[strings.Index(name, ".")+1:]] = x
		}
		model, exported := open(t, saveSharded(t, folder, bare)), t.TempDir()
		require.NoError(t, model.Export(exported, setup{mesh: "tp=2"}.start(t, model, 1, 4).weight))
		require.Equal(t, want, tensorsIn(t, exported))
	}
}

func TestWeightsThatDoNotMatchAreRefused(t *testing.T) {
	const folder, norm = "testdata/llama3-tied", "model.norm.weight"
	for want, spoil := range map[string]func(map[string]stored){
		"lack " + norm:          func(all map[string]stored) { delete(all, norm) },
		norm + " has shape [1]": func(all map[string]stored) { all[norm] = stored{[]int64{1}, []float32{1}} },
		"set tie_word_embeddings to false": func(all map[string]stored) {
			head := all["model.embed_tokens.weight"]
			head.values = slices.Clone(head.values)
			head.values[len(head.values)-1]++
			all["lm_head.weight"] = head
		},
		"hold extra.weight": func(all map[string]stored) { all["extra.weight"] = all[norm] },
	} {
		tensors := tensorsIn(t, folder)
		spoil(tensors)
		_, err := open(t, saveSharded(t, folder, tensors)).OpenWeights()
		require.ErrorContains(t, err, want)
	}
}

// loaded is the parameters that a folder's weights give.
func loaded(t *testing.T, folder string) map[string]any {
	weights, err := open(t, folder).OpenWeights()
	require.NoError(t, err)
	defer weights.Close()
	all := map[string]any{}
	require.NoError(t, weights.Load(func(name string, x tensor.Tensor) error {
		all[name] = x.Data()
		return nil
	}))
	return all
}

func TestTiedWeightsMayBeStoredUnderEitherName(t *testing.T) {
	for folder, embedding := range map[string]string{"testdata/gpt2": "transformer.wte.weight", "testdata/llama3-tied": "model.embed_tokens.weight"} {
		tensors := tensorsIn(t, folder)
		want := loaded(t, saveSharded(t, folder, tensors))
		tensors["lm_head.weight"] = tensors[embedding]
		require.Equal(t, want, loaded(t, saveSharded(t, folder, tensors)))
		delete(tensors, embedding)
		require.Equal(t, want, loaded(t, saveSharded(t, folder, tensors)))
	}
}

func TestFusedExpertsLoadAsSeparateOnesDo(t *testing.T) {
	for folder, stacks := range map[string]map[string][]string{
		"testdata/qwen3-moe":        {"gate_up_proj": {"gate_proj", "up_proj"}, "down_proj": {"down_proj"}},
		"testdata/mixtral-balanced": {"gate_up_proj": {"w1", "w3"}, "down_proj": {"w2"}},
	} {
		separate, fused := tensorsIn(t, folder), map[string]stored{}
		rename := strings.NewReplacer("block_sparse_moe", "mlp").Replace
		for name, x := range separate {
			if !strings.Contains(name, ".experts.") {
				fused[rename(name)] = x
			}
			mlp, isRouter := strings.CutSuffix(name, ".gate.weight")
			if !isRouter {
				continue
			}
			for stack, matrices := range stacks {
				var all stored
				for expert := range x.shape[0] {
					for _, matrix := range matrices {
						m := separate[fmt.Sprintf("%s.experts.%d.%s.weight", mlp, expert, matrix)]
						all = stored{[]int64{x.shape[0], int64(len(matrices)) * m.shape[0], m.shape[1]}, append(all.values, m.values...)}
					}
				}
				fused[rename(mlp)+".experts."+stack] = all
			}
		}
		require.Equal(t, loaded(t, saveSharded(t, folder, separate)), loaded(t, saveSharded(t, folder, fused)))
	}
}

func TestTheConfigMayNameItsWeights(t *testing.T) {
	const source, index = "testdata/llama3-tied", "model.safetensors.index.json"
	folder := saveSharded(t, source, tensorsIn(t, source))
	sharded := loaded(t, folder)
	require.NoError(t, os.Rename(filepath.Join(folder, index), filepath.Join(folder, "other.safetensors.index.json")))
	require.NoError(t, os.CopyFS(filepath.Join(folder, "whole"), os.DirFS(source)))
	text, err := os.ReadFile(filepath.Join(source, "config.json"))
	require.NoError(t, err)
	name := func(file string) {
		named := fmt.Appendf(nil, `{"transformers_weights": %q, %s`, file, text[1:])
		require.NoError(t, os.WriteFile(filepath.Join(folder, "config.json"), named, 0o600))
	}
	for file, want := range map[string]string{"missing.safetensors": "missing.safetensors", "../model.safetensors": "not inside"} {
		name(file)
		_, err := open(t, folder).OpenWeights()
		require.ErrorContains(t, err, "transformers_weights")
		require.ErrorContains(t, err, want)
	}
	name("other.safetensors.index.json")
	require.Equal(t, sharded, loaded(t, folder))
	name("whole/model.safetensors")
	require.Equal(t, loaded(t, source), loaded(t, folder))
}

func TestExportLetsGoOfATensorBeforeItAsksForTheNext(t *testing.T) {
	model, err := nn.Open("testdata/llama3-tied")
	require.NoError(t, err)
	weights, err := model.OpenWeights()
	require.NoError(t, err)
	defer weights.Close()
	shapes := map[string]tensor.Shape{}
	require.NoError(t, weights.Load(func(name string, x tensor.Tensor) error {
		shapes[name] = x.Shape()
		return nil
	}))
	var previous weak.Pointer[float32]
	require.NoError(t, nn.Exporter{Model: model, BF16: true}.Write(t.TempDir(), func(name string) (*tensor.Dense, error) {
		runtime.GC()
		require.Nil(t, previous.Value(), name)
		values := make([]float32, shapes[name].TotalSize())
		previous = weak.Make(&values[0])
		return tensor.New(tensor.WithShape(shapes[name]...), tensor.WithBacking(values)), nil
	}))
}

func TestExportCopiesNamedChatTemplates(t *testing.T) {
	const name = "additional_chat_templates/tool_use.jinja"
	base, exported := t.TempDir(), t.TempDir()
	require.NoError(t, os.CopyFS(base, os.DirFS("testdata/llama3-tied")))
	require.NoError(t, os.CopyFS(base, fstest.MapFS{name: {Data: []byte("{{ tools }}")}}))
	model := open(t, base)
	require.NoError(t, model.Export(exported, setup{}.start(t, model, 1, 4).weight))
	got, err := os.ReadFile(filepath.Join(exported, name))
	require.NoError(t, err)
	require.Equal(t, "{{ tools }}", string(got))
}

func TestExportCopiesTheGenerationConfig(t *testing.T) {
	const name, settings = "generation_config.json", `{"eos_token_id": [2, 7]}`
	base, linked, blobs := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, os.CopyFS(base, os.DirFS("testdata/llama3-tied")))
	model := open(t, base)
	weight := setup{}.start(t, model, 1, 4).weight
	requireHolds := func(path, want string) {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, want, string(text))
	}
	for folder, blob := range map[string]string{base: settings, linked: "{}"} {
		path := filepath.Join(blobs, filepath.Base(folder))
		require.NoError(t, os.WriteFile(path, []byte(blob), 0o600))
		if err := os.Symlink(path, filepath.Join(folder, name)); err != nil {
			t.Skip("no symbolic links:", err)
		}
	}
	for _, folder := range []string{t.TempDir(), linked, base} {
		require.NoError(t, model.Export(folder, weight))
		requireHolds(filepath.Join(folder, name), settings)
		info, err := os.Lstat(filepath.Join(folder, name))
		require.NoError(t, err)
		require.Equal(t, folder != base, info.Mode().IsRegular())
	}
	requireHolds(filepath.Join(blobs, filepath.Base(linked)), "{}")
}

func TestPresetsCountTheirPublishedParameters(t *testing.T) {
	for name, want := range map[string]int64{"gpt2": 124_439_808, "llama-3.2-1b": 1_235_814_400, "llama-3.1-8b": 8_030_261_248} {
		count, err := open(t, name).Parameters()
		require.NoError(t, err)
		require.Equal(t, want, count, name)
	}
}
