"""`nms-onnx eval`."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import shared, terminal
from nms_onnx.cli.models import Anchors, HeadName, Names
from nms_onnx.cli.options import as_keywords, with_options
from nms_onnx.cli.shared import (
    QUALITY_COLUMNS,
    Providers,
    Threads,
    allow_large_photos,
    format_points,
    format_quality,
    report_skipped,
)

if TYPE_CHECKING:
    from nms_onnx.evaluation.accuracy import Accuracy

_OPTIONS = (
    *("conf", "max_det", "classes", "min_size", "multi_label", "iou", "agnostic", "group"),
    *("channels", "mean", "std", "fit", "pad"),
)
_MAX_SCORED = "Score only a photo's best N detections of each class. COCO's N is 100. [default: all]"
_MAX_DROP = "Exit with status 1 if a model is this many points below the first, or has lost a class."
_COMPARED = {"rotated": "rotated boxes"}


@with_options(_OPTIONS)
def evaluate(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL", help="ONNX detectors, with or without NMS.")],
    data: shared.Data = None,
    split: shared.Split = None,
    images: shared.Images = None,
    labels: shared.Labels = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Also print the figures of each class.")] = False,
    max_scored: Annotated[int | None, typer.Option(metavar="N", help=_MAX_SCORED)] = None,
    max_drop: Annotated[float | None, typer.Option(metavar="AP", help=_MAX_DROP)] = None,
    max_class_drop: Annotated[float | None, typer.Option(metavar="AP", help="The same for each class.")] = None,
    head: HeadName = None,
    anchors: Anchors = None,
    names: Names = None,
    provider: Providers = None,
    threads: Threads = None,
    json: terminal.JsonFlag = False,
    **options: Any,
) -> None:
    """Measure AP, precision and recall on labelled photos."""
    from nms_onnx.evaluation import accuracy

    allow_large_photos()
    keywords: dict[str, Any] = as_keywords(options) | {"head": head, "anchors": anchors, "names": names}
    keywords |= {"data": data, "split": split, "max_scored": max_scored}
    keywords |= {"max_drop": max_drop, "max_class_drop": max_class_drop}
    show = terminal.print_json if json else partial(_print, per_class=per_class)
    with shared.print_before_failing(show):
        results = accuracy.evaluate(models, images, labels, providers=provider, threads=threads, **keywords)
    show(results)
    if not json and (max_drop is not None or max_class_drop is not None):
        terminal.say("Passed: no class is lost, and no drop in AP is past its limit.")
    report_skipped(list(dict.fromkeys(reason for result in results for reason in result.skipped)))


def _print(results: Sequence["Accuracy"], per_class: bool) -> None:
    header = ("model", "AP of", "AP", "AP50", "AP75", "small", "medium", "large", "photos", "capped", "inexact")
    terminal.print_table(header, (row for result in results for row in _ap_rows(result)), text_columns=2)
    if any(result.capped for result in results):
        terminal.say("capped: photos that filled --max-det at the very low threshold that AP needs. That is common.")
    terminal.say("\nAt each model's own thresholds:")
    rows = ([each.name, f"{each.conf:g}", *format_quality(each.quality)] for each in results)
    terminal.print_table(("model", "conf", *QUALITY_COLUMNS), rows)
    for result in results if per_class else ():
        terminal.say(f"\n{terminal.visible(result.name)}:")
        columns = [
            f"{_COMPARED.get(kind, kind)} {figure}" for kind in result.classes[0].ap for figure in ("AP", "AP50")
        ]
        terminal.print_table(("class", "labels", *columns, *QUALITY_COLUMNS), _class_rows(result))
    shared.print_notes(results[0].folder, {result.name: result.notes for result in results})


def _ap_rows(result: "Accuracy") -> Iterator[list[object]]:
    for kind, own in result.by_kind.items():
        figures = map(format_points, (own.ap, own.ap50, own.ap75, own.ap_small, own.ap_medium, own.ap_large))
        yield [result.name, _COMPARED.get(kind, kind), *figures, result.photos, result.capped, result.inexact]


def _class_rows(result: "Accuracy") -> Iterator[list[object]]:
    for each in result.classes:
        figures = [format_points(figure) for own in each.ap.values() for figure in (own.ap, own.ap50)]
        yield [each.name, each.labels, *figures, *format_quality(each.quality)]
