package nccl_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
	"github.com/lockstep-ml/lockstep/runtime/nccl"
)

const (
	rankVariable   = "LOCKSTEP_TEST_NCCL_RANK"
	folderVariable = "LOCKSTEP_TEST_NCCL_FOLDER"
)

// onRanks reruns the calling test in size processes, and calls body in each.
// Distinct host ids make NCCL accept them on one GPU.
func onRanks(t *testing.T, size int, body func(rank int)) {
	drivertest.Open(t)
	_, err := nccl.LibraryVersion()
	drivertest.RequireLibrary(t, err)
	if rank, err := strconv.Atoi(os.Getenv(rankVariable)); err == nil {
		body(rank)
		return
	}
	binary, err := os.Executable()
	require.NoError(t, err)
	folder := t.TempDir()
	var ranks sync.WaitGroup
	for rank := range size {
		log := filepath.Join(folder, fmt.Sprint("log", rank))
		command := exec.CommandContext(t.Context(), binary, "-test.run=^"+t.Name()+"$", "-test.v", "-test.timeout=40s")
		command.Env = append(os.Environ(),
			fmt.Sprint(rankVariable, "=", rank), folderVariable+"="+folder,
			fmt.Sprint("NCCL_HOSTID=rank", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1",
			"NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=COLL", "NCCL_DEBUG_FILE="+log)
		ranks.Go(func() {
			output, err := command.CombinedOutput()
			if assert.NoError(t, err, "rank %d:\n%s", rank, output) {
				assert.Contains(t, string(output), "--- PASS")
			}
		})
	}
	ranks.Wait()
}

func shareID(t *testing.T, rank int) nccl.UniqueID {
	path := filepath.Join(os.Getenv(folderVariable), "id")
	if rank == 0 {
		id, err := nccl.NewUniqueID()
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, id[:], 0o600))
	}
	for {
		if data, err := os.ReadFile(path); err == nil && len(data) == len(nccl.UniqueID{}) {
			return nccl.UniqueID(data)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func TestTwoRanks(t *testing.T) {
	onRanks(t, 2, func(rank int) {
		comm, err := nccl.Connect(t.Context(), shareID(t, rank), 2, rank)
		require.NoError(t, err)
		issued := checkOperations(t, comm, rank)
		require.NoError(t, comm.Err())
		require.NoError(t, comm.Close())
		require.ErrorIs(t, comm.Err(), nccl.ErrClosed)

		log, err := os.ReadFile(os.Getenv("NCCL_DEBUG_FILE"))
		require.NoError(t, err)
		logged := map[string]bool{}
		for _, match := range regexp.MustCompile(`(\w+): opCount .* stream (\S+)`).FindAllStringSubmatch(string(log), -1) {
			logged[match[1]+" "+match[2]] = true
		}
		require.Equal(t, issued, logged, "operations and their streams in:\n%s", log)
	})
}

// checkOperations gives each operation a stream of its own, and returns the
// pairs of name and stream that NCCL should have logged.
func checkOperations(t *testing.T, comm *nccl.Comm, rank int) map[string]bool {
	input := [][]float64{{1, 2, 7, 4}, {5, 6, 3, 8}}
	issued := map[string]bool{}
	check := func(format drivertest.Format, want []float64, run func(s nccl.Stream, send, recv uintptr) error, names ...string) {
		gpu := drivertest.Open(t)
		send, recv := gpu.Upload(format, input[rank]), gpu.Upload(format, make([]float64, 4))
		require.NoError(t, run(nccl.Stream(gpu.Stream), send, recv), names)
		assert.Equal(t, want, gpu.Download(format, recv, 4), names)
		for _, name := range names {
			issued[fmt.Sprintf("%s %#x", name, gpu.Stream)] = true
		}
	}
	f32, sum := drivertest.Float32, []float64{6, 8, 10, 12}

	for _, c := range []struct {
		dataType nccl.DataType
		format   drivertest.Format
		op       nccl.Op
		want     []float64
	}{
		{nccl.Uint8, drivertest.Uint8, nccl.Max, []float64{5, 6, 7, 8}},
		{nccl.Int32, drivertest.Int32, nccl.Min, []float64{1, 2, 3, 4}},
		{nccl.Int64, drivertest.Int64, nccl.Prod, []float64{5, 12, 21, 32}},
		{nccl.Float16, drivertest.Float16, nccl.Sum, sum},
		{nccl.BFloat16, drivertest.BFloat16, nccl.Sum, sum},
		{nccl.Float32, f32, nccl.Sum, sum},
		{nccl.Float64, drivertest.Float64, nccl.Sum, sum},
	} {
		check(c.format, c.want, func(s nccl.Stream, send, recv uintptr) error {
			return comm.AllReduce(s, send, recv, 4, c.dataType, c.op)
		}, "AllReduce")
	}
	check(f32, []float64{1, 2, 5, 6}, func(s nccl.Stream, send, recv uintptr) error {
		return comm.AllGather(s, send, recv, 2, nccl.Float32)
	}, "AllGather")
	check(f32, [][]float64{{6, 8, 0, 0}, {10, 12, 0, 0}}[rank], func(s nccl.Stream, send, recv uintptr) error {
		return comm.ReduceScatter(s, send, recv, 2, nccl.Float32, nccl.Sum)
	}, "ReduceScatter")
	check(f32, input[1], func(s nccl.Stream, send, recv uintptr) error {
		return comm.Broadcast(s, send, recv, 4, nccl.Float32, 1)
	}, "Broadcast")
	check(f32, [][]float64{{0, 0, 0, 0}, sum}[rank], func(s nccl.Stream, send, recv uintptr) error {
		return comm.Reduce(s, send, recv, 4, nccl.Float32, nccl.Sum, 1)
	}, "Reduce")
	check(f32, [][]float64{{1, 2, 5, 6}, {7, 4, 3, 8}}[rank], func(s nccl.Stream, send, recv uintptr) error {
		return comm.Group(func() error { return comm.AllToAll(s, send, recv, 2, nccl.Float32) })
	}, "Send", "Recv")
	check(f32, [][]float64{{0, 0, 0, 0}, input[0]}[rank], func(s nccl.Stream, send, recv uintptr) error {
		if rank == 0 {
			return comm.Send(s, send, 4, nccl.Float32, 1)
		}
		return comm.Recv(s, recv, 4, nccl.Float32, 0)
	}, []string{"Send", "Recv"}[rank])
	return issued
}

func TestConnectGivesUpOnAnAbsentPeer(t *testing.T) {
	onRanks(t, 1, func(rank int) {
		id := shareID(t, rank)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := nccl.Connect(ctx, id, 2, rank)
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}
