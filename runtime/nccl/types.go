package nccl

// Stream holds a CUstream or cudaStream_t.
type Stream uintptr

// DataType is the type of a buffer's elements.
type DataType int32

// The element types, numbered as in nccl.h.
const (
	Uint8    DataType = 1
	Int32    DataType = 2
	Int64    DataType = 4
	Float16  DataType = 6
	Float32  DataType = 7
	Float64  DataType = 8
	BFloat16 DataType = 9
)

// size returns an element's bytes, or 0 for an unknown type.
func (t DataType) size() int64 {
	switch t {
	case Uint8:
		return 1
	case Float16, BFloat16:
		return 2
	case Int32, Float32:
		return 4
	case Int64, Float64:
		return 8
	}
	return 0
}

// Op is a reduction. There is no average, because NCCL rounds its factor to
// the element type: sum, and scale in float32.
type Op int32

// The reductions, numbered as in nccl.h.
const (
	Sum  Op = 0
	Prod Op = 1
	Max  Op = 2
	Min  Op = 3
)

// UniqueID lets the ranks of one communicator find each other. It names a
// listener in the process that made it, and serves one communicator only.
type UniqueID [128]byte

// NewUniqueID starts that listener.
func NewUniqueID() (UniqueID, error) {
	var id UniqueID
	if err := library.Load(); err != nil {
		return id, err
	}
	err := check("ncclGetUniqueId", ncclGetUniqueID(&id))
	return id, err
}
