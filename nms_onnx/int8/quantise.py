"""`append --int8`: quantise the dense network, and compare the result with the float model (docs/int8.md)."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.base.progress import track
from nms_onnx.base.timing import Timing, cpu_time, interleave
from nms_onnx.graph.appended import append_nms
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.int8.agreement import CONFIDENCE, LEAST_AGREEMENT, Agreement, Judged, compare
from nms_onnx.int8.calibration import calibrate
from nms_onnx.int8.choice import CONVOLUTIONS, choose_nodes, convolutions, kept_in_float, last_convolutions, pushed_down
from nms_onnx.int8.photos import LEAST_PHOTOS, as_seen, split_photos
from nms_onnx.int8.recipe import quantised
from nms_onnx.int8.report import Int8Report
from nms_onnx.int8.rewrites import ForIntegerKernels
from nms_onnx.int8.starting import ready_to_quantise
from nms_onnx.media.sources import Source
from nms_onnx.passes.runner import run_pass
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.intake import intake_of
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings

_FEW_DETECTIONS = 20
# Of the convolutions, to keep in float at each attempt. The first are narrow, with channels of very unequal range.
_SPARED_SHARES = (0, 1 / 8, 1 / 4)
_TIMED_RUNS = 12


class Written(Protocol):
    """A complete model."""

    @property
    def host(self) -> Host: ...
    @property
    def record(self) -> Record: ...


W = TypeVar("W", bound=Written)


@dataclass(frozen=True)
class Quantised(Generic[W]):
    network: Probe
    written: W  # the very model that was judged
    report: Int8Report


class _Converted(NamedTuple):
    network: Probe
    int8_convolutions: int


def in_int8(
    probe: Probe, head: Head, settings: Settings, photos: Sequence[Source], emit: Callable[[Probe, bool], W]
) -> Quantised[W]:
    """`emit(network, is_int8)` completes a model. Raises VerificationError if int8 disagrees badly with float."""
    _check_usable(probe, head, photos)
    notes: list[str] = []
    ready = ready_to_quantise(probe, notes)
    float_model = emit(probe, False)
    float_judged = Judged(float_model.host, float_model.record, probe.host)
    split = split_photos(photos, _count_detections(float_judged, head, photos))
    moved, total = pushed_down(ready, head, settings), len(convolutions(ready))
    refused = []
    for spared in dict.fromkeys(math.ceil(share * total) for share in _SPARED_SHARES):
        converted = _convert(ready, head, settings, split.calibration, moved, spared)
        int8_model = emit(converted.network, True)
        agreement = compare(float_judged, Judged(int8_model.host, int8_model.record, probe.host), split.held_back)
        if not agreement.is_bad:
            break
        refused.append(agreement.percent)
    else:
        raise VerificationError(_disagreement(agreement, spared, head))
    if refused:
        notes.append(f"kept the first {spared} convolutions in float: with them in int8, {refused[0]}% agreed")
    if agreement.float_detections < _FEW_DETECTIONS:
        notes.append("so few detections make the agreement a rough figure: give more photos with objects in them")
    if not settings.device.tuned_for_cpu_kernels:
        notes.append(f"that speed says nothing of the {settings.device.name.upper()}: time both models there")
    before, after = _time(float_model, int8_model, probe.host, split.held_back)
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
        float_bytes=float_model.host.proto.ByteSize(),
        int8_bytes=int8_model.host.proto.ByteSize(),
        notes=tuple(notes),
    )
    return Quantised(converted.network, int8_model, report)


def check_agreement(float_probe: Probe, written: Host, record: Record, photos: Sequence[Source]) -> str:
    """A sentence on how a saved int8 model agrees with its original. Raises VerificationError if it does so badly."""
    assert record.head is not None
    if not photos:
        return "the int8 network itself was not compared with the original. Give photos with --images."
    original = float_probe.host
    model, float_record = append_nms(float_probe, record.head, record.settings, None)
    float_model = Judged(original.with_proto(model), float_record, original)
    agreement = compare(float_model, Judged(written, record, original), photos)
    if agreement.is_bad:
        raise VerificationError(
            f"{written.label} agrees with {original.label} on only {agreement}, where {LEAST_AGREEMENT:.0%} is "
            "the least. Check that this is its original, or run `append --int8` again with photos like these."
        )
    if not agreement.matched:
        return "neither model detects anything in these photos, so the int8 network was not compared. Give others."
    return f"on ONNX Runtime's CPU provider, the int8 network agrees with the original on {agreement}."


def _check_usable(probe: Probe, head: Head, photos: Sequence[Source]) -> None:
    if probe.host.data_folder:
        raise InputError(f"--int8 takes models of up to 2 GB, and {probe.host.label} is larger. Leave out --int8.")
    if len(photos) < LEAST_PHOTOS:
        raise InputError(
            f"--int8 needs at least {LEAST_PHOTOS} photos, to calibrate on some and check on others, but has "
            f"{len(photos)}. Give more that are like those the model will see."
        )
    if head.preprocessing is None:
        raise InputError(
            f"--int8 has to prepare photos as in training, and {probe.host.label} does not say how. "
            "Give --channels, --mean, --std and --fit."
        )


def _count_detections(float_model: Judged, head: Head, photos: Sequence[Source]) -> list[int]:
    counts = [len(float_model(as_seen(photo, float_model.settings))) for photo in track(photos, "Detecting")]
    if not any(counts):
        raise InputError(
            f"the {len(photos)} photos of --int8 give no detections at confidence {CONFIDENCE}, so they can neither "
            f"calibrate nor check the model. Give photos of the classes that it keeps, and check the "
            f"preprocessing: {head.preprocessing}."
        )
    return counts


def _convert(
    probe: Probe, head: Head, settings: Settings, photos: Sequence[Source], moved: Collection[str], spared: int
) -> _Converted:
    assert head.preprocessing is not None
    device, floats = settings.device, kept_in_float(probe, moved, spared)
    nodes = choose_nodes(probe, floats, device)
    if not any(node.op_type in CONVOLUTIONS for node in nodes):
        raise InputError(f"{probe.host.label} has too few convolutions before its last ones for --int8. Leave it out.")
    if device.tuned_for_cpu_kernels:
        rewrite = ForIntegerKernels(nodes, last_convolutions(probe) - set(moved), settings.input == "image")
        probe = run_pass(probe, rewrite, [])
        nodes = choose_nodes(probe, floats, device, rewrite.starts)
    calibration = calibrate(probe, nodes, head.preprocessing, settings, photos)
    rewrite_to_int8 = partial(quantised, chosen=nodes, calibration=calibration, device=device)
    network = run_pass(probe, rewrite_to_int8, [], check=lambda before, after: None)  # the caller compares detections
    return _Converted(network, sum(node.op_type in (*CONVOLUTIONS, "MatMul") for node in nodes))


def _disagreement(agreement: Agreement, spared: int, head: Head) -> str:
    return (
        f"the int8 model agrees with the float one on only {agreement} in {agreement.photos} photos held back, even "
        f"with its first {spared} convolutions in float. The least that is saved is {LEAST_AGREEMENT:.0%}.\n"
        f"Try more photos, like those that it will see, and check the preprocessing ({head.preprocessing}). "
        "A light depthwise network may need quantisation-aware training; for one of those, leave out --int8."
    )


def _time(float_model: Written, int8_model: Written, original: Host, photos: Sequence[Source]) -> list[Timing]:
    intake = intake_of(float_model.record, original.label)
    others = other_feeds(original.proto, intake.network.batch or 1)
    calls = {
        name: Detector(model.host.proto.SerializeToString(), threads=1, feeds=others).run
        for name, model in (("float", float_model), ("int8", int8_model))
    }
    spread = [photos[run * len(photos) // _TIMED_RUNS] for run in range(_TIMED_RUNS)]
    inputs = (intake.prepare(as_seen(photo, intake.settings))[0] for photo in track(spread, "Timing"))
    feeds = ({intake.name: intake.stack([each])} for each in inputs)
    return list(interleave(calls, feeds, warmup=1, clock=cpu_time).values())
