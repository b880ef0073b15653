"""Freeing a network's size or batch, and proving the result.

No other export is at hand to compare with at a new size. But moving every grid by some pixels must move each
coordinate by those pixels, and change nothing else. That fails for coordinates that are clipped to the exported size,
and for grids that convolutions read. It also shows coordinates that are fractions of the exported size.
"""

import dataclasses
from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declare_batch, declare_input
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.dynamic_shapes.factors import CannotResize, varies
from nms_onnx.passes.dynamic_shapes.tracker import Tracker
from nms_onnx.passes.dynamic_shapes.walk import stride_needed, walk
from nms_onnx.passes.equality import check_same_outputs, compare_outputs, is_close, tolerance_of
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.record import NetworkInput

_LARGER_THAN_ANY_SIDE = {"w": 2, "h": 3}  # times the exported one, so that a limit on coordinates shows
Directions = np.ndarray  # for each value of an output: 1 if it is a fraction of the width, 2 of the height, or else 0

_STUCK = (
    "its coordinates do not simply follow its grid: they are clipped, rounded or scaled for the exported size, or the "
    "grid feeds further layers"
)


def free_shapes(traced: TracedModel, size: bool, batch: bool) -> TracedModel:
    """The network with its size, its batch or both freed. Raises CannotResize.

    It gives the old outputs at the exported size, runs at others, keeps the images of a batch apart, and moves its
    boxes with its grids.
    """
    network = replace(traced.input, batch=None) if batch else traced.input
    if not size and any(node.op_type == "Shape" for node in traced.made_by.values()):
        with suppress(CannotResize):  # it may be fixed only in its declaration
            return _prove(traced, _declare_shapes(Editor(traced.proto), traced, network))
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
