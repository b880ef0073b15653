"""Giving a network another size or batch. A fixed axis is first freed and proved, and then fixed again if asked."""

import dataclasses
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec.structs import replace

from nms_onnx.core.errors import Message, Option, VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declare_batch, declare_input, enforce_limits
from nms_onnx.ir.operators import SHAPE_READERS
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.dynamic_shapes.factors import CannotResize
from nms_onnx.passes.dynamic_shapes.proof import free_shapes, stride_needed, walk
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.record import NetworkInput

WantedSize = tuple[int, int] | Literal["free"] | None  # (width, height). None leaves it as it is.
WantedBatch = int | Literal["free"] | None

_LARGEST_PLACEHOLDER = 32


def resize_network(
    traced: TracedModel, size: WantedSize = None, batch: WantedBatch = None, quietly: bool = False
) -> TracedModel:
    """The network with that size and batch, and the same output names. Raises CannotResize, which says why not.

    A size that the network cannot take is rounded up to its stride. With `quietly`, no note is added.
    """
    network, notes = traced.input, traced.notes
    fixed_size, fixed_batch = (None if size == "free" else size), (None if batch == "free" else batch)
    enforce_limits(network, fixed_size, fixed_batch)
    frees_size = not network.free_size and size not in (None, network.size)
    frees_batch = network.batch is not None and batch not in (None, network.batch)
    if frees_size or frees_batch:
        traced = _free_axes(traced, frees_size, frees_batch)
    wanted = replace(traced.input, batch=fixed_batch or traced.input.batch)
    if fixed_size is not None and wanted.free_size:
        traced = _fix_size(traced, replace(wanted, size=fixed_size, free_size=False))
    elif wanted != traced.input:
        traced = run_pass(traced, partial(_fix_axes, wanted))
    return dataclasses.replace(traced, notes=notes) if quietly else traced


def resize_like(traced: TracedModel, network: NetworkInput) -> TracedModel:
    """The network with the size and batch that a written model records."""
    result = resize_network(traced, "free" if network.free_size else network.size, network.batch or "free")
    return result.with_usual_size(network.size) if network.free_size else result


def stride_of(traced: TracedModel) -> int:
    """The multiple that each side of the input should be."""
    return traced.stride or stride_needed(walk(traced, size=True, batch=False))


def round_size_up(traced: TracedModel, stride: int) -> TracedModel:
    """For a network of free size: make each side of its usual size a multiple of `stride`."""
    old = traced.input.size
    width, height = (-(-side // stride) * stride for side in old)
    note = f"rounded the size up from {old[0]}x{old[1]} to {width}x{height}: each side must be a multiple of {stride}"
    return traced if (width, height) == old else traced.with_usual_size((width, height)).with_note(note)


def is_placeholder(traced: TracedModel) -> bool:
    """Whether the declared size leaves the coarsest map a single cell, as when an exporter was given any tensor."""
    if traced.input.free_size or max(traced.input.size) > _LARGEST_PLACEHOLDER:
        return False
    with suppress(CannotResize):
        return stride_of(traced) >= max(traced.input.size)
    return False


def _free_axes(traced: TracedModel, size: bool, batch: bool) -> TracedModel:
    network = traced.input
    held = {"size": f"{network.size[0]}x{network.size[1]}"} if size else {}
    if batch:
        held["batch"] = f"a batch of {network.batch}"
    try:
        if batch and "n" not in network.axes:
            raise CannotResize("its input has no batch axis")
        result = free_shapes(traced, size, batch)
    except CannotResize as error:
        if size and batch:  # name the one that is at fault
            _free_axes(traced, True, False)
        what = "batch" if batch else "size"
        advice = Message("Leave out {}, or export the model again with the {} that you need.", Option(what), what)
        message = Message("{} works only at {}: {}. {}", traced.label, held[what], error.reason, advice)
        raise CannotResize(error.reason, message) from error
    return result.with_note(f"rewrote the shapes that held only for {' and '.join(held.values())}")


def _fix_size(traced: TracedModel, wanted: NetworkInput) -> TracedModel:
    """A network that was exported free keeps any size that it runs at. One that we freed is proved for multiples."""
    rounded = round_size_up(traced.with_usual_size(wanted.size), stride_of(traced))
    if not traced.needs_stride and rounded.input.size != wanted.size:
        with suppress(VerificationError):
            return run_pass(traced, partial(_fix_axes, wanted))
    wanted = replace(wanted, size=rounded.input.size)
    enforce_limits(wanted)
    try:
        return run_pass(rounded, partial(_fix_axes, wanted))
    except VerificationError as error:
        reason, (width, height) = f"it does not run at {wanted.size[0]}x{wanted.size[1]}", traced.runs[0].size
        advice = Message("Give a {--size} whose sides are larger multiples of {}.", stride_of(traced))
        message = Message("{} runs at {}x{}, but {}. {}", traced.label, width, height, reason, advice)
        raise CannotResize(reason, message) from error


def _fix_axes(network: NetworkInput, traced: TracedModel) -> PassResult:
    """A free network with the axes fixed that `network` fixes. Once none is free, every shape is a constant."""
    editor = Editor(traced.proto, "sizes")
    declare_input(editor, network)
    if traced.input.batch is None:
        declare_batch(editor, network, [name for name in traced.other_inputs if traced.follows_batch(name)])
    if "imgsz" in editor.metadata and not network.free_size:
        editor.metadata["imgsz"] = str(list(network.size[::-1]))
    names = _from_shapes(traced)
    if names and network.batch is not None and not network.free_size:
        values = SubgraphRunner(traced, names, noise_feeds(traced, network, network.batch, network.size))()
        for name, value in values.items():
            editor.replace(name, value)
    return PassResult(editor.finish(), input=network)


def _from_shapes(traced: TracedModel) -> list[str]:
    """The tensors that follow from shapes alone, and that are read together with the image's values."""
    following: set[str] = set()
    for node in traced.proto.graph.node:
        if node.op_type in SHAPE_READERS or not following.isdisjoint(topology.reads(node)):
            following.update(set(node.output) - traced.live)
    return [name for name in traced.runs[0].values if name in following]


def write_constants(editor: Editor, traced: TracedModel) -> None:
    """For a fixed network: store all that no pixel affects, so that shape inference can follow the graph."""
    (only_run,) = traced.runs
    for name, value in only_run.values.items():
        if name not in traced.live:
            editor.replace(name, value)
