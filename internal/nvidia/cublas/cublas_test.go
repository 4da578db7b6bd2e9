package cublas

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
)

var formats = map[DataType]drivertest.Format{
	BFloat16: drivertest.BFloat16, Float16: drivertest.Float16, Float32: drivertest.Float32, Float64: drivertest.Float64,
}

func dense(m, n, k, batch int64, input, output DataType) Problem {
	return Problem{
		M: m, N: n, K: k, Batch: batch, Input: input, Output: output, Alignment: 256, WorkspaceLimit: 4 << 20,
		A: Matrix{k, 1, m * k}, B: Matrix{n, 1, k * n}, C: Matrix{n, 1, m * n}, D: Matrix{n, 1, m * n},
	}
}

func TestHeuristicResultMatchesC(t *testing.T) {
	require.EqualValues(t, 96, unsafe.Sizeof(heuristicResult{}))
	require.EqualValues(t, 72, unsafe.Offsetof(heuristicResult{}.state))
}

func TestInvalidProblems(t *testing.T) {
	for reason, spoil := range map[string]func(*Problem){
		"sizes":             func(p *Problem) { p.K = 0 },
		"output type":       func(p *Problem) { p.Output = BFloat16 },
		"A has strides":     func(p *Problem) { p.A = Matrix{16, 2, 0} },
		"B has strides":     func(p *Problem) { p.B.RowStride = 0 },
		"must be row-major": func(p *Problem) { p.D = Matrix{1, 4, 24} },
		"overlap":           func(p *Problem) { p.D.BatchStride = 0 },
	} {
		problem := dense(4, 6, 8, 2, Float32, Float32)
		spoil(&problem)
		_, err := problem.operands()
		require.ErrorContains(t, err, reason)
	}
}

func TestAlignmentCoversEveryBatch(t *testing.T) {
	require.EqualValues(t, 256, operand{dataType: Float32}.alignment(1024))
	require.EqualValues(t, 4, operand{dataType: Float32}.alignment(0))
	require.EqualValues(t, 8, operand{dataType: BFloat16, batchStride: 12}.alignment(256))
}

func TestDescriptorsAcceptOurAttributes(t *testing.T) {
	drivertest.RequireLibrary(t, library.Load())
	plan := &Plan{problem: dense(4, 6, 8, 2, BFloat16, Float32)}
	plan.problem.Bias = true
	o, err := plan.problem.operands()
	require.NoError(t, err)
	require.NoError(t, plan.describe(o))
	require.NoError(t, plan.Close())
	require.ErrorContains(t, plan.Run(0, 0, 0, 0, 0, 0, 0), "closed")
}

func TestProducts(t *testing.T) {
	const m, n, k = 24, 40, 32
	variants := map[string]func(*Problem){
		"plain":           func(*Problem) {},
		"At":              func(p *Problem) { p.A = Matrix{1, m, 0} },
		"Bt":              func(p *Problem) { p.B = Matrix{1, k, 0} },
		"At Bt batch":     func(p *Problem) { p.Batch, p.A, p.B = 3, Matrix{1, m, m * k}, Matrix{1, k, k * n} },
		"shared B":        func(p *Problem) { p.Batch, p.B.BatchStride = 3, 0 },
		"padded":          func(p *Problem) { p.A.RowStride, p.D.RowStride = k+8, n+16 },
		"addend in place": func(p *Problem) { p.Addend = true },
		"addend apart":    func(p *Problem) { p.Addend, p.C.RowStride = true, n+8 },
		"bias":            func(p *Problem) { p.Bias = true },
		"everything":      func(p *Problem) { p.Batch, p.Addend, p.Bias = 2, true, true },
		"one row":         func(p *Problem) { p.M, p.A.RowStride, p.D.RowStride = 1, 0, 1 },
		"one column":      func(p *Problem) { p.N, p.B, p.D = 1, Matrix{1, 0, 0}, Matrix{1, 7, 0} },
		"outer product":   func(p *Problem) { p.K, p.A, p.B.RowStride = 1, Matrix{1, 0, 0}, 0 },
		"unaligned":       func(p *Problem) { p.Alignment, p.Bias = 0, true },
		"no workspace":    func(p *Problem) { p.WorkspaceLimit = 0 },
	}
	for types, pair := range map[string][2]DataType{
		"bf16": {BFloat16, BFloat16}, "bf16 to f32": {BFloat16, Float32},
		"f16": {Float16, Float16}, "f32": {Float32, Float32}, "f64": {Float64, Float64},
	} {
		t.Run(types, func(t *testing.T) {
			drivertest.Open(t)
			handle := openHandle(t)
			for name, vary := range variants {
				t.Run(name, func(t *testing.T) {
					problem := dense(m, n, k, 1, pair[0], pair[1])
					vary(&problem)
					checkProduct(t, handle, problem, 0)
				})
			}
		})
	}
}

func TestFloat32IsNotTF32(t *testing.T) {
	drivertest.Open(t)
	// TF32 keeps 10 bits of mantissa, so it would drop the offset.
	checkProduct(t, openHandle(t), dense(128, 128, 64, 1, Float32, Float32), 1.0/(1<<13))
}

func openHandle(t *testing.T) *Handle {
	handle, err := NewHandle()
	drivertest.RequireLibrary(t, err)
	t.Cleanup(func() { require.NoError(t, handle.Close()) })
	return handle
}

func (m Matrix) index(batch, row, col int64) int64 {
	return batch*m.BatchStride + row*m.RowStride + col*m.ColStride
}

// checkProduct runs every candidate on small integers, with offset added to A.
// All sums are then exact in every type, whatever their order.
func checkProduct(t *testing.T, handle *Handle, p Problem, offset float64) {
	gpu := drivertest.Open(t)
	random := rand.New(rand.NewPCG(1, 2))
	draw := func(m Matrix, rows, cols int64, offset float64) []float64 {
		values := make([]float64, m.index(p.Batch-1, rows-1, cols-1)+1)
		for i := range values {
			values[i] = float64(random.IntN(5)-2) + offset
		}
		return values
	}
	upload := func(dataType DataType, values []float64) uintptr {
		if p.Alignment == 0 {
			return gpu.Upload(formats[dataType], append([]float64{0}, values...)) + uintptr(formats[dataType].Size)
		}
		return gpu.Upload(formats[dataType], values)
	}
	a, b, bias := draw(p.A, p.M, p.K, offset), draw(p.B, p.K, p.N, 0), draw(Matrix{ColStride: 1}, 1, p.N, 0)
	c, d := draw(p.C, p.M, p.N, 0), draw(p.D, p.M, p.N, 0)
	inPlace := p.C == p.D
	if inPlace {
		c = d
	}
	want := reference(p, a, b, c, bias, d)

	plan, err := handle.NewPlan(p)
	require.NoError(t, err)
	defer func() { require.NoError(t, plan.Close()) }()
	require.Error(t, plan.Select(plan.Candidates()))
	aAt, bAt, cAt, biasAt := upload(p.Input, a), upload(p.Input, b), upload(p.Output, c), upload(p.Output, bias)
	workspace := gpu.Alloc(p.WorkspaceLimit)
	for candidate := range plan.Candidates() {
		dAt := upload(p.Output, d)
		if inPlace {
			cAt = dAt
		}
		require.NoError(t, plan.Select(candidate))
		gpu.Replay(func() error { return plan.Run(gpu.Stream, aAt, bAt, cAt, biasAt, dAt, workspace) })
		require.Equal(t, want, gpu.Download(formats[p.Output], dAt, len(d)), fmt.Sprint("candidate ", candidate))
	}
}

// reference returns what d becomes; its padding is left as it was.
func reference(p Problem, a, b, c, bias, d []float64) []float64 {
	want := append([]float64(nil), d...)
	for batch := range p.Batch {
		for i := range p.M {
			for j := range p.N {
				var sum float64
				for k := range p.K {
					sum += a[p.A.index(batch, i, k)] * b[p.B.index(batch, k, j)]
				}
				if p.Addend {
					sum += c[p.C.index(batch, i, j)]
				}
				if p.Bias {
					sum += bias[j]
				}
				want[p.D.index(batch, i, j)] = sum
			}
		}
	}
	return want
}
