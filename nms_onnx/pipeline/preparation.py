"""The steps between importing a detector and adding nodes to it: checking its options, and settling its shape."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from math import gcd, lcm
from typing import Any

from msgspec.structs import replace

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message, Option, join_messages
from nms_onnx.emit.crops import is_slanted
from nms_onnx.emit.outputs import check_layout
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.raw.recognition import recognise
from nms_onnx.importers.request import Request
from nms_onnx.ir import topology
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.operators import QUANTISERS
from nms_onnx.ir.quantisation import has_integer_layers
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import raise_opset
from nms_onnx.passes.dynamic_shapes.factors import CannotResize
from nms_onnx.passes.runner import run_pass
from nms_onnx.passes.sizing import resize_network, round_size_up, stride_of
from nms_onnx.passes.small_weights import list_float_weights
from nms_onnx.passes.speed import optimise
from nms_onnx.reference.preprocess import place_region
from nms_onnx.reference.tiles import region_windows
from nms_onnx.spec.crops import GRID_SAMPLE_OPSET, list_template
from nms_onnx.spec.fixed_camera import STATE_INPUT, STATE_OUTPUT
from nms_onnx.spec.head import Head
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings

_KEPT_PADDING = Message(
    "kept the padding, since nothing shows that this model finds as much without it; {--trim-padding True} is quicker"
)
_SKIPS_FRAMES = "skips only frames in which nothing changed, since the network is kept at one size"
_FIXED_CAMERA = Option("fixed_camera", True)


def prepare_detector(detector: ImportedDetector) -> ImportedDetector:
    """The detector at its final size and batch, with its layers rewritten for speed."""
    detector = fit_input(detector)
    network, settings = optimise(detector.network, detector.settings), detector.settings
    network = resize_network(network, batch=settings.fixed_batch)  # last, since each step runs the whole batch
    if is_slanted(settings, detector.head):
        network = run_pass(network, partial(raise_opset, wanted=GRID_SAMPLE_OPSET))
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
    _refuse_missing_values(detector)
    if settings.float16:
        _refuse_float16(detector, request)
    added = settings.geometry_inputs
    if settings.fixed_camera:
        added |= dict.fromkeys((STATE_INPUT, STATE_OUTPUT), _FIXED_CAMERA)
        for name in other_feeds(detector.network.proto, 1):
            template = "{} keeps earlier detections, which a new value of the input {!r} would outdate. Leave it out."
            raise InputError(Message(template, _FIXED_CAMERA, name))
    if added:
        for name in topology.all_names(detector.network.proto.graph) & added.keys():
            template = "{} adds {!r}, but {} has a tensor of that name. Rename it, or leave the option out."
            raise InputError(Message(template, added[name], name, detector.network.label))
    for key, reason in _idle_reasons(detector, request).items():
        if reason and key in given:
            value = given[key] if isinstance(given[key], bool | str) else None
            raise InputError(Message("{} has no effect, since {}. Leave it out.", Option(key, value), reason))


def _refuse_float16(detector: ImportedDetector, request: Request) -> None:
    network, reason = detector.network, ""
    if request.calibration or detector.origin.small_weights or has_integer_layers(network):
        reason = "int8 weights are smaller still"
    elif network.data_folder:
        reason = "the model is past its limit of 2 GB"
    elif not any(list_float_weights(network)):
        reason = "no layer has float32 weights that are worth halving"
    if reason:
        raise InputError(Message("{--float16 True} does not apply, since {}. Give {--no-float16}.", reason))


def _refuse_missing_values(detector: ImportedDetector) -> None:
    """Raise InputError for an option that needs something which the file does not return."""
    head, settings = detector.head, detector.settings
    if settings.class_scores and "class_id" in head.fields:
        template = "{--class-scores True} needs every score, but the file gives each box one. Export the raw network."
        raise InputError(Message(template))
    if settings.min_size and detector.kept and detector.kept.iou is not None:
        template = "{--min-size} acts before NMS, but the file's own NMS stays inside. Export the model without it."
        raise InputError(Message(template))
    if settings.align and settings.crops:
        wanted = len(list_template(settings.align, settings.crops))
        if not head.task.has_keypoints:
            raise InputError(Message("{--align} needs keypoints, and this model has none. Leave it out."))
        if wanted != head.keypoints.count:
            template = "{--align} has {} points, but the model has {} keypoints. Give an X,Y point for each."
            raise InputError(Message(template, wanted, head.keypoints.count))


def _idle_reasons(detector: ImportedDetector, request: Request) -> Mapping[str, Any]:
    """For each option, why its value would change nothing, or else a false value."""
    head, settings, network = detector.head, detector.settings, detector.network.input
    steps, kept_classes = head.preprocessing, set(settings.classes or settings.class_conf)
    has_nms_inside = detector.kept and detector.kept.iou is not None
    operators = {node.op_type for node in detector.original.model.made_by.values()}
    is_quantised = detector.origin.small_weights or not operators.isdisjoint(QUANTISERS)
    return {
        "pad": steps and steps.fit == "stretch" and not settings.region and "a photo that is stretched has no padding",
        "channels": network.channels == 1 and settings.channels == "bgr" and "the network takes one channel",
        "multi_label": settings.multi_label and "class_id" in head.fields and "the file gives each box one class",
        "class_conf": settings.class_conf.keys() - kept_classes
        and Message("it names a class that {--classes} leaves out"),
        "method": settings.method == "none" and has_nms_inside and "the file's own NMS stays inside",
        "pushdown": settings.pushdown and settings.device.caps_candidates and Message("it is for {--target cpu}"),
        "dequantise": (not is_quantised and "nothing in the file is quantised")
        if settings.dequantise
        else (request.calibration and Message("{--int8} starts from a float network")),
        "size": settings.size == "free"
        and settings.input == "image"
        and Message("with {--input image}, frames have any size"),
    }


def fit_input(detector: ImportedDetector) -> ImportedDetector:
    """The detector at the shape that it will run at, with its head fitted again and the choices in its settings."""
    network, head, settings = detector.network, detector.head, detector.settings
    if settings.tile:
        network, settings = _prepare_for_tiles(network, head, settings)
    elif settings.fixed_camera:
        network = _prepare_for_loop(network, head, settings, _FIXED_CAMERA)
    is_trimmed = False
    if wants_trimming(network, head, settings):
        try:
            trimmed = _trim(network, head, settings) if _may_trim(head, settings) else None
        except CannotResize as error:
            if settings.trim_padding:
                raise InputError(
                    Message("{--trim-padding True} needs a network that runs at other sizes, but {}.", error.reason)
                ) from error
            network = network.with_note(f"kept the padding, since the network runs at one size only: {error.reason}")
        else:
            is_trimmed = trimmed is not None
            network = trimmed or network.with_note(_KEPT_PADDING)
    if settings.input == "image" and not is_trimmed:
        network = resize_network(network, network.input.size)
    if settings.fixed_camera and not (is_trimmed or settings.tile):
        network = network.with_note(_SKIPS_FRAMES)
    if network.proto is not detector.network.proto:
        head = recognise(network, head).head
    return dataclasses.replace(
        detector, network=network, head=head, settings=replace(settings, trim_padding=is_trimmed)
    )


def _may_trim(head: Head, settings: Settings) -> bool:
    return bool(settings.trim_padding or (head.preprocessing and head.preprocessing.may_trim))


def wants_trimming(network: TracedModel, head: Head, settings: Settings) -> bool:
    """Whether the options call for trimming, whatever it does to accuracy. Raises InputError if they rule it out."""
    asked = settings.trim_padding
    if head.preprocessing is None or (head.preprocessing.fit == "stretch" and not settings.region):
        if asked:
            raise InputError(
                Message("{--trim-padding True} needs photos that are padded. Give {--fit letterbox}, or leave it out.")
            )
        return False
    if asked and settings.device.needs_constant_shapes and not settings.frame:
        raise InputError(
            Message(
                "{--trim-padding True} on {--target npu} needs the camera's size. Add {--input image} and {--frame}."
            )
        )
    if asked is not None:
        return asked
    if settings.device.caps_candidates:  # an accelerator plans again, or fails, whenever the network's shape changes
        return settings.frame is not None
    is_alone = (settings.fixed_batch or network.input.batch) in (None, 1)  # photos of mixed shapes cannot fill a batch
    return settings.input == "image" or (network.input.free_size and is_alone)


def _trim(network: TracedModel, head: Head, settings: Settings) -> TracedModel:
    """The network at each frame's own shape. Raises CannotResize."""
    assert head.preprocessing
    if head.boxes.coding == "fastestdet":
        raise CannotResize("its boxes' sizes are shares of its input")
    free = resize_network(network, "free", quietly=True)
    stride = lcm(stride_of(free), *head.grid.strides)
    free = round_size_up(free.with_usual_size(network.input.size), stride)
    bound = free.input.size
    if gcd(*bound) % head.preprocessing.trim_multiple == 0:
        stride = lcm(stride, head.preprocessing.trim_multiple)
    size_varies = settings.runs_in_loop or "free" in (settings.rotate, settings.region)
    if (frame := settings.upright_frame) and not size_varies:
        region = settings.geometry.region
        size = place_region(frame, replace(free.input, stride=stride), head.preprocessing.fit, region).padded
        if region:  # with a single cell along a side, the network could not be freed again when it is appended anew
            size = min(max(size[0], 2 * stride_of(free)), bound[0]), min(max(size[1], 2 * stride_of(free)), bound[1])
        trimmed = resize_network(network if network.input.size == size else free, size, quietly=True)
        trimmed = dataclasses.replace(trimmed, input=replace(trimmed.input, whole_size=bound if region else None))
        note = f"trimmed the padding: the network runs at {size[0]}x{size[1]}"
    else:
        trimmed = dataclasses.replace(free, input=replace(free.input, stride=stride))
        note = f"trimmed the padding: each side is a multiple of {stride}, up to {bound[0]}x{bound[1]}"
    try:
        recognise(trimmed, head)
    except InputError as error:
        raise CannotResize("its outputs do not follow its head's grid at other sizes") from error
    return trimmed.with_note(note)


def _prepare_for_tiles(network: TracedModel, head: Head, settings: Settings) -> tuple[TracedModel, Settings]:
    """A network with a batch of one, and a method that merges what several tiles find."""
    assert settings.tile
    limits.enforce(Message("the longer side of {--tile}"), max(settings.tile), limits.MAX_TILE_SIDE)
    if frame := settings.upright_frame:
        region_windows(frame, settings, settings.geometry.region)  # refuses too many
    if settings.masks and METHODS[settings.method].blends_boxes:
        raise InputError(
            Message("{--method blend} would move boxes off the masks that their tiles made. Choose another.")
        )
    if not METHODS[settings.method].compares_boxes:
        network = network.with_note("tiles see the same object more than once, so greedy NMS merges them")
        settings = replace(settings, method="greedy")
    return _prepare_for_loop(network, head, settings, Option("tile")), settings


def _prepare_for_loop(network: TracedModel, head: Head, settings: Settings, option: Option) -> TracedModel:
    """The network with a batch of one, for an `option` that runs it on parts of a frame."""
    if settings.batch not in (None, 1):
        raise InputError(Message("{} takes one frame at a time. Leave out {--batch}.", option))
    if head.task.has_masks and not settings.masks:
        template = "with {} each part of a frame has its own prototypes, so masks must come finished. Add {--masks 64}."
        raise InputError(Message(template, option))
    try:
        return resize_network(network, batch=1)
    except CannotResize as error:
        raise InputError(
            Message("{} needs a batch of one, but {}. Export the model with one.", option, error.reason)
        ) from error
