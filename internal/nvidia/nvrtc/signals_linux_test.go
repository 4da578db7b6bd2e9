package nvrtc

import (
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
)

func TestCompilingLeavesSignalHandlersAsTheyWere(t *testing.T) {
	_, _, err := Version()
	drivertest.RequireLibrary(t, err)
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	handling := func() (action [4]uint64) {
		_, _, errno := syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(syscall.SIGTERM), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
		require.Zero(t, errno)
		return action
	}
	before := handling()
	_, err = Compile(`extern "C" __global__ void one(float* x) { *x = 1; }`, 9, 0)
	require.NoError(t, err)
	require.Equal(t, before, handling())
	const onStack = 0x08000000
	require.NotZero(t, before[1]&onStack)
}
