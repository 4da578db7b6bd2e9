package cudnn

// The enumerations of cudnn_graph.h that attention needs.

type descriptorKind int32 // cudnnBackendDescriptorType_t

const (
	kindPointwise      descriptorKind = 0
	kindEngineConfig   descriptorKind = 3
	kindHeuristics     descriptorKind = 4
	kindExecutionPlan  descriptorKind = 5
	kindPointwiseOp    descriptorKind = 13
	kindOperationGraph descriptorKind = 15
	kindVariantPack    descriptorKind = 16
	kindTensor         descriptorKind = 17
	kindMatmul         descriptorKind = 18
	kindMatmulOp       descriptorKind = 19
	kindReduction      descriptorKind = 21
	kindReductionOp    descriptorKind = 22
	kindReshapeOp      descriptorKind = 31
)

type attributeName int32 // cudnnBackendAttributeName_t

const (
	attrPointwiseMode      attributeName = 0
	attrPointwisePrecision attributeName = 1
	attrPointwiseAxis      attributeName = 9
	attrHeuristicsMode     attributeName = 200
	attrHeuristicsGraph    attributeName = 201
	attrHeuristicsResults  attributeName = 202
	attrPlanHandle         attributeName = 400
	attrPlanEngineConfig   attributeName = 401
	attrPlanWorkspaceSize  attributeName = 402
	attrPointwiseOpHow     attributeName = 750
	attrPointwiseOpX       attributeName = 751
	attrPointwiseOpB       attributeName = 752
	attrPointwiseOpY       attributeName = 753
	attrPointwiseOpDX      attributeName = 756
	attrPointwiseOpDY      attributeName = 757
	attrPointwiseOpT       attributeName = 758
	attrGraphHandle        attributeName = 800
	attrGraphOps           attributeName = 801
	attrTensorAlignment    attributeName = 900
	attrTensorDataType     attributeName = 901
	attrTensorDimensions   attributeName = 902
	attrTensorStrides      attributeName = 903
	attrTensorUID          attributeName = 906
	attrTensorIsVirtual    attributeName = 907
	attrTensorIsByValue    attributeName = 908
	attrTensorRagged       attributeName = 913
	attrPackUIDs           attributeName = 1000
	attrPackPointers       attributeName = 1001
	attrPackWorkspace      attributeName = 1003
	attrMatmulPrecision    attributeName = 1500
	attrMatmulOpA          attributeName = 1520
	attrMatmulOpB          attributeName = 1521
	attrMatmulOpC          attributeName = 1522
	attrMatmulOpHow        attributeName = 1523
	attrMatmulOpRows       attributeName = 1525
	attrMatmulOpColumns    attributeName = 1526
	attrMatmulOpDepth      attributeName = 1527
	attrReductionOperator  attributeName = 1600
	attrReductionPrecision attributeName = 1601
	attrReductionOpX       attributeName = 1610
	attrReductionOpY       attributeName = 1611
	attrReductionOpHow     attributeName = 1612
	attrReshapeOpX         attributeName = 2200
	attrReshapeOpY         attributeName = 2201
)

type valueKind int32 // cudnnBackendAttributeType_t

const (
	valueHandle        valueKind = 0
	valueDataType      valueKind = 1
	valueBool          valueKind = 2
	valueInt64         valueKind = 3
	valuePointer       valueKind = 6
	valueHeuristicMode valueKind = 8
	valuePointwiseMode valueKind = 14
	valueDescriptor    valueKind = 15
	valueReducer       valueKind = 18
)

type elementType int32 // cudnnDataType_t

const (
	typeFloat32  elementType = 0
	typeFloat16  elementType = 2
	typeInt32    elementType = 4
	typeBFloat16 elementType = 9
	typeInt64    elementType = 10
	typeBool     elementType = 11
)

type pointwiseMode int32 // cudnnPointwiseMode_t

const (
	modeAdd          pointwiseMode = 0
	modeMul          pointwiseMode = 1
	modeDiv          pointwiseMode = 6
	modeSub          pointwiseMode = 9
	modeExp          pointwiseMode = 13
	modeLog          pointwiseMode = 15
	modeIdentity     pointwiseMode = 21
	modeTanh         pointwiseMode = 101
	modeTanhBackward pointwiseMode = 201
	modeGreater      pointwiseMode = 302
	modeGreaterEqual pointwiseMode = 303
	modeLess         pointwiseMode = 304
	modeAnd          pointwiseMode = 400
	modeIndex        pointwiseMode = 501
	modeSelect       pointwiseMode = 601
)

type reducer int32 // cudnnReduceTensorOp_t

const (
	reduceSum reducer = 0
	reduceMax reducer = 3
)

const heuristicModeA int32 = 3 // CUDNN_HEUR_MODE_A
