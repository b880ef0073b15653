"""Everything that is worked out about a model before any node is added to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.graph.layouts import check_layout
from nms_onnx.heads.matching import Finding
from nms_onnx.heads.recognition import UnknownHead, accepted, recognise
from nms_onnx.host.probe import Probe
from nms_onnx.host.quantised import holds_int8_weights
from nms_onnx.ir.topology import metadata_of
from nms_onnx.own.recipe import Origin
from nms_onnx.passes.prepare import prepare
from nms_onnx.passes.sizing import resized
from nms_onnx.passes.speed import sped_up
from nms_onnx.pipeline.framing import framed
from nms_onnx.pipeline.opening import Opened
from nms_onnx.pipeline.request import Request
from nms_onnx.preprocessing.choice import Choice, choose_preprocessing
from nms_onnx.preprocessing.decoding import choose_decoding
from nms_onnx.spec.head import Head
from nms_onnx.spec.names import Names, NumberedNames, number_classes, read_numbered_names, stored_names
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings


@dataclass(frozen=True)
class Analysis:
    probe: Probe
    head: Head
    reasons: tuple[str, ...]
    choice: Choice
    names: Names | None
    settings: Settings  # with classes as numbers
    notes: list[str]
    origin: Origin
    opened: Opened


def analyse(opened: Opened, request: Request) -> Analysis:
    settings, notes = opened.settings, list(opened.notes)
    probe = prepare(opened.host, _restoring(opened, bool(request.calibration)), notes)
    origin = _origin(opened, probe.network)
    finding = accepted(probe, opened.finding) if opened.finding else _recognised(probe, request, settings)
    check_layout(settings, finding.head)
    choice = choose_preprocessing(probe, finding, settings, request.photos or request.calibration)
    head = replace(finding.head, preprocessing=choice.preprocessing)
    probe, head, settings = framed(probe, head, settings, notes)
    probe = sped_up(probe, settings, notes)
    probe = resized(probe, notes, batch=settings.fixed_batch)  # last, since each step runs the whole batch
    _check_target(settings, probe.network)
    names = _class_names(request.names, metadata_of(opened.host.proto), head, notes)
    settings = number_classes(settings, names, head.scores.classes)
    return Analysis(probe, head, finding.reasons, choice, names, settings, notes, origin, opened)


def _restoring(opened: Opened, quantises: bool) -> Settings:
    """The settings to prepare the network with. One from our own file first gets its size and batch back."""
    settings = opened.settings
    if settings.dequantise is None and quantises:
        settings = replace(settings, dequantise=True)
    if opened.origin is None:
        return settings
    before = opened.origin.input
    size = "free" if before.free_size and settings.input == "tensor" else before.size
    batch = None if settings.tile else before.batch or "free"
    return replace(settings, size=settings.size or size, batch=settings.batch or batch)


def _origin(opened: Opened, network: NetworkInput) -> Origin:
    if opened.origin:
        return replace(opened.origin, trim_padding=opened.settings.trim_padding)
    return Origin(network, opened.settings.trim_padding, holds_int8_weights(opened.host.proto))


def _recognised(probe: Probe, request: Request, settings: Settings) -> Finding:
    try:
        return recognise(probe, request.head, request.anchors)
    except UnknownHead as unknown:
        photos = request.photos or request.calibration
        chosen = choose_decoding(probe, unknown.fitting, settings, photos) if photos else None
        if chosen is None:
            raise
        return accepted(probe, chosen)


def _check_target(settings: Settings, network: NetworkInput) -> None:
    flags = [] if network.batch else ["--batch 1"]
    if network.free_size:
        flags.append(f"--size {network.size[0]}x{network.size[1]}")
    if settings.device.needs_constant_shapes and flags:
        raise InputError(f"--target npu needs constant shapes, but {network.name!r} is free. Add {' '.join(flags)}.")


def _class_names(
    given: NumberedNames | None, metadata: Mapping[str, str], head: Head, notes: list[str]
) -> Names | None:
    count, background = head.scores.classes or 1, head.scores.background
    if given:
        return given.required_for(count, background)
    stored = stored_names(metadata)
    if stored is None:
        return head.class_names if len(head.class_names) == count else None
    names = read_numbered_names(stored).for_classes(count, background)
    if names is None:
        notes.append(f"left out the {len(stored)} class names in the metadata, since the model has {count} classes")
    return names
