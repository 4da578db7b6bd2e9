// Package driver binds the CUDA driver API.
//
// The current context belongs to an OS thread. A goroutine must call
// runtime.LockOSThread and then SetCurrent before it uses memory, streams,
// events, modules or graphs. Device addresses are uintptr values.
package driver

import (
	"errors"
	"sync"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
)

// ErrOutOfMemory matches the error of a call that ran out of memory.
var ErrOutOfMemory = errors.New("out of memory")

// result is a CUresult.
type result int32

const (
	success     result = 0
	outOfMemory result = 2
	noDevice    result = 100
	notReady    result = 600
)

var (
	cuInit             func(flags uint32) result
	cuDriverGetVersion func(version *int32) result
	cuGetErrorName     func(code result, name **byte) result
	cuGetErrorString   func(code result, text **byte) result

	cuDeviceGetCount         func(count *int32) result
	cuDeviceGet              func(device *Device, ordinal int32) result
	cuDeviceGetName          func(name []byte, size int32, device Device) result
	cuDeviceGetUUID          func(uuid *[16]byte, device Device) result
	cuDeviceCanAccessPeer    func(can *int32, device, peer Device) result
	cuDeviceTotalMem         func(bytes *int64, device Device) result
	cuDeviceGetAttribute     func(value *int32, attribute int32, device Device) result
	cuDevicePrimaryCtxRetain func(context *Context, device Device) result
	cuCtxGetCurrent          func(context *Context) result
	cuCtxSetCurrent          func(context Context) result
	cuCtxGetDevice           func(device *Device) result

	cuMemGetInfo              func(free, total *int64) result
	cuMemAlloc                func(address *uintptr, bytes int64) result
	cuMemFree                 func(address uintptr) result
	cuMemHostRegister         func(host *byte, bytes int64, flags uint32) result
	cuMemHostUnregister       func(host *byte) result
	cuMemHostAlloc            func(host **byte, bytes int64, flags uint32) result
	cuMemHostGetDevicePointer func(address *uintptr, host *byte, flags uint32) result
	cuMemFreeHost             func(host *byte) result
	cuMemcpyHtoDAsync         func(dst uintptr, src []byte, bytes int64, stream Stream) result
	cuMemcpyDtoHAsync         func(dst []byte, src uintptr, bytes int64, stream Stream) result
	cuMemsetD8Async           func(dst uintptr, value byte, bytes int64, stream Stream) result

	cuCtxGetStreamPriorityRange func(least, greatest *int32) result
	cuStreamCreateWithPriority  func(stream *Stream, flags uint32, priority int32) result
	cuStreamQuery               func(stream Stream) result
	cuStreamSynchronize         func(stream Stream) result
	cuStreamWaitEvent           func(stream Stream, event Event, flags uint32) result
	cuStreamDestroy             func(stream Stream) result

	cuEventCreate      func(event *Event, flags uint32) result
	cuEventRecord      func(event Event, stream Stream) result
	cuEventElapsedTime func(milliseconds *float32, start, end Event) result
	cuEventDestroy     func(event Event) result

	cuModuleLoadData    func(module *Module, image []byte) result
	cuModuleGetFunction func(function *Function, module Module, name string) result
	cuModuleUnload      func(module Module) result
	cuFuncSetAttribute  func(function Function, attribute, value int32) result
	cuLaunchKernel      func(function Function, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes uint32,
		stream Stream, parameters []*uint64, extra uintptr) result

	cuLaunchKernelEx func(config *launchConfig, function Function, parameters []*uint64, extra uintptr) result

	cuTensorMapEncodeTiled func(tensorMap []uint64, element int32, rank uint32, address uintptr, sizes, strides []int64,
		box, steps []uint32, interleave, swizzle, promotion, fill int64) result

	cuStreamBeginCapture        func(stream Stream, mode int32) result
	cuStreamEndCapture          func(stream Stream, graph *Graph) result
	cuGraphInstantiateWithFlags func(exec *GraphExec, graph Graph, flags uint64) result
	cuGraphLaunch               func(exec GraphExec, stream Stream) result
	cuGraphDestroy              func(graph Graph) result
	cuGraphExecDestroy          func(exec GraphExec) result
)

var library = dl.Library{
	Name:    "the NVIDIA driver",
	Sonames: []string{"libcuda.so.1"},
	Install: "install NVIDIA's driver for CUDA 12 or later on the host (conda and pip do not carry it)",
	Symbols: []dl.Symbol{
		dl.Func(&cuInit, "cuInit"),
		dl.Func(&cuDriverGetVersion, "cuDriverGetVersion"),
		dl.Func(&cuGetErrorName, "cuGetErrorName"),
		dl.Func(&cuGetErrorString, "cuGetErrorString"),
		dl.Func(&cuDeviceGetCount, "cuDeviceGetCount"),
		dl.Func(&cuDeviceGet, "cuDeviceGet"),
		dl.Func(&cuDeviceGetName, "cuDeviceGetName"),
		dl.Func(&cuDeviceGetUUID, "cuDeviceGetUuid_v2", "cuDeviceGetUuid"),
		dl.Func(&cuDeviceCanAccessPeer, "cuDeviceCanAccessPeer"),
		dl.Func(&cuDeviceTotalMem, "cuDeviceTotalMem_v2"),
		dl.Func(&cuDeviceGetAttribute, "cuDeviceGetAttribute"),
		dl.Func(&cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain"),
		dl.Func(&cuCtxGetCurrent, "cuCtxGetCurrent"),
		dl.Func(&cuCtxSetCurrent, "cuCtxSetCurrent"),
		dl.Func(&cuCtxGetDevice, "cuCtxGetDevice"),
		dl.Func(&cuMemGetInfo, "cuMemGetInfo_v2"),
		dl.Func(&cuMemAlloc, "cuMemAlloc_v2"),
		dl.Func(&cuMemFree, "cuMemFree_v2"),
		dl.Func(&cuMemHostRegister, "cuMemHostRegister_v2"),
		dl.Func(&cuMemHostUnregister, "cuMemHostUnregister"),
		dl.Func(&cuMemHostAlloc, "cuMemHostAlloc"),
		dl.Func(&cuMemHostGetDevicePointer, "cuMemHostGetDevicePointer_v2"),
		dl.Func(&cuMemFreeHost, "cuMemFreeHost"),
		dl.Func(&cuMemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2"),
		dl.Func(&cuMemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2"),
		dl.Func(&cuMemsetD8Async, "cuMemsetD8Async"),
		dl.Func(&cuCtxGetStreamPriorityRange, "cuCtxGetStreamPriorityRange"),
		dl.Func(&cuStreamCreateWithPriority, "cuStreamCreateWithPriority"),
		dl.Func(&cuStreamQuery, "cuStreamQuery"),
		dl.Func(&cuStreamSynchronize, "cuStreamSynchronize"),
		dl.Func(&cuStreamWaitEvent, "cuStreamWaitEvent"),
		dl.Func(&cuStreamDestroy, "cuStreamDestroy_v2"),
		dl.Func(&cuEventCreate, "cuEventCreate"),
		dl.Func(&cuEventRecord, "cuEventRecord"),
		dl.Func(&cuEventElapsedTime, "cuEventElapsedTime_v2", "cuEventElapsedTime"),
		dl.Func(&cuEventDestroy, "cuEventDestroy_v2"),
		dl.Func(&cuModuleLoadData, "cuModuleLoadData"),
		dl.Func(&cuModuleGetFunction, "cuModuleGetFunction"),
		dl.Func(&cuModuleUnload, "cuModuleUnload"),
		dl.Func(&cuFuncSetAttribute, "cuFuncSetAttribute"),
		dl.Func(&cuLaunchKernel, "cuLaunchKernel"),
		dl.Func(&cuLaunchKernelEx, "cuLaunchKernelEx"),
		dl.Func(&cuTensorMapEncodeTiled, "cuTensorMapEncodeTiled"),
		dl.Func(&cuStreamBeginCapture, "cuStreamBeginCapture_v2"),
		dl.Func(&cuStreamEndCapture, "cuStreamEndCapture"),
		dl.Func(&cuGraphInstantiateWithFlags, "cuGraphInstantiateWithFlags"),
		dl.Func(&cuGraphLaunch, "cuGraphLaunch"),
		dl.Func(&cuGraphDestroy, "cuGraphDestroy"),
		dl.Func(&cuGraphExecDestroy, "cuGraphExecDestroy"),
	},
}

var initialize = sync.OnceValue(func() error {
	if err := library.Load(); err != nil {
		return err
	}
	return check("cuInit", cuInit(0))
})

// Version returns the latest CUDA that the driver supports, as major × 1000 + minor × 10. It needs no GPU.
func Version() (int, error) {
	if err := library.Load(); err != nil {
		return 0, err
	}
	var version int32
	err := check("cuDriverGetVersion", cuDriverGetVersion(&version))
	return int(version), err
}

// call runs f, which makes the named call, once the driver is initialised.
func call(name string, f func() result) error {
	if err := initialize(); err != nil {
		return err
	}
	return check(name, f())
}

// fetch is call for a function that has one output parameter.
func fetch[T any](name string, f func(out *T) result) (T, error) {
	var value T
	err := call(name, func() result { return f(&value) })
	return value, err
}
