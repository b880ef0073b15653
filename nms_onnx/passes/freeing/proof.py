"""Freeing a network's size or batch, and proving the result."""

import dataclasses
from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from nms_onnx.base.errors import VerificationError
from nms_onnx.host.inputs import declare_batch, declare_input
from nms_onnx.host.probe import Probe
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.equality import compare_outputs, same_outputs
from nms_onnx.passes.freeing.factors import CannotResize
from nms_onnx.passes.freeing.units import in_same_units, movements
from nms_onnx.passes.freeing.walk import stride_needed, walk
from nms_onnx.passes.runner import Rewritten, run_pass
from nms_onnx.spec.record import NetworkInput

_LARGER_THAN_ANY_SIDE = {"w": 2, "h": 3}  # times the exported one, so that a limit on coordinates shows


def freed(probe: Probe, size: bool, batch: bool) -> Probe:
    """The network with its size, its batch or both freed. Raises CannotResize.

    It gives the old outputs at the exported size, runs at others, keeps the images of a batch apart, and moves its
    boxes with its grids.
    """
    network = replace(probe.network, batch=None) if batch else probe.network
    if not size and any(node.op_type == "Shape" for node in probe.made_by.values()):
        with suppress(CannotResize):  # it may be fixed only in its declaration
            return _proved(probe, _declared(Editor(probe.host.proto), probe, network))
    follow = partial(walk, probe, size or network.free_size, network.batch is None)
    tracker = follow()
    if size:
        network = replace(network, free_size=True)
        probe = dataclasses.replace(probe, stride=stride_needed(tracker), multiple=stride_needed(tracker))
    result = _proved(probe, _declared(tracker.editor, probe, network))
    if not (size and tracker.tables.holds_grid):
        return result
    shift = {axis: _LARGER_THAN_ANY_SIDE[axis] * side for axis, side in zip("wh", probe.network.size, strict=True)}
    shifted = probe.host.with_proto(_declared(follow(shift).editor, probe, network).model)
    fractions = movements(result, shifted, shift)
    if not fractions:
        return result
    in_same_units(tracker, fractions)
    return _proved(probe, _declared(tracker.editor, probe, network))


def _declared(editor: Editor, probe: Probe, network: NetworkInput) -> Rewritten:
    declare_input(editor, network)
    if network.batch != probe.network.batch:
        declare_batch(editor, network, list(filter(probe.follows_batch, probe.other_inputs)))
    return Rewritten(editor.finish(), network=network)


def _proved(probe: Probe, rewritten: Rewritten) -> Probe:
    try:
        return run_pass(probe, lambda _: rewritten, [], _same_and_apart)
    except VerificationError as error:
        cause = str(error).removeprefix("the rewritten network").rstrip(".")
        raise CannotResize(f"with its shapes rewritten, the network{cause}") from error


def _same_and_apart(before: Probe, after: Probe) -> None:
    same_outputs(before, after)
    if after.network.batch is None and before.network.batch is not None:
        single, three = after.runs[-2:]  # the batch starts with the single image, twice
        twice = {name: np.repeat(single.values[name], 2, 0) for name in after.outputs}
        try:
            compare_outputs(twice, {name: three.values[name][:2] for name in twice}, after)
        except VerificationError as error:
            raise CannotResize("its results for an image depend on the other images of the batch") from error
