"""Freeing a network's size or batch, and proving the result.

No other export is at hand to compare with at a new size. But moving every grid by some pixels must move each
coordinate by those pixels, and change nothing else. That fails for coordinates that are clipped to the exported size,
and for grids that convolutions read. It also shows coordinates that are fractions of the exported size.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import lcm

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declare_batch, declare_input
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.dynamic_shapes import arithmetic, maps, moves
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Band,
    CannotResize,
    constant_axis,
    follows_size,
    measure,
    varies,
)
from nms_onnx.passes.dynamic_shapes.tracker import Tracker
from nms_onnx.passes.equality import check_same_outputs, compare_outputs, is_close, tolerance_of
from nms_onnx.passes.rounded_grids import unround_coordinates
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.record import NetworkInput

_LARGER_THAN_ANY_SIDE = {"w": 2, "h": 3}  # times the exported one, so that a limit on coordinates shows
Directions = np.ndarray  # for each value of an output: 1 if it is a fraction of the width, 2 of the height, or else 0

_STUCK = (
    "its coordinates do not simply follow its grid: they are clipped, rounded or scaled for the exported size, or the "
    "grid feeds further layers"
)
_Rule = Callable[[Tracker, NodeProto], Axes | list[Axes]]  # the first output's axes, or a list for every output

_OPERATORS: dict[_Rule, str] = {
    maps.follow_window: "Conv ConvInteger QLinearConv ConvTranspose MaxPool AveragePool LpPool",
    maps.follow_pad: "Pad",
    maps.follow_grid_sample: "GridSample",
    maps.resize: "Resize",
    maps.follow_block_move: "DepthToSpace SpaceToDepth",
    moves.reshape: "Reshape",
    moves.flatten: "Flatten",
    moves.squeeze: "Squeeze",
    moves.unsqueeze: "Unsqueeze",
    moves.transpose: "Transpose",
    moves.concat: "Concat",
    moves.split: "Split",
    moves.follow_slice: "Slice",
    moves.gather: "Gather",
    moves.gather_elements: "GatherElements",
    moves.repeat: "Expand Tile",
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


def free_shapes(traced: TracedModel, size: bool, batch: bool) -> TracedModel:
    """The network with its size, its batch or both freed. Raises CannotResize.

    It gives the old outputs at the exported size, runs at others, keeps the images of a batch apart, and moves its
    boxes with its grids.
    """
    network = replace(traced.input, batch=None) if batch else traced.input
    if not size and any(node.op_type == "Shape" for node in traced.made_by.values()):
        with suppress(CannotResize):  # it may be fixed only in its declaration
            return _prove(traced, _declare_shapes(Editor(traced.proto), traced, network))
    traced = unround_coordinates(traced) if size else traced
    follow = partial(walk, traced, size or network.free_size, network.batch is None)
    tracker = follow()
    if size:
        network = replace(network, free_size=True)
        traced = dataclasses.replace(traced, stride=stride_needed(tracker), needs_stride=True)
    result = _prove(traced, _declare_shapes(tracker.editor, traced, network))
    if not (size and tracker.tables.holds_grid):
        return result
    shift = {axis: _LARGER_THAN_ANY_SIDE[axis] * side for axis, side in zip("wh", traced.input.size, strict=True)}
    shifted = traced.with_proto(_declare_shapes(follow(shift).editor, traced, network).model)
    fractions = _find_fractions(result, shifted, shift)
    if not fractions:
        return result
    _rescale_fractions(tracker, fractions)
    return _prove(traced, _declare_shapes(tracker.editor, traced, network))


def _declare_shapes(editor: Editor, traced: TracedModel, network: NetworkInput) -> PassResult:
    declare_input(editor, network)
    if network.batch != traced.input.batch:
        declare_batch(editor, network, list(filter(traced.follows_batch, traced.other_inputs)))
    return PassResult(editor.finish(), input=network)


def _prove(traced: TracedModel, rewritten: PassResult) -> TracedModel:
    try:
        return run_pass(traced, lambda _: rewritten, _check_same_and_apart)
    except VerificationError as error:
        raise CannotResize(f"rewriting its shapes failed the check ({error.problem})") from error


def _check_same_and_apart(before: TracedModel, after: TracedModel) -> None:
    check_same_outputs(before, after)
    if after.input.batch is None and before.input.batch is not None:
        single, three = after.runs[-2:]  # the batch starts with the single image, twice
        twice = {name: np.repeat(single.values[name], 2, 0) for name in after.outputs}
        try:
            compare_outputs(twice, {name: three.values[name][:2] for name in twice}, after)
        except VerificationError as error:
            raise CannotResize("its results for an image depend on the other images of the batch") from error


def _find_fractions(freed: TracedModel, shifted: LoadedModel, shift: dict[str, int]) -> dict[str, Directions]:
    """The outputs that hold fractions of the exported size. `shifted` is the network with its grids moved."""
    exported, tolerance = freed.input.size, tolerance_of(freed)
    still = next(run for run in freed.runs if run.size[0] != exported[0] and run.size[1] != exported[1])
    moved = SubgraphRunner(shifted, shifted.outputs, noise_feeds(shifted, freed.input, still.batch, still.size))()
    pixels = np.array([shift["w"], shift["h"]])
    fractions = {}
    for name in freed.outputs:
        old, new = still.values[name].astype(np.float32), moved[name].astype(np.float32)
        step = (new - old)[..., None]
        in_pixels, in_new_fractions, in_old_fractions = (
            np.isclose(step, pixels / unit, min(tolerance, 0.01), 0) for unit in (1, still.size, exported)
        )
        explained = is_close(new, old, tolerance) | (in_pixels | in_new_fractions).any(-1)
        directions = np.where(explained, 0, in_old_fractions @ np.array([1, 2]))
        if not (explained | (directions > 0)).all():
            raise CannotResize(_STUCK)
        if directions.any():
            fractions[name] = directions
    return fractions


def _rescale_fractions(t: Tracker, fractions: dict[str, Directions]) -> None:
    """Turn fractions of the exported size into fractions of the size at hand."""
    sides = t.editor.g.vector(1, t.lengths.of_input("w"), t.lengths.of_input("h")).cast(FLOAT)
    factors = t.editor.g.op("Div", np.array([1, *t.traced.input.size], np.float32), sides)
    for name, directions in fractions.items():
        factor = factors.take(_by_column(t, name, directions)).cast(t.traced.types.get(name, FLOAT))
        t.editor.replace(name, t.editor.detach(name) * factor)


def _by_column(t: Tracker, name: str, directions: Directions) -> Directions:
    """The same for every box. A centre does not bring its width and height along, so they are taken to follow it."""
    changes = [axis for axis in range(directions.ndim) if np.diff(directions, axis=axis).any()]
    if len(changes) != 1 or varies(t.axes(name)[changes[0]]):
        raise CannotResize(_STUCK)
    columns = directions[tuple(slice(None if axis in changes else 1) for axis in range(directions.ndim))].copy()
    box = columns.reshape(-1)[np.flatnonzero(columns)[0] :][:4]
    if len(box) < 4 or sorted(box[:2]) != [1, 2]:
        raise CannotResize(_STUCK)
    if not box[2:].any():
        box[2:] = box[:2]
    return columns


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
