//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

const endless = " --steps 1000000000"

// faults are what must hold on any device, given the flags that choose it.
func faults(t *testing.T, device, timeout string) {
	const ranks = 2
	training := func(t *testing.T, more string) []string { return smallTraining(t, device+" "+more) }
	mesh := fmt.Sprint("--mesh dp=", ranks)
	for _, victim := range []int{0, 1} {
		for _, how := range []struct {
			name, timeout, says string
			signal              syscall.Signal
		}{{"killed", "10m", "died", syscall.SIGKILL}, {"frozen", timeout, "frozen", syscall.SIGSTOP}} {
			t.Run(fmt.Sprint("rank ", victim, " ", how.name), func(t *testing.T) {
				t.Parallel()
				job, _ := spawnRanks(t, alike(ranks, training(t, mesh+endless+" --timeout "+how.timeout)))
				job[0].awaitSteps(2)
				job[victim].signal(how.signal)
				start := time.Now()
				for _, survivor := range slices.Delete(job, victim, victim+1) {
					last := survivor.blames(victim)
					require.Regexp(t, how.says+`.* in step \d+, .*all_reduce \(.*\.go:\d+\) among ranks`, last)
					t.Log("after", time.Since(start), last)
				}
			})
		}
	}
	t.Run("a held job tells where its ranks stand", func(t *testing.T) {
		t.Parallel()
		job, port := spawnRanks(t, alike(ranks, training(t, mesh+endless+" --timeout 0")))
		job[0].awaitSteps(2)
		job[1].signal(syscall.SIGSTOP)
		var stand []rankStatus
		job[0].await(func() bool {
			var out strings.Builder
			return run(t.Context(), []string{"status", "--json", "--master", "127.0.0.1:" + port}, &out, &out) == 0 &&
				json.Unmarshal([]byte(out.String()), &stand) == nil && strings.HasPrefix(stand[1].State, "silent")
		})
		require.Equal(t, "waiting", stand[0].State)
		require.Positive(t, stand[0].Step)
		require.Contains(t, stand[0].Last, "all_reduce")
		require.Contains(t, stand[0].Pending, "all_reduce")
		job[0].signal(syscall.SIGUSR1)
		job[0].await(func() bool { return strings.Contains(job[0].stderr(), "silent for") })

		job[1].signal(syscall.SIGCONT)
		job[0].awaitSteps(len(job[0].steps()) + 2)
	})
	t.Run("SIGTERM to one rank saves, and another mesh resumes", func(t *testing.T) {
		t.Parallel()
		state := " --checkpoint " + filepath.Join(t.TempDir(), "state")
		job, _ := spawnRanks(t, alike(ranks, training(t, "--mesh fsdp=2"+endless+state)))
		job[0].awaitSteps(2)
		job[1].signal(syscall.SIGTERM)
		job[1].exits(0)
		steps := job[0].finished()
		require.Contains(t, job[0].stderr(), fmt.Sprint("before step ", len(steps)))
		total := fmt.Sprint("--steps ", len(steps)+2)
		steps = append(steps, spawn(t, training(t, total+state)).finished()...)
		requireSameLosses(t, spawn(t, smallTraining(t, total)).finished(), steps, 2e-3)
	})
	t.Run("doctor checks a job", func(t *testing.T) {
		t.Parallel()
		doctor := spawn(t, append([]string{self(t)}, strings.Fields("run -n 2 -- "+self(t)+" doctor "+device)...))
		doctor.exits(0)
		require.Regexp(t, `ok +collectives .*right values.* 2 ranks`, doctor.stdout())
	})
}

func TestFaults(t *testing.T) {
	t.Parallel()
	faults(t, "--device cpu", "3s")
}

func TestGPUFaults(t *testing.T) {
	if _, _, err := lockstep.LocalHardware(); err != nil {
		t.Skip("needs a GPU:", err)
	}
	faults(t, "--device cuda --share-gpu", "6s") // so many processes are slow to start the driver
	t.Run("two ranks on one GPU", func(t *testing.T) {
		t.Parallel()
		visible := "0"
		if given := os.Getenv("CUDA_VISIBLE_DEVICES"); given != "" {
			visible, _, _ = strings.Cut(given, ",")
		}
		job, _ := spawnRanks(t, alike(2, smallTraining(t, "--device cuda --mesh dp=2 --steps 1")), "CUDA_VISIBLE_DEVICES="+visible)
		for _, rank := range job {
			require.Regexp(t, `rank 0 both use GPU 0 \(.*GPU-.*CUDA_VISIBLE_DEVICES is "`+visible, rank.blames(1))
		}
	})
	t.Run("doctor checks the machine", func(t *testing.T) {
		t.Parallel()
		doctor := spawn(t, []string{self(t), "doctor", "--device", "cuda"})
		doctor.exits(0)
		require.Regexp(t, `(?s)ok +driver +CUDA \d+.*libcuda.*ok +NCCL.*GPU 0.*right values on the GPU`, doctor.stdout())
		t.Log(doctor.stdout())
	})
}

func TestOneRankThatIsOutOfLineIsBlamedByAll(t *testing.T) {
	for _, c := range []struct {
		odd          int
		flags, cause string
		status       int // of the odd rank
	}{
		{0, "--steps 5", "has finished after 5 steps, but rank [12] has begun another", exitFailed},
		{2, "--steps 5", "has finished after 5 steps", exitFailed},
		{0, "--dtype bf16", "has --dtype bf16, but rank 1 has f32", exitFailed},
		{1, "--lr 0.5", "has --lr 0.5, but ranks 0,2 have 0.01", exitFailed},
		{1, "--data absent.txt", "absent.txt", exitBadInput},
		{0, "--mesh dp=2", "--mesh has 2 ranks, but the launcher started 3", exitBadInput},
	} {
		t.Run(fmt.Sprint("rank ", c.odd, " has ", c.flags), func(t *testing.T) {
			t.Parallel()
			const usual = "--mesh dp=3 --batch 6 --steps 6 "
			argvs := alike(3, smallTraining(t, usual))
			argvs[c.odd] = smallTraining(t, usual+c.flags)
			job, _ := spawnRanks(t, argvs)
			require.Regexp(t, fmt.Sprint("^lockstep: rank ", c.odd, " .*", c.cause), job[c.odd].exits(c.status))
			for _, other := range slices.Delete(job, c.odd, c.odd+1) {
				require.Regexp(t, c.cause, other.blames(c.odd))
			}
		})
	}
}

func TestARankThatHangsIsBlamedAndEnded(t *testing.T) {
	t.Parallel()
	// Nobody reads rank 0's output, so it comes to hang in a write while its heart still beats.
	fifo := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	pipe, err := os.OpenFile(fifo, os.O_RDWR, 0)
	require.NoError(t, err)
	defer pipe.Close()
	require.NoError(t, pipe.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	_, err = pipe.Write(make([]byte, 1<<21))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	training := smallTraining(t, "--mesh dp=2 --timeout 2s"+endless)
	job, _ := spawnRanks(t, [][]string{append([]string{"sh", "-c", `exec "$@" >"$0"`, fifo}, training...), training})
	require.Regexp(t, "fallen behind.* in step 0.*rank 1 was in step 1, at all_reduce", job[1].blames(0))
	job[0].blames(0)
}

func TestAFullDiskLeavesTheLastCheckpoint(t *testing.T) {
	t.Parallel()
	state := " --checkpoint " + filepath.Join(t.TempDir(), "state")
	steps := spawn(t, smallTraining(t, "--steps 2"+state)).finished()
	export := t.TempDir()
	training := smallTraining(t, "--mesh fsdp=2 --steps 3 --export "+export+state)
	job, _ := spawnRanks(t, [][]string{training, append([]string{"sh", "-c", `ulimit -f 16; exec "$@"`, "sh"}, training...)})
	require.Regexp(t, "saving step 3: .*file too large", job[0].blames(1))
	require.FileExists(t, filepath.Join(export, "model.safetensors"), "the work that could not be saved is exported")
	steps = append(steps, spawn(t, smallTraining(t, "--steps 4"+state)).finished()...)
	require.Equal(t, spawn(t, smallTraining(t, "--steps 4")).finished(), steps)
}

func TestAFullDiskInTheBackgroundSoonStopsEveryRank(t *testing.T) {
	t.Parallel()
	k := newKept(t)
	spawn(t, smallTraining(t, "--steps 2 --checkpoint "+k.state)).exits(0)
	training := smallTraining(t, "--mesh fsdp=2 --checkpoint-every 50"+endless+k.flags())
	job, _ := spawnRanks(t, [][]string{training, append([]string{"sh", "-c", `ulimit -f 16; exec "$@"`, "sh"}, training...)})
	require.Regexp(t, "saving step 50: .*file too large", job[0].blames(1))
	require.LessOrEqual(t, len(job[0].steps()), 98, "the next save is the latest that it can be noticed")
	require.Contains(t, job[0].stderr(), "is of step 2")
	require.Equal(t, []int{2}, k.steps(t))
	require.FileExists(t, k.weights())
}

func TestTrainKeepsOutOfOtherFolders(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	spawn(t, smallTraining(t, "--steps 1 --checkpoint "+filepath.Join(folder, "state"))).exits(0)
	otherHeads := filepath.Join(folder, "config.json")
	require.NoError(t, os.WriteFile(otherHeads, []byte(strings.ReplaceAll(smallConfig, `heads": 2`, `heads": 4`)), 0o600))
	for flags, cause := range map[string]string{
		"--checkpoint " + folder:                                        "holds config.json and no checkpoint",
		"--checkpoint " + folder + "/state --model tiny":                "another model",
		"--checkpoint " + folder + "/state --model " + otherHeads:       "another model.*2 heads.*4 heads",
		"--checkpoint " + folder + "/new --export " + folder + "/new/a": "inside",
		"--checkpoint-every 2":                                          "needs --checkpoint",
	} {
		refused := spawn(t, smallTraining(t, "--steps 2 "+flags))
		require.Regexp(t, cause, refused.exits(exitBadInput))
		require.Empty(t, refused.steps())
	}
}

func TestANaNInOneProcessMakesAllSkipTheUpdate(t *testing.T) {
	t.Parallel()
	job, _ := spawnRanks(t, alike(2, []string{self(t)}), roleVariable+"=nan")
	job[0].exits(0)
	job[1].exits(0)
	require.Equal(t, job[0].stdout(), job[1].stdout())
	require.NotContains(t, job[0].stdout(), "NaN")
	var before string
	lines := slices.Collect(strings.Lines(job[0].stdout()))
	require.Len(t, lines, 5)
	for step, line := range lines {
		skipped, weights, _ := strings.Cut(line, " ")
		require.Equal(t, fmt.Sprint(step == 3), skipped)
		require.Equal(t, step == 3, weights == before)
		before = weights
	}
}

// trainWithNaN is a user's program, whose rank 1 meets a NaN at step 3. It prints whether each step was
// skipped, and the weights after it.
func trainWithNaN() int {
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	ctx := context.Background()
	job, err := graph.Trace(graph.Mesh{{Name: "dp", Size: 2}}, func(b *graph.Builder) {
		net := nn.NewNet(b, nn.Recipe{})
		layer, x := net.Linear("layer", 1, 3, nn.LinearOptions{}), b.Input("x", graph.F32, []int{2, 1}, net.Batch())
		net.Train(1, func(graph.Value) graph.Value { return layer.Apply(x).SumSquares() })
	})
	must(err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	must(err)
	cluster, err := lockstep.Join(ctx, lockstep.ClusterOptions{})
	must(err)
	session, err := program.Open(ctx, lockstep.RunOptions{Backend: lockstep.Host, Cluster: cluster})
	must(err)
	must(errors.Join(session.SetFloat(nn.LearningRate, 0.01), session.SetFloat(nn.WeightDecay, 0), session.SetFloat(nn.Clip, 1)))
	get := func(name string) any {
		t, err := session.Get(name)
		must(err)
		data, err := t.Data()
		must(err)
		return data.Data()
	}
	for _, x := range []float64{1, 2, 3, math.NaN(), 4} {
		must(session.Set("x", tensor.New(tensor.WithShape(2, 1), tensor.WithBacking([]float64{1, x}))))
		must(session.Step(ctx))
		fmt.Println(get(nn.Skipped), get("layer.weight"))
	}
	must(errors.Join(session.Close(), cluster.Close()))
	return 0
}
