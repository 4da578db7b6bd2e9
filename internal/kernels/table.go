package kernels

import "github.com/lockstep-ml/lockstep/internal/ir"

// all lists every GPU kernel. The rows of one op stand in order of preference, and its last row runs
// on any GPU and takes any node.
var all = []Kernel{
	{
		Name: "cublaslt_matmul", Ops: ops(ir.MatMul), Library: CuBLASLt, Refuses: cublasRefuses,
		Reads: []Access{Matrices, Matrices}, Workspace: cublasWorkspace, SharesWorkspace: true, Price: Price{Class: MatMul},
	},
	{
		Name: "plain_matmul", Ops: ops(ir.MatMul), Generate: matMul, Fallback: true,
		Reads: []Access{Matrices, Matrices}, Price: Price{Class: Scalar, Efficiency: 0.05},
	},
	{
		Name: "hopper_fused_matmul", Ops: ops(ir.FusedMatMul), Generate: denseHopper, RunsOn: onlyHopper, Refuses: denseHopperRefuses,
		Reads: []Access{MatrixLines, MatrixLines}, ReadsOthers: MatrixRows, Writes: MatrixRows, Alignment: packBytes,
		Workspace: denseWorkspace, Price: Price{Class: HopperMatMul},
	},
	{
		Name: "plain_fused_matmul", Ops: ops(ir.FusedMatMul), Generate: densePlain, Fallback: true,
		Reads: []Access{Matrices, Matrices}, ReadsOthers: MatrixRows, Writes: MatrixRows,
		Workspace: denseWorkspace, Price: Price{Class: Scalar, Efficiency: 0.025},
	},
	{
		Name: "hopper_linear_loss", Ops: ops(ir.LinearLoss), Generate: linearLossHopper, RunsOn: onlyHopper, Refuses: linearLossRefuses,
		Reads: []Access{MatrixLines, MatrixLines}, Alignment: packBytes, Workspace: linearLossWorkspace, Price: Price{Class: HopperMatMul},
	},
	{
		Name: "plain_linear_loss", Ops: ops(ir.LinearLoss), Generate: linearLossPlain, Fallback: true,
		Reads: []Access{Matrices, Matrices}, Price: Price{Class: Scalar, Efficiency: 0.05},
	},
	{
		Name: "hopper_rotary_matmul", Ops: ops(ir.RotaryMatMul), Generate: rotaryMatMulHopper, RunsOn: onlyHopper, Refuses: rotaryMatMulRefuses,
		Reads: []Access{MatrixLines, MatrixLines}, Alignment: packBytes, Workspace: tileCounterWorkspace, Price: Price{Class: HopperMatMul},
	},
	{
		Name: "plain_rotary_matmul", Ops: ops(ir.RotaryMatMul), Generate: rotaryMatMulPlain, Fallback: true,
		Reads: []Access{Matrices, Matrices}, Price: Price{Class: Scalar, Efficiency: 0.025},
	},
	{
		Name: "thin_matmul_grad", Ops: ops(ir.ThinMatMulGrad), Generate: thinGrad, RunsOn: sinceAmpere, Refuses: thinGradRefuses,
		ReadsOthers: MatrixRows, Alignment: packBytes, Workspace: thinGradWorkspace, Price: Price{Class: MatMul},
	},
	{
		Name: "plain_thin_matmul_grad", Ops: ops(ir.ThinMatMulGrad), Generate: thinGradPlain, Fallback: true,
		ReadsOthers: MatrixRows, Price: Price{Class: Scalar, Efficiency: 0.05},
	},

	{
		Name: "cublaslt_fp8_matmul", Ops: ops(ir.ScaledMatMul), Library: CuBLASLt, Refuses: cublasFP8Refuses,
		Reads: []Access{MatrixRows, MatrixRows}, Workspace: cublasWorkspace, SharesWorkspace: true, Price: Price{Class: MatMul},
	},
	{
		Name: "plain_fp8_matmul", Ops: ops(ir.ScaledMatMul), Generate: matMul, Fallback: true,
		Reads: []Access{MatrixRows, MatrixRows}, Price: Price{Class: Scalar, Efficiency: 0.05},
	},
	{Name: "find_scale", Ops: ops(ir.FindScale), Generate: findScale, ReadsOthers: AnyStrides},
	{Name: "quantize", Ops: ops(ir.Quantize), Generate: quantize, ReadsOthers: AnyStrides, Writes: LastDense, Price: Price{Class: Stream}},

	{
		// Its operands are dense, because cuDNN 9.14 faults on ragged ones that are parts of one tensor.
		Name: "cudnn_ragged_attention", Ops: ops(ir.Attention), Library: CuDNN, RunsOn: hasRaggedAttention, Refuses: raggedRefuses,
		Alignment: packBytes, Workspace: raggedWorkspace, Price: Price{Class: Attention},
	},
	{
		Name: "cudnn_attention", Ops: ops(ir.Attention), Library: CuDNN, RunsOn: sinceAmpere, Refuses: cudnnRefuses,
		Reads: queriesKeysValues, Alignment: packBytes, Workspace: cudnnWorkspace, Price: Price{Class: Attention},
	},
	{
		Name: "tiled_attention", Ops: ops(ir.Attention), Generate: tiledAttention, RunsOn: sinceAmpere, Refuses: tiledAttentionRefuses,
		Reads: queriesKeysValues, Alignment: packBytes, Fallback: true, Price: Price{Class: GroupedMatMul, Efficiency: 0.38},
	},
	{
		Name: "plain_attention", Ops: ops(ir.Attention), Generate: attention, Fallback: true,
		Reads: queriesKeysValues, Price: Price{Class: Scalar, Efficiency: 0.17},
	},
	{
		Name: "cudnn_ragged_attention_grad", Ops: ops(ir.AttentionGrad), Library: CuDNN, RunsOn: hasRaggedAttention, Refuses: raggedRefuses,
		Alignment: packBytes, Workspace: raggedWorkspace, Price: Price{Class: AttentionGrad},
	},
	{
		Name: "cudnn_attention_grad", Ops: ops(ir.AttentionGrad), Library: CuDNN, RunsOn: sinceAmpere, Refuses: cudnnRefuses,
		Reads: queriesKeysValues, Writes: TokenRows, Alignment: packBytes, Workspace: cudnnGradWorkspace, Price: Price{Class: AttentionGrad},
	},
	{
		Name: "tiled_attention_grad", Ops: ops(ir.AttentionGrad), Generate: tiledAttentionGrad, RunsOn: sinceAmpere,
		Refuses: tiledAttentionRefuses, Reads: queriesKeysValues, Writes: TokenRows, Alignment: packBytes, Workspace: attentionGradWorkspace,
		Fallback: true, Price: Price{Class: GroupedMatMul, Efficiency: 0.27},
	},
	{
		Name: "plain_attention_grad", Ops: ops(ir.AttentionGrad), Generate: attentionGrad, Fallback: true,
		Reads: queriesKeysValues, Writes: TokenRows, Workspace: attentionGradWorkspace, Price: Price{Class: Scalar, Efficiency: 0.155},
	},

	{
		Name: "hopper_grouped_matmul", Ops: groupedOps, Generate: groupedHopper, RunsOn: onlyHopper, Refuses: tiledGroupedRefuses,
		Writes: MatrixRows, Alignment: packBytes, Workspace: tileCounterWorkspace, Price: Price{Class: HopperGroupedMatMul},
	},
	{
		Name: "tiled_grouped_matmul", Ops: groupedOps, Generate: groupedAmpere, RunsOn: sinceAmpere, Refuses: tiledGroupedRefuses,
		Writes: MatrixRows, Alignment: packBytes, Price: Price{Class: GroupedMatMul},
	},
	{
		Name: "plain_grouped_matmul", Ops: groupedOps, Generate: groupedPlain, Fallback: true,
		Writes: MatrixRows, Price: Price{Class: Scalar, Efficiency: 0.025},
	},
	{Name: "dispatch", Ops: ops(ir.Dispatch, ir.Combine), Generate: dispatchOrCombine},
	{Name: "choice_dots", Ops: ops(ir.ChoiceDots), Generate: choiceDots},

	{Name: "norm", Ops: ops(ir.Norm), Generate: norm},
	{Name: "norm_grad", Ops: ops(ir.NormGrad), Generate: normGrad, Workspace: normGradWorkspace},
	{Name: "rotary", Ops: ops(ir.Rotary), Generate: rotary, Reads: []Access{TokenRows}, Writes: TokenRows},
	{Name: "logits", Ops: ops(ir.LogitStats, ir.LogitGrad, ir.LogitLoss), Generate: logits},
	{Name: "fold", Ops: ops(ir.Fold), Generate: fold, Workspace: foldWorkspace},
	{Name: "fused_fold", Ops: ops(ir.FusedFold), Generate: fusedFold, ReadsOthers: AnyStrides, Workspace: fusedFoldWorkspace},
	{Name: "squared_norm", Ops: ops(ir.SquaredNorm), Generate: squaredNorm, Workspace: squaredNormWorkspace},
	{Name: "gather", Ops: ops(ir.Gather, ir.Permute), Generate: gather},
	{Name: "scatter", Ops: ops(ir.Scatter), Generate: scatter, Workspace: scatterWorkspace},
	{Name: "sort_ids", Ops: ops(ir.SortIDs), Generate: sortIDs},
	{Name: "assign_slots", Ops: ops(ir.AssignSlots), Generate: assignSlots},
	{Name: "positions", Ops: ops(ir.Iota, ir.Random), Generate: positions},
	{Name: "shard", Ops: ops(ir.Shard), Generate: shard},
	// Lowering makes an elementwise copy of each part that is not in place already.
	{Name: "copy_parts", Ops: ops(ir.Concat), ReadsOthers: AnyStrides},

	// These two serve a whole class of ops each.
	{Name: elementwiseName, Generate: elementwise, ReadsOthers: AnyStrides, Writes: AnyStrides, Price: Price{Class: Stream}},
	{Name: customName, Generate: custom, Price: Price{Class: Declared}},
}

const elementwiseName, customName = "elementwise", "custom"

var queriesKeysValues = []Access{TokenRows, TokenRows, TokenRows}

var groupedOps = ops(ir.GroupedMatMul, ir.GroupedOuter)

func ops(covered ...*ir.Op) []*ir.Op { return covered }

// onlyHopper suits a kernel whose instructions later GPUs have dropped.
func onlyHopper(c Capability) bool { return c == Hopper }

func sinceAmpere(c Capability) bool { return c >= Ampere }
