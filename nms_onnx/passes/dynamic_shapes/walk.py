"""One walk through the network, which follows every tensor's axes and rewrites what had a length written in."""

from collections.abc import Callable
from math import lcm

from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.dynamic_shapes import arithmetic, maps, moves
from nms_onnx.passes.dynamic_shapes.factors import Axes, Band, CannotResize, constant_axis, follows_size, measure
from nms_onnx.passes.dynamic_shapes.tracker import Tracker

_Rule = Callable[[Tracker, NodeProto], Axes | list[Axes]]  # the first output's axes, or a list for every output

_OPERATORS: dict[_Rule, str] = {
    maps.windowed: "Conv ConvInteger QLinearConv ConvTranspose MaxPool AveragePool LpPool",
    maps.padded: "Pad",
    maps.sampled: "GridSample",
    maps.resize: "Resize",
    maps.blocks_moved: "DepthToSpace SpaceToDepth",
    moves.reshape: "Reshape",
    moves.flatten: "Flatten",
    moves.squeeze: "Squeeze",
    moves.unsqueeze: "Unsqueeze",
    moves.transpose: "Transpose",
    moves.concat: "Concat",
    moves.split: "Split",
    moves.sliced: "Slice",
    moves.gather: "Gather",
    moves.gather_elements: "GatherElements",
    moves.repeated: "Expand Tile",
    arithmetic.elementwise: (
        "Add Sub Mul Div Pow Mod Min Max Sum Mean Where PRelu And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual"
    ),
    arithmetic.matmul: "MatMul MatMulInteger QLinearMatMul Gemm",
    arithmetic.einsum: "Einsum",
    arithmetic.reduction: (
        "ReduceMax ReduceMin ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp "
        "ArgMax ArgMin GlobalAveragePool GlobalMaxPool"
    ),
    arithmetic.top: "TopK",
}
_RULES = {operator: rule for rule, operators in _OPERATORS.items() for operator in operators.split()}
_INDEXED = ("ScatterND", "ScatterElements", "GatherND", "If", "Loop", "Scan")


def walk(traced: TracedModel, size: bool, batch: bool, shift: dict[str, int] | None = None) -> Tracker:
    """Raises CannotResize at the first node that holds only as exported."""
    if size and (stored := [name for name in traced.outputs if name not in traced.live]):
        raise CannotResize(f"its output {stored[0]!r} is a stored table, such as priors for the exported size")
    t = Tracker(traced, size, batch, shift)
    for node in t.editor.nodes:
        outputs = list(node.output)
        if traced.live.isdisjoint(outputs):
            continue
        try:
            arithmetic.follow_places(t, node)
            if any(map(t.varies, topology.reads(node))):
                found = _RULES.get(node.op_type, _any_other)(t, node)
                t.known.update(zip(outputs, found if isinstance(found, list) else [found], strict=False))
        except CannotResize as error:
            raise CannotResize(f"{error.reason} (at the {node.op_type} that makes {outputs[0]!r})") from error
    return t


def _any_other(t: Tracker, node: NodeProto) -> Axes:
    """An operator that keeps its first input's shape, such as an activation, or that only passes the batch on."""
    axes, shape = t.axes(node.input[0]), t.shape(node)
    if node.op_type not in _INDEXED and t.varies(node.input[0]) and shape == t.traced.shape(node.input[0]):
        return axes
    read = [axis for name in topology.reads(node) for axis in t.axes(name)]
    if not any(map(follows_size, read)) and axes and shape[:1] == (measure(axes[0]),):
        return (axes[0], *map(constant_axis, shape[1:]))
    raise CannotResize("it holds an operator whose dependence on the input's shape cannot be followed")


def stride_needed(t: Tracker) -> int:
    """The least multiple at which every map has whole cells, and every band too."""
    stride = lcm(*(side.stride for side in t.sides() if side.stride <= maps.LARGEST_STRIDE))
    bands = {factor for axes in t.known.values() for axis in axes for factor in axis if isinstance(factor, Band)}
    for band in bands:
        rows, columns = band.sides
        if (stride // rows.stride) * (stride // columns.stride) % band.count:
            stride *= band.count
    return stride
