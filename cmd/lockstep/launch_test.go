//go:build linux

package main

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func supervising(t *testing.T, flags string, program ...string) []string {
	return slices.Concat([]string{self(t), "run"}, strings.Fields(flags), []string{"--"}, program)
}

// notingPID runs a program that first leaves its process id in a file named for its rank.
func notingPID(folder string, program ...string) []string {
	return append([]string{"sh", "-c", `echo $$ >"$0/$RANK"; exec "$@"`, folder}, program...)
}

func pidIn(path string) int {
	data, _ := os.ReadFile(path)
	pid, _ := strconv.Atoi(strings.TrimSpace(string(data)))
	return pid
}

func gone(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err != nil || strings.Contains(string(stat), ") Z ")
}

func TestRunLabelsOutput(t *testing.T) {
	t.Parallel()
	job := spawn(t, supervising(t, "-n 2", "sh", "-c", `echo $LOCAL_RANK of $WORLD_SIZE at $MASTER_ADDR; printf ${#LOCKSTEP_TOKEN} >&2`))
	job.exits(0)
	require.ElementsMatch(t, []string{"0 of 2 at 127.0.0.1\n", "[rank 1] 1 of 2 at 127.0.0.1\n"}, slices.Collect(strings.Lines(job.stdout())))
	require.ElementsMatch(t, []string{"[rank 0] 26\n", "[rank 1] 26\n"}, slices.Collect(strings.Lines(job.stderr())))
}

func TestRunLeavesNoOrphan(t *testing.T) {
	for name, sig := range map[string]syscall.Signal{"a rank fails": 0, "terminated": syscall.SIGTERM, "killed": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			folder := t.TempDir()
			program := notingPID(folder, "sleep", "100")
			if sig != syscall.SIGKILL { // what a rank has started goes too
				program = []string{"sh", "-c", `sleep 100 & echo $! >"$0/$RANK"; wait $!; echo the reason >&2; exit 7`, folder}
			}
			job := spawn(t, supervising(t, "-n 2", program...))
			var pids [2]int
			job.await(func() bool {
				pids = [2]int{pidIn(folder + "/0"), pidIn(folder + "/1")}
				return pids[0] > 0 && pids[1] > 0
			})
			if sig == 0 {
				require.NoError(t, syscall.Kill(pids[1], syscall.SIGKILL))
				require.Equal(t, "lockstep: rank 1 exited with status 7: the reason", job.blames(1))
			} else {
				job.signal(sig)
			}
			require.Eventually(t, func() bool { return !job.running() && gone(pids[0]) && gone(pids[1]) }, patience, patience/1000)
		})
	}
}

func TestRunRestartsALostRankFromTheCheckpoint(t *testing.T) {
	t.Parallel()
	pids := t.TempDir()
	training := smallTraining(t, "--mesh fsdp=2 --checkpoint-every 1 --checkpoint "+t.TempDir()+endless)
	job := spawn(t, supervising(t, "-n 2 --restarts 1", notingPID(pids, training...)...))
	job.awaitSteps(3)
	require.NoError(t, syscall.Kill(pidIn(pids+"/1"), syscall.SIGKILL))
	job.await(func() bool { return strings.Contains(job.stderr(), "Resuming at step") })
	job.awaitSteps(len(job.steps()) + 2)
	job.signal(syscall.SIGTERM)
	steps := job.finished()
	require.Contains(t, job.stderr(), "restart 1 of 1, after: rank 1 was ended by signal 9")
	// The steps whose save had not ended are repeated.
	slices.SortStableFunc(steps, func(a, b stepLine) int { return cmp.Compare(a.Step, b.Step) })
	steps = slices.Compact(steps)
	require.Equal(t, spawn(t, smallTraining(t, fmt.Sprint("--mesh fsdp=2 --steps ", len(steps)))).finished(), steps)
}

func TestRunNamesAndEndsAFrozenRank(t *testing.T) {
	t.Parallel()
	pids := t.TempDir()
	job := spawn(t, supervising(t, "-n 2", notingPID(pids, smallTraining(t, "--mesh dp=2 --timeout 3s"+endless)...)...))
	job.awaitSteps(1)
	require.NoError(t, syscall.Kill(pidIn(pids+"/0"), syscall.SIGSTOP))
	require.Contains(t, job.blames(0), "frozen")
	require.Equal(t, 1, strings.Count(job.stderr(), "frozen"))
	require.True(t, gone(pidIn(pids+"/0")))
}

func TestRunReportsAnErrorOnceAndDoesNotRepeatIt(t *testing.T) {
	for script, want := range map[string]struct {
		status int
		cause  string
	}{
		`[ $RANK = 1 ] && exec "$@" --data absent.txt; exec "$@"`: {exitBadInput, "absent.txt"},
		`[ $RANK = 1 ] && exec "$@" --seed 5; exec "$@"`:          {exitFailed, "--seed 5"},
	} {
		t.Run(want.cause, func(t *testing.T) {
			t.Parallel()
			program := append([]string{"sh", "-c", script, "sh"}, smallTraining(t, "--mesh dp=4 --steps 1")...)
			job := spawn(t, supervising(t, "-n 4 --restarts 3", program...))
			require.Regexp(t, "^lockstep: rank 1 .*"+want.cause, job.exits(want.status))
			require.Equal(t, 1, strings.Count(job.stderr(), want.cause), job.stderr())
		})
	}
}

func TestRunRefusesBadFlags(t *testing.T) {
	for _, line := range []string{
		"run -n 1", "run -n 0 true", "run -n 1 no-such-program", "run -n 1 --restarts -1 true", "run -n 1 --nodes 2 --master a true",
		"run -n 1 --nodes 2 --node-rank 2 --master a true", "run -n 1 --nodes 2 --node-rank 1 true", "run -n 1 --master a:b true",
	} {
		require.Equal(t, exitBadInput, invoke(t, line).status, line)
	}
}

func TestEveryLauncherGivesTheSameSteps(t *testing.T) {
	t.Parallel()
	const job = "--mesh fsdp=2,tp=2 --steps 2"
	want := spawn(t, smallTraining(t, job)).finished()
	require.Len(t, want, 2)
	launchers := map[string]func(t *testing.T, node int, port string) *child{
		"run": func(t *testing.T, node int, port string) *child {
			return spawn(t, supervising(t, fmt.Sprint("-n 2 --nodes 2 --master 127.0.0.1:", port, " --node-rank ", node), smallTraining(t, job)...))
		},
		"Kubeflow": func(t *testing.T, node int, port string) *child {
			return spawn(t, smallTraining(t, job), "PET_NNODES=2", fmt.Sprint("PET_NODE_RANK=", node), "PET_NPROC_PER_NODE=auto",
				"PET_MASTER_ADDR=127.0.0.1", "PET_MASTER_PORT="+port)
		},
		"PyTorchJob": func(t *testing.T, node int, port string) *child {
			return spawn(t, smallTraining(t, job), "KUBERNETES_SERVICE_HOST=unused", "WORLD_SIZE=2", fmt.Sprint("RANK=", node),
				"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+port)
		},
		"srun": func(t *testing.T, node int, port string) *child {
			return spawn(t, supervising(t, "-n 2", smallTraining(t, job)...), "SLURM_STEP_NUM_TASKS=2", fmt.Sprint("SLURM_PROCID=", node),
				"SLURM_STEP_NODELIST=127.0.0.[1-2]", "MASTER_PORT="+port)
		},
	}
	for name, start := range launchers {
		t.Run(name, func(t *testing.T) {
			port := freePort(t)
			second, first := start(t, 1, port), start(t, 0, port)
			require.Equal(t, want, first.finished())
			second.exits(0)
		})
	}
	for tool, flags := range map[string]string{
		"torchrun": "--nproc-per-node 4 --no-python --master-addr 127.0.0.1 --master-port " + freePort(t),
		"mpirun":   "--allow-run-as-root --oversubscribe -n 4",
	} {
		t.Run(tool, func(t *testing.T) {
			if _, err := exec.LookPath(tool); err != nil {
				t.Skip("needs", tool)
			}
			require.Equal(t, want, spawn(t, slices.Concat([]string{tool}, strings.Fields(flags), smallTraining(t, job))).finished())
		})
	}
}

func TestACutLinkFailsBothSidesLongBeforeTheTimeout(t *testing.T) {
	t.Parallel()
	ip := func(format string, args ...any) error {
		if output, err := exec.Command("ip", strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	}
	var spaces [2]string
	for i := range spaces {
		spaces[i] = fmt.Sprintf("lockstep-test-%d-%d", os.Getpid(), i)
		if err := ip("netns add %s", spaces[i]); err != nil {
			t.Skip("needs network namespaces:", err)
		}
		t.Cleanup(func() { require.NoError(t, ip("netns delete %s", spaces[i])) })
	}
	require.NoError(t, ip("-n %s link add wire type veth peer name wire netns %s", spaces[0], spaces[1]))
	var nodes [2]*child
	for i, space := range spaces {
		require.NoError(t, ip("-n %s address add 192.0.2.%d/24 dev wire", space, i+1))
		require.NoError(t, ip("-n %s link set wire up", space))
		require.NoError(t, ip("-n %s link set lo up", space))
		node := supervising(t, fmt.Sprint("-n 2 --nodes 2 --master 192.0.2.1 --node-rank ", i),
			smallTraining(t, "--mesh fsdp=2,tp=2"+endless)...)
		nodes[i] = spawn(t, append([]string{"ip", "netns", "exec", space}, node...), "LOCKSTEP_TOKEN=shared")
	}
	nodes[0].awaitSteps(2)
	require.NoError(t, ip("-n %s link set wire down", spaces[1]))
	require.Regexp(t, "^lockstep: rank [23] .*cannot be reached", nodes[0].exits(exitFailed))
	require.Regexp(t, "cannot be reached", nodes[1].blames(0))
}
