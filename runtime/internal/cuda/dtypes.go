package cuda

import (
	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cublas"
	"github.com/lockstep-ml/lockstep/internal/nvidia/cudnn"
	"github.com/lockstep-ml/lockstep/runtime/nccl"
)

// libraryTypes gives each dtype's name in NVIDIA's libraries. The kernel table sends no dtype to one that lacks it.
var libraryTypes = [...]struct {
	nccl   nccl.DataType
	cublas cublas.DataType
	cudnn  cudnn.DataType
}{
	ir.F32:  {nccl: nccl.Float32, cublas: cublas.Float32},
	ir.BF16: {nccl: nccl.BFloat16, cublas: cublas.BFloat16, cudnn: cudnn.BFloat16},
	ir.F16:  {nccl: nccl.Float16, cublas: cublas.Float16, cudnn: cudnn.Float16},
	ir.F64:  {nccl: nccl.Float64, cublas: cublas.Float64},
	ir.I32:  {nccl: nccl.Int32},
	ir.I64:  {nccl: nccl.Int64},
	ir.Bool: {nccl: nccl.Uint8},
	// NCCL only moves these, since no op reduces in 8 bits.
	ir.E4M3: {nccl: nccl.Uint8, cublas: cublas.Float8E4M3},
	ir.E5M2: {nccl: nccl.Uint8, cublas: cublas.Float8E5M2},
}
