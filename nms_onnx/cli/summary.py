"""The account of a model that the commands print: what you got, what changed and what to do next."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nms_onnx.cli import terminal
from nms_onnx.core.errors import FallbackWarning
from nms_onnx.spec.head import PHOTO_CHANNELS
from nms_onnx.spec.methods import METHODS

if TYPE_CHECKING:
    from nms_onnx.evaluation.clips import ClipGain
    from nms_onnx.evaluation.gain import Gain
    from nms_onnx.pipeline.results import Result
    from nms_onnx.pipeline.splitting import Split
    from nms_onnx.spec.record import Record
    from nms_onnx.spec.settings import Settings
    from nms_onnx.verification.report import Verification

Facts = Iterator[tuple[str, object]]

_NAMES_SHOWN = 3
_SOURCES = {  # of a value, in words that follow "is based on"
    "you": "your options",
    "the file": "the model file",
    "the weights": "the weights of the first layer",
    "the photos": "a test on your photos",
    "the family": "what is usual for this model family",
    "the default": "the default for models of free size",
}


def print_result(
    result: "Result",
    as_json: bool = False,
    detail: bool = False,
    speed: "Gain | None" = None,
    clip: "ClipGain | None" = None,
) -> None:
    if as_json:
        terminal.print_json(result_as_data(result) | {"speed": speed} | ({"clip": clip} if clip else {}))
        return
    saved = [("Saved", f"{result.path} ({result.path.stat().st_size / 1e6:.2f} MB)")] if result.path else []
    ending = _evidence(result) if detail else _checks(result, speed)
    terminal.print_facts([*saved, *_model(result), *_changes(result), *(_clip(clip) if clip else ()), *ending])


def _clip(clip: "ClipGain") -> Facts:
    times = f"{clip.ms:.1f} ms against {clip.whole_ms:.1f} ms on its first {clip.frames} frames, on one thread"
    yield "Video", f"{clip.whole_ms / clip.ms:.2f}x as fast as looking at every frame whole: {times}"
    found = f"{clip.sure[1]} of the {clip.sure[0]} detections above 0.5, and {clip.found[1]} of all {clip.found[0]}"
    yield "Video", f"finds {found}; adds {clip.own_sure[0] - clip.own_sure[1]} above 0.5"


def print_next_step(result: "Result") -> None:
    terminal.print_facts(_next_steps(result))


def _next_steps(result: "Result") -> Facts:
    if result.record.head and result.record.head.preprocessing:
        yield "Next", f"nms-onnx detect {shlex.quote(str(result.path))} PHOTO.jpg --draw drawn"
        if result.settings.input == "tensor":
            yield "Tip", "with --input image, the model takes frames as they are, and is often quicker"
    if not result.record.network_names:
        yield "Tip", "its classes are only numbered. Name them with --names FILE"


def print_split(split: "Split", as_json: bool) -> None:
    if as_json:
        files = {key: getattr(split, key) for key in ("folder", "network", "post", "between")}
        terminal.print_json(result_as_data(split.whole) | files)
        return
    terminal.print_facts(
        [
            ("Saved", f"{split.network}, for your NPU's compiler"),
            ("Saved", f"{split.post}, which turns its outputs into detections on the CPU"),
            *_model(split.whole),
            *(("Between", f"{name} {shape}") for name, shape in split.between.items()),
            *_changes(split.whole),
            *_checks(split.whole, None),
            ("Next", f"nms-onnx detect {shlex.quote(str(split.folder))} PHOTO.jpg --draw drawn"),
        ]
    )


def result_as_data(result: "Result") -> dict[str, Any]:
    keys = ("path", "record", "reasons", "preprocessing", "inputs", "outputs", "pushdown", "verification", "int8")
    return {key: getattr(result, key) for key in (*keys, "cascade", "notes")}


def _model(result: "Result") -> Facts:
    record = result.record
    if record.head:
        yield "Model", _kind(record)
        if record.head.grid.anchors:
            levels = (" ".join(f"{w:g}x{h:g}" for w, h in level) for level in record.head.grid.anchors)
            yield "Anchors", f"{' / '.join(levels)}; if you trained with others, give --anchors"
    yield "Keeps", _selection(record)
    yield from (("Groups", line) for line in _groups(record))
    yield from (("Takes", f"{name} {kind}") for name, kind in result.inputs.items())
    if record.head:
        yield from _pixels(result)
        if record.input and result.preprocessing and (source := result.preprocessing.size_source):
            width, height = record.input.whole_size or record.input.size
            yield "Size", f"the network runs at up to {width}x{height}, based on {_SOURCES[source]}; --size changes it"
        yield from (("Frames", step) for step in _geometry(record.settings))
    yield from (("Returns", f"{name} {kind}") for name, kind in result.outputs.items())
    if record.settings.crops:
        margin = f", with a margin of {record.settings.crop_margin:g}" * bool(record.settings.crop_margin)
        fit = "aligned by its keypoints" if record.settings.align else "stretched from its box"
        yield "Crops", f"each detection in RGB from the full-size frame, {fit}{margin}"


def _kind(record: "Record") -> str:
    head, names = record.head, record.network_names
    assert head is not None
    text = f"{head.name}, 1 class" if head.scores.classes == 1 else f"{head.name}, {head.scores.classes} classes"
    if names:
        text += f" ({', '.join(names[:_NAMES_SHOWN])}{', ...' if len(names) > _NAMES_SHOWN else ''})"
    if head.task.has_keypoints:
        return f"{text}, with {head.keypoints.count} keypoints"
    return f"{text}, with {head.task.extra}" if head.task.extra else text


def _pixels(result: "Result") -> Facts:
    steps, settings = result.head.preprocessing, result.settings
    if result.record.input and result.record.input.channels not in PHOTO_CHANNELS:
        yield "Pixels", f"your code must prepare its {result.record.input.channels} channels as in training"
        return
    if steps is None:
        yield "Pixels", "not known. For `detect`, give --channels, --mean, --std and --fit"
        return
    if settings.input == "image":
        name = settings.frame_format.upper() + f" ({settings.colour_space})" * settings.format.is_yuv
        yield "Pixels", f"give it {name} frames as they are; it prepares them as {steps}"
    else:
        yield "Pixels", f"your code must prepare photos as {steps}; `detect` and Detector do"
    by_source = defaultdict(list)
    for key, source in result.preprocessing.sources.items() if result.preprocessing else ():
        by_source[source].append(key)
    if len(by_source) == 1:
        yield "Pixels", f"this preprocessing is based on {_SOURCES[next(iter(by_source))]}"
        return
    for source, keys in by_source.items():
        yield "Pixels", f"{', '.join(keys)}: based on {_SOURCES[source]}"


def _geometry(settings: "Settings") -> Iterator[str]:
    if settings.padded_rows:
        yield "reads the first `width` pixels of each row"
    if settings.rotate:
        degrees = "`rotation`" if settings.rotate == "free" else settings.rotate
        yield f"turns them {degrees} degrees clockwise, and gives results in the upright frame's pixels"
    if settings.region:
        numbers = settings.geometry.region or ()
        points = " ".join(f"{x:g},{y:g}" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
        shape = f"the polygon {points}" if settings.geometry.polygon else f"the box {points.replace(' ', ',')}"
        yield f"looks only in {shape if numbers else '`region`'}, in fractions of the upright frame"
    if settings.fixed_camera:
        yield f"looks at what changed, and at everything every {settings.refresh} frames; pass `next_state` as `state`"


def _groups(record: "Record") -> Iterator[str]:
    groups, names = record.settings.groups, record.network_names
    for group in (*groups.merged, *groups.shared):
        members = ", ".join(names[number] if names else str(number) for number in group.members)
        if group.name and record.names:
            yield f"{members} become {group.name}, which is class {record.names.index(group.name)}"
        else:
            yield f"{members} suppress each other"
    if groups.removed:
        yield "merging moves later classes down, so read their numbers from the model's names"


def _selection(record: "Record") -> str:
    settings, method = record.settings, METHODS[record.settings.method]

    def name(number: str) -> str:
        return record.names[int(number)] if int(number) < len(record.names or ()) and record.names else number

    parts = [f"score > {settings.conf:g}"]
    parts += [f"{name(number)} > {conf:g}" for number, conf in settings.class_conf.items()]
    if settings.classes:
        parts.append(f"only {', '.join(map(name, settings.classes))}")
    if settings.min_size:
        parts.append(f"no side under {settings.min_size:g} px")
    overlap = {"iou": "IoU", "ios": "IoS", "diou": "DIoU"}[settings.overlap]
    if method.uses_iou:
        parts.append(f"{method.name} NMS at {overlap} {settings.iou:g}")
    elif method.decays_scores:
        parts.append(f"{method.name} NMS by {overlap} with sigma {settings.sigma:g}")
    else:
        parts.append("no NMS")
    parts.append(f"at most {settings.max_det} in an image")
    parts += [
        key.replace("_", "-") for key in ("agnostic", "multi_label", "runtime_thresholds") if getattr(settings, key)
    ]
    if settings.tile:
        parts.append(f"tiles of {settings.tile[0]}x{settings.tile[1]} that overlap by {settings.tile_overlap:g}")
    if settings.device.caps_candidates:
        parts.append(f"for {settings.target}: NMS on the best {settings.candidates} boxes in {settings.rounds} rounds")
    return "; ".join(parts)


def _changes(result: "Result") -> Facts:
    yield from (("Changed", note) for note in result.notes)
    pushdown = result.pushdown
    if pushdown and pushdown.applied:
        share = f", which spares {pushdown.work_share:.0%} of the arithmetic" if pushdown.work_share >= 0.005 else ""
        yield "Changed", f"computes boxes only where a score is high enough{share}"
    if pushdown and pushdown.fell_back:
        yield "Warning", FallbackWarning.LEAD + pushdown.summary
    if result.int8:
        yield from (("int8", line) for line in result.int8.lines())
    if result.cascade:
        yield from (("Cascade", line) for line in result.cascade.lines())


def _checks(result: "Result", speed: "Gain | None") -> Facts:
    if speed:
        times = f"{speed.ms:.1f} ms against {speed.original_ms:.1f} ms"
        frame = f"a {speed.frame[0]}x{speed.frame[1]} frame"
        yield "Speed", f"{speed.ratio:.2f}x the original's: {times} for {frame}, on one thread of this CPU"
    report = result.verification
    if report is None:
        yield "Verified", "no (--no-verify)"
        return
    if report.compared_with_original and result.record.head:
        yield "Verified", f"it finds what its network does with decoding and NMS done in NumPy, on {report.inputs}"
    else:
        yield "Verified", f"its NMS keeps what NMS in NumPy does, on {report.inputs}"
    yield from _notes(report)


def _evidence(result: "Result") -> Facts:
    yield from (("Evidence", reason) for reason in result.reasons)
    if result.preprocessing:
        yield from (("Evidence", line) for line in result.preprocessing.evidence)
    if result.pushdown is None:
        yield "Written by", f"nms-onnx {result.record.version}. `nms-onnx append` on it changes these settings"
        return
    yield "Speed-up", result.pushdown.summary
    if result.pushdown.convolutions or result.pushdown.stops:
        yield "Speed-up", "--json lists those layers, and why the ones before them run everywhere"


def verification_facts(report: "Verification") -> Facts:
    lowered = ""
    if report.lowest_conf is not None:
        lowered = f", as saved and with the threshold lowered to {report.lowest_conf:.2g}"
    yield "Verified", f"{report.runtime} on {report.inputs}{lowered}"
    counts = f"{report.candidates:,} boxes, {report.suppressed:,} suppressed, {report.detections:,} detections"
    crowd = f", also on {report.generated_candidates:,} generated boxes" if report.generated_candidates else ""
    yield "Verified", f"{counts}: the same as NMS in NumPy{crowd}"
    if report.compared_with_original:
        gaps = [f"boxes {report.box_difference:.2g} px", f"scores {report.score_difference:.2g}"]
        gaps += [f"extras {report.extras_difference:.2g}"] if report.extras_difference else []
        gaps += [] if report.pixel_difference is None else [f"input {report.pixel_difference:.2g} grey levels"]
        yield "Verified", f"largest differences ({report.tolerance} tolerance): {', '.join(gaps)}"
    yield from _notes(report)


def _notes(report: "Verification") -> Facts:
    yield from (("Verified", line) for line in report.checked)
    yield from (("Not checked", line) for line in report.not_checked)
    if report.inexact:
        yield "Note", f"{report.inexact} images were flagged inexact and not compared. Raise --candidates or --rounds."
    yield from (("Note", note) for note in report.notes)
