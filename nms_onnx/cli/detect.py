"""`nms-onnx detect`."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nms_onnx.base.errors import InputError
from nms_onnx.cli import terminal
from nms_onnx.cli.running import Providers, Threads, allow_large_photos, report_skipped

if TYPE_CHECKING:
    from nms_onnx.datasets.results import Ids, ResultsWriter
    from nms_onnx.runtime.detections import Detections

_STANDARD_OUTPUT = Path("-")
_CLASSES_SHOWN = 5


def detect(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model written by `nms-onnx append`.")],
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTOS", help="Photos, and folders of them.")],
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write COCO results; - prints them.")] = None,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Write pictures with the detections.")] = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="COCO labels whose ids --json uses.")] = None,
    conf: Annotated[float | None, typer.Option(help="Confidence threshold. Default: the model's.")] = None,
    iou: Annotated[float | None, typer.Option(help="IoU threshold. Default: the model's.")] = None,
    batch: Annotated[int | None, typer.Option(help="Photos in each run, for a model with a free batch.")] = None,
    provider: Providers = None,
    threads: Threads = None,
) -> None:
    """Find objects in photos."""
    from nms_onnx.datasets.results import choose_ids
    from nms_onnx.draw.pictures import is_drawn, picture_paths, save_picture
    from nms_onnx.media.photos import find_photos
    from nms_onnx.runtime.detector import Detector
    from nms_onnx.runtime.sweep import sweep

    if labels and not json:
        raise InputError("--labels gives the ids that --json writes. Add --json FILE, or use `nms-onnx eval` for AP.")
    allow_large_photos()
    detector = Detector(model, providers=provider, threads=threads, conf=conf, iou=iou, batch=batch)
    files = find_photos(photos)
    if draw:  # an earlier run's pictures may lie among the photos
        files = [
            file for file in files if not (file.resolve().is_relative_to(draw.resolve()) and is_drawn(file))
        ] or files
    others = [model, labels] if labels else [model]
    pictures = picture_paths(files, draw, others) if draw else {}
    rows: list[tuple[str, str, int]] = []
    skipped: list[str] = []
    inexact = 0
    with _results(json, choose_ids(files, detector, labels), [*others, *files]) if json else nullcontext() as results:
        for photo, pixels, found in sweep(detector, files, skipped.append):
            if results:
                results.add(photo, found)
            if draw:
                save_picture(pictures[photo], pixels, found)
            rows.append((str(photo), _tally(found), len(found)))
            inexact += found.inexact
    if rows and json != _STANDARD_OUTPUT:
        if len(files) == 1 and len(found):
            print_boxes(found)
        else:
            terminal.print_table(("photo", "found", "count"), rows, text_columns=2)
        for written in filter(None, (json, draw)):
            terminal.say(f"Wrote {terminal.visible(written)}")
    if inexact:
        terminal.complain(
            f"warning: results are inexact on {inexact} of {len(rows)} photos. "
            "Run `nms-onnx append` again with more --candidates or --rounds."
        )
    report_skipped(skipped)


@contextmanager
def _results(path: Path, ids: "Ids", inputs: Sequence[Path]) -> Iterator["ResultsWriter"]:
    from nms_onnx.base.files import atomic_writer, refuse_overwrite
    from nms_onnx.datasets.results import ResultsWriter, holds_results

    if path != _STANDARD_OUTPUT:
        refuse_overwrite(path, inputs)
        # `--json a.jpg` and `--json labels.json` are easy slips, since --json takes no value in other commands.
        if path.name.startswith("--"):
            raise InputError(f"--json needs a file name before {path}, such as results.json, or - to print.")
        if path.is_file() and not holds_results(path):
            raise InputError(f"--json would replace {path}, which holds something other than results. Give a new name.")
    with nullcontext(sys.stdout.buffer) if path == _STANDARD_OUTPUT else atomic_writer(path) as stream:
        writer = ResultsWriter(stream, ids)
        yield writer
        writer.finish()


def _tally(found: "Detections") -> str:
    kind = "" if found.names else "of class "
    counts = [f"{count} {kind}{name}" for name, count in Counter(found.labels).most_common()]
    return ", ".join(counts[:_CLASSES_SHOWN]) + ", ..." * (len(counts) > _CLASSES_SHOWN) or "nothing"


def print_boxes(found: "Detections") -> None:
    columns = ("cx", "cy", "w", "h", "radians") if found.rotated else ("x1", "y1", "x2", "y2")
    terminal.print_table(
        ("class", "score", *columns),
        (
            (name, f"{score:.3f}", *(f"{value:.1f}" for value in box[:4]), *(f"{angle:.3f}" for angle in box[4:]))
            for name, score, box in zip(found.labels, found.scores, found.boxes, strict=True)
        ),
    )
