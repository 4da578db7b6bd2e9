package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// asMachine makes the test binary run the example.
const asMachine = "TWOMACHINES_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asMachine) != "" {
		main()
		return
	}
	m.Run()
}

func TestTwoProcessesTrainLikeOne(t *testing.T) {
	want, err := train(t.Context(), nil)
	require.NoError(t, err)
	self, err := os.Executable()
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	port := listener.Addr().(*net.TCPAddr).Port
	require.NoError(t, listener.Close())

	var machines errgroup.Group
	var losses [2]float64
	for rank := range losses {
		cmd := exec.CommandContext(t.Context(), self)
		cmd.Stderr = os.Stderr
		cmd.Env = append(os.Environ(), asMachine+"=1", "CUDA_VISIBLE_DEVICES=", fmt.Sprint("RANK=", rank), "LOCAL_RANK=0",
			"WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", fmt.Sprint("MASTER_PORT=", port))
		machines.Go(func() error {
			out, err := cmd.Output()
			if err == nil {
				_, err = fmt.Sscanf(string(out), fmt.Sprint("rank ", rank, " of 2: loss %g"), &losses[rank])
			}
			return err
		})
	}
	require.NoError(t, machines.Wait())
	require.InEpsilonSlice(t, []float64{want, want}, losses[:], 1e-3)
}
