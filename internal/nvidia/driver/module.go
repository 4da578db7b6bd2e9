package driver

import "fmt"

const functionMaxDynamicSharedBytes = 8 // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

// Module is a CUmodule.
type Module uintptr

// Function is a CUfunction: a kernel of a loaded module.
type Function uintptr

// Dim is the extent of a grid or a block. A zero Y or Z counts as one.
type Dim struct{ X, Y, Z uint32 }

// LoadModule loads a cubin into the current context.
func LoadModule(cubin []byte) (Module, error) {
	return fetch("cuModuleLoadData", func(m *Module) result { return cuModuleLoadData(m, cubin) })
}

// Function finds a kernel that was declared extern "C".
func (m Module) Function(name string) (Function, error) {
	function, err := fetch("cuModuleGetFunction", func(f *Function) result { return cuModuleGetFunction(f, m, name) })
	if err != nil {
		return 0, fmt.Errorf("kernel %q: %w", name, err)
	}
	return function, nil
}

// Unload releases the module and its functions.
func (m Module) Unload() error {
	return call("cuModuleUnload", func() result { return cuModuleUnload(m) })
}

// SetMaxDynamicSharedMemory lets launches ask for more than the default 48 KiB.
func (f Function) SetMaxDynamicSharedMemory(bytes int) error {
	return call("cuFuncSetAttribute", func() result {
		return cuFuncSetAttribute(f, functionMaxDynamicSharedBytes, int32(bytes))
	})
}

// Launch enqueues the kernel. args holds one word per parameter, with a
// narrower value in the low bits; only the last parameter may be a struct of
// several words. args may be reused once Launch returns.
func (f Function) Launch(grid, block Dim, sharedBytes int, stream Stream, args []uint64) error {
	grid, block = grid.filled(), block.filled()
	return call("cuLaunchKernel", func() result {
		return cuLaunchKernel(f, grid.X, grid.Y, grid.Z, block.X, block.Y, block.Z,
			uint32(sharedBytes), stream, pointersTo(args), 0)
	})
}

// launchConfig is a CUlaunchConfig.
type launchConfig struct {
	grid, block    Dim
	sharedBytes    uint32
	stream         Stream
	attributes     *launchAttribute
	attributeCount uint32
}

// launchAttribute is a CUlaunchAttribute.
type launchAttribute struct {
	id    uint64
	value [8]uint64
}

// CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, turned on.
var earlyStart = launchAttribute{id: 6, value: [8]uint64{1}}

// firstEarlyVersion is the first driver that can capture an early launch.
const firstEarlyVersion = 12030

// CanLaunchEarly reports whether the device and the driver support LaunchEarly.
func (d Device) CanLaunchEarly() (bool, error) {
	major, _, err := d.ComputeCapability()
	if err != nil {
		return false, err
	}
	version, err := fetch("cuDriverGetVersion", func(v *int32) result { return cuDriverGetVersion(v) })
	return major >= 9 && version >= firstEarlyVersion, err
}

// LaunchEarly is Launch for a kernel that may start before the stream's previous
// kernel ends. It must run griddepcontrol.wait before it touches memory.
func (f Function) LaunchEarly(grid, block Dim, sharedBytes int, stream Stream, args []uint64) error {
	config := launchConfig{grid.filled(), block.filled(), uint32(sharedBytes), stream, &earlyStart, 1}
	return call("cuLaunchKernelEx", func() result { return cuLaunchKernelEx(&config, f, pointersTo(args), 0) })
}

func (d Dim) filled() Dim { return Dim{d.X, max(d.Y, 1), max(d.Z, 1)} }

func pointersTo(args []uint64) []*uint64 {
	pointers := make([]*uint64, len(args))
	for i := range args {
		pointers[i] = &args[i]
	}
	return pointers
}
