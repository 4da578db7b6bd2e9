package textfile

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEndlessDeviceIsRefused(t *testing.T) {
	_, err := Read("/dev/zero", 1<<20)
	require.ErrorIs(t, err, ErrTooLarge)
}

func TestPipeIsReadToItsEnd(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	go func() {
		_, _ = writer.WriteString("piped")
		_ = writer.Close()
	}()
	got, err := Read(fmt.Sprintf("/dev/fd/%d", reader.Fd()), 100)
	require.NoError(t, err)
	require.Equal(t, "piped", string(got))
	require.NoError(t, reader.Close())
}

func TestPipeWithoutWriterIsEmpty(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pipe")
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	got, err := Read(path, 100)
	require.NoError(t, err)
	require.Empty(t, got)
}
