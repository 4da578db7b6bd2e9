package nccl

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/lockstep-ml/lockstep/internal/nvidia/dl"
)

// result is an ncclResult_t.
type result int32

const (
	success    result = 0
	inProgress result = 7
)

// idByValue is an ncclUniqueId as an argument: C copies structs, not arrays.
type idByValue struct{ bytes UniqueID }

// config is ncclConfig_t as of configVersion. Later versions fill in the rest.
type config struct {
	size           uint64
	magic, version uint32

	blocking, cgaClusterSize, minCTAs, maxCTAs int32

	netName    uintptr
	splitShare int32
}

const configVersion = 21801

func nonBlockingConfig() *config {
	const unset = math.MinInt32
	return &config{
		size: uint64(unsafe.Sizeof(config{})), magic: 0xcafebeef, version: configVersion,
		blocking: 0, cgaClusterSize: unset, minCTAs: unset, maxCTAs: unset, netName: 0, splitShare: unset,
	}
}

var (
	ncclGetVersion     func(code *int32) result
	ncclGetErrorString func(code result) string
	ncclGetLastError   func(comm uintptr) string
	ncclGetUniqueID    func(id *UniqueID) result

	ncclCommInitRankConfig func(comm *uintptr, size int32, id idByValue, rank int32, config *config) result
	ncclCommGetAsyncError  func(comm uintptr, state *result) result
	ncclCommFinalize       func(comm uintptr) result
	ncclCommDestroy        func(comm uintptr) result
	ncclCommAbort          func(comm uintptr) result

	ncclGroupStart    func() result
	ncclGroupEnd      func() result
	ncclAllReduce     func(send, recv uintptr, count int64, t DataType, op Op, comm uintptr, s Stream) result
	ncclReduceScatter func(send, recv uintptr, count int64, t DataType, op Op, comm uintptr, s Stream) result
	ncclReduce        func(send, recv uintptr, count int64, t DataType, op Op, root int32, comm uintptr, s Stream) result
	ncclAllGather     func(send, recv uintptr, count int64, t DataType, comm uintptr, s Stream) result
	ncclBroadcast     func(send, recv uintptr, count int64, t DataType, root int32, comm uintptr, s Stream) result
	ncclSend          func(send uintptr, count int64, t DataType, peer int32, comm uintptr, s Stream) result
	ncclRecv          func(recv uintptr, count int64, t DataType, peer int32, comm uintptr, s Stream) result
)

var library = dl.Library{
	Name:    "NCCL",
	Sonames: []string{"libnccl.so.2"},
	Install: dl.Packages("nccl", "nvidia-nccl-cu13", "nvidia-nccl-cu12"),
	Symbols: []dl.Symbol{
		dl.Func(&ncclGetVersion, "ncclGetVersion"),
		dl.Func(&ncclGetErrorString, "ncclGetErrorString"),
		dl.Func(&ncclGetLastError, "ncclGetLastError"),
		dl.Func(&ncclGetUniqueID, "ncclGetUniqueId"),
		dl.Func(&ncclCommInitRankConfig, "ncclCommInitRankConfig"),
		dl.Func(&ncclCommGetAsyncError, "ncclCommGetAsyncError"),
		dl.Func(&ncclCommFinalize, "ncclCommFinalize"),
		dl.Func(&ncclCommDestroy, "ncclCommDestroy"),
		dl.Func(&ncclCommAbort, "ncclCommAbort"),
		dl.Func(&ncclGroupStart, "ncclGroupStart"),
		dl.Func(&ncclGroupEnd, "ncclGroupEnd"),
		dl.Func(&ncclAllReduce, "ncclAllReduce"),
		dl.Func(&ncclReduceScatter, "ncclReduceScatter"),
		dl.Func(&ncclReduce, "ncclReduce"),
		dl.Func(&ncclAllGather, "ncclAllGather"),
		dl.Func(&ncclBroadcast, "ncclBroadcast"),
		dl.Func(&ncclSend, "ncclSend"),
		dl.Func(&ncclRecv, "ncclRecv"),
	},
}

// check does not count "in progress" as a failure.
func check(call string, code result) error {
	if code == success || code == inProgress {
		return nil
	}
	if detail := ncclGetLastError(0); detail != "" {
		return fmt.Errorf("%s: %s: %s", call, ncclGetErrorString(code), detail)
	}
	return fmt.Errorf("%s: %s", call, ncclGetErrorString(code))
}
