// Package cublas multiplies row-major matrices with cuBLASLt.
//
// Calls need a current CUDA context; see package driver.
package cublas

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// ErrUnsupported matches the error of a valid problem that cuBLASLt has no
// algorithm for.
var ErrUnsupported = errors.New("cuBLASLt has no algorithm")

// status is a cublasStatus_t.
type status int32

const statusNotSupported status = 15

// Enumerations of cublasLt.h.
const (
	compute32F = 68
	compute64F = 70

	operationN = 0
	operationT = 1

	layoutBatchCount  = 5
	layoutBatchOffset = 6

	matmulTransA      = 3
	matmulTransB      = 4
	matmulEpilogue    = 7
	matmulBiasPointer = 8
	matmulScaleA      = 17
	matmulScaleB      = 18
	matmulFastAccum   = 25
	epilogueBias      = 4

	preferenceMaxWorkspace  = 1
	preferenceReductionMask = 3
	preferenceAlignmentA    = 5
	preferenceAlignmentB    = 6
	preferenceAlignmentC    = 7
	preferenceAlignmentD    = 8
	reductionInComputeType  = 2
)

// algorithm is a cublasLtMatmulAlgo_t.
type algorithm [8]uint64

// heuristicResult is a cublasLtMatmulHeuristicResult_t.
type heuristicResult struct {
	algorithm algorithm
	_         uint64 // workspaceSize
	state     status
	_         float32  // wavesCount
	_         [4]int32 // reserved
}

type attributeSetter func(object uintptr, attribute int32, value unsafe.Pointer, size uintptr) status

var (
	ltGetVersion       func() uint64
	ltGetCudartVersion func() uint64
	ltCreate           func(handle *uintptr) status
	ltDestroy          func(handle uintptr) status
	ltGetStatusString  func(code status) string

	ltLayoutCreate  func(layout *uintptr, dataType int32, rows, cols, leading int64) status
	ltLayoutSet     attributeSetter
	ltLayoutDestroy func(layout uintptr) status

	ltDescCreate  func(desc *uintptr, computeType, scaleType int32) status
	ltDescSet     attributeSetter
	ltDescDestroy func(desc uintptr) status

	ltPreferenceCreate  func(preference *uintptr) status
	ltPreferenceSet     attributeSetter
	ltPreferenceDestroy func(preference uintptr) status

	ltHeuristic func(handle, desc, aLayout, bLayout, cLayout, dLayout, preference uintptr,
		requested int32, results []heuristicResult, found *int32) status
	ltMatmul func(handle, desc uintptr, alpha *uint64, a, aLayout, b, bLayout uintptr,
		beta *uint64, c, cLayout, d, dLayout uintptr,
		algo *algorithm, workspace uintptr, workspaceSize int64, stream driver.Stream) status
)

var library = dl.Library{
	Name:    "cuBLASLt",
	Sonames: []string{"libcublasLt.so.13", "libcublasLt.so.12"},
	Prefer:  driver.UsableFirst,
	Install: dl.Packages("libcublas", "nvidia-cublas", "nvidia-cublas-cu12"),
	Symbols: []dl.Symbol{
		dl.Func(&ltGetVersion, "cublasLtGetVersion"),
		dl.Func(&ltGetCudartVersion, "cublasLtGetCudartVersion"),
		dl.Func(&ltCreate, "cublasLtCreate"),
		dl.Func(&ltDestroy, "cublasLtDestroy"),
		dl.Func(&ltGetStatusString, "cublasLtGetStatusString"),
		dl.Func(&ltLayoutCreate, "cublasLtMatrixLayoutCreate"),
		dl.Func(&ltLayoutSet, "cublasLtMatrixLayoutSetAttribute"),
		dl.Func(&ltLayoutDestroy, "cublasLtMatrixLayoutDestroy"),
		dl.Func(&ltDescCreate, "cublasLtMatmulDescCreate"),
		dl.Func(&ltDescSet, "cublasLtMatmulDescSetAttribute"),
		dl.Func(&ltDescDestroy, "cublasLtMatmulDescDestroy"),
		dl.Func(&ltPreferenceCreate, "cublasLtMatmulPreferenceCreate"),
		dl.Func(&ltPreferenceSet, "cublasLtMatmulPreferenceSetAttribute"),
		dl.Func(&ltPreferenceDestroy, "cublasLtMatmulPreferenceDestroy"),
		dl.Func(&ltHeuristic, "cublasLtMatmulAlgoGetHeuristic"),
		dl.Func(&ltMatmul, "cublasLtMatmul"),
	},
}

// Version returns cuBLASLt's version, as major × 10000 + minor × 100 + patch, and that of the CUDA it was
// built with, as major × 1000 + minor × 10. It needs no GPU.
func Version() (version, cuda int, err error) {
	if err := library.Load(); err != nil {
		return 0, 0, err
	}
	return int(ltGetVersion()), int(ltGetCudartVersion()), nil
}

func check(call string, code status) error {
	switch code {
	case 0:
		return nil
	case statusNotSupported:
		return fmt.Errorf("%w: %s: %s", ErrUnsupported, call, ltGetStatusString(code))
	default:
		return fmt.Errorf("%s: %s", call, ltGetStatusString(code))
	}
}

// word is the type of an attribute, whose width cuBLASLt checks.
type word interface{ int8 | int32 | int64 | uintptr }

func setLayout[T word](layout uintptr, attribute int32, value T) error {
	return check("cublasLtMatrixLayoutSetAttribute",
		ltLayoutSet(layout, attribute, unsafe.Pointer(&value), unsafe.Sizeof(value)))
}

func setDesc[T word](desc uintptr, attribute int32, value T) error {
	return check("cublasLtMatmulDescSetAttribute",
		ltDescSet(desc, attribute, unsafe.Pointer(&value), unsafe.Sizeof(value)))
}

func setPreference[T word](preference uintptr, attribute int32, value T) error {
	return check("cublasLtMatmulPreferenceSetAttribute",
		ltPreferenceSet(preference, attribute, unsafe.Pointer(&value), unsafe.Sizeof(value)))
}

// Handle is cuBLASLt's state for one CUDA context.
type Handle struct{ raw uintptr }

// NewHandle loads cuBLASLt and binds a handle to the current context.
func NewHandle() (*Handle, error) {
	if err := library.Load(); err != nil {
		return nil, err
	}
	h := new(Handle)
	if err := check("cublasLtCreate", ltCreate(&h.raw)); err != nil {
		return nil, err
	}
	return h, nil
}

// Close releases the handle. Close its plans first.
func (h *Handle) Close() error {
	raw := h.raw
	if raw == 0 {
		return nil
	}
	h.raw = 0
	return check("cublasLtDestroy", ltDestroy(raw))
}
