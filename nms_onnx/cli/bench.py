"""`nms-onnx bench`."""

from pathlib import Path
from typing import Annotated

import typer

from nms_onnx.cli import terminal
from nms_onnx.cli.running import Providers


def bench(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL", help="ONNX detectors, with or without NMS.")],
    images: Annotated[
        Path | None, typer.Option(help="A folder of photos to run on, instead of generated ones.")
    ] = None,
    threads: Annotated[int, typer.Option(help="Threads for each model.")] = 1,
    batch: Annotated[int | None, typer.Option(help="Photos in each run, for models with a free batch.")] = None,
    runs: Annotated[int, typer.Option(help="Timed runs of each model.")] = 50,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Network size, for models of free size.")] = None,
    provider: Providers = None,
    json: terminal.JsonFlag = False,
) -> None:
    """Compare the speed of models, interleaved on the same photos."""
    from nms_onnx.measure import speed

    timings = speed.bench(models, images, threads=threads, batch=batch, runs=runs, size=size, providers=provider)
    if json:
        terminal.print_json(timings)
        return
    terminal.print_table(
        ("model", "median ms", "95th percentile ms", "speed"),
        ((each.name, f"{each.median_ms:.2f}", f"{each.p95_ms:.2f}", f"{each.ratio:.2f}x") for each in timings),
    )
    if images is None:
        terminal.say("Timed on generated photos. Time depends on what is found, so try --images with your own.")
