package driver

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hostRegisterPortable is a flag of cuMemHostRegister.
const hostRegisterPortable = 1

// AllocPinned reserves gigabytes of pinned memory for copies. cuMemHostAlloc takes four times as long, since it clears
// small pages on one core.
func AllocPinned(bytes int64) (memory []byte, free func() error, err error) {
	memory, err = unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, nil, os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // Small pages are only slower.
	touch(memory)
	start := unsafe.SliceData(memory)
	if err := call("cuMemHostRegister", func() result { return cuMemHostRegister(start, bytes, hostRegisterPortable) }); err != nil {
		return nil, nil, errors.Join(err, unix.Munmap(memory))
	}
	return memory, func() error {
		return errors.Join(call("cuMemHostUnregister", func() result { return cuMemHostUnregister(start) }), unix.Munmap(memory))
	}, nil
}

// touch has the system supply the pages, on every core.
func touch(memory []byte) {
	var cores sync.WaitGroup
	for part := range slices.Chunk(memory, len(memory)/runtime.GOMAXPROCS(0)+1) {
		cores.Go(func() {
			for i := 0; i < len(part); i += os.Getpagesize() {
				part[i] = 0
			}
		})
	}
	cores.Wait()
}
