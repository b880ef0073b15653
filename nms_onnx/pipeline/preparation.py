"""The steps between importing a detector and adding nodes to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message, Option, join_messages
from nms_onnx.emit.layouts import check_layout
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.request import Request
from nms_onnx.passes.sizing import resize_network
from nms_onnx.passes.speed import optimise
from nms_onnx.pipeline.input_fitting import fit_input


def prepare_detector(detector: ImportedDetector) -> ImportedDetector:
    """The detector at its final size and batch, with its layers rewritten for speed."""
    detector = fit_input(detector)
    network, settings = optimise(detector.network, detector.settings), detector.settings
    network = resize_network(network, batch=settings.fixed_batch)  # last, since each step runs the whole batch
    wanted = [] if network.input.batch else [Option("batch", 1)]
    if network.input.free_size:
        wanted.append(Option("size", "x".join(map(str, network.input.size))))
    if settings.device.needs_constant_shapes and wanted:
        problem = Message("{--target npu} needs constant shapes, but {!r} is free.", network.input.name)
        raise InputError(problem + Message(" Add {}.", join_messages(" ", wanted)))
    return dataclasses.replace(detector, network=network)


def refuse_unusable_options(detector: ImportedDetector, request: Request) -> None:
    """Raise InputError for an option that this detector cannot honour, or on which it would have no effect."""
    head, settings, given = detector.head, detector.settings, request.options
    check_layout(settings, head)
    if settings.masks:
        if not head.task.has_masks:
            raise InputError(Message("{--masks} needs a segmentation model, and this one has no masks. Leave it out."))
        limits.enforce(
            Message("{--max-det} x the square of {--masks}"),
            settings.max_det * settings.masks**2,
            limits.MAX_MASK_BYTES,
        )
    for key, reason in _idle_reasons(detector, request).items():
        if reason and key in given:
            value = given[key] if isinstance(given[key], bool | str) else None
            raise InputError(Message("{} has no effect, since {}. Leave it out.", Option(key, value), reason))


def _idle_reasons(detector: ImportedDetector, request: Request) -> Mapping[str, Any]:
    """For each option, why its value would change nothing, or else a false value."""
    head, settings, network = detector.head, detector.settings, detector.network.input
    steps, kept_classes = head.preprocessing, set(settings.classes or settings.class_conf)
    has_nms_inside = detector.kept and detector.kept.iou is not None
    return {
        "pad": steps and steps.fit == "stretch" and "a photo that is stretched has no padding",
        "channels": network.channels == 1 and settings.channels == "bgr" and "the network takes one channel",
        "multi_label": settings.multi_label and "class_id" in head.fields and "the file gives each box one class",
        "class_conf": settings.class_conf.keys() - kept_classes
        and Message("it names a class that {--classes} leaves out"),
        "method": settings.method == "none" and has_nms_inside and "the file's own NMS stays inside",
        "pushdown": settings.pushdown and settings.device.caps_candidates and Message("it is for {--target cpu}"),
        "dequantise": not settings.dequantise
        and request.calibration
        and Message("{--int8} starts from a float network"),
        "size": settings.size == "free"
        and settings.input == "image"
        and Message("with {--input image}, frames have any size"),
    }
