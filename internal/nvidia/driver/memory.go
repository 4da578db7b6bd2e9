package driver

import (
	"errors"
	"unsafe"
)

// Flags of cuMemHostAlloc.
const (
	hostAllocPortable  = 0x01
	hostAllocDeviceMap = 0x02
)

// MemoryInfo returns the free and total bytes of the current device.
func MemoryInfo() (free, total int64, err error) {
	err = call("cuMemGetInfo", func() result { return cuMemGetInfo(&free, &total) })
	return free, total, err
}

// Alloc reserves a positive number of bytes on the device, aligned to 256.
func Alloc(bytes int64) (uintptr, error) {
	return fetch("cuMemAlloc", func(address *uintptr) result { return cuMemAlloc(address, bytes) })
}

// Free releases memory from Alloc.
func Free(address uintptr) error {
	return call("cuMemFree", func() result { return cuMemFree(address) })
}

// HostMemory is pinned host memory that kernels can also address.
type HostMemory struct {
	Bytes   []byte
	Address uintptr // of the same bytes, as the device sees them
}

// AllocHost reserves a positive number of pinned bytes. They are not cleared.
func AllocHost(bytes int64) (HostMemory, error) {
	host, err := fetch("cuMemHostAlloc", func(host **byte) result {
		return cuMemHostAlloc(host, bytes, hostAllocPortable|hostAllocDeviceMap)
	})
	if err != nil {
		return HostMemory{}, err
	}
	memory := HostMemory{Bytes: unsafe.Slice(host, bytes)}
	if err := check("cuMemHostGetDevicePointer", cuMemHostGetDevicePointer(&memory.Address, host, 0)); err != nil {
		return HostMemory{}, errors.Join(err, memory.Free())
	}
	return memory, nil
}

// Free releases the memory, after which Bytes must not be touched.
func (m HostMemory) Free() error {
	return call("cuMemFreeHost", func() result { return cuMemFreeHost(unsafe.SliceData(m.Bytes)) })
}

// CopyToDevice enqueues a copy of src to dst. Pinned memory is read when the
// stream gets there. Go memory is staged before the call returns, which may
// block, and must not be used under capture.
func (s Stream) CopyToDevice(dst uintptr, src []byte) error {
	return call("cuMemcpyHtoDAsync", func() result { return cuMemcpyHtoDAsync(dst, src, int64(len(src)), s) })
}

// CopyToHost enqueues a copy from src that fills dst. Into Go memory the call
// blocks until the copy is done, and must not be made under capture.
func (s Stream) CopyToHost(dst []byte, src uintptr) error {
	return call("cuMemcpyDtoHAsync", func() result { return cuMemcpyDtoHAsync(dst, src, int64(len(dst)), s) })
}

// Memset enqueues a fill of device memory with one byte.
func (s Stream) Memset(dst uintptr, value byte, bytes int64) error {
	return call("cuMemsetD8Async", func() result { return cuMemsetD8Async(dst, value, bytes, s) })
}
