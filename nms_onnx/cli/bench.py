"""`nms-onnx bench`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import terminal
from nms_onnx.cli.shared import Providers, allow_large_photos, note_passed_over, print_before_failing

if TYPE_CHECKING:
    from nms_onnx.evaluation.speed import Speed


def bench(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL", help="ONNX detectors, with or without NMS.")],
    images: Annotated[
        Path | None, typer.Option(metavar="PHOTOS", help="Photos or a video to run on, instead of generated ones.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="Threads for each model.")] = 1,
    batch: Annotated[
        int | None, typer.Option(metavar="N", help="Photos in each run, for models with a free batch.")
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Timed runs of each model.")] = 50,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Network size, for models of free size.")] = None,
    max_slowdown: Annotated[
        float | None,
        typer.Option(metavar="1.1", help="Exit with status 1 if a model takes more than this times the first's time."),
    ] = None,
    provider: Providers = None,
    json: terminal.JsonFlag = False,
) -> None:
    """Compare the speed of models on the same photos."""
    from nms_onnx.evaluation import speed

    allow_large_photos()
    keywords: dict[str, Any] = {"threads": threads, "batch": batch, "runs": runs, "size": size, "providers": provider}
    show = terminal.print_json if json else partial(_print, images=images)
    with print_before_failing(show):
        timings = speed.bench(models, images, max_slowdown=max_slowdown, **keywords)
    note_passed_over(images)
    show(timings)
    if max_slowdown and not json:
        terminal.say(f"Passed: no model takes more than {max_slowdown:g} times as long as the first.")


def _print(timings: Sequence["Speed"], images: Path | None) -> None:
    is_clip = hasattr(timings[0], "mean_ms")
    header = ("model", "network size", "median ms", "95th percentile ms", *["mean ms"] * is_clip, "speed")
    terminal.print_table(header, map(_row, timings))
    if len({each.resizes for each in timings}) > 1:
        names = ", ".join(each.name for each in timings if each.resizes)
        terminal.say(terminal.visible(f"Resizing the photo is timed only for {names}. The others leave it to you."))
    if is_clip:
        terminal.say("Timed on consecutive frames, with the state passed along. Speed compares the means.")
    if images is None:
        terminal.say("Timed on generated photos. Time depends on what is found, so try --images with your own.")


def _row(speed: "Speed") -> list[str]:
    size = f"{speed.size[0]}x{speed.size[1]}" + (" tiles" if speed.tiled else "")
    times = [f"{ms:.2f}" for ms in (speed.median_ms, speed.p95_ms, getattr(speed, "mean_ms", None)) if ms is not None]
    return [speed.name, size, *times, f"{speed.ratio:.2f}x"]
