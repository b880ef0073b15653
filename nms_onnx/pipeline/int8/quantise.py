"""`append --int8`: quantise the dense network, and compare the result with the float model (docs/int8.md)."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nms_onnx.core.errors import Disagreement, InputError, Message, VerificationError
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import FLOAT_CONVOLUTIONS
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.runner import run_pass
from nms_onnx.pipeline.comparison import (
    ComparedModel,
    check_photos,
    count_detections,
    plain_model,
    split_photos,
    time_models,
)
from nms_onnx.pipeline.emission import emit_model
from nms_onnx.pipeline.int8.agreement import LEAST_AGREEMENT, Agreement, Int8Report, compare
from nms_onnx.pipeline.int8.calibration import calibrate
from nms_onnx.pipeline.int8.choice import (
    choose_nodes,
    convolutions,
    last_convolution_outputs,
    list_float_tensors,
    list_pushed_down,
)
from nms_onnx.pipeline.int8.recipe import insert_quantisers
from nms_onnx.pipeline.int8.rewrites import OUTPUT_BLOCK, ForIntegerKernels
from nms_onnx.pipeline.int8.starting import prepare_for_quantiser
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings

_FEW_DETECTIONS = 20
# Of the convolutions, to keep in float at each attempt. The first are narrow, with channels of very unequal range.
_SPARED_SHARES = (0, 1 / 8, 1 / 4)


class _Conversion(NamedTuple):
    network: TracedModel
    int8_convolutions: int


def quantise(detector: ImportedDetector, photos: Sequence[Source]) -> tuple[ImportedDetector, Result]:
    """The detector in int8, and the model of it that was judged. Raises Disagreement if that is far from float."""
    traced, head, settings = detector.network, detector.head, detector.settings
    _check_usable(traced, head, photos)
    ready = prepare_for_quantiser(traced)
    notes = list(ready.notes[len(traced.notes) :])
    float_model = emit_model(detector)
    float_judged = ComparedModel(float_model.loaded, float_model.record)
    split = split_photos(photos, count_detections("int8", float_judged, head, photos))
    moved, total = list_pushed_down(ready, head, settings), len(convolutions(ready))
    refused = []
    for spared in dict.fromkeys(math.ceil(share * total) for share in _SPARED_SHARES):
        converted = _convert(ready, head, settings, split.calibration, moved, spared)
        quantised = replace(detector, network=replace(converted.network, notes=traced.notes), is_int8=True)
        int8_model = emit_model(quantised)
        agreement = compare(float_judged, ComparedModel(int8_model.loaded, int8_model.record), split.held_back)
        if not agreement.is_bad:
            break
        refused.append(agreement.percent)
    else:
        raise Disagreement(_disagreement(agreement, spared, head))
    if refused:
        notes.append(f"kept the first {spared} convolutions in float: with them in int8, {refused[0]}% agreed")
    if agreement.float_detections < _FEW_DETECTIONS:
        notes.append("so few detections make the agreement a rough figure: give more photos with objects in them")
    if not settings.device.tuned_for_cpu_kernels:
        notes.append(f"that speed says nothing of the {settings.device.name.upper()}: time both models there")
    elif settings.device.fuses_activations:
        notes.append("that speed is ONNX Runtime's, which has no kernels for this form: run the model in OpenVINO")
    before, after = time_models([float_model, int8_model], traced, split.held_back)
    report = Int8Report(
        convolutions=total,
        int8_convolutions=converted.int8_convolutions,
        photos=len(photos),
        calibration_photos=len(split.calibration),
        unused_photos=len(split.unused),
        agreement=agreement.share,
        held_back=agreement,
        float_ms=before.median_ms,
        int8_ms=after.median_ms,
        speedup=after.ratio,
        float_bytes=float_model.loaded.proto.ByteSize(),
        int8_bytes=int8_model.loaded.proto.ByteSize(),
        notes=tuple(notes),
    )
    return quantised, replace(int8_model, int8=report)


def check_agreement(original: TracedModel, written: LoadedModel, record: Record, photos: Sequence[Source]) -> str:
    """A sentence on how a saved int8 model agrees with its original. Raises VerificationError if it does so badly."""
    if not photos:
        return Message("the int8 network itself was not compared with the original. Give photos with {--images}.")
    agreement = compare(plain_model(original, record), ComparedModel(written, record), photos)
    if agreement.is_bad:
        raise VerificationError(
            f"{written.label} agrees with {original.label} on only {agreement}, where {LEAST_AGREEMENT:.0%} is "
            "the least. Check that this is its original, or run `append --int8` again with photos like these."
        )
    if not agreement.matched:
        return "neither model detects anything in these photos, so the int8 network was not compared. Give others."
    return f"on ONNX Runtime's CPU provider, the int8 network agrees with the original on {agreement}."


def _check_usable(traced: TracedModel, head: Head, photos: Sequence[Source]) -> None:
    if traced.data_folder:
        raise InputError(
            Message("{--int8} takes models of up to 2 GB, and {} is larger. Leave out {--int8}.", traced.label)
        )
    check_photos("int8", traced, head, photos)


def _convert(
    traced: TracedModel, head: Head, settings: Settings, photos: Sequence[Source], moved: Collection[str], spared: int
) -> _Conversion:
    assert head.preprocessing is not None
    device, floats = settings.device, list_float_tensors(traced, moved, spared)
    nodes = choose_nodes(traced, floats, device)
    if not any(node.op_type in FLOAT_CONVOLUTIONS for node in nodes):
        raise InputError(
            Message("{} has too few convolutions before its last ones for {--int8}. Leave it out.", traced.label)
        )
    scoring = last_convolution_outputs(traced) - set(moved)
    if device.fuses_activations:  # such a convolution gives floats, so the scores are not rounded
        wide = {name for name in scoring if traced.shape(name)[1] >= OUTPUT_BLOCK}
        nodes = choose_nodes(traced, floats - wide, device)
    elif device.tuned_for_cpu_kernels:
        rewrite = ForIntegerKernels(nodes, scoring, settings.input == "image")
        traced = run_pass(traced, rewrite)
        nodes = choose_nodes(traced, floats, device, rewrite.starts)
    calibration = calibrate(traced, nodes, head.preprocessing, settings, photos)
    rewrite_to_int8 = partial(insert_quantisers, chosen=nodes, calibration=calibration, device=device)
    network = run_pass(traced, rewrite_to_int8, check=lambda before, after: None)  # the caller compares detections
    return _Conversion(network, sum(node.op_type in (*FLOAT_CONVOLUTIONS, "MatMul") for node in nodes))


def _disagreement(agreement: Agreement, spared: int, head: Head) -> str:
    return (
        f"the int8 model agrees with the float one on only {agreement} in {agreement.photos} photos held back, "
        f"even with its first {spared} convolutions in float. The least that is saved is "
        f"{LEAST_AGREEMENT:.0%}.\nTry more photos, like those that it will see, and check the preprocessing "
        f"({head.preprocessing}). "
        + Message(
            "A light depthwise network may need quantisation-aware training; for one of those, leave out {--int8}."
        )
    )
