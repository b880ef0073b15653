"""The groups of ONNX operators that more than one part of the package tells apart."""

FLOAT_CONVOLUTIONS = ("Conv", "ConvTranspose")
CONVOLUTIONS = (*FLOAT_CONVOLUTIONS, "ConvInteger", "QLinearConv", "FusedConv")
FLOAT_LAYERS = (*FLOAT_CONVOLUTIONS, "MatMul", "Gemm")  # the operators that hold most of a network's weights
RESIZERS = ("Resize", "Upsample")

RESHAPERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")  # these keep every value
SLICERS = ("Slice", "Split", "Gather")  # these keep some of the values of their first input
MOVERS = (*RESHAPERS, *SLICERS, "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth")  # alike on integers and floats
GATHERERS = ("Gather", "GatherElements", "GatherND", "Compress")
SHAPE_READERS = ("Shape", "Size")

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
NMS = "NonMaxSuppression"
SELECTORS = (NMS, "TopK", "NonZero", "Compress")  # these pick rows by their values
QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
