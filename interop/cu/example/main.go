//go:build cuda

// Example answers: how do I train on memory and a stream that my gorgonia.org/cu program owns?
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"runtime"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	bridge "github.com/lockstep-ml/lockstep/interop/cu"
)

const size = 4

// step moves w halfway to the target.
func step(b *graph.Builder) {
	target := b.Input("target", graph.F32, []int{size}, graph.Layout{})
	w := b.State("w", graph.F32, []int{size}, graph.Layout{}, graph.Normal(0, 1))
	b.Update(w, w.Sub(b.Grad(w.Sub(target).SumSquares(), w)[0].Scale(0.25)))
}

func train(ctx context.Context) (weights []float32, err error) {
	job, err := graph.Trace(nil, step)
	if err != nil {
		return nil, err
	}
	program, err := lockstep.Compile(job, lockstep.Options{})
	if err != nil {
		return nil, err
	}

	runtime.LockOSThread() // a context is current on one thread
	defer runtime.UnlockOSThread()
	gpu, err := cu.Device(0).MakeContext(cu.SchedAuto)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, gpu.Destroy()) }() // and with it the stream and the memory
	stream, streamErr := cu.MakeStream(cu.NonBlocking)
	target, targetErr := cu.MemAlloc(4 * size)
	w, wErr := cu.MemAlloc(4 * size)
	if err := errors.Join(streamErr, targetErr, wErr); err != nil {
		return nil, err
	}

	session, err := program.Open(ctx, lockstep.RunOptions{GPU: bridge.Resources{
		Context: gpu,
		Streams: map[string]cu.Stream{"compute": stream},
		Memory:  map[string]cu.DevicePtr{"target": target, "w": w},
	}.Options()})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()

	// Our own work and the steps queue on one stream, so nothing waits until the end.
	err = cu.MemsetD32Async(target, uint(math.Float32bits(3)), size, stream)
	for i := 0; err == nil && i < 30; i++ {
		err = session.Enqueue(ctx)
	}
	weights = make([]float32, size)
	return weights, errors.Join(err, cu.MemcpyDtoHAsync(unsafe.Pointer(&weights[0]), w, 4*size, stream), stream.Synchronize())
}

func main() {
	weights, err := train(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(weights)
}
