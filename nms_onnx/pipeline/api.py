"""One function for each command that writes or checks a single model."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

from msgspec.structs import replace

from nms_onnx.core.errors import Disagreement, FallbackWarning, InputError, Message, RunError, expect
from nms_onnx.core.files import PathLike, write_new_text
from nms_onnx.core.out_of_memory import is_out_of_memory
from nms_onnx.emit.appended import append_nms
from nms_onnx.emit.pushdown.plan import Pushdown
from nms_onnx.emit.standalone import build_standalone
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.config import read_configured_request
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.families import HeadSource
from nms_onnx.importers.raw.recognition import UnknownHead, recognise
from nms_onnx.importers.raw.starter import describe_found, describe_unknown
from nms_onnx.importers.request import Photos, Request, SettingsSource, Size, find_photos_of, read_request
from nms_onnx.importers.roundtrip.importer import NetworkLost
from nms_onnx.importers.roundtrip.thresholds import change_thresholds
from nms_onnx.ir.external_weights import externalise_weights
from nms_onnx.ir.inputs import declared_shape
from nms_onnx.ir.loading import LoadedModel, Model, load, load_written, release_freed_memory, stored_record
from nms_onnx.ir.saving import check_destination
from nms_onnx.ir.tracing import Run, TracedModel
from nms_onnx.passes.dynamic_shapes.factors import CannotResize
from nms_onnx.passes.sizing import resize_like
from nms_onnx.pipeline.cascade.judging import add_cascade, check_cascade
from nms_onnx.pipeline.emission import INT8_REASON, emit_model, verify_result
from nms_onnx.pipeline.int8.existing import adapt_static_int8, refuse_other_form
from nms_onnx.pipeline.preparation import prepare_detector, refuse_unusable_options
from nms_onnx.pipeline.results import Result
from nms_onnx.pipeline.trimming import try_trimming
from nms_onnx.spec.keywords import AppendOptions, BuildOptions
from nms_onnx.spec.names import NamesSource, number_classes, read_numbered_names
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import SELECTION_OPTIONS, Settings
from nms_onnx.spec.targets import TARGETS
from nms_onnx.verification.agreement import check_float16
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime, choose_runtime
from nms_onnx.verification.verify import verify_appended, verify_standalone

_DESCRIBING_OPTIONS = ("size", "batch", "dequantise")  # the only ones that change what a head file holds


class Conversion(NamedTuple):
    detector: ImportedDetector  # as it went into the model, to verify that against
    result: Result


def append(
    model: Model,
    output: PathLike | None = None,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    int8: Photos | None = None,
    int8_size: Size | None = None,
    cascade: Photos | None = None,
    config: PathLike | None = None,
    settings: SettingsSource | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[AppendOptions],
) -> Result:
    """A model that returns final detections, verified, and saved to `output` if that is given.

    `model` is a path, a ModelProto or a Result, and is left as it is. docs/options.md lists the options, such as
    `conf`, `iou` and `max_det`. The TOML file `config`, and then an earlier result's `settings`, stand in for those
    that are not given. Raises InputError for bad input and VerificationError for a wrong result, and writes nothing
    in either case.
    """
    expect("verify", verify, bool, "True or False")
    if images is not None and not verify:
        raise InputError(Message("{--images} gives the photos to verify on, so it cannot go with {--no-verify}."))
    inputs = {"settings": settings, "head": head, "anchors": anchors, "names": names, "images": images}
    request = read_configured_request(config, options, **inputs, int8=int8, int8_size=int8_size, cascade=cascade)
    found = load(model)
    if output is not None:
        check_destination(found, output, request.files, force)
    request = dataclasses.replace(request, verifies=verify)
    result = _write_resized_int8(found, request) if request.int8_size else _write_model(found, request)
    return result if output is None else result.save(output, force=force)


def inspect(
    model: Model,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    settings: SettingsSource | None = None,
    **options: Unpack[AppendOptions],
) -> Result:
    """What `append` would do with the same options, and the evidence for it. Nothing is verified or written.

    A model that nms-onnx wrote, given with no options, is shown as it is.
    """
    request, found = read_request(options, settings, head, anchors, names, images), load(model)
    record = stored_record(found)
    if record and request == Request():
        return Result(found, record, is_preview=True)
    return dataclasses.replace(_write_model(found, request), is_preview=True)


def write_head(
    model: Model,
    output: PathLike,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    **options: Unpack[AppendOptions],
) -> str:
    """Write a head file to start from, and return a sentence on how far it can be trusted. `output` must be new."""
    found, request = externalise_weights(load(model)), read_request(options, None, head, anchors, names, images)
    request.refuse_all_but(_DESCRIBING_OPTIONS, "is no part of a head file. Give it to `append`, or leave it out")
    if stored_record(found):
        raise InputError(f"nms-onnx wrote {found.label}, so its outputs need no description. Give its original.")
    try:
        detector = import_detector(found, dataclasses.replace(request, needs_preprocessing=False))
    except UnknownHead as unknown:
        text, status = describe_unknown(unknown)
    else:
        named = replace(detector.finding.head, class_names=detector.names) if names else detector.finding.head
        text, status = describe_found(detector.network, dataclasses.replace(detector.finding, head=named))
    write_new_text(output, text)
    return f"Wrote {output}. {status}"


def build(
    output: PathLike | None = None,
    *,
    names: NamesSource | None = None,
    shape: str | tuple[int, int, int] | None = None,
    config: PathLike | None = None,
    settings: SettingsSource | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[BuildOptions],
) -> Result:
    """A model of NMS alone, from `boxes` [B,N,4] corners and `scores` [B,N,C]. `shape` fixes (B, N, C)."""
    expect("verify", verify, bool, "True or False")
    request = read_configured_request(config, options, settings=settings, names=names, shape=shape)
    if output is not None:
        check_destination(None, output, request.files, force)
    result = _write_standalone(dataclasses.replace(request, verifies=verify), request.shape)
    return result if output is None else result.save(output, force=force)


def verify(
    original: Model,
    appended: Model,
    *,
    images: Photos | None = None,
    runtime: str = "onnxruntime",
    providers: Sequence[str] | str = (),
) -> Verification:
    """Compare `appended` with the NumPy reference's handling of `original`. Raises VerificationError if they differ."""
    written, record = load_written(appended)
    engine = choose_runtime(runtime, [providers] if isinstance(providers, str) else providers)
    if record.head is None or record.input is None:
        raise InputError(f"{written.label} comes from `build`, which verifies as it writes. It has no original.")
    photos, found = find_photos_of("images", images), load(original)
    if not record.int8 and isinstance(engine, OnnxRuntime):  # the others need the weights inside the graph
        written, found = externalise_weights(written), externalise_weights(found)
    names = read_numbered_names([str(number) for number in range(record.head.scores.classes or 1)])
    settings = replace(record.settings, dequantise=True) if record.int8 else record.settings
    request = Request(settings=settings, head=record.head, names=names, needs_preprocessing=False)
    try:
        detector = import_detector(found, request)
        network = resize_like(detector.network, record.input)
        recognise(network, record.head)
    except InputError as error:
        problem = Message("{} was not made from {}: {}", written.label, found.label, error.problem)
        raise InputError(problem, "Give its own original.") from error
    is_exact = not (record.int8 or record.settings.float16)
    report = verify_appended(network, written, record, photos, engine, detector.original, same_network=is_exact)
    if record.settings.float16:
        plain = append_nms(dataclasses.replace(network, input=record.input), record.head, record.settings, None)[0]
        report.checked.append(check_float16(network.with_proto(plain), written, record, photos, engine))
    if record.int8:
        from nms_onnx.pipeline.int8.quantise import check_agreement  # ONNX Runtime's quantiser is slow to import

        report.notes.append(check_agreement(network, written, record, photos))
    elif record.cascade:
        report.notes.append(check_cascade(network, written, record, photos))
    return report


def quantise_at_size(found: LoadedModel, request: Request) -> Result:
    """The first step of `--int8-size`: the unverified int8 model at that size."""
    if "size" not in request.options:
        raise InputError(Message("{--int8-size} is for a model that runs at another size. Give that with {--size}."))
    later = after_quantising(request).options
    options = {key: value for key, value in request.options.items() if key not in later} | {"size": request.int8_size}
    return _write_model(found, dataclasses.replace(request, options=options, verifies=False))


def after_quantising(request: Request) -> Request:
    """The request for the second step, which keeps the calibration. So one first step serves any number of sizes."""
    # A fixed frame would fix the network's size, and an int8 network is seldom freed again. Accelerators need one.
    is_accelerated = TARGETS[request.options.get("target", Settings().target)].caps_candidates
    later = ("size",) if is_accelerated else ("size", "frame")
    options = {key: value for key, value in request.options.items() if key in later}
    return Request(options, photos=request.photos, verifies=request.verifies)


def _write_resized_int8(found: LoadedModel, request: Request) -> Result:
    quantised = quantise_at_size(found, request)
    assert quantised.int8 and request.int8_size
    try:
        result = _write_model(load(quantised), after_quantising(request))
    except CannotResize as error:
        problem = Message("once it is int8, {} cannot change its size: {}.", found.label, error.reason)
        raise InputError(problem, Message("Leave out {--int8-size}, to calibrate at {--size}.")) from error
    note = "those figures are for {}x{}, the size at which it was calibrated".format(*request.int8_size)
    report = dataclasses.replace(quantised.int8, notes=(*quantised.int8.notes, note))
    return dataclasses.replace(result, int8=report, reasons=quantised.reasons, preprocessing=quantised.preprocessing)


def _write_model(found: LoadedModel, request: Request) -> Result:
    if not request.calibration:  # the quantiser needs the weights inside the graph
        found = externalise_weights(found)
    record = stored_record(found)
    if record and record.head is None:
        names = request.names or (read_numbered_names(record.network_names) if record.network_names else None)
        request = dataclasses.replace(request, settings=request.settings or record.settings, names=names)
        return _write_standalone(request, standalone_shape(found))
    try:
        return convert_detector(found, request).result
    except NetworkLost:
        if not (record and (changed := change_thresholds(found, record, request))):
            raise
    result = _verify_selection(*changed, request)
    return dataclasses.replace(result, loaded=result.loaded.inline_weights())


def convert_detector(found: LoadedModel, request: Request) -> Conversion:
    """The model that `request` asks for, in memory."""
    record = stored_record(found)
    detector = import_detector(found, request)
    refuse_unusable_options(detector, request)
    if request.calibration and (request.cascade or detector.cascade):
        template = "a cascade gains nothing with {--int8}, since {}. Leave out {--int8}, or give {--cascade off}."
        raise InputError(Message(template, INT8_REASON))
    if record:
        refuse_other_form(record, detector, bool(request.calibration))
    release_freed_memory()  # recognition leaves several copies of the outputs behind
    detector = adapt_static_int8(detector, request.evidence)
    detector, result = _write_fastest(_note_int8_size(detector, record, request), request)
    return Conversion(detector, dataclasses.replace(result, loaded=result.loaded.inline_weights()))


def _note_int8_size(detector: ImportedDetector, record: Record | None, request: Request) -> ImportedDetector:
    """Where an int8 file of ours is given a size, store the one that it was calibrated at, for `write_config`."""
    size = None if request.calibration else detector.origin.int8_size
    if record and record.int8 and "size" in request.options and not request.calibration:
        size = size or record.settings.fixed_size or detector.origin.input.size
    return dataclasses.replace(detector, origin=replace(detector.origin, int8_size=size))


def _write_fastest(detector: ImportedDetector, request: Request) -> Conversion:
    """The model with every speed-up. Whatever goes wrong with one, it is left out, and the model is written again."""
    try:
        return _write_detector(detector, request)
    except Exception as error:
        is_refusal = isinstance(error, InputError | Disagreement) and not isinstance(error, RunError)
        is_final = is_refusal or is_out_of_memory(error) or request.cascade or detector.cascade  # which needs pushdown
        plainer = None if is_final else next(_plainer_settings(detector.settings), None)
        if plainer is None:
            raise
        summary = Message("left out, since the model is verified only without it: {}", getattr(error, "problem", error))
    detector, result = _write_fastest(dataclasses.replace(detector, settings=plainer), request)
    if not (result.pushdown and result.pushdown.fell_back):
        warnings.warn(FallbackWarning.LEAD + summary, FallbackWarning, stacklevel=5)  # the caller of `append`
        result = dataclasses.replace(result, pushdown=Pushdown(False, summary, fell_back=True))
    return Conversion(detector, result)


def _plainer_settings(settings: Settings) -> Iterator[Settings]:
    if settings.pushdown and settings.device.tuned_for_cpu_kernels:
        yield replace(settings, pushdown=False)
    if settings.trim_padding is None and settings.input == "image":
        yield replace(settings, trim_padding=False)


def _write_detector(detector: ImportedDetector, request: Request) -> Conversion:
    detector = prepare_detector(try_trimming(detector, request.evidence))
    if request.calibration:
        from nms_onnx.pipeline.int8.quantise import quantise  # ONNX Runtime's quantiser is slow to import

        detector, result = quantise(detector, request.calibration)
    else:
        result = emit_model(detector)
    if request.cascade:
        detector, result = add_cascade(detector, result, request.cascade)
    return Conversion(detector, verify_result(result, detector, request.photos) if request.verifies else result)


def _verify_selection(written: LoadedModel, record: Record, request: Request) -> Result:
    """For a file whose network is lost, so that there is nothing to compare its candidates with."""
    assert record.input is not None
    if not request.verifies:
        return Result(written, record)
    runs = (Run(1, record.input.size, {}, {}),)
    network = TracedModel(written.proto, written.label, input=record.input, runs=runs, live=frozenset(), types={})
    report = verify_appended(network, written, record, request.photos, OnnxRuntime(), same_network=False)
    return Result(written, record, verification=report)


def _write_standalone(request: Request, sizes: tuple[int, int, int] | None) -> Result:
    request.refuse_all_but(SELECTION_OPTIONS, "applies to a detector, which `build` does not have. Leave it out")
    whole = request.over()
    settings = Settings(**{key: getattr(whole, key) for key in SELECTION_OPTIONS})
    if settings.device.needs_constant_shapes and sizes is None:
        raise InputError(Message("{--target npu} needs constant shapes. Give them, such as {--shape 1,8400,80}."))
    names = request.names.required_for(sizes[2] if sizes else request.names.likely_count) if request.names else None
    settings = number_classes(settings, names, sizes[2] if sizes else len(names or ()) or None)
    model, record = build_standalone(settings, names, sizes)
    written = LoadedModel(model, "the standalone model")
    return Result(written, record, verification=verify_standalone(written, record, sizes) if request.verifies else None)


def standalone_shape(standalone: LoadedModel) -> tuple[int, int, int] | None:
    """The (batch, boxes, classes) of a model from `build`, where they are fixed."""
    scores = next((value for value in standalone.proto.graph.input if value.name == "scores"), None)
    if scores is None or len(declared_shape(scores)) != 3:
        raise InputError(f"{standalone.label} was changed after nms-onnx wrote it. Run `nms-onnx build` again.")
    batch, boxes, classes = declared_shape(scores)
    return (batch, boxes, classes) if batch and boxes and classes else None
