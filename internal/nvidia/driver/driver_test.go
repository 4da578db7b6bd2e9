package driver_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
	"github.com/lockstep-ml/lockstep/internal/nvidia/nvrtc"
)

// must unwraps a result; the panic fails the test with the driver's message.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestDeviceProperties(t *testing.T) {
	drivertest.Open(t)
	device := must(driver.CurrentDevice())
	require.Equal(t, must(driver.GetDevice(0)), device)
	require.Equal(t, must(device.RetainPrimaryContext()), must(driver.CurrentContext()))
	require.Regexp(t, `^[ -~]+$`, must(device.Name()))
	require.Positive(t, must(device.Multiprocessors()))
	free, total, err := driver.MemoryInfo()
	require.NoError(t, err)
	require.Less(t, free, total)
	require.InEpsilon(t, total, must(device.TotalMemory()), 0.1)
}

func TestErrorsNameTheCall(t *testing.T) {
	drivertest.Open(t)
	_, err := driver.Alloc(1 << 44)
	require.ErrorIs(t, err, driver.ErrOutOfMemory)
	require.EqualError(t, err, "cuMemAlloc: out of memory (CUDA_ERROR_OUT_OF_MEMORY)")
}

func TestCopiesAcrossStreams(t *testing.T) {
	gpu := drivertest.Open(t)
	memory := gpu.Alloc(8)
	host, other := must(driver.AllocHost(8)), must(driver.NewHighPriorityStream())
	start, end, ready := must(driver.NewTimingEvent()), must(driver.NewTimingEvent()), must(driver.NewEvent())

	require.NoError(t, start.Record(gpu.Stream))
	require.NoError(t, gpu.Stream.CopyToDevice(memory, []byte("lockstep")))
	require.NoError(t, gpu.Stream.Memset(memory+2, '-', 3))
	require.NoError(t, ready.Record(gpu.Stream))
	require.NoError(t, other.WaitEvent(ready))
	require.NoError(t, other.CopyToHost(host.Bytes, memory))
	require.NoError(t, end.Record(other))
	require.NoError(t, other.Synchronize())

	require.Equal(t, "lo---tep", string(host.Bytes))
	require.True(t, must(other.Query()))
	require.Positive(t, must(driver.Elapsed(start, end)))
	for _, release := range []func() error{start.Destroy, end.Destroy, ready.Destroy, other.Destroy, host.Free} {
		require.NoError(t, release())
	}
}

func loadKernel(t *testing.T, source, name string) driver.Function {
	major, minor, err := must(driver.CurrentDevice()).ComputeCapability()
	require.NoError(t, err)
	cubin, err := nvrtc.Compile(source, major, minor)
	drivertest.RequireLibrary(t, err)
	module := must(driver.LoadModule(cubin))
	t.Cleanup(func() { require.NoError(t, module.Unload()) })
	_, err = module.Function("absent")
	require.ErrorContains(t, err, `"absent"`)
	return must(module.Function(name))
}

func TestLaunchAndReplay(t *testing.T) {
	gpu := drivertest.Open(t)
	kernel := loadKernel(t, `extern "C" __global__ void add(int a, double *out, float b, long long c) {
		extern __shared__ float shared[];
		shared[15000] = b;
		__syncthreads();
		if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
		out[0] += a; out[1] += shared[15000]; out[2] += c;
		out[3] = gridDim.x * 100 + gridDim.y * 10 + gridDim.z;
		out[4] = blockDim.x * 100 + blockDim.y * 10 + blockDim.z;
	}`, "add")
	const sharedBytes = 60 << 10
	require.NoError(t, kernel.SetMaxDynamicSharedMemory(sharedBytes))
	out := gpu.Upload(drivertest.Float64, make([]float64, 5))
	launch := func() error {
		args := []uint64{7, uint64(out), uint64(math.Float32bits(1.5)), 1 << 40}
		return kernel.Launch(driver.Dim{X: 2, Y: 3}, driver.Dim{X: 4, Y: 5, Z: 6}, sharedBytes, gpu.Stream, args)
	}
	require.NoError(t, launch())
	gpu.Replay(launch)
	require.Equal(t, []float64{14, 3, 1 << 41, 231, 456}, gpu.Download(drivertest.Float64, out, 5))
}

func TestQueryWhileKernelWaitsOnHostMemory(t *testing.T) {
	gpu := drivertest.Open(t)
	kernel := loadKernel(t, `extern "C" __global__ void await(volatile char *flags) {
		while (!flags[0]) {}
		flags[1] = 9;
	}`, "await")
	host := must(driver.AllocHost(2))
	clear(host.Bytes)
	require.NoError(t, kernel.Launch(driver.Dim{X: 1}, driver.Dim{X: 1}, 0, gpu.Stream, []uint64{uint64(host.Address)}))
	done, err := gpu.Stream.Query()
	host.Bytes[0] = 1
	require.NoError(t, err)
	require.False(t, done)
	require.NoError(t, gpu.Stream.Synchronize())
	require.EqualValues(t, 9, host.Bytes[1])
	require.NoError(t, host.Free())
}
