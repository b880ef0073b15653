"""`append --int8`: quantise the dense network, and compare the result with the float model (docs/int8.md)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.base.progress import track
from nms_onnx.base.timing import Timing, interleave
from nms_onnx.graph.appended import append_nms
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.host.probe import probe as measure
from nms_onnx.int8.agreement import CONFIDENCE, LEAST_AGREEMENT, Agreement, Judged, compare
from nms_onnx.int8.calibration import calibrate
from nms_onnx.int8.recipe import CONVOLUTIONS, choose_nodes, convolutions, quantised
from nms_onnx.int8.rewrites import fold_constants, upsample_by_gathering, widen_stem
from nms_onnx.ir import topology
from nms_onnx.media.photos import read_photo
from nms_onnx.passes.normalise import raise_opset
from nms_onnx.pushdown.plan import plan_pushdown
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.intake import Intake, intake_of
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import NetworkInput, Record
from nms_onnx.spec.settings import Settings

LEAST_PHOTOS = 16
_HOLD_BACK_EVERY = 4
_LEAST_CALIBRATED = 8
_FEW_DETECTIONS = 20
# Of the convolutions, to keep in float at each attempt. The first are narrow, with channels of very unequal range.
_SPARED_SHARES = (0, 1 / 8, 1 / 4)
_PER_CHANNEL_OPSET = 13
_TIMED_RUNS = 12
_INTEGER_OPERATORS = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "QGemm", "ConvInteger", "MatMulInteger")


@dataclass(frozen=True)
class Int8Report:
    """Both models are complete ones, with the same options. Times are medians of one run on one CPU thread."""

    convolutions: int
    int8_convolutions: int
    calibration_photos: int
    agreement: float  # from 0 to 1
    held_back: Agreement  # the counts behind it
    float_ms: float
    int8_ms: float
    speedup: float  # below 1 where int8 is slower
    float_bytes: int
    int8_bytes: int
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        verdict = f"{self.speedup:.2f}x as fast as" if self.speedup >= 1 else f"{1 / self.speedup:.2f}x SLOWER than"
        return [
            f"{self.int8_convolutions} of {self.convolutions} convolutions, "
            f"calibrated on {self.calibration_photos} photos",
            f"agrees with float on {self.held_back} in {self.held_back.photos} photos held back",
            f"{verdict} float on one thread of this CPU: {self.int8_ms:.1f} ms against {self.float_ms:.1f} ms",
            f"{self.int8_bytes / 1e6:.2f} MB against {self.float_bytes / 1e6:.2f} MB",
            *self.notes,
        ]


class _Written(NamedTuple):
    host: Host
    record: Record


def quantise(probe: Probe, head: Head, settings: Settings, photos: list[Path]) -> tuple[Probe, Int8Report]:
    """The int8 form of a host, still without NMS. Raises VerificationError if it disagrees badly with the float one."""
    _check_usable(probe, head, photos)
    float_model = _written(probe, head, settings)
    float_judged = Judged(*float_model, probe.host)
    calibration, held_back = split_photos(photos, _count_detections(float_judged, head, photos))
    notes: list[str] = []
    folded = fold_constants(raise_opset(probe.host, probe.network, _PER_CHANNEL_OPSET, notes))
    total = len(convolutions(probe))
    refused = []
    for spared in dict.fromkeys(math.ceil(share * total) for share in _SPARED_SHARES):
        int8_probe, converted = _convert(folded, probe.network, head, settings, calibration, spared)
        int8_model = _written(int8_probe, head, settings)
        agreement = compare(float_judged, Judged(*int8_model, probe.host), held_back)
        if not agreement.is_bad:
            break
        refused.append(agreement.percent)
    else:
        raise VerificationError(
            f"the int8 model agrees with the float one on only {agreement} in {len(held_back)} photos held back, even "
            f"with its first {spared} convolutions in float. The least that is saved is {LEAST_AGREEMENT:.0%}.\n"
            f"Try more photos, like those that it will see, and check the preprocessing ({head.preprocessing}). "
            "A light depthwise network may need quantisation-aware training; for one of those, leave out --int8."
        )
    if refused:
        notes.append(f"kept the first {spared} convolutions in float: with them in int8, {refused[0]}% agreed")
    if agreement.float_detections < _FEW_DETECTIONS:
        notes.append("so few detections make the agreement a rough figure: give more photos with objects in them")
    if settings.target != "cpu":
        notes.append(f"that speed says nothing of the {settings.target.upper()}: time both models there")
    before, after = _time(float_model, int8_model, probe.host, held_back)
    return int8_probe, Int8Report(
        convolutions=total,
        int8_convolutions=converted,
        calibration_photos=len(calibration),
        agreement=agreement.share,
        held_back=agreement,
        float_ms=before.median_ms,
        int8_ms=after.median_ms,
        speedup=after.ratio,
        float_bytes=float_model.host.proto.ByteSize(),
        int8_bytes=int8_model.host.proto.ByteSize(),
        notes=tuple(notes),
    )


def check_agreement(float_probe: Probe, written: Host, record: Record, photos: Sequence[Path]) -> str:
    """A sentence on how a saved int8 model agrees with its original. Raises VerificationError if it does so badly."""
    assert record.head is not None
    if not photos:
        return "the int8 network itself was not compared with the original. Give photos with --images."
    float_model = Judged(*_written(float_probe, record.head, record.settings), float_probe.host)
    agreement = compare(float_model, Judged(written, record, float_probe.host), photos)
    if agreement.is_bad:
        raise VerificationError(
            f"{written.label} agrees with {float_probe.host.label} on only {agreement}, where {LEAST_AGREEMENT:.0%} is "
            "the least. Check that this is its original, or run `append --int8` again with photos like these."
        )
    if not agreement.matched:
        return "neither model detects anything in these photos, so the int8 network was not compared. Give others."
    return f"on ONNX Runtime's CPU provider, the int8 network agrees with the original on {agreement}."


def split_photos(photos: Sequence[Path], detections: Sequence[int]) -> tuple[list[Path], list[Path]]:
    """The photos to calibrate on and those to hold back, each with its share of busy ones."""
    order = sorted(range(len(photos)), key=lambda index: -detections[index])
    rest = [index for place, index in enumerate(order) if place % _HOLD_BACK_EVERY]
    # Ranges are means over photos, so many empty ones would pull them below what an object needs.
    wanted = max(_LEAST_CALIBRATED, sum(detections[index] > 0 for index in rest))
    return [photos[index] for index in rest[:wanted]], [photos[index] for index in order[::_HOLD_BACK_EVERY]]


def _check_usable(probe: Probe, head: Head, photos: Sequence[Path]) -> None:
    label = probe.host.label
    for node in topology.all_nodes(probe.host.proto):
        scales_pixels = node.op_type == "DequantizeLinear" and node.input[0] == probe.network.name
        if node.op_type.startswith(_INTEGER_OPERATORS) and not scales_pixels:
            raise InputError(
                f"{label} is already quantised: it holds a {node.op_type} node. "
                "Leave out --int8, or start from the float model."
            )
    if TensorProto.FLOAT16 in probe.types.values():
        raise InputError(f"--int8 needs a float32 model, and {label} computes in float16. Export it in float32.")
    if probe.host.data_folder:
        raise InputError(f"--int8 takes models of up to 2 GB, and {label} is larger. Leave out --int8.")
    if len(photos) < LEAST_PHOTOS:
        raise InputError(
            f"--int8 needs at least {LEAST_PHOTOS} photos, to calibrate on some and check on others, but has "
            f"{len(photos)}. Give more that are like those the model will see."
        )
    if head.preprocessing is None:
        raise InputError(
            f"--int8 has to prepare photos as in training, and the {head.name} head does not say how. "
            "Give --channels, --mean, --std and --fit."
        )


def _written(probe: Probe, head: Head, settings: Settings) -> _Written:
    model, record = append_nms(probe, head, settings, None, plan_pushdown(probe, head, settings).make_reader)
    return _Written(probe.host.with_proto(model), record)


def _count_detections(float_model: Judged, head: Head, photos: Sequence[Path]) -> list[int]:
    counts = [len(float_model(read_photo(photo))) for photo in track(photos, "Detecting")]
    if not any(counts):
        raise InputError(
            f"the {len(photos)} photos of --int8 give no detections at confidence {CONFIDENCE}, so they can neither "
            f"calibrate nor check the model. Give photos of the classes that it keeps, and check the assumed "
            f"preprocessing: {head.preprocessing}."
        )
    return counts


def _convert(
    folded: Host, network: NetworkInput, head: Head, settings: Settings, photos: Sequence[Path], spared: int
) -> tuple[Probe, int]:
    """The quantised host, with its first `spared` convolutions in float, and how many are int8."""
    assert head.preprocessing is not None
    host = folded.copy()
    widened = widen_stem(host, network.name) if settings.target == "cpu" and not spared else None

    def choose() -> tuple[Probe, list[NodeProto]]:
        probe = measure(host, network, [])
        # Pushdown stops at quantised tensors, so what it will move has to stay float.
        return probe, choose_nodes(probe, plan_pushdown(probe, head, settings).dense, settings.target, widened, spared)

    probe, nodes = choose()
    if settings.target == "cpu" and upsample_by_gathering(probe, nodes):
        probe, nodes = choose()
    if not (converted := sum(node.op_type in CONVOLUTIONS for node in nodes)):
        raise InputError(f"{host.label} has too few convolutions before its last ones to quantise. Leave out --int8.")
    calibration = calibrate(probe, nodes, Intake(network, head.preprocessing), photos)
    return measure(quantised(probe, nodes, calibration, settings.target), network, []), converted


def _time(float_model: _Written, int8_model: _Written, original: Host, photos: Sequence[Path]) -> list[Timing]:
    intake = intake_of(float_model.record, original.label)
    others = other_feeds(original.proto, intake.network.batch or 1)
    calls = {
        name: Detector(model.host.proto.SerializeToString(), threads=1, feeds=others).run
        for name, model in (("float", float_model), ("int8", int8_model))
    }
    spread = list(islice(cycle(photos[:: -(-len(photos) // _TIMED_RUNS)]), _TIMED_RUNS))  # from busy to empty
    feeds = ({intake.name: intake.stack([intake.prepare(read_photo(photo))[0]])} for photo in track(spread, "Timing"))
    return list(interleave(calls, feeds, warmup=1).values())
