"""`nms-onnx eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nms_onnx.cli import terminal
from nms_onnx.cli.running import Providers, Threads, allow_large_photos, report_skipped

if TYPE_CHECKING:
    from nms_onnx.measure.accuracy import Accuracy


def evaluate(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL", help="Models written by `nms-onnx append`.")],
    images: Annotated[Path, typer.Option(metavar="DIR", help="The folder of photos.")],
    labels: Annotated[Path, typer.Option(metavar="FILE", help="Their labels, as COCO JSON.")],
    provider: Providers = None,
    threads: Threads = None,
    json: terminal.JsonFlag = False,
) -> None:
    """Measure the COCO box AP of models on labelled photos."""
    from nms_onnx.measure import accuracy

    allow_large_photos()
    results = accuracy.evaluate(models, images, labels, providers=provider, threads=threads)
    if json:
        terminal.print_json(results)
    else:
        header = ("model", "AP", "AP50", "AP75", "small", "medium", "large", "photos", "inexact")
        terminal.print_table(header, map(_row, results))
        for result in results:
            for note in result.notes:
                terminal.say(terminal.visible(f"{result.name}: {note}"))
    report_skipped(results[0].skipped)


def _row(result: "Accuracy") -> list[object]:
    figures = (result.ap, result.ap50, result.ap75, result.ap_small, result.ap_medium, result.ap_large)
    return [result.name, *("-" if ap is None else f"{ap:.1f}" for ap in figures), result.photos, result.inexact]
