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
	parameters := make([]*uint64, len(args))
	for i := range args {
		parameters[i] = &args[i]
	}
	return call("cuLaunchKernel", func() result {
		return cuLaunchKernel(f,
			grid.X, max(grid.Y, 1), max(grid.Z, 1),
			block.X, max(block.Y, 1), max(block.Z, 1),
			uint32(sharedBytes), stream, parameters, 0)
	})
}
