"""From a prepared detector to a finished model, and its verification."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs
from onnx import helper

from nms_onnx.core.errors import InputError, Message
from nms_onnx.emit.appended import append_nms
from nms_onnx.emit.pushdown.cascade import Branch, list_branches
from nms_onnx.emit.pushdown.plan import Plan, plan_pushdown
from nms_onnx.emit.pushdown.views import NoRule
from nms_onnx.emit.pushdown.walk import walk
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.roundtrip.importer import RECIPE_KEY, recipe_text
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.quantisation import has_integer_layers
from nms_onnx.ir.running import Feeds
from nms_onnx.ir.topology import metadata_of
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.float16 import choose_float16_nodes, compute_in_float16
from nms_onnx.passes.small_weights import store_as_bytes, store_as_float16
from nms_onnx.pipeline.results import Result
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.cascade import Cascade
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import KEY, Record, encode
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.ultralytics import ultralytics_notes
from nms_onnx.verification.agreement import check_float16
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.verify import verify_appended

INT8_REASON = "in int8, computing every cell is as quick as picking some out"
_SAMPLES = 2
_SATURATION = (
    "kept its int8 layers. As for the original, an x86 CPU without VNNI needs ONNX Runtime's option "
    "session.x64quantprecision = 1 for them, which `detect` and Detector set"
)


def emit_model(detector: ImportedDetector) -> Result:
    network, head, settings = detector.network, detector.head, detector.settings
    if detector.cascade:
        _check_cascade(detector, detector.cascade)
    plan = plan_pushdown(network, head, settings, cascade=detector.cascade)
    model, record = append_nms(network, head, settings, detector.names, plan.make_reader, detector.is_int8)
    record = structs.replace(record, kept=detector.kept, cascade=detector.cascade)
    if settings.float16 and settings.device.computes_float16:
        model = compute_in_float16(model, network, choose_float16_nodes(network, _make_samples(network, head)))
    recipe = recipe_text(network, network.with_proto(model), record, detector.origin)
    helper.set_model_props(model, metadata_of(model) | {KEY: encode(record), RECIPE_KEY: recipe})
    if detector.origin.small_weights:
        model = store_as_bytes(network.with_proto(model).inline_weights().proto)
    if settings.float16:
        model = store_as_float16(network.with_proto(model).inline_weights().proto)
    return as_result(detector, network.with_proto(model), record, plan)


def _make_samples(network: TracedModel, head: Head) -> Iterator[Feeds]:
    """Inputs that show how large the network's values get. Where its scaling is unknown, they reach 255."""
    name, batch = network.input.name, network.input.batch or 1
    feeds = noise_feeds(network, network.input, batch, network.input.size)
    if head.preprocessing is None:
        yield feeds if network.input.dtype == "uint8" else feeds | {name: feeds[name] * 255}
        return
    for picture in generate_pictures(_SAMPLES, network.input.size, like_photos=True):
        image = preprocess(picture, head.preprocessing, structs.replace(network.input, stride=None))[0]
        yield feeds | {name: image.repeat(batch, axis=0) if batch > 1 else image}


def find_branches(detector: ImportedDetector) -> list[Branch]:
    """The layers that a cascade could spare. Raises NoRule with the reason why there can be no cascade."""
    settings = detector.settings
    if settings.device.caps_candidates:
        raise NoRule(Message("with {--target=} no shape may depend on the photo", settings.target))
    if not settings.pushdown:
        raise NoRule(Message("it builds on pushdown, which {--no-pushdown} turns off"))
    if has_integer_layers(detector.network):
        raise NoRule(INT8_REASON)
    return list_branches(walk(detector.network), detector.head)


def _check_cascade(detector: ImportedDetector, cascade: Cascade) -> None:
    """One that came with our own file was fitted to the network as it was then."""
    network = detector.network
    try:
        maps = [{name: network.shape(name)[1] for name in branch.inputs} for branch in find_branches(detector)]
        fits = (each.get(probe.tensor) == len(probe.weights) for each, probe in zip(maps, cascade, strict=False))
        if len(maps) != len(cascade) or not all(fits):
            raise NoRule("the layers that it was fitted to have changed")
    except NoRule as refusal:
        problem = Message("the cascade of {} cannot be kept, since {}.", network.label, refusal.args[0])
        raise InputError(problem, Message("Give {--cascade off}, or photos to fit it again.")) from refusal


def as_result(detector: ImportedDetector, written: LoadedModel, record: Record, plan: Plan) -> Result:
    notes = (*detector.network.notes, *ultralytics_notes(record), *[_SATURATION] * record.may_saturate)
    return Result(written, record, None, detector.finding.reasons, detector.choice, plan.report, notes=notes)


def verify_result(result: Result, detector: ImportedDetector, photos: Sequence[Source]) -> Result:
    """`result` with its verification. With `--input image`, photos in which nothing is found are refused."""
    if detector.settings.float16:  # rounding would blur the comparison with NumPy, so float32 goes through that
        exact = replace(detector, settings=structs.replace(detector.settings, float16=False))
        checked = verify_result(emit_model(exact), exact, photos)
        assert checked.verification
        checked.verification.checked.append(check_float16(checked.loaded, result.loaded, result.record, photos))
        return replace(result, verification=checked.verification)
    report = verify_appended(detector.network, result.loaded, result.record, photos, OnnxRuntime(), detector.original)
    if photos and report.best_score <= min(detector.settings.conf, Settings().conf):
        where = " in the region" * bool(detector.settings.geometry.region)
        problem = (
            f"the {len(photos)} photos give no detections{where} (best score {report.best_score:.3f}) when prepared as "
            f"{detector.head.preprocessing or 'RGB / 255'}"
        )
        if detector.settings.input == "image":
            raise InputError(
                Message(
                    "{}. Set {--channels}, {--mean}, {--std} and {--fit} as in training, or use other photos.", problem
                )
            )
        report.notes.append(problem)
    return replace(result, verification=report)
