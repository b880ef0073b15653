"""Static int8 in the QDQ format: a QuantizeLinear and its DequantizeLinear round each value alone.

Before: Gather(cells) <- DequantizeLinear <- QuantizeLinear <- x
After:  Clip(Round((Gather(cells) <- x) / step)) * step

Plain arithmetic stands in for the pair, since a runtime would take it as leave to round a Gemm's weights again.
"""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto

from nms_onnx.emit.pushdown.rules.pointwise import add_unary
from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import NoRule, View
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.quantisation import Rounding, dequantiser_of, operand_of, result_of, rounding_of


def dequantise(steps: Steps, node: NodeProto) -> list[View]:
    quantiser = steps.traced.made_by.get(node.input[0])
    if quantiser is None or quantiser.op_type != "QuantizeLinear":
        raise NoRule("its integers do not come straight from a QuantizeLinear")
    rounding, back = rounding_of(steps.traced, result_of(quantiser)), rounding_of(steps.traced, operand_of(node))
    if rounding is None or rounding != back:
        raise NoRule("it does not round the whole tensor to one step")
    size = np.float32(rounding.step)

    def round_values(values: Tensor) -> Tensor:
        return (values / size).apply("Round").apply("Clip", float(rounding.lowest), float(rounding.highest)) * size

    view, operator = steps.view(quantiser.input[0]), steps.find_step(quantiser.input[0])
    if all(step.rounding == rounding for step, _ in steps.owners(view.columns.ravel())):
        return [view]  # already rounded so, as after a Reshape
    step = add_unary(steps, node, view, round_values, rises=True)
    step.rounding, step.fused_with = rounding, operator
    return [step.view]


def as_quantised(steps: Steps, node: NodeProto, apply: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`apply` between the same quantisers as `node`, if it has any.

    ONNX Runtime's integer Softmax is an approximation. This gets the rows the kernel that the whole tensor had.
    """
    before = dequantiser_of(steps.traced, node.input[0])
    readers = (each for each in steps.traced.made_by.values() if node.output[0] in each.input)
    after = next((each for each in readers if each.op_type == "QuantizeLinear"), None)
    if before is None or after is None:
        return apply
    first, last = rounding_of(steps.traced, operand_of(before)), rounding_of(steps.traced, result_of(after))
    if first is None or last is None or not all(each.highest - each.lowest == 255 for each in (first, last)):
        return apply
    return lambda values: _through_bytes(apply(_through_bytes(values, first)), last)


def _through_bytes(values: Tensor, rounding: Rounding) -> Tensor:
    """Always unsigned ones: from opset 21, ONNX Runtime 1.32 fails to load signed ones beside a Reshape."""
    step, zero = np.float32(rounding.step), np.uint8(-rounding.lowest)
    return values.apply("QuantizeLinear", step, zero).apply("DequantizeLinear", step, zero)
