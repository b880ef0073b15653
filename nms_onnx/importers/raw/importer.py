"""The importer of networks with raw outputs. The other importers reduce their files to such a network, and end here."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.importers.detector import ImportedDetector, Origin
from nms_onnx.importers.preprocessing.choice import KEYS, Choice, choose_head, choose_preprocessing
from nms_onnx.importers.preprocessing.size import choose_size
from nms_onnx.importers.raw.inner_size import take_inner_size
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.raw.recognition import UnknownHead, accept_finding, recognise
from nms_onnx.importers.request import Request
from nms_onnx.importers.signatures import find_usual_size
from nms_onnx.ir.inputs import stated_size
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.quantisation import holds_int8_weights
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import apply_size, prepare_network
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import PHOTO_CHANNELS, Head
from nms_onnx.spec.names import Names, NumberedNames, number_classes, read_numbered_names, stored_names
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.original import Original


def import_raw(
    canonical: LoadedModel,
    original: Original,
    settings: Settings,
    request: Request,
    finding: Finding | None = None,
    origin: Origin | None = None,
) -> ImportedDetector:
    """`finding` is the head, where it is known already. `origin` is known for a network out of our own file."""
    preparing = replace(settings, dequantise=True) if settings.dequantise is None and request.calibration else settings
    if origin:  # what we had chosen for its size and batch is undone first
        size = "free" if origin.input.free_size and settings.input == "tensor" else origin.input.size
        batch = None if settings.runs_in_loop else origin.input.batch or "free"
        preparing = replace(preparing, size=settings.size or size, batch=settings.batch or batch)
    network = prepare_network(canonical, preparing, was_freed=bool(origin and not origin.input.free_size))
    network, stretches = take_inner_size(network, partial(_find_head, finding, request, settings))
    _refuse_photos(network, settings, request)
    if origin and preparing.size == "free" and network.input.free_size:
        network = network.with_usual_size(origin.input.size)
    chooses_size = network.input.free_size and not (origin or settings.fixed_size or network.needs_stride)
    network = network if chooses_size else apply_size(network, preparing)
    finding = _find_head(finding, request, settings, network)
    choice = Choice(None)
    if request.needs_preprocessing and network.input.channels in PHOTO_CHANNELS:
        choice = choose_preprocessing(network, finding, settings, request.evidence, stretches)
    head = replace(finding.head, preprocessing=choice.preprocessing)
    if chooses_size:
        network, source = _choose_size(network, finding, head, [] if settings.tile else request.photos)
        network, choice = apply_size(network, preparing), dataclasses.replace(choice, size_source=source)
    network, names = _name_classes(network, head, request.names)
    origin = origin or Origin(network.input, small_weights=holds_int8_weights(canonical.proto))
    return ImportedDetector(
        network,
        head,
        finding,
        choice,
        number_classes(settings, names, head.scores.classes),
        names,
        dataclasses.replace(original, removed_inputs=network.removed_inputs),
        replace(origin, trim_padding=settings.trim_padding),
    )


def _refuse_photos(network: TracedModel, settings: Settings, request: Request) -> None:
    """A network with other channels than a photo's takes only a tensor that its caller prepares."""
    options = [Option("input", "image")] * (settings.input == "image")
    options += [Option(key) for key in KEYS if getattr(settings, key) is not None]
    folders = {"images": request.photos, "int8": request.calibration, "cascade": request.cascade}
    options += [Option(key) for key, photos in folders.items() if photos]
    if options and network.input.channels not in PHOTO_CHANNELS:
        template = "{} takes {} channels, which a photo does not have. Leave out {}, and prepare its tensor yourself."
        raise InputError(Message(template, network.label, network.input.channels, options[0]))


def _choose_size(
    network: TracedModel, finding: Finding, head: Head, photos: Sequence[Source]
) -> tuple[TracedModel, str]:
    """A network of free size with the size at which it is given photos, and where that size comes from."""
    if stated_size(network.proto):
        return network, "the file"
    usual = find_usual_size(network, finding)
    network = network.with_usual_size(usual or network.input.size)
    size = choose_size(network, head, photos) if photos and head.preprocessing else network.input.size
    if size != network.input.size:
        return network.with_usual_size(size), "the photos"
    return network, "the family" if usual else "the default"


def _find_head(known: Finding | None, request: Request, settings: Settings, network: TracedModel) -> Finding:
    """Where the file fits several families, the user's photos may choose."""
    try:
        return accept_finding(network, known) if known else recognise(network, request.head, request.anchors)
    except UnknownHead as unknown:
        chosen = choose_head(network, unknown.fitting, settings, request.evidence) if request.evidence else None
        if chosen is None:
            raise
        return accept_finding(network, chosen)


def _name_classes(network: TracedModel, head: Head, given: NumberedNames | None) -> tuple[TracedModel, Names | None]:
    """The names that the user gave, or else the file's, or else the family's."""
    count, background = head.scores.classes or 1, head.scores.background
    if given:
        return network, given.required_for(count, background)
    stored = stored_names(network.metadata)
    if stored is None:
        return network, head.class_names if len(head.class_names) == count else None
    names = read_numbered_names(stored).for_classes(count, background)
    note = f"left out the {len(stored)} class names in the metadata, since the model has {count} classes"
    return network if names else network.with_note(note), names
