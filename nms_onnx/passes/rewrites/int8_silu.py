"""Letting ONNX Runtime fuse a float SiLU that follows an int8 convolution, as in Ultralytics' int8 exports.

Before: x = DequantizeLinear(integers), then x * Sigmoid(x)
After:  x = Max(DequantizeLinear(integers)), then x * Sigmoid(x)

ONNX Runtime gives each reader of a DequantizeLinear a copy of its own, and then no longer sees one SiLU. Max of one
tensor changes nothing, but unlike Identity it stays. It costs less than the second copy did.
"""

from onnx import TensorProto

from nms_onnx.passes.rewrites.rewriter import Rewriter


def fuse_dequantised_silu(m: Rewriter) -> int:
    count = 0
    for node in m.of_type("DequantizeLinear"):
        readers = m.readers(node.output[0])
        if [reader.op_type for reader in readers] != ["Sigmoid", "Mul"] or not m.maker(node.input[0], "QuantizeLinear"):
            continue
        if m.traced.types.get(node.input[0]) != TensorProto.UINT8:
            continue  # with one reader, signed integers would get other kernels on x86, which round differently
        sigmoid, product = readers
        if m.only_reader(sigmoid.output[0], "Mul") is product:
            x = m.tensor(node.output[0]).apply("Max")
            m.replace(product.output[0], x * x.apply("Sigmoid"))
            count += 1
    return count
