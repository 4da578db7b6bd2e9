// Package cudnn runs fused attention through cuDNN 9's backend API.
//
// Calls need a current CUDA context; see package driver.
package cudnn

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

// ErrUnsupported matches the error of a valid request that this cuDNN, on this
// GPU, does not serve. The caller can fall back to another kernel.
var ErrUnsupported = errors.New("unsupported by cuDNN")

// status is a cudnnStatus_t. Its thousands give its category.
type status int32

const statusNotSupported status = 3000

var (
	cudnnGetVersion         func() uint64
	cudnnGetCudartVersion   func() uint64
	cudnnGetErrorString     func(code status) string
	cudnnGetLastErrorString func(message []byte, size uint64)
	cudnnCreate             func(handle *uintptr) status
	cudnnDestroy            func(handle uintptr) status
	cudnnSetStream          func(handle uintptr, stream driver.Stream) status

	backendCreate   func(kind descriptorKind, d *descriptor) status
	backendDestroy  func(d descriptor) status
	backendFinalize func(d descriptor) status
	backendSet      func(d descriptor, name attributeName, kind valueKind, count int64, values unsafe.Pointer) status
	backendGet      func(d descriptor, name attributeName, kind valueKind, capacity int64, count *int64, values unsafe.Pointer) status
	backendExecute  func(handle uintptr, plan, variantPack descriptor) status
)

var library = dl.Library{
	Name:    "cuDNN 9",
	Sonames: []string{"libcudnn.so.9"},
	Install: dl.Packages("libcudnn", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
	Symbols: []dl.Symbol{
		dl.Func(&cudnnGetVersion, "cudnnGetVersion"),
		dl.Func(&cudnnGetCudartVersion, "cudnnGetCudartVersion"),
		dl.Func(&cudnnGetErrorString, "cudnnGetErrorString"),
		dl.Func(&cudnnGetLastErrorString, "cudnnGetLastErrorString"),
		dl.Func(&cudnnCreate, "cudnnCreate"),
		dl.Func(&cudnnDestroy, "cudnnDestroy"),
		dl.Func(&cudnnSetStream, "cudnnSetStream"),
		dl.Func(&backendCreate, "cudnnBackendCreateDescriptor"),
		dl.Func(&backendDestroy, "cudnnBackendDestroyDescriptor"),
		dl.Func(&backendFinalize, "cudnnBackendFinalize"),
		dl.Func(&backendSet, "cudnnBackendSetAttribute"),
		dl.Func(&backendGet, "cudnnBackendGetAttribute"),
		dl.Func(&backendExecute, "cudnnBackendExecute"),
	},
}

// Version returns cuDNN's version, as major × 10000 + minor × 100 + patch, and that of the CUDA it was
// built with, as major × 1000 + minor × 10. It needs no GPU.
func Version() (version, cuda int, err error) {
	if err := library.Load(); err != nil {
		return 0, 0, err
	}
	return int(cudnnGetVersion()), int(cudnnGetCudartVersion()), nil
}

func check(call string, code status) error {
	if code == 0 {
		return nil
	}
	detail := make([]byte, 2048)
	cudnnGetLastErrorString(detail, uint64(len(detail)))
	err := fmt.Errorf("%s: %s: %s", call, cudnnGetErrorString(code), dl.CString(detail))
	if code/1000 == statusNotSupported/1000 {
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	return err
}

// Handle is cuDNN's state for one CUDA context. Neither it nor its plans are
// safe for concurrent use.
type Handle struct {
	raw     uintptr
	version int // major×10000 + minor×100 + patch
}

// NewHandle loads cuDNN and binds a handle to the current context.
func NewHandle() (*Handle, error) {
	if err := library.Load(); err != nil {
		return nil, err
	}
	h := &Handle{version: int(cudnnGetVersion())}
	if err := check("cudnnCreate", cudnnCreate(&h.raw)); err != nil {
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
	return check("cudnnDestroy", cudnnDestroy(raw))
}
