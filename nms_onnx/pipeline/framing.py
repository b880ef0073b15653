"""Deciding how frames reach the network: whether padding is trimmed, and what tiles and masks ask of the model."""

import dataclasses
from math import gcd, lcm

from msgspec.structs import replace

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.heads.recognition import recognise
from nms_onnx.host.probe import Probe
from nms_onnx.passes.freeing.factors import CannotResize
from nms_onnx.passes.sizing import resized, rounded_up, stride_of
from nms_onnx.reference.preprocess import place
from nms_onnx.reference.tiles import windows
from nms_onnx.spec.head import Head
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings


def framed(probe: Probe, head: Head, settings: Settings, notes: list[str]) -> tuple[Probe, Head, Settings]:
    """The network at the shape that it will run at, its head fitted again, and `settings` with the choices made."""
    _check_masks(head, settings)
    before = probe
    if settings.tile:
        probe, settings = _for_tiles(probe, head, settings, notes)
    trimmed = _trimmed(probe, head, settings, notes) if _wants_trimming(probe, head, settings, notes) else None
    if trimmed:
        probe = trimmed
    elif settings.input == "image":
        probe = resized(probe, notes, probe.network.size)
    if probe.host is not before.host:
        head = recognise(probe, head).head
    return probe, head, replace(settings, trim_padding=trimmed is not None)


def _wants_trimming(probe: Probe, head: Head, settings: Settings, notes: list[str]) -> bool:
    steps, asked = head.preprocessing, settings.trim_padding
    if steps is None or steps.fit == "stretch":
        if asked:
            raise InputError("--trim-padding needs photos that are padded. Give --fit letterbox, or leave it out.")
        return False
    if asked and settings.device.needs_constant_shapes and not settings.frame:
        raise InputError("--trim-padding on --target npu needs the camera's size. Add --input image and --frame.")
    if asked is not None:
        return asked
    wanted = _trims_by_default(probe, settings)
    if wanted and not steps.may_trim:
        notes.append("kept the padding, since such models lose up to 1 AP without it; --trim-padding is quicker")
    return wanted and steps.may_trim


def _trims_by_default(probe: Probe, settings: Settings) -> bool:
    if settings.device.caps_candidates:  # an accelerator plans again, or fails, whenever the network's shape changes
        return settings.frame is not None
    batch = settings.fixed_batch or probe.network.batch
    alone = batch in (None, 1)  # photos of different shapes cannot fill a batch together
    return settings.input == "image" or (probe.network.free_size and alone)


def _trimmed(probe: Probe, head: Head, settings: Settings, notes: list[str]) -> Probe | None:
    """The network at each frame's own shape. None, with a note, if it cannot be and the user did not ask."""
    assert head.preprocessing
    try:
        free = resized(probe, [], "free")
        stride = lcm(stride_of(free), *head.grid.strides)
        bound = rounded_up(probe.network.size, stride, notes)
        if gcd(*bound) % head.preprocessing.trim_multiple == 0:
            stride = lcm(stride, head.preprocessing.trim_multiple)
        if settings.frame and not settings.tile:
            width, height = place(settings.frame, bound, head.preprocessing.fit, stride).padded
            fixed = resized(probe if probe.network.size == (width, height) else free, [], (width, height))
            notes.append(f"trimmed the padding: the network runs at {width}x{height}")
            return fixed
    except CannotResize as error:
        if settings.trim_padding:
            raise InputError(f"--trim-padding needs a network that runs at other sizes, but {error.reason}.") from error
        notes.append(f"kept the padding, since the network runs at one size only: {error.reason}")
        return None
    notes.append(f"trimmed the padding: each side is a multiple of {stride}, up to {bound[0]}x{bound[1]}")
    return dataclasses.replace(free, network=replace(free.network, size=bound, stride=stride))


def _check_masks(head: Head, settings: Settings) -> None:
    if not settings.masks:
        return
    if not head.task.has_masks:
        raise InputError("--masks needs a segmentation model, and this one has no masks. Leave it out.")
    limits.enforce("--max-det x the square of --masks", settings.max_det * settings.masks**2, limits.MAX_MASK_BYTES)


def _for_tiles(probe: Probe, head: Head, settings: Settings, notes: list[str]) -> tuple[Probe, Settings]:
    """A network with a batch of one, and a method that merges what several tiles find."""
    assert settings.tile
    limits.enforce("the longer side of --tile", max(settings.tile), limits.MAX_TILE_SIDE)
    if settings.frame:
        windows(settings.frame, settings)  # refuses too many
    if settings.batch not in (None, 1):
        raise InputError("--tile takes one frame at a time, so that memory stays flat. Leave out --batch.")
    if head.task.has_masks and not settings.masks:
        raise InputError("with --tile each tile has its own prototypes, so masks must come finished. Add --masks 64.")
    if settings.masks and METHODS[settings.method].blends_boxes:
        raise InputError("--method blend would move boxes off the masks that their tiles made. Choose another.")
    if not METHODS[settings.method].compares_boxes:
        notes.append("tiles see the same object more than once, so greedy NMS merges them")
        settings = replace(settings, method="greedy")
    try:
        return resized(probe, notes, batch=1), settings
    except CannotResize as error:
        raise InputError(f"--tile needs a batch of one, but {error.reason}. Export the model with one.") from error
