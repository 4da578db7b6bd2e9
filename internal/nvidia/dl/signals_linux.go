package dl

import (
	"sync"
	"syscall"
	"time"
	"unsafe"
)

// A disposition is the kernel's struct sigaction, which only needs to be kept and put back.
type disposition [4]uint64

var takenSignals = [...]syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGXFSZ}

var keeper struct {
	sync.Mutex
	users int
	stop  func()
}

// KeepSignals defends the process's signal handlers until the returned function is called.
//
// While it compiles, NVRTC takes SIGINT and SIGTERM with signal(3), and gives them back without the
// SA_ONSTACK that Go's handlers need: the next Ctrl-C would crash the runtime. cuDNN calls NVRTC too.
func KeepSignals() (release func()) {
	keeper.Lock()
	defer keeper.Unlock()
	if keeper.users++; keeper.users == 1 {
		keeper.stop = restoreUntilStopped()
	}
	return func() {
		keeper.Lock()
		defer keeper.Unlock()
		if keeper.users--; keeper.users == 0 {
			keeper.stop()
		}
	}
}

func restoreUntilStopped() (stop func()) {
	var saved [len(takenSignals)]disposition
	for i, signal := range takenSignals {
		sigaction(signal, nil, &saved[i])
	}
	stopping := make(chan struct{})
	var restorer sync.WaitGroup
	restorer.Go(func() {
		for stopped := false; !stopped; {
			select {
			case <-stopping:
				stopped = true
			case <-time.After(time.Millisecond):
			}
			for i, signal := range takenSignals {
				sigaction(signal, &saved[i], nil)
			}
		}
	})
	return func() {
		close(stopping)
		restorer.Wait()
	}
}

// sigaction cannot fail for these signals.
func sigaction(signal syscall.Signal, set, get *disposition) {
	const maskBytes = 8
	_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(signal),
		uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(get)), maskBytes, 0, 0)
}
