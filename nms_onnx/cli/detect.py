"""`nms-onnx detect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nms_onnx.cli import terminal
from nms_onnx.cli.shared import Providers, Threads, allow_large_photos, report_skipped
from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError

if TYPE_CHECKING:
    from nms_onnx.runtime.detections import Detections


def detect(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model written by `nms-onnx append`.")],
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCES", help="Photos, videos, folders of them, or a camera's rtsp:// address."),
    ],
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write COCO results; - prints them.")] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write pictures and videos with the detections.")
    ] = None,
    hide_labels: Annotated[bool, typer.Option("--hide-labels", help="Draw no names or scores.")] = False,
    save_crops: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each detection's crop, for a model with --crops.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="COCO labels whose ids --json uses.")] = None,
    conf: Annotated[
        float | None, typer.Option(metavar="0..1", help="Keep scores above this. [default: the model's]")
    ] = None,
    iou: Annotated[float | None, typer.Option(metavar="0..1", help="The IoU threshold. [default: the model's]")] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", help="Photos in each run, for a model with a free batch.")
    ] = None,
    frames: Annotated[
        str | None,
        typer.Option(metavar="newest|all", help="Which frames to use. [default: a camera's newest, all of a file's]"),
    ] = None,
    reconnect: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long to try a lost camera again: 0 to inf. [default: 300]"),
    ] = None,
    rotation: Annotated[
        int | None,
        typer.Option(metavar="DEGREES", help="Clockwise, if the sources lie on their side. [default: upright]"),
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="X1,Y1,X2,Y2", help="Where to look, for a model with --region free.")
    ] = None,
    provider: Providers = None,
    threads: Threads = None,
) -> None:
    """Find objects in photos and videos."""
    from nms_onnx.cli.detect_job import Job
    from nms_onnx.runtime.detector import Detector

    refuse_address(model, json, draw, save_crops, labels)
    if model.suffix.lower() != ".onnx" and (late := [name for name in sources if name.lower().endswith(".onnx")]):
        raise InputError(f"the model comes first: give {late[0]} before {model}.")
    if labels and not json:
        raise InputError("--labels gives the ids that --json writes. Add --json FILE, or use `nms-onnx eval` for AP.")
    if hide_labels and not draw:
        raise InputError("--hide-labels applies to the pictures that --draw writes. Add --draw DIR.")
    allow_large_photos()
    detector = Detector(model, providers=provider, threads=threads, conf=conf, iou=iou, batch=batch)
    if save_crops and not detector.record.settings.crops:
        raise InputError(
            f"--save-crops writes the crops that a model returns, and {model} returns none. Run `nms-onnx append` on "
            "it with --input image --crops 224x224."
        )
    job = Job(
        detector,
        sources,
        context.obj,
        model=model,
        json=json,
        labels=labels,
        draw=draw,
        captions=not hide_labels,
        crops=save_crops,
        frames=frames,
        reconnect=reconnect,
        rotation=rotation,
        region=region,
    )
    try:
        job.run()
    finally:  # after an interruption too, since what was done is kept
        job.report.print()
    report_skipped(job.skipped)


def print_boxes(found: "Detections") -> None:
    columns = ("cx", "cy", "w", "h", "radians") if found.rotated else ("x1", "y1", "x2", "y2")
    terminal.print_table(
        ("class", "score", *columns),
        (
            (name, f"{score:.3f}", *(f"{value:.1f}" for value in box[:4]), *(f"{angle:.3f}" for angle in box[4:]))
            for name, score, box in zip(found.labels, found.scores, found.boxes, strict=True)
        ),
    )
