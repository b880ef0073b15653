"""The short account of a model that `append`, `build` and `inspect` print."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nms_onnx.cli import terminal

if TYPE_CHECKING:
    from nms_onnx.pipeline.results import Result
    from nms_onnx.spec.record import Record
    from nms_onnx.verification.report import Verification

Facts = Iterator[tuple[str, object]]


def print_result(result: "Result", as_json: bool = False, detail: bool = False) -> None:
    if as_json:
        terminal.print_json(result_as_data(result))
    else:
        terminal.print_facts(_result_facts(result, detail))


def result_as_data(result: "Result") -> dict[str, Any]:
    keys = ("path", "record", "reasons", "inputs", "outputs", "pushdown", "verification", "int8", "notes")
    return {key: getattr(result, key) for key in keys}


def _result_facts(result: "Result", detail: bool) -> Facts:
    record = result.record
    if head := record.head:
        classes = "1 class" if head.scores.classes == 1 else f"{head.scores.classes} classes"
        points = f"{head.keypoints.count} " if head.task.has_keypoints else ""
        yield "Head", f"{head.name}, {classes}" + (f", {points}{head.task.extra}" if head.task.extra else "")
        yield "Why", "; ".join(result.reasons)
        if head.grid.anchors:
            levels = (" ".join(f"{w:g}x{h:g}" for w, h in level) for level in head.grid.anchors)
            yield "Anchors", f"assumed: {' / '.join(levels)}"
        done_by = "in the graph" if record.settings.input == "image" else "by the caller"
        yield "Preprocessing", f"{done_by}: {head.preprocessing}" if head.preprocessing else "not known"
    yield "Selection", _selection(record)
    yield from (("Inputs", f"{name} {kind}") for name, kind in result.inputs.items())
    yield from (("Outputs", f"{name} {kind}") for name, kind in result.outputs.items())
    if result.pushdown:
        yield "Pushdown", result.pushdown.summary
        if detail:
            yield from (("Moved", name) for name in result.pushdown.convolutions)
            yield from (("Stopped at", f"{name}: {reason}") for name, reason in result.pushdown.stops.items())
    yield from (("Changed", note) for note in result.notes)
    if result.int8:
        yield from (("int8", line) for line in result.int8.lines())
    if result.verification:
        yield from verification_facts(result.verification)
    elif result.path:
        yield "Verified", "no"
    if result.path:
        yield "Saved", f"{result.path} ({result.path.stat().st_size / 1e6:.2f} MB)"


def _selection(record: "Record") -> str:
    settings = record.settings

    def name(number: str) -> str:
        return record.names[int(number)] if record.names else number

    parts = [f"score > {settings.conf:g}", f"IoU {settings.iou:g}", f"at most {settings.max_det}"]
    parts += [
        key.replace("_", "-") for key in ("agnostic", "multi_label", "runtime_thresholds") if getattr(settings, key)
    ]
    parts += [f"only {', '.join(map(name, settings.classes))}"] if settings.classes else []
    parts += [f"{name(number)} > {conf:g}" for number, conf in settings.class_conf.items()]
    if settings.device.caps_candidates:
        parts.append(f"{settings.target}: {settings.candidates} candidates, {settings.rounds} rounds")
    return "; ".join(parts)


def verification_facts(report: "Verification") -> Facts:
    lowered = (
        "" if report.lowest_conf is None else f", as saved and with the threshold lowered to {report.lowest_conf:.2g}"
    )
    yield "Verified", f"{report.runtime} on {report.inputs}{lowered}"
    counts = f"{report.candidates:,} candidates, {report.suppressed:,} suppressed, {report.detections:,} detections"
    crowd = f", also on {report.generated_candidates:,} generated ones" if report.generated_candidates else ""
    yield "Verified", f"{counts}: selection equals the reference's{crowd}"
    if report.compared_with_original:
        gaps = [f"boxes {report.box_difference:.2g} px", f"scores {report.score_difference:.2g}"]
        gaps += [f"extras {report.extras_difference:.2g}"] if report.extras_difference else []
        gaps += [] if report.pixel_difference is None else [f"input {report.pixel_difference:.2g} grey levels"]
        yield "Verified", f"largest differences ({report.tolerance} tolerance): {', '.join(gaps)}"
    if report.inexact:
        yield "Note", f"{report.inexact} images were flagged inexact and not compared. Raise --candidates or --rounds."
    yield from (("Note", note) for note in report.notes)
