// Customop answers: how do I add an op, with its own gradient and kernels?
//
// It adds softplus, log(1 + eˣ), and runs it and its gradient: on a GPU if there is one.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"

	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

const kernel = `extern "C" __global__ void softplus(const float* x, float* y) {
	long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
	if (i < %d) y[i] = fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])));
}`

// Name and Meta are enough to trace, check and estimate. Each backend that runs the op needs its kernel.
var softplus, errRegister = graph.Register(graph.OpDef{
	Name:      "my_softplus",
	BatchDims: 1, // the elements are independent, so a sharded vector stays sharded
	Meta: func(in []graph.Type, _ []float64) ([]graph.Type, error) {
		if len(in) != 1 || in[0].DType != graph.F32 || len(in[0].Shape) != 1 {
			return nil, errors.New("it takes one f32 vector")
		}
		return in, nil
	},
	Gradient: func(in, out, dOut []graph.Value, _ []float64) []graph.Value {
		return []graph.Value{dOut[0].Mul(in[0].Sub(out[0]).Exp())}
	},
	Host: func(in, out []graph.Buffer, _ []float64) error {
		y := graph.Elements[float32](out[0])
		for i, x := range graph.Elements[float32](in[0]) {
			y[i] = max(x, 0) + float32(math.Log1p(math.Exp(-math.Abs(float64(x)))))
		}
		return nil
	},
	CUDA: func(in, _ []graph.Type, _ []float64) graph.Kernel {
		const threads = 256
		count := in[0].Shape[0]
		return graph.Kernel{
			Source: fmt.Sprintf(kernel, count), Entry: "softplus",
			Grid: [3]uint32{uint32((count + threads - 1) / threads)}, Block: [3]uint32{threads},
		}
	},
})

// slopes gives the derivative of softplus at each point.
func slopes(ctx context.Context, backend lockstep.Backend, mesh graph.Mesh, points []float32) (_ *tensor.Dense, err error) {
	if errRegister != nil {
		return nil, errRegister
	}
	job, err := graph.Trace(mesh, func(b *graph.Builder) {
		x := b.Input("x", graph.F32, []int{len(points)}, graph.Sharded("dp"))
		b.Output("slopes", b.Grad(softplus.Apply(nil, x)[0].Sum(), x)[0])
	})
	if err != nil {
		return nil, err
	}
	// Naming the backend has a missing kernel reported here, before any device is opened.
	program, err := lockstep.Compile(job, lockstep.Options{Backend: backend})
	if err != nil {
		return nil, err
	}
	session, err := program.Open(ctx, lockstep.RunOptions{Backend: backend})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, session.Close()) }()
	if err := errors.Join(session.Set("x", tensor.New(tensor.WithBacking(points))), session.Step(ctx)); err != nil {
		return nil, err
	}
	result, err := session.Get("slopes")
	if err != nil {
		return nil, err
	}
	return result.Data()
}

func main() {
	result, err := slopes(context.Background(), lockstep.Auto, graph.Mesh{{Name: "dp", Size: 1}}, []float32{-2, 0, 2})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.4f\n", result.Data())
}
