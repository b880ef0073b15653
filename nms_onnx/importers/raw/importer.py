"""The importer of networks with raw outputs. The other importers reduce their files to such a network, and end here."""

import dataclasses
from functools import partial

from msgspec.structs import replace

from nms_onnx.importers.detector import ImportedDetector, Origin
from nms_onnx.importers.preprocessing.choice import Choice, choose_head, choose_preprocessing
from nms_onnx.importers.raw.inner_size import take_inner_size
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.raw.recognition import UnknownHead, accept_finding, recognise
from nms_onnx.importers.request import Request
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.quantisation import holds_int8_weights
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import apply_size, prepare_network
from nms_onnx.spec.head import Head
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
    network = apply_size(network, preparing)
    finding = _find_head(finding, request, settings, network)
    choice = Choice(None)
    if request.needs_preprocessing:
        choice = choose_preprocessing(network, finding, settings, request.evidence, stretches)
    head = replace(finding.head, preprocessing=choice.preprocessing)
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
