"""The TensorFlow operations that kdet runs from a SavedModel.

None reads or writes a file, prints, reaches the network or calls Python.
"""

_CONTROL = (
    *("Assert", "Case", "Const", "EnsureShape", "Identity", "IdentityN", "If", "NoOp"),
    *("PartitionedCall", "PlaceholderWithDefault", "PreventGradient", "Snapshot", "While"),
    *("StatefulPartitionedCall", "StatelessCase", "StatelessIf", "StatelessWhile", "StopGradient"),
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ReadVariableOp"),
    *("ResourceGather", "ResourceGatherNd", "VariableShape", "CheckNumerics"),
    *("EmptyTensorList", "TensorListElementShape", "TensorListFromTensor", "TensorListGetItem"),
    *("TensorListLength", "TensorListPopBack", "TensorListPushBack", "TensorListReserve"),
    *("TensorListSetItem", "TensorListStack", "TensorListConcatV2", "TensorListGather"),
    *("OptionalFromValue", "OptionalGetValue", "OptionalHasValue", "OptionalNone", "FakeParam"),
)
_ARRAYS = (
    *("BatchToSpaceND", "Bitcast", "BroadcastArgs", "BroadcastTo", "Cast", "ConcatV2", "Diag"),
    *("ConjugateTranspose", "DepthToSpace", "DiagPart", "DynamicPartition", "DynamicStitch"),
    *("ExpandDims", "Fill", "GatherNd", "GatherV2", "InvertPermutation", "LinSpace", "ListDiff"),
    *("LowerBound", "MatrixBandPart", "MatrixDiagPartV3", "MatrixDiagV3", "MatrixSetDiagV3"),
    *("MirrorPad", "OneHot", "OnesLike", "Pack", "Pad", "PadV2", "Range", "Rank", "Reshape"),
    *("ReverseSequence", "ReverseV2", "Roll", "ScatterNd", "Select", "SelectV2", "Shape", "ShapeN"),
    *("Size", "Slice", "SpaceToBatchND", "SpaceToDepth", "Split", "SplitV", "Squeeze", "Tile"),
    *("StridedSlice", "TensorScatterAdd", "TensorScatterMax", "TensorScatterMin", "TopKV2"),
    *("TensorScatterSub", "TensorScatterUpdate", "TensorStridedSliceUpdate", "Transpose", "Unique"),
    *("UniqueV2", "Unpack", "UnravelIndex", "UpperBound", "Where", "ZerosLike"),
)
_MATH = (
    *("Abs", "Acos", "Acosh", "Add", "AddN", "AddV2", "All", "Angle", "Any", "ArgMax", "ArgMin"),
    *("Asin", "Asinh", "Atan", "Atan2", "Atanh", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"),
    *("Bincount", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Bucketize", "Ceil", "ClipByValue"),
    *(
        "Complex",
        "ComplexAbs",
        "Conj",
        "Cos",
        "Cosh",
        "Cross",
        "Cumprod",
        "Cumsum",
        "DenseBincount",
    ),
    *("CumulativeLogsumexp", "Digamma", "Div", "DivNoNan", "Einsum", "Equal", "Erf", "Erfc", "Exp"),
    *("Erfinv", "EuclideanNorm", "Expm1", "Floor", "FloorDiv", "FloorMod", "Greater", "Imag"),
    *("GreaterEqual", "Inv", "Invert", "IsFinite", "IsInf", "IsNan", "LeftShift", "Less", "Lgamma"),
    *("LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "MatMul", "Max"),
    *("Maximum", "Mean", "Min", "Minimum", "Mod", "Mul", "MulNoNan", "Neg", "NotEqual", "Pow"),
    *("Prod", "Real", "RealDiv", "Reciprocal", "RightShift", "Rint", "Round", "Rsqrt", "Sign"),
    *("Sin", "Sinh", "Sqrt", "Square", "SquaredDifference", "Sub", "Sum", "Tan", "TruncateDiv"),
    *("TruncateMod", "Xdivy", "Xlog1py", "Xlogy"),
    *("SegmentMax", "SegmentMean", "SegmentMin", "SegmentProd", "SegmentSum", "UnsortedSegmentMax"),
    *("UnsortedSegmentMin", "UnsortedSegmentProd", "UnsortedSegmentSum"),
    *("Cholesky", "MatrixDeterminant", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve"),
    *("Qr", "SelfAdjointEigV2", "Svd"),
    *("FFT", "FFT2D", "IFFT", "IFFT2D", "IRFFT", "IRFFT2D", "RFFT", "RFFT2D"),
    *("RandomStandardNormal", "RandomUniform", "StatelessRandomGetKeyCounter"),
    *("StatelessRandomNormalV2", "StatelessRandomUniformV2", "StatelessRandomUniformIntV2"),
)
_NETWORKS = (
    *("AvgPool", "AvgPool3D", "BiasAdd", "Conv", "Conv2D", "Conv2DBackpropInput", "Conv3D"),
    *("Conv3DBackpropInputV2", "DepthwiseConv2dNative", "Dilation2D", "Elu", "FusedBatchNormV3"),
    *("L2Loss", "LRN", "LeakyRelu", "LogSoftmax", "MaxPool", "MaxPool3D", "MaxPoolV2", "Relu"),
    *("MaxPoolWithArgmax", "Relu6", "Selu", "Sigmoid", "Softmax", "Softplus", "Softsign", "Tanh"),
    *("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"),
)
_IMAGES = (
    *("AdjustContrastv2", "AdjustHue", "AdjustSaturation", "CombinedNonMaxSuppression"),
    *("CropAndResize", "DecodeImage", "DecodeJpeg", "DecodePng", "ExtractImagePatches"),
    *("ExtractJpegShape", "HSVToRGB", "ImageProjectiveTransformV3", "RGBToHSV", "ResizeArea"),
    *("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor", "ScaleAndTranslate"),
    *("DecodePaddedRaw", "DecodeRaw", "StringLength", "StringSplitV2", "Substr"),
)
# An export catches a decoder's error with these.
_DATASETS = (
    *("ConcatenateDataset", "DatasetToSingleElement", "IgnoreErrorsDataset", "MapDataset"),
    *("TakeDataset", "TensorDataset"),
)

HARMLESS = frozenset((*_CONTROL, *_ARRAYS, *_MATH, *_NETWORKS, *_IMAGES, *_DATASETS))

# Every SavedModel has these, for loaders that use a session. kdet never runs them: TensorFlow's
# Python loader reads the variables from the export's own folder with operations of its own.
FOR_SESSIONS = frozenset(
    (
        *("DisableCopyOnRead", "MergeV2Checkpoints", "Placeholder", "RestoreV2", "SaveV2"),
        *("ShardedFilename", "StaticRegexFullMatch", "StringJoin", "VarHandleOp"),
        "VarIsInitializedOp",
    )
)
