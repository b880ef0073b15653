"""The options and the printing that the commands which run a model on photos share."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import terminal
from nms_onnx.spec.options import flag

Providers = Annotated[
    list[str] | None,
    typer.Option("--provider", metavar="NAME", help="An ONNX Runtime provider, such as cuda. Repeat it for several."),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Threads for the model. [default: one for each core]")]
if TYPE_CHECKING:
    from nms_onnx.evaluation.counting import Quality

Data = Annotated[Path | None, typer.Option(metavar="data.yaml", help="A YOLO data set.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Which photos of --data. [default: val]")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="Instead of --data: a folder of photos.")]
Labels = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Their labels: COCO JSON, or a folder of YOLO files.")
]

QUALITY_COLUMNS = ("precision", "recall", "F1", "counting error")


def allow_large_photos() -> None:
    """Leave photo sizes to our own limits. Pillow's is lower and process-wide, so only a command may lift it."""
    from PIL import Image

    from nms_onnx.core import limits

    Image.MAX_IMAGE_PIXELS = limits.MAX_PHOTO_PIXELS
    warnings.filterwarnings("ignore", module="PIL")  # about mistyped tags, which do the pixels no harm


def note_passed_over(*folders: Path | None) -> None:
    """Count the files in these that were not taken as photos."""
    from nms_onnx.runtime.media.listing import list_media

    for folder in dict.fromkeys(filter(None, folders)):
        if note := list_media(folder, expects_labels=True).passed_over:
            terminal.complain(f"note: {terminal.visible(note)}")


def report_skipped(reasons: Sequence[str]) -> None:
    """Say why each photo was passed over, and then exit as for any bad input."""
    for reason in reasons:
        terminal.complain(f"error: {terminal.visible(reason)}")
    if reasons:
        raise typer.Exit(2)


@contextmanager
def print_before_failing(print_report: Callable[[Any], None]) -> Iterator[None]:
    """Print the figures of a model that is past a limit too, before the error that names it."""
    from nms_onnx.evaluation.gates import LimitExceeded

    try:
        yield
    except LimitExceeded as error:
        print_report(error.report)
        raise


def format_points(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_quality(quality: "Quality") -> list[str]:
    return [*map(format_points, (quality.precision, quality.recall, quality.f1)), f"{quality.counting_error:.2f}"]


def print_notes(folder: str, notes: Mapping[str, Sequence[str]]) -> None:
    """Print where the photos are, and then each note once, under the names of its models unless it holds for all."""
    terminal.say(f"\nScored the photos in {terminal.visible(folder)}")
    for note in dict.fromkeys(note for own in notes.values() for note in own):
        names = [name for name, own in notes.items() if note in own]
        terminal.say(terminal.visible(f"{'Note' if len(names) == len(notes) else ', '.join(names)}: " + note))


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Return keywords of `append` as the words of a command."""
    words = []
    for key, value in options.items():
        if isinstance(value, bool):
            words.append(flag(key if value else f"no_{key}"))
        elif isinstance(value, Mapping):
            words += [flag(key), ",".join(f"{name}={conf:g}" for name, conf in value.items())] if value else []
        elif isinstance(value, tuple):
            words += [flag(key), ",".join(f"{each:.15g}" for each in value)]
        else:
            words += [flag(key), str(value)]
    return words
