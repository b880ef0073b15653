"""Computing a static int8 network's box coordinates in float, so that its grid can follow another input size.

Before: DequantizeLinear(QuantizeLinear(distances + DequantizeLinear(the grid, rounded to integers)))
After:  distances + the exact grid, and all that follows it in float too
"""

import numpy as np

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.quantisation import FloatTwins, operand_of, operands, read_weights, rounding_of
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.runner import PassResult, run_pass

_ARITHMETIC = ("Add", "Sub", "Mul")
_SPACINGS = 2.0 ** np.arange(6, -1, -1)  # between a grid's points, which count pixels or cells
_LARGEST_ERROR = 0.03  # of an output, by root mean square. Rounding moves YOLOv8's boxes by under 0.01.


def unround_coordinates(traced: TracedModel) -> TracedModel:
    """The network with no rounding of its grids or after them, or as it was if that fails its check."""
    try:
        return run_pass(traced, _remove_rounding, _check_near)
    except VerificationError as error:
        return traced.with_note(f"left its coordinates rounded: {error.problem}")


def _remove_rounding(traced: TracedModel) -> PassResult | None:
    tail = last_convolutions(traced)[1]
    read = {name for node in tail if node.op_type.removeprefix("QLinear") in _ARITHMETIC for name in node.input}
    tables = {name for name in read - traced.live if np.prod(traced.shape(name)) > 4}  # more than one box's worth
    wanted = topology.downstream(topology.readers(tail), tables)
    wanted |= topology.upstream(traced.made_by, tables, stop=traced.live) - traced.live
    nodes = [node for node in traced.proto.graph.node if node.output[0] in wanted]
    rounded = [operand_of(node) for node in nodes if node.op_type == "DequantizeLinear"]
    rounded += [operand for node in nodes if node.op_type in ("QLinearAdd", "QLinearMul") for operand in operands(node)]
    if not rounded:
        return None
    editor, grids = Editor(traced.proto, "coordinates"), {}
    for operand in rounded:
        rounding = rounding_of(traced, operand)
        if rounding and (values := read_weights(traced, operand, 0)) is not None:
            grids[operand[0]] = editor.g.constant(snap_to_grid(values, rounding.step))
    FloatTwins(editor, traced, nodes, grids)
    return PassResult(editor.finish(), inexact="its coordinates are no longer rounded")


def snap_to_grid(values: np.ndarray, step: float) -> np.ndarray:
    """The corners or centres of cells that were rounded to these multiples of `step`. Other `values` are kept."""
    for spacing in _SPACINGS[step < _SPACINGS]:
        for offset in (0, spacing / 2):
            exact = np.rint((values - offset) / spacing) * spacing + offset
            if np.abs(exact - values).max() <= 0.501 * step:
                return exact.astype(values.dtype)
    return values


def _check_near(before: TracedModel, after: TracedModel) -> None:
    for name in before.outputs:
        old, new = (each.runs[0].values[name].astype(np.float32) for each in (before, after))
        boxes = int(np.argmax(old.shape))  # rounding also kept each field within a range
        gap = np.linalg.norm(new.clip(old.min(boxes, keepdims=True), old.max(boxes, keepdims=True)) - old)
        if not gap <= _LARGEST_ERROR * np.linalg.norm(old):
            raise VerificationError(f"in float, {name!r} changes by more than rounding explains.")
