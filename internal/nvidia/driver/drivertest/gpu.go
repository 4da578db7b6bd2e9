// Package drivertest gives tests a GPU and moves numbers to and from it.
package drivertest

import (
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// The context is kept for the whole process: it is slow to create, and
// libraries cache kernels in it.
var primaryContext = sync.OnceValues(func() (driver.Context, error) {
	device, err := driver.GetDevice(0)
	if err != nil {
		return 0, err
	}
	return device.RetainPrimaryContext()
})

// GPU is one test's stream on the first device.
type GPU struct {
	Stream driver.Stream
	t      testing.TB
}

// Open binds the test's goroutine to the first GPU, or skips the test if there
// is none. A subtest has its own goroutine and must call Open itself.
func Open(t testing.TB) *GPU {
	t.Helper()
	if count, err := driver.DeviceCount(); err != nil {
		t.Skipf("needs a GPU: %v", err)
	} else if count == 0 {
		t.Skip("needs a GPU: the driver sees none")
	}
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	context, err := primaryContext()
	require.NoError(t, err)
	require.NoError(t, driver.SetCurrent(context))
	stream, err := driver.NewStream()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, stream.Destroy()) })
	return &GPU{Stream: stream, t: t}
}

// RequireLibrary skips the test if err says that a library is unavailable, and
// fails it on any other error.
func RequireLibrary(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, dl.ErrUnavailable) {
		t.Skip(err)
	}
	require.NoError(t, err)
}

// Alloc returns device memory that lasts as long as the test. It is filled
// with ones, a NaN in every float format, to expose reads of unwritten memory.
func (g *GPU) Alloc(bytes int64) uintptr {
	g.t.Helper()
	bytes = max(bytes, 1)
	address, err := driver.Alloc(bytes)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { assert.NoError(g.t, driver.Free(address)) })
	require.NoError(g.t, g.Stream.Memset(address, 0xff, bytes))
	require.NoError(g.t, g.Stream.Synchronize())
	return address
}

// Upload returns new device memory that holds the values in the given format.
func (g *GPU) Upload(format Format, values []float64) uintptr {
	g.t.Helper()
	var data []byte
	for _, value := range values {
		data = format.append(data, value)
	}
	address := g.Alloc(int64(len(data)))
	require.NoError(g.t, g.Stream.CopyToDevice(address, data))
	require.NoError(g.t, g.Stream.Synchronize())
	return address
}

// Download waits for the stream and reads count values.
func (g *GPU) Download(format Format, address uintptr, count int) []float64 {
	g.t.Helper()
	data := make([]byte, count*format.Size)
	require.NoError(g.t, g.Stream.CopyToHost(data, address))
	require.NoError(g.t, g.Stream.Synchronize())
	values := make([]float64, count)
	for i := range values {
		values[i] = format.decode(data[i*format.Size:])
	}
	return values
}

// Capture makes a graph of what enqueue puts on the stream. It lasts as long as the test.
func (g *GPU) Capture(enqueue func() error) driver.GraphExec {
	g.t.Helper()
	require.NoError(g.t, g.Stream.BeginCapture())
	enqueueErr := enqueue()
	graph, err := g.Stream.EndCapture()
	require.NoError(g.t, errors.Join(enqueueErr, err))
	exec, err := graph.Instantiate()
	require.NoError(g.t, err)
	require.NoError(g.t, graph.Destroy())
	g.t.Cleanup(func() { assert.NoError(g.t, exec.Destroy()) })
	return exec
}

// Replay runs what enqueue puts on the stream as a graph.
func (g *GPU) Replay(enqueue func() error) {
	g.t.Helper()
	require.NoError(g.t, g.Capture(enqueue).Launch(g.Stream))
	require.NoError(g.t, g.Stream.Synchronize())
}
