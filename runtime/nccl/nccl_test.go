package nccl

import (
	"context"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
)

func TestVersionCodes(t *testing.T) {
	for code, want := range map[int]string{2804: "2.8.4", 20909: "2.9.9", 22803: "2.28.3", 30000: "3.0.0"} {
		require.Equal(t, want, parseVersion(code).String())
	}
	for code, want := range map[int]bool{2804: false, 22599: false, 22600: true, 30000: true} {
		require.Equal(t, want, parseVersion(code).HasImplicitLaunchOrder(), code)
	}
}

func TestLibraryVersion(t *testing.T) {
	version, err := LibraryVersion()
	drivertest.RequireLibrary(t, err)
	require.Equal(t, 2, version.Major)
}

func TestConfigMatchesC(t *testing.T) {
	require.EqualValues(t, 48, nonBlockingConfig().size)
	require.EqualValues(t, 32, unsafe.Offsetof(config{}.netName))
}

func TestBadArguments(t *testing.T) {
	_, err := Connect(t.Context(), UniqueID{}, 2, 2)
	require.ErrorContains(t, err, "rank 2")
	comm := new(Comm)
	require.ErrorContains(t, comm.Send(0, 0, -1, Float32, 0), "negative count")
	require.ErrorContains(t, comm.Send(0, 0, 1, 0, 0), "unknown data type")
	require.ErrorIs(t, comm.AllToAll(0, 0, 0, 1, Float32), ErrClosed)
}

func replace[T any](t *testing.T, variable *T, value T) {
	original := *variable
	*variable = value
	t.Cleanup(func() { *variable = original })
}

// stalledComm returns a communicator whose sends stay in progress, a channel
// that is closed by the first one, and a count of aborts.
func stalledComm(t *testing.T) (*Comm, <-chan struct{}, *int) {
	sent, aborts := make(chan struct{}), 0
	replace(t, &ncclSend, func(uintptr, int64, DataType, int32, uintptr, Stream) result { close(sent); return inProgress })
	replace(t, &ncclCommGetAsyncError, func(_ uintptr, state *result) result { *state = inProgress; return success })
	replace(t, &ncclCommAbort, func(uintptr) result { aborts++; return success })
	return &Comm{size: 2, handle: 1}, sent, &aborts
}

func TestTimeoutFailsTheCommunicator(t *testing.T) {
	comm, _, aborts := stalledComm(t)
	comm.SetTimeout(5 * time.Millisecond)
	require.ErrorIs(t, comm.Send(0, 0, 1, Float32, 1), context.DeadlineExceeded)
	require.ErrorIs(t, comm.Err(), context.DeadlineExceeded)
	require.NoError(t, comm.Close())
	require.NoError(t, comm.Close())
	require.Equal(t, 1, *aborts)
}

func TestAbortInterruptsAWait(t *testing.T) {
	comm, sent, _ := stalledComm(t)
	aborted := make(chan error)
	go func() {
		<-sent
		aborted <- comm.Abort()
	}()
	require.ErrorIs(t, comm.Send(0, 0, 1, Float32, 1), ErrClosed)
	require.NoError(t, <-aborted)
}
