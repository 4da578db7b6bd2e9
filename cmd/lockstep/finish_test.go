//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/nn"
)

// tokensInStep is the batch of smallTraining.
const tokensInStep = 4 * 8

// kept is where a test's job leaves its work.
type kept struct{ state, export string }

func newKept(t *testing.T) kept { return kept{t.TempDir(), t.TempDir()} }

func (k kept) flags() string { return " --checkpoint " + k.state + " --export " + k.export }

func (k kept) steps(t *testing.T) (steps []int) {
	names, err := fs.Glob(os.DirFS(k.state), "step-*")
	require.NoError(t, err)
	for _, name := range names {
		var step int
		_, err := fmt.Sscanf(name, "step-%d", &step)
		require.NoError(t, err)
		steps = append(steps, step)
	}
	return steps
}

func (k kept) weights() string { return filepath.Join(k.export, "model.safetensors") }

// requireWork checks that the checkpoint and the export are those of an unbroken run of as many steps.
func (k kept) requireWork(t *testing.T, flags string) (step int) {
	t.Helper()
	require.Len(t, k.steps(t), 1)
	step, unbroken := k.steps(t)[0], newKept(t)
	spawn(t, smallTraining(t, fmt.Sprint(flags, " --steps ", step, " --export ", unbroken.export))).exits(0)
	require.True(t, contentOf(t, unbroken.weights()) == contentOf(t, k.weights()), "the export is not of step %d", step)
	return step
}

// tokenFile has the id 1 for so many steps, apart from some positions.
func tokenFile(t *testing.T, steps int, others map[int]uint16) string {
	data := bytes.Repeat([]byte{1, 0}, steps*tokensInStep+1)
	for position, id := range others {
		binary.LittleEndian.PutUint16(data[2*position:], id)
	}
	return fileHolding(t, "tokens.bin", string(data))
}

// pastTheScan makes a file too large to be checked when it is opened.
func pastTheScan(t *testing.T, path string) string {
	require.NoError(t, os.Truncate(path, 300<<20))
	return path
}

// writingTo runs a command with its output, and its messages too if both is set, in a file.
func writingTo(path string, both bool, argv []string) []string {
	script := `exec "$@" >"$0"`
	if both {
		script += " 2>&1"
	}
	return append([]string{"sh", "-c", script, path}, argv...)
}

// pipeOf returns a named pipe and its only reader.
func pipeOf(t *testing.T) (string, *os.File) {
	path := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	reader, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { reader.Close() })
	require.NoError(t, reader.SetReadDeadline(time.Now().Add(patience)))
	return path, reader
}

func awaitText(t *testing.T, reader *os.File, text string) {
	for seen, buffer := "", make([]byte, 4096); !strings.Contains(seen, text); {
		n, err := reader.Read(buffer)
		require.NoError(t, err, seen)
		seen += string(buffer[:n])
	}
}

// eachLaunch runs a test on two ranks in one process, and on two processes under lockstep run.
func eachLaunch(t *testing.T, test func(t *testing.T, training func(more string) []string)) {
	t.Parallel()
	t.Run("one process", func(t *testing.T) {
		test(t, func(more string) []string { return smallTraining(t, "--mesh dp=2 "+more) })
	})
	t.Run("launched", func(t *testing.T) {
		test(t, func(more string) []string { return supervising(t, "-n 2", smallTraining(t, "--mesh dp=2 "+more)...) })
	})
}

func TestASignalSavesThoughTheOutputsReaderHasGone(t *testing.T) {
	eachLaunch(t, func(t *testing.T, training func(string) []string) {
		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP} {
			k := newKept(t)
			pipe, reader := pipeOf(t)
			job := spawn(t, writingTo(pipe, true, training(endless+k.flags())))
			awaitText(t, reader, `"step":2`)
			job.signal(sig)
			reader.Close()
			job.await(func() bool { return !job.running() })
			require.GreaterOrEqual(t, k.requireWork(t, "--mesh dp=2"), 3, sig)
		}
	})
}

func TestASignalSavesThoughTheOutputIsStuck(t *testing.T) {
	t.Parallel()
	pipe, reader := pipeOf(t)
	k := newKept(t)
	job := spawn(t, writingTo(pipe, true, smallTraining(t, endless+k.flags())))
	awaitText(t, reader, `"step":0`)
	require.NoError(t, reader.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
	_, err := reader.Write(make([]byte, 1<<21))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	job.signal(syscall.SIGTERM)
	job.exits(0)
	k.requireWork(t, "")
}

func TestASignalExportsWithoutACheckpoint(t *testing.T) {
	t.Parallel()
	k := newKept(t)
	job := spawn(t, smallTraining(t, endless+" --export "+k.export))
	job.awaitSteps(1)
	job.signal(syscall.SIGTERM)
	require.Contains(t, job.exits(exitFailed), "no --checkpoint")
	require.FileExists(t, k.weights())
}

func TestAClosedOrFullOutputEndsTheRunAfterSaving(t *testing.T) {
	eachLaunch(t, func(t *testing.T, training func(string) []string) {
		k := newKept(t)
		require.Contains(t, spawn(t, writingTo("/dev/full", false, training(endless+k.flags()))).exits(exitFailed), "no space left")
		require.Positive(t, k.requireWork(t, "--mesh dp=2"))

		k = newKept(t)
		pipe, reader := pipeOf(t)
		job := spawn(t, writingTo(pipe, false, training(endless+k.flags())))
		awaitText(t, reader, `"step":0`)
		reader.Close()
		require.Contains(t, job.exits(exitFailed), "broken pipe")
		require.Positive(t, k.requireWork(t, "--mesh dp=2"))
	})
}

func TestABadIDEndsTheRunAfterSaving(t *testing.T) {
	eachLaunch(t, func(t *testing.T, training func(string) []string) {
		k, data := newKept(t), " --data "+pastTheScan(t, tokenFile(t, 9, map[int]uint16{3*tokensInStep + 5: 60000}))
		require.Contains(t, spawn(t, training("--steps 9"+data+k.flags())).exits(exitBadInput), "token id 60000")
		require.Equal(t, 3, k.requireWork(t, "--mesh dp=2"+data))
	})
}

func TestEachProcessReadsOnlyItsOwnRows(t *testing.T) {
	t.Parallel()
	for _, data := range []string{"--data random", "--shuffle --data " + examplesOf(t, 3, 8, 5, 2, 7, 4, 6, 8, 3, 5, 7, 7, 2)} {
		flags := "--mesh pp=2,dp=2 --model tiny --micro-batch 1 --steps 3 " + data
		job, _ := spawnRanks(t, alike(4, smallTraining(t, flags)))
		require.Equal(t, spawn(t, smallTraining(t, flags)).finished(), job[0].finished())
	}

	// Only rank 1 meets an id in the last row of a batch.
	k, data := newKept(t), " --data "+pastTheScan(t, tokenFile(t, 9, map[int]uint16{3*tokensInStep - 3: 60000}))
	job, _ := spawnRanks(t, alike(2, smallTraining(t, "--mesh dp=2 --steps 9"+data+k.flags())))
	require.Contains(t, job[0].blames(1), "token id 60000")
	job[1].exits(exitBadInput)
	require.Equal(t, 2, k.requireWork(t, "--mesh dp=2"+data))
}

func TestABadIDInTheValidationIsFoundAtTheStart(t *testing.T) {
	t.Parallel()
	held := pastTheScan(t, tokenFile(t, 9, map[int]uint16{3 * tokensInStep: 60000}))
	job := spawn(t, smallTraining(t, "--steps 2 --val-data "+held))
	require.Regexp(t, "--val-data.*token id 60000", job.exits(exitBadInput))
	require.Empty(t, job.steps())
}

func TestAFileThatOneRankLosesEndsTheRunAfterSaving(t *testing.T) {
	for flag, mesh := range map[string]string{"--data": "--mesh fsdp=2", "--val-every 1 --val-steps 2 --val-data": "--mesh pp=2 --model tiny"} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			k, files := newKept(t), []string{tokenFile(t, 500, nil), tokenFile(t, 500, nil)}
			training := func(file string) []string { return smallTraining(t, mesh+endless+k.flags()+" "+flag+" "+file) }
			job, _ := spawnRanks(t, [][]string{training(files[0]), training(files[1])})
			job[0].awaitSteps(2)
			require.NoError(t, os.Truncate(files[1], 0))
			require.Contains(t, job[0].blames(1), files[1])
			job[1].exits(exitBadInput)
			require.Equal(t, len(job[0].steps()), k.requireWork(t, mesh+" "+flag+" "+files[0]))
		})
	}
}

func TestADivergedRunLeavesTheLastGoodCheckpoint(t *testing.T) {
	eachLaunch(t, func(t *testing.T, training func(string) []string) {
		k := newKept(t)
		spawn(t, training("--steps 4"+k.flags())).exits(0)
		// Step 4 has a finite loss, and its update ruins the weights.
		for flags, steps := range map[string]int{
			endless + " --checkpoint-every 1 --max-skipped 3": 4, "--steps 5": 1, "--steps 9 --max-skipped 0": 5,
		} {
			job := spawn(t, training(flags+" --lr 1e30"+k.flags()))
			require.Contains(t, job.exits(exitFailed), "not finite")
			require.Len(t, job.steps(), steps)
		}
		require.Equal(t, 4, k.requireWork(t, "--mesh dp=2"))
	})
}

// modelWithABadToken is smallConfig with weights that give NaN for one token, and only for that one.
func modelWithABadToken(t *testing.T, token int) string {
	folder := t.TempDir()
	spawn(t, smallTraining(t, "--steps 0 --export "+folder)).exits(0)
	model, err := nn.Open(folder)
	require.NoError(t, err)
	weights, err := model.OpenWeights()
	require.NoError(t, err)
	defer weights.Close()
	loaded := map[string]*tensor.Dense{}
	require.NoError(t, weights.Load(func(name string, x tensor.Tensor) error {
		loaded[name] = x.(*tensor.Dense)
		return nil
	}))
	require.NoError(t, loaded["model.embed_tokens.weight"].SetAt(float32(math.NaN()), token, 0))
	require.NoError(t, model.Export(folder, func(name string) (*tensor.Dense, error) { return loaded[name], nil }))
	return folder
}

func TestBadBatchesDoNotCostAHealthyModel(t *testing.T) {
	t.Parallel()
	const bad = 49
	job := "--model " + modelWithABadToken(t, bad) + " --data " +
		tokenFile(t, 9, map[int]uint16{1*tokensInStep + 1: bad, 3*tokensInStep + 1: bad, 4*tokensInStep + 1: bad})
	k := newKept(t)
	spawn(t, smallTraining(t, job+" --max-skipped 2 --steps 4"+k.flags())).exits(0) // the last step is skipped
	require.Equal(t, []int{4}, k.steps(t))

	k = newKept(t)
	require.Contains(t, spawn(t, smallTraining(t, job+" --max-skipped 2 --steps 9"+k.flags())).exits(exitFailed), "from step 3")
	require.Equal(t, 5, k.requireWork(t, job))
}

func TestANaNInTheStoredWeightsIsNotBlamedOnTheRate(t *testing.T) {
	t.Parallel()
	const bad = 49
	job := "--steps 1 --model " + modelWithABadToken(t, bad) + " --data " + tokenFile(t, 2, map[int]uint16{1: bad})
	for _, flags := range []string{"", " --max-skipped 1"} {
		last := spawn(t, smallTraining(t, job+flags)).exits(exitFailed)
		require.Contains(t, last, "model.embed_tokens.weight holds NaN")
		require.NotContains(t, last, "--lr")
	}
}

// savingChangesNothing guards the step with no update that comes before each save, and the copy that is saved.
func savingChangesNothing(t *testing.T, flags string) {
	want := spawn(t, smallTraining(t, flags+" --steps 4")).finished()
	state := t.TempDir()
	saving := smallTraining(t, flags+" --steps 4 --checkpoint-every 1 --checkpoint-keep 4 --checkpoint "+state)
	got := spawn(t, saving).finished()
	requireSameLosses(t, want, got, 1e-5)

	// The save of step 1 was written while later steps changed the state.
	for step := 2; step <= 4; step++ {
		require.NoError(t, os.RemoveAll(filepath.Join(state, fmt.Sprintf("step-%09d", step))))
	}
	requireSameLosses(t, want, append(got[:1], spawn(t, saving).finished()...), 1e-5)
}

func TestSavingChangesNothing(t *testing.T) {
	t.Parallel()
	savingChangesNothing(t, "--optimizer sgd --warmup 3 --lr 1")
}

func TestGPUSavingChangesNothing(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU:", err)
	}
	for _, flags := range []string{"", "--share-gpu --mesh fsdp=2"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			savingChangesNothing(t, "--device cuda "+flags)
		})
	}
}

func TestNoDueSaveIsSkippedWhateverTheMemory(t *testing.T) {
	eachLaunch(t, func(t *testing.T, training func(string) []string) {
		for memory, said := range map[string]string{"": "in the background", "--checkpoint-memory 50KiB": "has room for 50", "--checkpoint-memory 0": ""} {
			k := newKept(t)
			job := spawn(t, training("--steps 4 --checkpoint-every 1 --checkpoint-keep 9 "+memory+k.flags()))
			job.exits(0)
			require.Contains(t, job.stderr(), said)
			require.Equal(t, []int{1, 2, 3, 4}, k.steps(t))
		}
	})
}

func TestCheckpointKeep(t *testing.T) {
	t.Parallel()
	k := newKept(t)
	spawn(t, smallTraining(t, "--steps 9 --checkpoint-every 2 --checkpoint-keep 3"+k.flags())).exits(0)
	require.Equal(t, []int{6, 8, 9}, k.steps(t))
	resumed := invoke(t, "", smallTraining(t, "--steps 10"+k.flags())[1:]...)
	require.Zero(t, resumed.status, resumed.stderr)
	require.Contains(t, resumed.stderr, "give --checkpoint-keep 3")
	require.Equal(t, 10, k.requireWork(t, ""))
}

func TestAnAdapterBesideTheWeightsIsNotIgnoredInSilence(t *testing.T) {
	const line = "train --device cpu --data random --batch 1 --seq 8 --steps 1"
	model := t.TempDir()
	require.Zero(t, invoke(t, line, "--model", "testdata/one-layer.json", "--export", model).status)
	require.NotContains(t, invoke(t, line, "--model", model).stderr, "adapter")
	require.NoError(t, os.WriteFile(filepath.Join(model, "adapter_config.json"), []byte("{}"), 0o600))
	require.Contains(t, invoke(t, line, "--model", model).stderr, "also holds an adapter")
}

func TestACheckpointFolderThatRanksDoNotShareIsRefusedAtTheStart(t *testing.T) {
	t.Parallel()
	argvs := alike(2, smallTraining(t, "--mesh dp=2 --batch 2 --steps 1 --checkpoint "+t.TempDir()))
	argvs[1] = slices.Concat(argvs[1], []string{"--checkpoint", t.TempDir()})
	job, _ := spawnRanks(t, argvs)
	require.Contains(t, job[0].blames(1), "must share the checkpoint folder")
	require.Empty(t, job[0].steps())
}

func TestASecondJobOnACheckpointFolderIsRefused(t *testing.T) {
	t.Parallel()
	state := " --checkpoint " + t.TempDir()
	first := spawn(t, smallTraining(t, endless+state))
	first.awaitSteps(1)
	second := spawn(t, smallTraining(t, "--steps 1"+state))
	require.Contains(t, second.exits(exitBadInput), "another job is using")
	require.Empty(t, second.steps())

	first.signal(syscall.SIGKILL)
	first.await(func() bool { return !first.running() })
	spawn(t, smallTraining(t, "--steps 1"+state)).exits(0)
}

func TestAnExportGoesAsideIfOtherWeightsArriveDuringTheRun(t *testing.T) {
	t.Parallel()
	k := newKept(t)
	job := spawn(t, smallTraining(t, endless+k.flags()))
	job.awaitSteps(1)
	require.NoError(t, os.WriteFile(k.weights(), []byte("a download"), 0o600))
	job.signal(syscall.SIGTERM)
	_, aside, _ := strings.Cut(job.exits(exitFailed), "The model is in ")
	require.FileExists(t, filepath.Join(strings.TrimSuffix(aside, " instead"), "model.safetensors"))
	require.Equal(t, "a download", contentOf(t, k.weights()))
}

func TestRanksCompareTheContentOfTheirInputs(t *testing.T) {
	t.Parallel()
	usual, other := tokenFile(t, 2, nil), tokenFile(t, 2, map[int]uint16{40: 2})
	model := modelWithABadToken(t, 49)
	for odd, cause := range map[string]string{
		"--data " + other: "has --data of 65 tokens whose ids", "--val-data " + other: "has --val-data of",
		"--model " + modelWithABadToken(t, 48): "has weights whose values", "--model " + model + "/config.json": "has weights drawn at random",
	} {
		argvs := alike(3, smallTraining(t, "--mesh dp=3 --batch 3 --steps 1 --model "+model+" --data "+usual+" --val-data "+usual))
		argvs[1] = slices.Concat(argvs[1], strings.Fields(odd))
		job, _ := spawnRanks(t, argvs)
		require.Contains(t, job[0].blames(1), cause)
		require.Empty(t, job[0].steps())
	}
}
