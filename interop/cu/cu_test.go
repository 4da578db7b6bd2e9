//go:build cuda

package cu_test

import (
	"fmt"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"gorgonia.org/cu"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	bridge "github.com/lockstep-ml/lockstep/interop/cu"
)

func TestGPUInterop(t *testing.T) {
	const bytes = 4 * 4
	runtime.LockOSThread() // a context is current on one thread
	defer runtime.UnlockOSThread()
	context, err := cu.Device(0).MakeContext(cu.SchedAuto)
	require.NoError(t, err)
	defer func() { require.NoError(t, context.Destroy()) }()
	stream, err := cu.MakeStream(cu.NonBlocking)
	require.NoError(t, err)
	memory := map[string]cu.DevicePtr{}
	for _, name := range []string{"x", "w", "loss"} {
		memory[name], err = cu.MemAlloc(bytes)
		require.NoError(t, err)
	}
	options := bridge.Resources{Context: context, Streams: map[string]cu.Stream{"compute": stream}, Memory: memory}.Options()
	require.Equal(t, context.String(), fmt.Sprintf("%#x", options.Context))

	job, err := graph.Trace(nil, func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{1, 4}, graph.Layout{})
		w := b.State("w", graph.F32, []int{4, 1}, graph.Layout{}, graph.Constant(1))
		loss := x.MatMul(w).SumSquares()
		b.Update(w, w.Sub(b.Grad(loss, w)[0].Scale(0.01)))
		b.Output("loss", loss)
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{GPU: options})
	require.NoError(t, err)
	defer func() { require.NoError(t, session.Close()) }()

	// Only the stream orders the step between the copies.
	x, w, loss := make([]float32, 4), make([]float32, 4), make([]float32, 1)
	copy(x, []float32{1, 2, 3, 4})
	require.NoError(t, cu.MemcpyHtoDAsync(memory["x"], unsafe.Pointer(&x[0]), bytes, stream))
	require.NoError(t, session.Enqueue(t.Context()))
	require.NoError(t, cu.MemcpyDtoHAsync(unsafe.Pointer(&w[0]), memory["w"], bytes, stream))
	require.NoError(t, cu.MemcpyDtoHAsync(unsafe.Pointer(&loss[0]), memory["loss"], 4, stream))
	require.NoError(t, stream.Synchronize())
	require.InDelta(t, 100, loss[0], 1e-4)
	require.InDeltaSlice(t, []float32{0.8, 0.6, 0.4, 0.2}, w, 1e-6)
	require.NoError(t, session.Wait(t.Context()))

	require.NoError(t, session.Close())
	require.NoError(t, cu.MemcpyDtoH(unsafe.Pointer(&x[0]), memory["w"], bytes), "the context and the memory outlive the session")
	require.Equal(t, w, x)
	require.NoError(t, stream.Destroy())
}
