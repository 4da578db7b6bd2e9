package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
)

// launch runs this command again once for each rank. When one fails, it stops the others.
func launch(ctx context.Context, cmd *cobra.Command, args []string, ranks int) error {
	self, err := os.Executable()
	if err != nil {
		return failed(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return failed(err)
	}
	port := listener.Addr().(*net.TCPAddr).Port
	listener.Close()

	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	for rank := range ranks {
		child := exec.CommandContext(ctx, self, args...)
		child.Stdout, child.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
		child.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("LOCAL_RANK=", rank), fmt.Sprint("WORLD_SIZE=", ranks),
			"MASTER_ADDR=127.0.0.1", fmt.Sprint("MASTER_PORT=", port))
		group.Go(func() error {
			if err := child.Run(); err != nil {
				return fmt.Errorf("rank %d failed: %w", rank, err)
			}
			return nil
		})
	}
	return failed(group.Wait())
}
