"""`append` on a model that nms-onnx wrote: the same network, with other options."""

import dataclasses

from msgspec.structs import replace

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.heads.recognition import recognise
from nms_onnx.host.inputs import declared_shape
from nms_onnx.host.loading import Host
from nms_onnx.host.measuring import probe
from nms_onnx.host.probe import Probe, Run
from nms_onnx.own.recipe import network_of
from nms_onnx.own.thresholds import cannot_change, with_thresholds
from nms_onnx.pipeline.analysis import analyse
from nms_onnx.pipeline.building import built
from nms_onnx.pipeline.finishing import finish
from nms_onnx.pipeline.opening import Opened
from nms_onnx.pipeline.request import Request
from nms_onnx.pipeline.results import Result
from nms_onnx.preprocessing.choice import KEYS, Choice
from nms_onnx.spec.names import number_classes, read_numbered_names
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.verify import verify_appended

_FRAME_OPTIONS = ("frame", "frame_format", "tile")


def changed(written: Host, record: Record, request: Request, verify: bool) -> Result:
    """What is not given stays as it is."""
    if request.names is None and record.names:
        request = dataclasses.replace(request, names=read_numbered_names(record.names))
    if record.head is None:
        return built(
            dataclasses.replace(request, settings=request.settings or record.settings), _shape(written), verify
        )
    opened = reopened_own(written, record, request, verify)
    if opened is None:
        return _with_thresholds(written, record, request, verify)
    if request.head is not None:
        return finish(analyse(opened, request), request, verify)
    request = dataclasses.replace(request, head=record.head)
    result = finish(analyse(opened, request), request, verify)
    sources = {key: "you" if key in request.options else "the file" for key in KEYS}
    return dataclasses.replace(result, preprocessing=Choice(result.head.preprocessing, sources))


def reopened_own(written: Host, record: Record, request: Request, verify: bool) -> Opened | None:
    assert record.input is not None
    found = network_of(written, record)
    if found is None:
        return None
    network, origin = found
    if verify:
        _check_untouched(network, written, record)
    stored = replace(record.settings, trim_padding=origin.trim_padding)
    if request.options.get("input") == "tensor":
        stored = replace(stored, **{key: getattr(Settings(), key) for key in _FRAME_OPTIONS})
    settings = request.over(stored)
    if record.kept:
        record.kept.refuse_beyond(settings, request.options, written.label)
    return Opened(network, settings, origin=origin, is_int8=record.int8, kept=record.kept)


def _check_untouched(network: Host, written: Host, record: Record) -> None:
    """Another tool may have changed the graph and left our metadata, which would then describe another model."""
    assert record.input is not None
    try:
        measured = probe(network, record.input)
        recognise(measured, record.head)
        verify_appended(measured, written, record, [], OnnxRuntime())
    except (InputError, VerificationError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{written.label} was changed after nms-onnx wrote it: {cause}\nStart from the original model."
        ) from error


def _with_thresholds(written: Host, record: Record, request: Request, verify: bool) -> Result:
    assert record.head is not None and record.input is not None
    for option, value in (("--head", request.head), ("--anchors", request.anchors), ("--int8", request.calibration)):
        if value:
            raise cannot_change(written, option)
    count = record.head.scores.classes or 1
    names = request.names.required_for(count, record.head.scores.background) if request.names else None
    host, new = with_thresholds(written, record, number_classes(request.over(record.settings), names, count), names)
    if not verify:
        return Result(host, new)
    inputs_only = Probe(host, record.input, (Run(1, record.input.size, {}, {}),), frozenset(), {})
    report = verify_appended(inputs_only, host, new, request.photos, OnnxRuntime(), same_network=False)
    return Result(host, new, verification=report)


def _shape(standalone: Host) -> tuple[int, int, int] | None:
    scores = next((value for value in standalone.proto.graph.input if value.name == "scores"), None)
    if scores is None or len(declared_shape(scores)) != 3:
        raise InputError(f"{standalone.label} was changed after nms-onnx wrote it. Run `nms-onnx build` again.")
    batch, boxes, classes = declared_shape(scores)
    return (batch, boxes, classes) if batch and boxes and classes else None
