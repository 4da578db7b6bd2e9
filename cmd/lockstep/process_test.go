//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// roleVariable makes the test binary play the command, or a user's program.
const roleVariable = "LOCKSTEP_TEST_ROLE"

func init() {
	switch os.Getenv(roleVariable) {
	case "command":
		main()
	case "nan":
		os.Exit(trainWithNaN())
	}
}

// patience is far more than anything takes, and only keeps a broken test from hanging.
const patience = 35 * time.Second

const smallConfig = `{"model_type": "llama", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
	"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 50, "max_position_embeddings": 16}`

// smallTraining is a command line that lacks only --steps. Later flags override its own.
func smallTraining(t *testing.T, more string) []string {
	config := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(config, []byte(smallConfig), 0o600))
	return append([]string{self(t), "train", "--model", config},
		strings.Fields("--json --device cpu --dtype f32 --batch 4 --seq 8 --data random --lr 0.01 "+more)...)
}

func self(t *testing.T) string {
	path, err := os.Executable()
	require.NoError(t, err)
	return path
}

// A child is a real process, which ends with its test.
type child struct {
	*exec.Cmd
	t    *testing.T
	dir  string
	done chan struct{}
}

func spawn(t *testing.T, argv []string, variables ...string) *child {
	c := &child{Cmd: exec.Command(argv[0], argv[1:]...), t: t, dir: t.TempDir(), done: make(chan struct{})}
	c.Env = slices.Concat(os.Environ(), []string{roleVariable + "=command", "GORACE=atexit_sleep_ms=0"}, variables)
	create := func(name string) *os.File {
		file, err := os.Create(filepath.Join(c.dir, name))
		require.NoError(t, err)
		t.Cleanup(func() { file.Close() })
		return file
	}
	c.Stdout, c.Stderr, c.SysProcAttr = create("stdout"), create("stderr"), &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, c.Start())
	go func() {
		defer close(c.done)
		_ = c.Wait()
	}()
	t.Cleanup(func() {
		if c.running() {
			_ = syscall.Kill(-c.Process.Pid, syscall.SIGKILL)
		}
		<-c.done
	})
	return c
}

func (c *child) running() bool {
	select {
	case <-c.done:
		return false
	default:
		return true
	}
}

func (c *child) read(name string) string {
	data, _ := os.ReadFile(filepath.Join(c.dir, name))
	return string(data)
}

func (c *child) stdout() string { return c.read("stdout") }
func (c *child) stderr() string { return c.read("stderr") }

func (c *child) signal(sig syscall.Signal) { require.NoError(c.t, c.Process.Signal(sig)) }

// await fails the test if the process ends before the condition holds.
func (c *child) await(condition func() bool) {
	c.t.Helper()
	for start := time.Now(); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(c.t, c.running() && time.Since(start) < patience || condition(), "waited in vain:\n%s", c.stderr())
	}
}

// exits returns the last line on standard error.
func (c *child) exits(status int) string {
	c.t.Helper()
	c.await(func() bool { return !c.running() })
	said := strings.TrimSpace(c.stderr())
	require.Equal(c.t, status, c.ProcessState.ExitCode(), said)
	require.NotContains(c.t, said, "goroutine ")
	return said[strings.LastIndex(said, "\n")+1:]
}

// blames checks that the process fails, and names the culprit first.
func (c *child) blames(culprit int) string {
	c.t.Helper()
	last := c.exits(exitFailed)
	require.Equal(c.t, fmt.Sprint("rank ", culprit), regexp.MustCompile(`rank \d+`).FindString(last), last)
	return last
}

type stepLine struct {
	Step int64
	Loss float64
}

func (c *child) steps() (steps []stepLine) {
	for line := range strings.Lines(c.stdout()) {
		var step stepLine
		if json.Unmarshal([]byte(line), &step) == nil {
			steps = append(steps, step)
		}
	}
	return steps
}

func (c *child) awaitSteps(count int) {
	c.t.Helper()
	c.await(func() bool { return len(c.steps()) >= count })
}

func (c *child) finished() []stepLine {
	c.t.Helper()
	c.exits(0)
	return c.steps()
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func rankVariables(rank, size int, port string) []string {
	return []string{fmt.Sprint("RANK=", rank), fmt.Sprint("LOCAL_RANK=", rank), fmt.Sprint("WORLD_SIZE=", size),
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + port}
}

// spawnRanks starts a process for each command line, the last rank first.
func spawnRanks(t *testing.T, argvs [][]string, variables ...string) (ranks []*child, port string) {
	ranks, port = make([]*child, len(argvs)), freePort(t)
	for rank, argv := range slices.Backward(argvs) {
		ranks[rank] = spawn(t, argv, append(rankVariables(rank, len(argvs), port), variables...)...)
	}
	return ranks, port
}

func alike(ranks int, argv []string) [][]string { return slices.Repeat([][]string{argv}, ranks) }

func requireSameLosses(t *testing.T, want, got []stepLine, tolerance float64) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		require.Equal(t, want[i].Step, got[i].Step)
		require.InDelta(t, want[i].Loss, got[i].Loss, tolerance, "step %d", want[i].Step)
	}
}
